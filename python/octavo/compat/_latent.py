"""FlashAttention 3's ``q_v``, by which vLLM runs MLA: a score is ``q . k + q_v . v``."""

import torch
from torch import Tensor

import octavo
from octavo._check import Check
from octavo.compat._attention import Keys


def attend_latent(
    check: Check,
    q: Tensor,
    q_v: Tensor,
    query_lens: Tensor,
    keys: Keys,
    *,
    scale: float | None,
    causal: bool,
    sinks: Tensor | None,
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Reads ``k`` and ``v`` in place if they are slices of one cache, as vLLM's are."""
    check.shape("q_v", q_v, "tokens", "heads", "v_head_dim")
    if keys.k.shape[2] != 1:
        check.fail(f"k has {keys.k.shape[2]} heads, but must have 1 with q_v")
    k, v = keys.k[:, :, 0], keys.v[:, :, 0]
    rope, latent = k.shape[2], v.shape[2]
    offset = _offset_in_rows(k, v)
    if offset == 0 and rope <= latent:  # A model without RoPE passes the start of v as k.
        queries, cache = q_v + torch.nn.functional.pad(q, (0, latent - rope)), v
    elif offset == latent:
        queries = torch.cat([q_v, q], 2)
        cache = v.as_strided((*v.shape[:2], latent + rope), v.stride())
    else:
        queries, cache = torch.cat([q_v, q], 2), torch.cat([v, k], 2)
    result: tuple[Tensor, Tensor] = octavo.mla_attention(
        queries,
        cache,
        query_lens,
        keys.lens,
        keys.table,
        scale=rope**-0.5 if scale is None else scale,
        v_dim=latent,
        causal=causal,
        sinks=sinks,
        out=out,
        return_lse=True,
    )
    return result


def _offset_in_rows(k: Tensor, v: Tensor) -> int | None:
    """How many channels each row of `k` starts after that of `v`, if they share their memory."""
    if k.untyped_storage() is not v.untyped_storage() or k.dtype != v.dtype or v.stride(2) != 1:
        return None
    strides = zip(k.shape, k.stride(), v.stride(), strict=True)
    alike = all(size == 1 or of_k == of_v for size, of_k, of_v in strides)
    return int(k.storage_offset() - v.storage_offset()) if alike else None
