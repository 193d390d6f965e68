"""``attn_implementation="octavo"``. ``octavo.register_transformers`` turns it on."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from octavo._check import Check
from octavo._tensors import whole_heads
from octavo.integrations._mask import Mask, make_mask, read_mask

NAME = "octavo"

# Models pass on all their keywords. Of those that are not named below, these change the result.
_UNSUPPORTED = ("position_bias", "indices", "block_indices", "sinks", "head_mask")


def register() -> None:
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, make_mask)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    output_attentions: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From ``[batch, heads, tokens, dim]`` tensors to ``[batch, tokens, heads, dim]``."""
    check = Check(NAME)
    check.unsupported(0, dropout=dropout or 0)
    check.unsupported(False, output_attentions=bool(output_attentions))
    check.unsupported(**{name: kwargs[name] for name in _UNSUPPORTED if name in kwargs})
    (batch, heads, queries, dim), keys, v_dim = query.shape, key.shape[2], value.shape[3]
    if len(key) != batch:
        check.fail(f"key has a batch of {len(key)}, but must have that of query, {batch}")

    mask = attention_mask
    if mask is None:
        mask = _implied_mask(check, module, batch, queries, keys, kwargs)
    elif not isinstance(mask, Mask):
        mask = read_mask(check, mask, batch, queries, keys)
    if mask.shape != (batch, 1, queries, keys):
        check.fail(
            f"attention_mask has shape {list(mask.shape)}, but must be {[batch, 1, queries, keys]}"
        )

    tensors = [query.transpose(1, 2).reshape(-1, heads, dim), key, value]
    if torch.is_autocast_enabled(device := query.device.type):
        tensors = [x.to(torch.get_autocast_dtype(device)) for x in tensors]
    out = mask.attend(
        *map(whole_heads, tensors),
        softcap=softcap,
        scale=dim**-0.5 if scaling is None else scaling,
        sinks=None if s_aux is None else s_aux.float(),
    ).view(batch, queries, heads, -1)
    return out if out.shape[3] == v_dim else out[..., :v_dim].contiguous(), None


def _implied_mask(
    check: Check,
    module: torch.nn.Module,
    batch: int,
    queries: int,
    keys: int,
    kwargs: dict[str, Any],
) -> Mask:
    """For a layer that gets none, where transformers' own implementations agree on the rule."""
    causal = kwargs.get("is_causal")
    causal = queries > 1 and (getattr(module, "is_causal", False) if causal is None else causal)
    if (causal and queries != keys) or (kwargs.get("sliding_window") or keys) < keys:
        check.fail(
            f"attention_mask is None for {queries} queries over {keys} keys, but a layer needs one "
            "if it has a window, or is causal over a cache"
        )
    rule = (
        masking_utils.causal_mask_function if causal else masking_utils.bidirectional_mask_function
    )
    mask: Mask = make_mask(batch, queries, keys, mask_function=rule)
    return mask
