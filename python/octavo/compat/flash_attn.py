"""The forward functions of ``flash_attn`` 2.8."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import octavo
from octavo._check import Check
from octavo._core import MAX_KV_LEN, _batch_slots
from octavo._tensors import bind, whole_heads
from octavo.compat._attention import (
    Keys,
    attend,
    empty_results,
    equal_lens,
    heads_first,
    packed_keys,
    paged_keys,
    variant,
)
from octavo.compat._rotary import Rope
from octavo.compat._tracing import Arguments, traceable

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_PADDING = -1  # The cache_seqlens of the rows with which transformers pads a step.


def _results(given: Arguments) -> Any:
    out, lse = empty_results(given["q"], given["v"])
    return (out, lse, out.new_empty(0)) if given.get("return_attn_probs") else out


def _cached_results(given: Arguments) -> Any:
    out, lse = empty_results(given["q"], given["v_cache"])
    return (out, lse) if given.get("return_softmax_lse") else out


@traceable(_results)
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attend over ``[seqs, tokens, heads, dim]`` tensors.

    Returns ``out``, or ``(out, lse, S_dmask)`` with ``lse`` as ``[seqs, heads, tokens]``.
    ``S_dmask`` is empty, as it is upstream without dropout.
    """
    check = Check("flash_attn_func")
    check.unsupported(0, dropout_p=dropout_p)
    check.shape("q", q, "seqs", "queries", "heads", "head_dim")
    check.shape("k", k, "seqs", "slots", "kv_heads", "head_dim")
    out, lse = _attend_batch(
        q,
        paged_keys(check, k, v, equal_lens(k), None),
        causal=bool(causal),
        **variant(check, softmax_scale, window_size, softcap, alibi_slopes),
    )
    return (out, heads_first(lse), q.new_empty(0)) if return_attn_probs else out


@traceable(_results)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attend over ``[tokens, heads, dim]`` tensors; with a table, ``k`` and ``v`` are paged.

    Returns as ``flash_attn_func``, with ``lse`` as ``[heads, tokens]``.
    """
    check = Check("flash_attn_varlen_func")
    check.unsupported(0, dropout_p=dropout_p)
    check.shape("q", q, "tokens", "heads", "head_dim")
    query_lens = check.lengths("cu_seqlens_q", cu_seqlens_q)
    if block_table is None:
        keys = packed_keys(check, k, v, cu_seqlens_k, max_seqlen_k)
    else:
        keys = paged_keys(check, k, v, check.gaps("cu_seqlens_k", cu_seqlens_k), block_table)
    out, lse = attend(
        q,
        query_lens,
        keys,
        causal=bool(causal),
        **variant(check, softmax_scale, window_size, softcap, alibi_slopes),
    )
    return (out, heads_first(lse), q.new_empty(0)) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As ``flash_attn_func``, for ``[seqs, tokens, 3, heads, dim]``."""
    Check("flash_attn_qkvpacked_func").shape("qkv", qkv, "seqs", "queries", 3, "heads", "head_dim")
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As ``flash_attn_func``, with ``kv`` as ``[seqs, tokens, 2, kv_heads, dim]``."""
    Check("flash_attn_kvpacked_func").shape("kv", kv, "seqs", "slots", 2, "kv_heads", "head_dim")
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As ``flash_attn_varlen_func``, for ``[tokens, 3, heads, dim]``."""
    Check("flash_attn_varlen_qkvpacked_func").shape("qkv", qkv, "tokens", 3, "heads", "head_dim")
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, return_attn_probs
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As ``flash_attn_varlen_func``, with ``kv`` as ``[keys, 2, kv_heads, dim]``."""
    Check("flash_attn_varlen_kvpacked_func").shape("kv", kv, "keys", 2, "kv_heads", "head_dim")
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, return_attn_probs
    )


@traceable(_cached_results, lambda given: () if given.get("k") is None else ("k_cache", "v_cache"))
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float | None = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Store ``k`` and ``v`` at ``cache_seqlens``, if they are given, and attend over the caches.

    ``q`` is ``[seqs, tokens, heads, dim]``. The caches are ``[seqs, slots, kv_heads, dim]``, or
    paged with any block size. Returns ``out``, or ``(out, lse)`` with ``lse`` as
    ``[seqs, heads, tokens]``.

    A sequence whose entry of ``cache_seqlens`` is -1 is padding: it stores nothing, and sees no
    key. Of several sequences that store to one slot, the last wins.
    """
    check = Check("flash_attn_with_kvcache")
    check.shape("q", q, "seqs", "queries", "heads", "head_dim")
    check.shape("k_cache", k_cache, "blocks", "slots", "kv_heads", "head_dim")
    check.shape("v_cache", v_cache, "blocks", "slots", "kv_heads", "v_head_dim")
    if cache_batch_idx is not None:
        if block_table is not None:
            check.fail("cache_batch_idx and block_table are both given, but only one may be")
        block_table = check.shape("cache_batch_idx", cache_batch_idx, "seqs")[:, None]
    elif block_table is None:
        k_cache, v_cache = k_cache[: len(q)], v_cache[: len(q)]
    else:
        check.shape("block_table", block_table, "rows", "max_blocks")
    appends = k is not None or v is not None
    if cache_seqlens is None and not appends:
        cache_seqlens = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    if isinstance(cache_seqlens, int):
        length = check.integer("cache_seqlens", cache_seqlens, MAX_KV_LEN)
        cache_seqlens = q.new_full(q.shape[:1], length, dtype=torch.int32)
    lens = check.shape("cache_seqlens", cache_seqlens, "seqs")
    padding = _padding(check, lens)
    if padding is not None:
        lens = lens.masked_fill(padding, 0)
    keys = paged_keys(check, k_cache, v_cache, lens, block_table, "_cache")
    if cache_leftpad is not None:
        check.shape("cache_leftpad", cache_leftpad, "seqs")
    options: dict[str, Any] = variant(check, softmax_scale, window_size, softcap, alibi_slopes) | {
        "causal": bool(causal),
        "kv_starts": cache_leftpad,
    }

    rotates = rotary_cos is not None or rotary_sin is not None
    if appends:
        k = check.shape("k", k, "seqs", "new", "kv_heads", "head_dim")
        v = check.shape("v", v, "seqs", "new", "kv_heads", "v_head_dim")
        if rotates:
            rope = Rope(check, rotary_cos, rotary_sin, rotary_interleaved)
            k = rope.rotate(k, lens, advance=True)
            q = rope.rotate(q, lens, advance=causal or options["window"] != (None, None))
        keys = keys._replace(lens=lens + k.shape[1])
        if padding is not None:
            keys.lens.masked_fill_(padding, 0)
        # A call without queries checks the arguments before the caches are written.
        _attend_batch(q[:, :0], keys, **options)
        _append(k, v, keys, q.shape[1], options["window"][0], cache_leftpad, padding is not None)
    elif rotates:
        check.fail("rotary_cos and rotary_sin need k and v, but those are None")
    out, lse = _attend_batch(q, keys, **options)
    return (out, heads_first(lse)) if return_softmax_lse else out


