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
from octavo._core import HEAD_DIM_STEP
from octavo._integrations._local_kernels import PAGED_NAME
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
    allocator: Any  # Transformers has one for all full layers, and one for all sliding layers.
    # The layer's key pages and value pages, if the update left the step's rows to Octavo to store.
    pages: tuple[Tensor, Tensor] | None
    returned: tuple[Tensor, Tensor]


class _StandIn:
    """A ``PagedAttentionCache`` whose `update` copies nothing, where a layer's keys lie in pages.

    A sliding layer's keys lie in a ring that the step overwrites, and an MLA layer expands its
    latents itself. For these, transformers gathers the keys as usual.
    """

    def __init__(self, cache: PagedAttentionCache) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    @outside_graphs
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        allocator: Any = self._cache.layer_to_allocator[layer_idx]
        pages, returned = None, (key_states, value_states)
        if allocator.supports_block_table and key_states.shape[-1] % HEAD_DIM_STEP == 0:
            # A block holds a key page and a value page of each layer. Take this layer's two.
            apart = allocator.block_physical_stride // allocator.tokens_per_page
            keys, values = allocator.get_cache_for_block_table(layer_idx)
            pages = keys[::apart], values[::apart]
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
        return _StandIn(x) if isinstance(x, PagedAttentionCache) else x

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
    check, update = Check(PAGED_NAME), kwargs[_UPDATE]
    check_options(check, kwargs.get("dropout"), kwargs)
    q, k, v = (whole_heads(x[0].transpose(0, 1)) for x in (query, key, value))
    if update.pages is None:
        keys, values = k[None], v[None]  # One page holds all the gathered keys.
    else:
        keys, values = update.pages
        q, k, v = (x.to(keys.dtype) for x in (q, k, v))
        if not all(map(Tensor.is_set_to, (key, value), update.returned)):
            check.fail(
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
    bindings = _bindings.setdefault(kwargs["cu_seq_lens_q"], {})
    kind = (update.allocator.index, spec)
    # To capture a CUDA graph, transformers runs a step twice on the same tensors. The second pass
    # must bind too, or every replay would run the first pass's schedule.
    binder, binding = bindings.get(kind, (update.layer, None))
    if binder == update.layer:
        binding = _bind(spec, update, len(q), kwargs)
        bindings[kind] = binder, binding
    if update.pages is not None:
        binding.append(k, v, keys, values)
    scale, sinks = kwargs.get("scaling"), kwargs.get("s_aux")
    out: Tensor = binding.run(
        q,
        keys,
        values,
        scale=query.shape[-1] ** -0.5 if scale is None else scale,
        sinks=None if sinks is None else sinks.float(),
    )
    return out[None, :, :, : value.shape[-1]].to(query.dtype)


def _bind(
    spec: octavo.AttentionSpec, update: _Update, tokens: int, kwargs: dict[str, Any]
) -> octavo.Binding:
    query_lens, offsets = kwargs["cu_seq_lens_q"].diff(), kwargs["cu_seq_lens_k"]
    device, starts = offsets.device, offsets[:-1]
    if update.pages is None:
        table = torch.zeros_like(starts)[:, None]
        batch = octavo.Batch(query_lens, offsets[1:], table, kv_starts=starts)
        num_blocks, max_kv_len = 1, spec.block_size
    else:
        # Transformers lists the slot of every key. In a step of whole prompts it lists only the
        # slots to write, which are then the same.
        slots = kwargs["read_index"][update.allocator.index]
        slots = slots if len(slots) else kwargs["write_index"][update.allocator.index]
        max_kv_len = kwargs["max_length_k"]
        first_keys = starts[:, None] + torch.arange(0, max_kv_len, spec.block_size, device=device)
        first_slots = slots[first_keys.clamp(max=len(slots) - 1)]
        table = first_slots // update.allocator.block_physical_stride
        batch = octavo.Batch(query_lens, offsets.diff(), table)
        num_blocks = len(update.pages[0])
    limits = {"max_tokens": tokens, "max_seqs": len(starts), "max_kv_len": max_kv_len}
    return bind(spec, batch, device, num_blocks=num_blocks, **limits)
