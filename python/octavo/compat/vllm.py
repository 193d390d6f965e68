"""The attention functions of vLLM 0.36."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import octavo
from octavo._check import Check
from octavo._core import MAX_TOKENS
from octavo.compat import _fp8 as fp8
from octavo.compat._attention import (
    attend,
    empty_results,
    heads_first,
    packed_keys,
    paged_keys,
    variant,
)
from octavo.compat._latent import attend_latent, listed_keys, sharded_keys
from octavo.compat._tracing import Arguments, traceable

__all__ = [
    "flash_attn_varlen_func",
    "merge_attn_states",
    "reshape_and_cache_flash",
    "unified_attention",
]

_PLAIN_CACHES, _FP8_CACHES = ("auto", "bfloat16", "float16"), ("fp8", "fp8_e4m3")
_FP8_PER_TENSOR = 1  # The value of vLLM's KVQuantMode.FP8_PER_TENSOR.


def _varlen_results(given: Arguments) -> Any:
    out, lse = empty_results(fp8.widened(given["q"], None), given["v"])
    if given.get("out") is not None:
        out = given["out"]
    if given.get("q_v") is not None and given.get("fa_version") == 4:
        lse = lse.new_empty(lse.shape[::-1])
    return (out, lse) if given.get("return_softmax_lse") else out


@traceable(_varlen_results, lambda given: ("out",))
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: object = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    output_scale: None = None,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    mask_mod: None = None,
    block_sparse_tensors: None = None,
    aux_tensors: None = None,
    aux_tensor_leading_dims: None = None,
    dynamic_causal: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
) -> Any:
    """Attend over keys that lie back to back (``cu_seqlens_k``) or in pages (``seqused_k``).

    Returns ``out``, or ``(out, lse)`` with ``lse`` as ``[heads, tokens]``. For a row that sees no
    key that is +inf with ``fa_version`` 2, and -inf with any other.

    With both, ``seqused_k`` gives the lengths. With ``q_v``, a score is ``q . k + q_v . v``, and
    ``fa_version`` 4 returns ``lse`` as ``[tokens, heads]``.
    ``cp_*`` and ``gather_kv_*`` need ``q_v``.
    """
    check = Check("flash_attn_varlen_func")
    check.unsupported(0, dropout_p=dropout_p)
    check.unsupported(False, return_attn_probs=return_attn_probs)
    check.unsupported(
        output_scale=output_scale,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        aux_tensors=aux_tensors,
        aux_tensor_leading_dims=aux_tensor_leading_dims,
    )
    world, rank = check.integer("cp_world_size", cp_world_size), check.integer("cp_rank", cp_rank)
    if not 0 <= rank < world:
        check.fail(f"cp_rank is {rank}, but must be at least 0, and below cp_world_size, {world}")
    if world > 1 and (q_v is None or cp_tot_seqused_k is None):
        check.fail(f"cp_world_size is {world}, so q_v and cp_tot_seqused_k must be given")
    check.shape("q", q, "tokens", "heads", "head_dim")
    query_lens = check.lengths("cu_seqlens_q", cu_seqlens_q)
    rules = variant(check, softmax_scale, window_size, softcap, alibi_slopes)
    windowed = rules["window"] != (None, None)
    options: dict[str, Any] = {"out": out, "causal": bool(causal)}
    if dynamic_causal is not None:
        if windowed or not causal:
            check.fail("dynamic_causal is given, so causal must be True, with no window_size")
        options["causal"] = check.shape("dynamic_causal", dynamic_causal, "seqs").bool()

    if gather_kv_indices is not None:
        if q_v is None or causal or block_table is not None:
            check.fail("gather_kv_indices needs q_v, causal=False and no block_table")
        lists = gather_kv_indices, gather_kv_valid_length
        keys, options["indices"] = listed_keys(
            check, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, *lists
        )
    elif gather_kv_valid_length is not None:
        check.fail("gather_kv_valid_length is given, but needs gather_kv_indices, which is None")
    elif cu_seqlens_k is None or block_table is not None:
        keys = paged_keys(check, k, v, check.shape("seqused_k", seqused_k, "seqs"), block_table)
    else:
        keys = packed_keys(check, k, v, cu_seqlens_k, max_seqlen_k, seqused_k)
    # A single query sees all of its rank's keys, however vLLM has dealt them out.
    if world > 1 and causal and max_seqlen_q > 1:
        keys = sharded_keys(check, keys, rank, world, cp_tot_seqused_k)
        options["shard"] = rank, world, 1
    elif world > 1:
        options["causal"] = False
    if out is not None:
        check.shape("out", out, "tokens", "heads", "v_head_dim")
    options["sinks"] = None if s_aux is None else check.shape("s_aux", s_aux, "heads").float()

    if q_v is None:
        scales = fp8.kv_scales(check, q, keys, q_descale, k_descale, v_descale)
        out, lse = attend(fp8.widened(q, out), query_lens, keys, **options, **rules, **scales)
    elif windowed or rules["softcap"] or alibi_slopes is not None:
        check.fail("q_v is given, so there must be no window_size, softcap or alibi_slopes")
    else:
        out, lse = attend_latent(check, q, q_v, query_lens, keys, scale=softmax_scale, **options)
    if not return_softmax_lse:
        return out
    if q_v is not None and fa_version == 4:
        return out, lse
    return out, heads_first(lse, empty=math.inf if fa_version == 2 else -math.inf)


@traceable(writes=lambda given: ("out",))
def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    seqused_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool | Tensor,
    window_size: Sequence[int],
    block_table: Tensor,
    softcap: float,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    seq_threshold_3D: object = None,
    num_par_softmax_segments: object = None,
    softmax_segm_output: object = None,
    softmax_segm_max: object = None,
    softmax_segm_expsum: object = None,
    alibi_slopes: Tensor | None = None,
    output_scale: Tensor | None = None,
    qq_bias: None = None,
    sinks: Tensor | None = None,
    mm_prefix_range: Tensor | None = None,
    rswa_prefix_lens: None = None,
    rswa_window: None = None,
    use_alibi_sqrt: bool = False,
    kv_quant_mode: int = 0,
    k_scale_cache: None = None,
    v_scale_cache: None = None,
    chunk_lookback: int = -1,
    use_td: bool = False,
    mm_prefix_clamp_sliding_window: bool = False,
    window_aware_segments: bool = True,
) -> None:
    """Attend over a paged cache, into ``out``. Only the left of ``window_size`` counts."""
    check = Check("unified_attention")
    check.unsupported(False, use_alibi_sqrt=use_alibi_sqrt)
    check.unsupported(
        qq_bias=qq_bias,
        rswa_prefix_lens=rswa_prefix_lens,
        rswa_window=rswa_window,
        k_scale_cache=k_scale_cache,
        v_scale_cache=v_scale_cache,
    )
    if kv_quant_mode not in (0, _FP8_PER_TENSOR):
        check.fail(f"kv_quant_mode is {kv_quant_mode!r}, but must be NONE or FP8_PER_TENSOR")
    check.shape("q", q, "tokens", "heads", "head_dim")
    query_lens = check.lengths("cu_seqlens_q", cu_seqlens_q)
    keys = paged_keys(check, k, v, check.shape("seqused_k", seqused_k, "seqs"), block_table)
    check.shape("out", out, "tokens", "heads", "v_head_dim")
    fp8.check_output_scale(check, out, output_scale)

    rules = variant(check, softmax_scale, window_size, softcap, alibi_slopes)
    left = rules["window"][0]
    rules["window"] = None if left is None else left + 1
    if left is not None and chunk_lookback >= 0:
        if mm_prefix_clamp_sliding_window and mm_prefix_range is not None:
            check.fail(
                f"chunk_lookback is {chunk_lookback}, but must be -1 with "
                "mm_prefix_clamp_sliding_window"
            )
        rules["chunk"] = rules.pop("window") // (chunk_lookback + 1)
        rules["chunk_lookback"] = chunk_lookback
    wide = out if output_scale is None else torch.empty_like(out, dtype=torch.float32)
    attend(
        fp8.widened(q, out),
        query_lens,
        keys,
        out=wide,
        causal=causal if isinstance(causal, Tensor) else bool(causal),
        ranges=mm_prefix_range,
        clamp_ranges=mm_prefix_clamp_sliding_window and mm_prefix_range is not None,
        sinks=None if sinks is None else check.shape("sinks", sinks, "heads").float(),
        **rules,
        **fp8.kv_scales(check, q, keys, q_descale, k_descale, v_descale),
    )
    if output_scale is not None:
        fp8.store(out, wide, output_scale)


@traceable(writes=lambda given: ("key_cache", "value_cache"))
def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    """Store each token at its slot. A slot of -1, and rows past ``slot_mapping``, are padding."""
    check = Check("reshape_and_cache_flash")
    tokens = len(check.shape("slot_mapping", slot_mapping, "tokens"))
    heads = check.shape("key", key, "rows", "kv_heads", "head_dim").shape[1:2]
    check.shape("value", value, "value's rows", "kv_heads", "v_head_dim")
    options: dict[str, Any] = {}
    if kv_cache_dtype in _FP8_CACHES:
        options["kv_format"] = "fp8_e4m3"
        options["k_scale"] = fp8.broadcast(check, "k_scale", k_scale, heads)
        options["v_scale"] = fp8.broadcast(check, "v_scale", v_scale, heads)
    elif kv_cache_dtype not in _PLAIN_CACHES or key_cache.dtype.itemsize == 1:
        check.fail(
            f"kv_cache_dtype is {kv_cache_dtype!r} and key_cache is {key_cache.dtype}, but it must "
            f"be one of {_PLAIN_CACHES}, or of {_FP8_CACHES} for a cache of bytes"
        )
    octavo.append_kv(key[:tokens], value[:tokens], key_cache, value_cache, slot_mapping, **options)


@traceable(writes=lambda given: ("output", "output_lse"))
def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    """Join two results into ``output``. An lse is ``[heads, tokens]``, and infinite if empty.

    Tokens from ``prefill_tokens_with_context`` on have no prefix.
    """
    check = Check("merge_attn_states")
    outs = {"prefix_output": prefix_output, "suffix_output": suffix_output}
    lses = {"prefix_lse": prefix_lse, "suffix_lse": suffix_lse}
    for name, out in {"output": output, **outs}.items():
        check.shape(name, out, "tokens", "heads", "head_dim")
    for name, lse in (lses if output_lse is None else lses | {"output_lse": output_lse}).items():
        check.shape(name, lse, "heads", "tokens")
    fp8.check_output_scale(check, output, output_scale)

    parts = [lse.masked_fill(lse.isposinf(), -math.inf).T for lse in lses.values()]
    if prefill_tokens_with_context is not None:
        first = check.integer(
            "prefill_tokens_with_context", prefill_tokens_with_context, MAX_TOKENS
        )
        parts[0][first:] = -math.inf
    # For an FP8 output, merge in float32, so that the result is rounded only once.
    out, lse = octavo.merge_states(
        [out if output_scale is None else out.float() for out in outs.values()], parts
    )
    fp8.store(output, out, output_scale)
    if output_lse is not None:
        output_lse.copy_(lse.T)