def _padding(check: Check, lens: Tensor) -> Tensor | None:
    """Which sequences are padding, or None if the host can see that none is."""
    if not lens.is_cpu:
        return lens < 0
    least = int(lens.min()) if len(lens) else 0
    if least < _PADDING:
        i = int(lens.argmin())
        check.fail(f"cache_seqlens[{i}] is {least}, but must be a length, or -1 for padding")
    return lens < 0 if least < 0 else None


def _attend_batch(q: Tensor, keys: Keys, **options: Any) -> tuple[Tensor, Tensor]:
    out, lse = attend(q.flatten(0, 1), equal_lens(q), keys, **options)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2])


def _append(
    k: Tensor,
    v: Tensor,
    keys: Keys,
    queries: int,
    left: int | None,
    starts: Tensor | None,
    padded: bool,
) -> None:
    """Store `k` and `v`. A binding first checks every page that attention will then read."""
    new = equal_lens(k)
    # The binding takes the new keys as its queries, so shift the window to the real first query.
    window = (None if left is None else max(left + queries - k.shape[1], 0), None)
    k_cache, v_cache = whole_heads(keys.k), whole_heads(keys.v)
    blocks, block_size, heads, dim = k_cache.shape
    spec = octavo.AttentionSpec(
        heads, heads, dim, block_size, k.dtype, v_head_dim=v_cache.shape[3], window=window
    )
    bind(
        spec,
        octavo.Batch(new, keys.lens, keys.table, kv_starts=starts),
        k.device,
        num_blocks=blocks,
        max_tokens=k.shape[0] * k.shape[1],
        max_seqs=len(k),
        # More than the table holds, so that the error for a long sequence names the table.
        max_kv_len=keys.table.shape[1] * block_size + k.shape[1],
    )
    # The binding's own append would refuse two tokens with one slot, which upstream allows.
    k_rows, v_rows = (whole_heads(x.flatten(0, 1)) for x in (k, v))
    if padded or not k.is_cpu:
        slots = _last_slots(keys, k.shape[1])
    else:  # The core is faster, but refuses a sequence with fewer keys than new tokens.
        slots = k.new_empty(len(k_rows), dtype=torch.int64)
        _batch_slots(new, keys.lens, keys.table, block_size, slots)
    octavo.append_kv(k_rows, v_rows, k_cache, v_cache, slots)
    for cache, written in ((keys.k, k_cache), (keys.v, v_cache)):
        if written is not cache:
            cache.copy_(written[..., : cache.shape[3]])


def _last_slots(keys: Keys, count: int) -> Tensor:
    """The slots of each sequence's last `count` positions, and -1 for a position that it lacks."""
    table, block_size = keys.table, keys.k.shape[1]
    positions = keys.lens.to(table.device)[:, None] + torch.arange(-count, 0, device=table.device)
    if table.shape[1] == 0:
        return torch.full_like(positions, -1).flatten()
    columns = positions // block_size
    inside = columns.clamp(0, table.shape[1] - 1)
    slots = table.gather(1, inside).long() * block_size + positions % block_size
    return slots.masked_fill_(columns != inside, -1).flatten()
