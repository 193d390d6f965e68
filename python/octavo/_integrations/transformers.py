"""``attn_implementation="octavo"``. ``octavo.register_transformers`` turns it on."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from octavo._check import Check
from octavo._core import HEAD_DIM_STEP
from octavo._integrations._local_kernels import PAGED_NAME, local_kernels
from octavo._integrations._mask import Mask, make_mask, read_mask
from octavo._integrations._packing import separate
from octavo._tensors import whole_heads

NAME = "octavo"

# Models pass on every keyword that they get, so an unknown one is no error. These are the keywords
# that change the result in one of transformers' own attention functions, and that Octavo lacks.
_UNSUPPORTED = frozenset(
    ("position_bias", "indices", "block_indices", "sinks", "head_mask", "block_table")
)


def register() -> None:
    AttentionInterface.register(NAME, outside_graphs(attention))
    AttentionMaskInterface.register(NAME, outside_graphs(make_mask))
    os.environ["LOCAL_KERNELS"] = local_kernels()


def outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph cannot hold a binding, so break it. Eager calls skip the slower wrapper for that."""
    opaque = torch.compiler.disable(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (opaque if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From ``[batch, heads, tokens, dim]`` tensors to ``[batch, tokens, heads, dim]``."""
    check = Check(NAME)
    check_options(check, dropout, kwargs)
    if kwargs.get("read_index") is not None:
        check.fail(f'read_index is given, but a paged cache needs the name "{PAGED_NAME}"')
    if type(scaling) is not float or softcap is not None:
        check.constant(scaling=scaling, softcap=softcap)
    (batch, heads, queries, dim), (rows, kv_heads, keys, v_dim) = query.shape, value.shape
    if rows != batch or key.shape != (batch, kv_heads, keys, dim):
        check.shape("key", key, batch, "kv_heads", "keys", dim)
        check.shape("value", value, batch, "kv_heads", "keys", "v_head_dim")
    if 0 in (batch, queries, keys):
        return query.new_zeros(batch, queries, heads, v_dim), None

    mask = attention_mask
    if mask is None:
        mask = _implied_mask(check, module, batch, queries, keys, kwargs)
    elif not isinstance(mask, Mask):
        mask = read_mask(check, mask, batch, queries, keys)
    if mask.shape != (batch, 1, queries, keys):
        check.fail(
            f"attention_mask has shape {list(mask.shape)}, but must be {[batch, 1, queries, keys]}"
        )
    maybe_foreign = mask is not attention_mask and not is_causal(module, kwargs)
    mask = separate(check, mask, kwargs, maybe_foreign)

    if torch.is_autocast_enabled(device := "cpu" if query.is_cpu else "cuda"):
        query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
    # A layer that needs no copy makes few calls into torch, which would dominate a short decode.
    odd_heads = dim % HEAD_DIM_STEP or v_dim % HEAD_DIM_STEP
    if odd_heads or not query.stride(3) == key.stride(3) == value.stride(3) == 1:
        query, key, value = whole_heads(query), whole_heads(key), whole_heads(value)
    if batch > 1 and queries > 1 and query.stride(0) != queries * query.stride(2):
        # The core takes all tokens along one axis, with one stride.
        query = query.transpose(1, 2).contiguous().transpose(1, 2)
    scale = dim**-0.5 if scaling is None else scaling
    out = mask.attend(query, key, value, scale, softcap, None if s_aux is None else s_aux.float())
    return out[..., :v_dim].contiguous() if odd_heads else out, None


def check_options(check: Check, dropout: float | None, kwargs: dict[str, Any]) -> None:
    if dropout or kwargs.get("output_attentions") or not _UNSUPPORTED.isdisjoint(kwargs):
        check.unsupported(0, dropout=dropout or 0)
        check.unsupported(False, output_attentions=bool(kwargs.get("output_attentions")))
        check.unsupported(**{name: kwargs.get(name) for name in _UNSUPPORTED})


def is_causal(module: torch.nn.Module, kwargs: dict[str, Any]) -> bool:
    causal = kwargs.get("is_causal")
    return bool(getattr(module, "is_causal", False) if causal is None else causal)


def _implied_mask(
    check: Check,
    module: torch.nn.Module,
    batch: int,
    queries: int,
    keys: int,
    kwargs: dict[str, Any],
) -> Mask:
    """The mask of a layer that gets none, unless transformers' own functions disagree on it."""
    causal = queries > 1 and is_causal(module, kwargs)
    window = kwargs.get("sliding_window") or keys  # A size, or a size for each side.
    narrowest = min(window) if isinstance(window, tuple | list) else window
    if (causal and queries != keys) or narrowest < keys:
        check.fail(
            f"attention_mask is None for {queries} queries over {keys} keys, but a layer needs one "
            "if it has a window, or is causal over a cache"
        )
    rule = (
        masking_utils.causal_mask_function if causal else masking_utils.bidirectional_mask_function
    )
    return make_mask(batch, queries, keys, mask_function=rule)
