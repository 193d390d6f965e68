"""PyTorch's attention kernels under the signature of ``octavo.attention``, to audit or to copy."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention

__all__ = ["flex_attention", "sdpa", "sdpa_per_request"]

# From q, k and v as [seqs, heads, tokens, dim], and a mask of [seqs, queries, keys], to the output.
_Dense = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def _sdpa(q: Tensor, k: Tensor, v: Tensor, sees: Tensor) -> Tensor:
    return scaled_dot_product_attention(q, k, v, sees[:, None], enable_gqa=True)


def _flex(q: Tensor, k: Tensor, v: Tensor, sees: Tensor) -> Tensor:
    seqs, queries, keys = sees.shape
    mask = flex.create_block_mask(
        lambda b, h, i, j: sees[b, i, j], seqs, None, queries, keys, "cpu"
    )
    out = flex.flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
    assert isinstance(out, Tensor)
    return out


def _padded(
    dense: _Dense,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    query_lens: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    *,
    window: int | None = None,
) -> Tensor:
    """One call for the batch: whole pages are gathered, and a mask hides what is not to be seen."""
    k, v = (cache[block_table].flatten(1, 2) for cache in (k_cache, v_cache))
    rows, keys = torch.arange(int(query_lens.max())), torch.arange(k.shape[1])
    is_live, tokens = rows < query_lens[:, None], int(query_lens.sum())
    queries = q.new_zeros(*is_live.shape, *q.shape[1:])
    queries[is_live] = q[:tokens]
    behind = ((kv_lens - query_lens)[:, None] + rows)[..., None] - keys
    sees = is_live[..., None] & (behind >= 0) & (behind < (window or len(keys)))
    result = dense(queries.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), sees)
    out = q.new_zeros(*q.shape[:2], v.shape[-1])
    out[:tokens] = result.transpose(1, 2)[is_live]
    return out


sdpa = partial(_padded, _sdpa)
flex_attention = partial(_padded, _flex)


def sdpa_per_request(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    query_lens: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    *,
    window: int | None = None,
) -> Tensor:
    """One call for each request, on just the keys that some query of it sees."""
    out, start, page = q.new_zeros(*q.shape[:2], v_cache.shape[-1]), 0, k_cache.shape[1]
    for queries, end, pages in zip(query_lens.tolist(), kv_lens.tolist(), block_table, strict=True):
        rows = slice(start, start + queries)
        start += queries
        if queries and end:
            keys = torch.arange(max(end - queries + 1 - window, 0) if window else 0, end)
            k, v = (cache[pages[keys // page], keys % page] for cache in (k_cache, v_cache))
            behind = torch.arange(end - queries, end)[:, None] - keys
            sees = (behind >= 0) & (behind < (window or end))
            own, k, v = (x.transpose(0, 1)[None] for x in (q[rows], k, v))
            out[rows] = _sdpa(own, k, v, sees[None])[0].transpose(0, 1)
    return out
