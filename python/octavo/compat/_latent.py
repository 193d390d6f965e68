"""FlashAttention 3's ``q_v``, by which vLLM runs MLA: a score is ``q . k + q_v . v``."""

from typing import Any

import torch
from torch import Tensor

import octavo
from octavo._check import Check
from octavo._tensors import bind
from octavo.compat._attention import Keys
from octavo.compat._mla_lists import cut

Shard = tuple[int, int, int]


def listed_keys(
    check: Check,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Any,
    seqused_k: Tensor | None,
    indices: Tensor,
    lengths: Tensor | None,
) -> tuple[Keys, Tensor]:
    """For ``gather_kv_indices``: all keys as one page, and each token's list of rows in it."""
    check.shape("k", k, "keys", "kv_heads", "head_dim")
    check.shape("v", v, "keys", "kv_heads", "v_head_dim")
    check.shape("gather_kv_indices", indices, "tokens", "topk")
    lens = check.gaps("cu_seqlens_k", cu_seqlens_k)
    if cu_seqlens_k.is_cpu and cu_seqlens_k[0] < 0:
        check.fail(f"cu_seqlens_k starts with {int(cu_seqlens_k[0])}, but must not be negative")
    if seqused_k is not None:
        lens = check.shape("seqused_k", seqused_k, "seqs")
    if lengths is not None:
        indices = cut(indices, check.shape("gather_kv_valid_length", lengths, "tokens"))
    tokens = torch.arange(len(indices), device=indices.device)
    starts = cu_seqlens_k[torch.searchsorted(cu_seqlens_q[1:], tokens, right=True), None]
    rows = torch.where(indices < 0, -1, indices + starts.long())
    return Keys(k[None], v[None], cu_seqlens_k[:-1] + lens, lens.new_zeros(len(lens), 1)), rows


def sharded_keys(check: Check, keys: Keys, rank: int, world: int, totals: Any) -> Keys:
    """With context parallelism, a rank's key ``j`` lies at position ``j * world + rank``."""
    own = (check.shape("cp_tot_seqused_k", totals, "seqs") + (world - 1 - rank)) // world
    if own.is_cpu and len(wrong := (own != keys.lens).nonzero()):
        i = int(wrong[0])
        check.fail(
            f"seqused_k[{i}] is {int(keys.lens[i])}, but must be {int(own[i])}: the keys that rank "
            f"{rank} of {world} gets when cp_tot_seqused_k's {int(totals[i])} are dealt out in turn"
        )
    return keys._replace(lens=totals)


def attend_latent(
    check: Check,
    q: Tensor,
    q_v: Tensor,
    query_lens: Tensor,
    keys: Keys,
    *,
    scale: float | None,
    causal: bool | Tensor,
    sinks: Tensor | None,
    out: Tensor | None,
    indices: Tensor | None = None,
    shard: Shard | None = None,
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
    options: dict[str, Any] = {"sinks": sinks, "indices": indices, "out": out}
    options["scale"] = rope**-0.5 if scale is None else scale
    batch = query_lens, keys.lens, keys.table
    if shard is None:
        result: tuple[Tensor, Tensor] = octavo.mla_attention(
            queries, cache, *batch, v_dim=latent, causal=causal, return_lse=True, **options
        )
        return result

    # Only the planned form takes a shard.
    (tokens, heads, head_dim), (pages, size, _) = queries.shape, cache.shape
    spec: Any = octavo.MlaSpec(
        heads, size, queries.dtype, head_dim=head_dim, v_dim=latent, shard=shard
    )
    binding: Any = bind(
        spec,
        octavo.Batch(*batch, causal=causal),
        q.device,
        num_blocks=pages,
        max_tokens=tokens,
        max_seqs=len(query_lens),
        max_kv_len=keys.table.shape[1] * size * shard[1],
    )
    lse = q.new_empty((tokens, heads), dtype=torch.float32)
    return binding.run(queries, cache, lse=lse, **options), lse


def _offset_in_rows(k: Tensor, v: Tensor) -> int | None:
    """How many channels each row of `k` starts after that of `v`, if they share their memory."""
    if k.untyped_storage() is not v.untyped_storage() or k.dtype != v.dtype or v.stride(2) != 1:
        return None
    strides = zip(k.shape, k.stride(), v.stride(), strict=True)
    alike = all(size == 1 or of_k == of_v for size, of_k, of_v in strides)
    return int(k.storage_offset() - v.storage_offset()) if alike else None
