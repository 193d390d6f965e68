"""``attn_implementation="octavo/flash"``: attention over transformers' paged cache.

A layer calls ``cache.update`` before its attention function, and without a CUDA kernel's block
table, that call copies out every key that the step sees. So a forward pre-hook hands each layer a
stand-in for the cache, which leaves the keys in their pages.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.generation.continuous_batching import PagedAttentionCache

import octavo
from octavo._check import Check
from octavo._integrations._local_kernels import PAGED_NAME
from octavo._integrations._paged_cache import gathered_batch, layer_pages, paged_batch
from octavo._integrations.transformers import attention as unpaged_attention
from octavo._integrations.transformers import check_options, is_causal, outside_graphs
from octavo._tensors import bind, whole_heads

# The keyword that carries an `_Update` from the stand-in to the attention function.
_UPDATE = "octavo_update"
# Each step's bindings, which its layers share, each with the layer that made it. The key is the
# step's `cu_seq_lens_q`.
_bindings = WeakIdKeyDictionary()


@dataclass
class _Update:
    """What one layer's ``cache.update`` did."""

    layer: int
    allocator: Any
    # The layer's pages, if the update left the step's rows to Octavo to store. Otherwise
    # transformers has stored them, and has returned a copy of all the step's keys.
    pages: tuple[Tensor, ...]
    returned: tuple[Tensor, Tensor]


class _StandIn:
    """A ``PagedAttentionCache`` whose `update` copies nothing, if Octavo can read the pages."""

    def __init__(self, cache: PagedAttentionCache, module: torch.nn.Module) -> None:
        self._cache, self._module = cache, module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    @outside_graphs
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        allocator: Any = self._cache.layer_to_allocator[layer_idx]
        most_keys = kwargs["max_length_k"][allocator.layer_type]
        returned = key_states, value_states
        if pages := layer_pages(self._module, allocator, layer_idx, most_keys):
            for name in ("cu_seq_lens_k", "max_length_k"):
                kwargs[name] = kwargs[name][allocator.layer_type]
        else:
            returned = self._cache.update(key_states, value_states, layer_idx, kwargs)
        kwargs[_UPDATE] = _Update(layer_idx, allocator, pages, returned)
        return returned


def _hand_over_stand_in(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if module.config._attn_implementation != PAGED_NAME:
        return None

    def swap(x: Any) -> Any:
        return _StandIn(x, module) if isinstance(x, PagedAttentionCache) else x

    return tuple(map(swap, args)), {name: swap(x) for name, x in kwargs.items()}


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From ``[batch, heads, tokens, dim]`` tensors to ``[batch, tokens, heads, dim]``."""
    if _UPDATE in kwargs:
        check_options(Check(PAGED_NAME), kwargs.get("dropout"), kwargs)
        if len(kwargs[_UPDATE].pages) == 1:
            return _latent(module, query, kwargs), None
        return _paged(query, key, value, kwargs), None
    if "read_index" in kwargs:
        Check(PAGED_NAME).fail(
            f"{type(module).__name__} does not take the paged cache as an argument and update it, "
            'but must; load the model with attn_implementation="sdpa"'
        )
    # Before its first step, continuous batching runs the model once without a paged cache.
    if hasattr(module, "config") and _hand_over_stand_in not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_hand_over_stand_in, with_kwargs=True)
    # This name gets sdpa's masks. There, no mask for a prompt means that it starts at the first
    # key, and the keys after it are a static cache's free room.
    if attention_mask is None and (queries := query.shape[2]) > 1 and is_causal(module, kwargs):
        key, value = key[:, :, :queries], value[:, :, :queries]
    return unpaged_attention(module, query, key, value, attention_mask, **kwargs)


attention = outside_graphs(_attention)


def _paged(query: Tensor, key: Tensor, value: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """One layer of a step of continuous batching, whose requests lie back to back in one row."""
    update = kwargs[_UPDATE]
    q, k, v = (whole_heads(x[0].transpose(0, 1)) for x in (query, key, value))
    keys, values = update.pages or (k[None], v[None])
    if update.pages:
        q, k, v = (x.to(keys.dtype) for x in (q, k, v))
        if not all(map(Tensor.is_set_to, (key, value), update.returned)):
            Check(PAGED_NAME).fail(
                "this model changes its keys or values after it has cached them, so they cannot be "
                'read from the cache; load it with attn_implementation="sdpa"'
            )

    spec = octavo.AttentionSpec(
        q_heads=q.shape[1],
        kv_heads=k.shape[1],
        head_dim=k.shape[2],
        v_head_dim=v.shape[2],
        block_size=keys.shape[1],
        dtype=q.dtype,
        window=getattr(update.allocator, "sliding_window", None),
        softcap=kwargs.get("softcap") or None,
    )
    binding = _binding(spec, q, kwargs)
    if update.pages:
        binding.append(k, v, keys, values)
    out: Tensor = binding.run(q, keys, values, **_run_options(query, kwargs))
    return out[None, :, :, : value.shape[-1]].to(query.dtype)


def _latent(module: Any, query: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """As `_paged`, for MLA. ``kv_b_proj`` acts on the queries and results, and not on the cache."""
    Check(PAGED_NAME).unsupported(softcap=kwargs.get("softcap") or None)
    update, heads, nope = kwargs[_UPDATE], query.shape[1], module.qk_nope_head_dim
    (cache,) = update.pages
    weight = module.kv_b_proj.weight.unflatten(0, (heads, -1))  # [heads, nope + value, latent]
    q = torch.cat([query[0, :, :, :nope] @ weight[:, :nope], query[0, :, :, nope:]], 2)
    q = q.transpose(0, 1).to(cache.dtype)
    spec = octavo.MlaSpec(
        heads, cache.shape[1], q.dtype, head_dim=cache.shape[2], v_dim=weight.shape[2]
    )
    binding = _binding(spec, q, kwargs)
    binding.append(torch.cat(update.returned, 3)[0, 0].to(cache.dtype), cache)
    latents: Tensor = binding.run(q, cache, **_run_options(query, kwargs))
    out: Tensor = latents.transpose(0, 1).to(query.dtype) @ weight[:, nope:].mT
    return out.transpose(0, 1)[None]


def _run_options(query: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    scale, sinks = kwargs.get("scaling"), kwargs.get("s_aux")
    return {
        "scale": query.shape[-1] ** -0.5 if scale is None else scale,
        "sinks": None if sinks is None else sinks.float(),
    }


def _binding(spec: Any, q: Tensor, kwargs: dict[str, Any]) -> Any:
    """The first layer of each kind binds the step for the others."""
    update, offsets = kwargs[_UPDATE], kwargs["cu_seq_lens_q"]
    bindings, kind = _bindings.setdefault(offsets, {}), (update.allocator.index, spec)
    # To capture a CUDA graph, transformers runs a step twice on the same tensors. The second pass
    # must bind too, or every replay would run the first pass's schedule.
    binder, binding = bindings.get(kind, (update.layer, None))
    if binder != update.layer:
        return binding
    if update.pages:
        batch, max_kv_len = paged_batch(update.allocator, kwargs)
    else:
        batch, max_kv_len = gathered_batch(kwargs), spec.block_size
    binding = bind(
        spec,
        batch,
        q.device,
        num_blocks=len(update.pages[0]) if update.pages else 1,
        max_tokens=len(q),
        max_seqs=len(offsets) - 1,
        max_kv_len=max_kv_len,
    )
    bindings[kind] = binder, binding
    return binding
