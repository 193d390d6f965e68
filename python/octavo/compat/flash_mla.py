"""FlashMLA's decode and prefill, dense and sparse."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import octavo
from octavo._check import Check
from octavo.compat._attention import attend, empty_results, equal_lens, heads_first, packed_keys
from octavo.compat._mla_lists import Listed, State, attend_lists, cut, join, record_format
from octavo.compat._tracing import Arguments, traceable

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

# With the scale multiplied by _SHARPNESS, lse / _SHARPNESS is the largest logit, plus at most
# ln(topk) / _SHARPNESS if all logits tie. A power of two adds no rounding.
_SHARPNESS = 2.0**20


@dataclass(eq=False)
class FlashMLASchedMeta:
    """A placeholder for upstream's schedule. No call reads or fills it: each schedules itself."""

    have_initialized: bool = False
    config: object = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Return what ``flash_mla_with_kvcache`` takes as its metadata and ``num_splits``."""
    return FlashMLASchedMeta(), None


def _writes(given: Arguments) -> tuple[str, ...]:
    return ("out",)


def _out_of(given: Arguments, v_dim: int) -> Tensor:
    q, out = given["q"], given.get("out")
    result: Tensor = q.new_empty((*q.shape[:-1], v_dim)) if out is None else out
    return result


def _decode_results(given: Arguments) -> State:
    return _out_of(given, given["head_dim_v"]), empty_results(given["q"], given["q"])[1]


def _sparse_results(given: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    lse = given["q"].new_empty(given["q"].shape[:-1], dtype=torch.float32)
    return _out_of(given, given.get("d_v", 512)), torch.empty_like(lse), lse


def _dense_results(given: Arguments) -> State:
    out, lse = empty_results(given["q"], given["v"])
    return out, lse.mT


@traceable(_decode_results, _writes)
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    enable_batch_invariant: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend from ``[seqs, tokens, heads, dim]`` over a paged latent cache.

    ``indices``, ``[seqs, tokens, topk]``, are slots of the cache, or -1. Returns ``out``, and
    ``lse`` as ``[seqs, heads, tokens]``: without the sink, and +inf for a row that sees no key.
    """
    check = Check("flash_mla_with_kvcache")
    check.shape("q", q, "seqs", "queries", "heads", "head_dim")
    check.constant(softmax_scale=softmax_scale)
    rows, query_lens = q.flatten(0, 1), equal_lens(q)
    scale = q.shape[3] ** -0.5 if softmax_scale is None else softmax_scale
    options: dict[str, Any] = {"scale": scale, "v_dim": head_dim_v}

    def pages(name: str, cache: object, kv_heads: str | int) -> Tensor:
        dims = (f"{name}'s blocks", f"{name}'s slots", kv_heads, f"{name}'s row")
        tensor = check.shape(name, cache, *dims)
        if not is_fp8_kvcache:
            return tensor
        own = record_format(check, name, tensor, q.shape[3])
        if options.setdefault("kv_format", own) != own:
            check.fail(f"{name} has another record than k_cache, but both must have the same")
        return tensor.view(torch.uint8)

    def listed(prefix: str, cache: object, slots: object, length: object) -> Listed:
        lists = check.shape(f"{prefix}indices", slots, "seqs", "queries", f"{prefix}topk")
        if length is not None:
            lists = cut(lists, check.shape(f"{prefix}topk_length", length, "seqs")[:, None])
        return Listed(pages(f"{prefix}k_cache", cache, 1)[:, :, 0], lists.flatten(0, 1))

    extras = (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    has_extras = any(x is not None for x in extras)
    if indices is not None:
        if causal:
            check.fail("causal is True, but must be False with indices")
        own = listed("", k_cache, indices, topk_length)
        extra = listed("extra_", *extras) if has_extras else None
        result, lse = join(
            check, list(attend_lists(rows, query_lens, own, extra, **options)), attn_sink
        )
    else:
        if has_extras or attn_sink is not None or topk_length is not None:
            check.fail("attn_sink, topk_length and the extra cache need indices, but that is None")
        cache = pages("k_cache", k_cache, "kv_heads")
        batch = (
            query_lens,
            check.shape("cache_seqlens", cache_seqlens, "seqs"),
            check.shape("block_table", block_table, "seqs", "max_blocks"),
        )
        result, lse = _attend_dense(check, rows, cache, *batch, causal=bool(causal), **options)
    result = _deliver(check, result.unflatten(0, q.shape[:2]), out)
    return result, heads_first(lse.unflatten(0, q.shape[:2]))


@traceable(_sparse_results, _writes)
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attend from ``[tokens, heads, dim]`` over the listed rows of ``kv``, ``[keys, 1, dim]``.

    ``indices`` is ``[tokens, 1, topk]``; an entry outside ``kv`` is skipped. Returns ``out``, and
    ``max_logits`` and ``lse`` as ``[tokens, heads]``.
    """
    check = Check("flash_mla_sparse_fwd")
    check.shape("q", q, "tokens", "heads", "head_dim")
    check.constant(sm_scale=sm_scale)
    check.shape("kv", kv, "keys", 1, "head_dim")
    lists = check.shape("indices", indices, "tokens", 1, "topk")[:, 0]
    lists = lists.masked_fill(lists >= len(kv), -1)
    if topk_length is not None:
        lists = cut(lists, check.shape("topk_length", topk_length, "tokens"))
    arguments = (q, equal_lens(q[None]), Listed(kv, lists))
    result, lse = join(check, list(attend_lists(*arguments, scale=sm_scale, v_dim=d_v)), attn_sink)
    # The kernels return no maximum, so a second pass finds it. Its unused output is narrow.
    sharp = attend_lists(*arguments, scale=sm_scale * _SHARPNESS, v_dim=8)
    max_logits = torch.stack([part for _, part in sharp]).amax(0) / _SHARPNESS
    return _deliver(check, result, out), max_logits, lse.masked_fill(lse.isneginf(), math.inf)


@traceable(_dense_results)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """Dense attention over ``[tokens, heads, dim]`` tensors.

    Returns ``out``, and ``lse`` as ``[tokens, heads]``, contiguous along the tokens.
    """
    check = Check("flash_attn_varlen_func")
    check.unsupported(0, dropout_p=dropout_p)
    check.shape("q", q, "tokens", "heads", "head_dim")
    check.constant(softmax_scale=softmax_scale)
    query_lens = check.lengths("cu_seqlens_qo", cu_seqlens_qo)
    keys = packed_keys(check, k, v, cu_seqlens_kv, max_seqlen_kv)
    out, lse = attend(q, query_lens, keys, scale=softmax_scale, causal=bool(causal))
    return out, heads_first(lse).T


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """As ``flash_attn_varlen_func``. Each head of ``kv`` has its key, and then its value."""
    k, v = _unpack(Check("flash_attn_varlen_kvpacked_func"), "kv", kv, head_dim_qk, 1)
    lengths = cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv
    return flash_attn_varlen_func(q, k, v, *lengths, dropout_p, softmax_scale, causal)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """As ``flash_attn_varlen_func``. Each head of ``qkv`` has its query, key and value."""
    q, k, v = _unpack(Check("flash_attn_varlen_qkvpacked_func"), "qkv", qkv, head_dim_qk, 2)
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(q, k, v, *lengths, dropout_p, softmax_scale, causal)


def _unpack(check: Check, name: str, packed: Tensor, size: int, count: int) -> tuple[Tensor, ...]:
    """`count` parts of `size` channels, and then the rest."""
    channels = check.shape(name, packed, "rows", "heads", "channels").shape[2]
    if not 0 < count * check.integer("head_dim_qk", size) < channels:
        check.fail(f"head_dim_qk is {size}, but must leave a value in {name}'s {channels} channels")
    return tuple(packed.split_with_sizes([size] * count + [channels - count * size], 2))


def _deliver(check: Check, result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    if check.shape("out", out, *result.shape).dtype != result.dtype:
        check.fail(f"out is {out.dtype}, but must be {result.dtype}, as q is", TypeError)
    return out.copy_(result)


def _attend_dense(check: Check, q: Tensor, cache: Tensor, *batch: Tensor, **options: Any) -> State:
    heads, kv_heads = q.shape[1], cache.shape[2]
    if kv_heads == 0 or heads % kv_heads:
        check.fail(f"q has {heads} heads, but must have a multiple of k_cache's {kv_heads}")
    outs, lses = zip(
        *(
            octavo.mla_attention(group, own, *batch, return_lse=True, **options)
            for group, own in zip(q.chunk(kv_heads, dim=1), cache.unbind(2), strict=True)
        ),
        strict=True,
    )
    return (outs[0], lses[0]) if kv_heads == 1 else (torch.cat(outs, 1), torch.cat(lses, 1))
