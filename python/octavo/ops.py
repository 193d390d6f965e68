"""Octavo's operations as torch custom ops, which ``torch.compile`` and ``torch.export`` can trace.

Each has the name and the arguments of its one-call form, with tensors for lengths and tables, and
is also ``torch.ops.octavo.<name>``. Those that take ``scratch`` fill ``out`` and allocate nothing.
They keep no state: each plans for the shapes that it is given, and binds in ``scratch``.
They have no derivatives: a backward pass through a result raises, as does a forward-mode tangent.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._ops import OpOverload

import octavo
from octavo._autograd import forbid_backward, needing_grad, refuse_tangents
from octavo._check import Check
from octavo._core import MAX_TOKENS, _batch_slots

__all__ = [
    "append_kv",
    "append_mla",
    "attention",
    "batch_slots",
    "causal_conv1d",
    "gated_delta_rule",
    "indexer_topk",
    "linear",
    "mamba2_scan",
    "merge_states",
    "mla_attention",
]


_LIBRARY = torch.library.Library("octavo", "FRAGMENT")


def _op(*mutated: str) -> Callable[[Callable[..., Any]], OpOverload]:
    """Registers an op. The core increments the ``_version`` of each tensor that it writes.

    ``torch.library.custom_op`` would not do: its autograd kernel ignores tangents and the tensors
    that an op mutates, and in torch 2.11 it fails if an optional one, such as ``lse``, is left out.
    """

    def define(function: Callable[..., Any]) -> OpOverload:
        # `window` is one integer or a list. The schema type `int[1]` takes both, but no Python
        # annotation infers it.
        schema = torch.library.infer_schema(function, mutates_args=mutated)
        schema = schema.replace("SymInt[]? window", "int[1]? window")
        name = function.__name__
        _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
        op: OpOverload = getattr(torch.ops.octavo, name).default
        op.__doc__ = function.__doc__
        # These are methods of a `torch.library.custom_op`, and callers may use them.
        for hook in ("autocast", "autograd", "fake", "kernel", "torch_dispatch", "vmap"):
            if register := getattr(torch.library, f"register_{hook}", None):
                setattr(op, f"register_{hook}", partial(register, op))
        kernel = _disable_dynamo(torch.no_grad()(function))
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, _autograd_kernel(op, function, mutated), "Autograd")
        if mutated:
            torch.library.register_fake(op, lambda *args, **options: None, lib=_LIBRARY)
            # torch resolves these flags only for ops that return what they write. The core refuses.
            for key in ("Negative", "ZeroTensor"):
                _LIBRARY.impl(name, torch.library.fallthrough_kernel, key)
        return op

    return define


def _autograd_kernel(
    op: OpOverload, function: Callable[..., Any], mutated: tuple[str, ...]
) -> Callable[..., Any]:
    call, names = function.__name__, list(inspect.signature(function).parameters)

    def kernel(*args: Any, **options: Any) -> Any:
        tensors: dict[str, Tensor] = {}
        for name, value in zip(names, args, strict=False):
            if isinstance(value, list):
                tensors |= {f"{name}[{i}]": tensor for i, tensor in enumerate(value)}
            elif value is not None:
                tensors[name] = value
        refuse_tangents(call, tensors)
        sources = needing_grad(tensors)
        forbid_backward(call, {name: tensors[name] for name in mutated if name in tensors}, sources)
        with torch._C._AutoDispatchBelowAutograd():
            results = op(*args, **options)
        if isinstance(results, tuple):
            forbid_backward(call, {f"result {i}": x for i, x in enumerate(results)}, sources)
        return results

    return kernel


def _shape(name: str, tensor: Tensor, rank: int) -> torch.Size:
    if tensor.ndim != rank:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have {rank} dimensions")
    return tensor.shape


def _window(sizes: list[int] | None) -> Any:
    if sizes is None:
        return None
    return sizes[0] if len(sizes) == 1 else [None if size == -1 else size for size in sizes]


def _width(indices: Tensor | None) -> int | None:
    """A spec's ``topk`` for these lists. The core refuses a wrong rank."""
    return None if indices is None else max(indices.shape[-1] if indices.ndim else 0, 1)


def _bind_pages(
    spec: Any,
    q: Tensor,
    cache: Tensor,
    scratch: Tensor,
    query_lens: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    **masks: Any,
) -> Any:
    seqs, width = _shape("block_table", block_table, 2)
    ratio = spec.compress_ratio if isinstance(spec, octavo.IndexerSpec) else 1
    plan = octavo.Plan(
        spec,
        num_blocks=len(cache),
        max_tokens=max(len(q), 1),
        max_seqs=max(seqs, 1),
        max_kv_len=(max(width, 1) * spec.block_size + 1) * ratio - 1,
        device=q.device,
    )
    return plan.bind(scratch, octavo.Batch(query_lens, kv_lens, block_table, **masks))


def _bind_states(
    spec: Any,
    x: Tensor,
    state: Tensor,
    scratch: Tensor,
    query_lens: Tensor,
    state_slots: Tensor,
    has_state: Tensor | None,
    save_slots: Tensor | None,
) -> Any:
    seqs = query_lens.numel()
    plan = octavo.Plan(
        spec,
        num_slots=len(state),
        max_tokens=max(len(x), 1),
        max_seqs=max(seqs, 1),
        device=x.device,
    )
    batch = octavo.Batch(
        query_lens, state_slots=state_slots, has_state=has_state, save_slots=save_slots
    )
    return plan.bind(scratch, batch)


@_op("scratch", "out", "lse")
def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    query_lens: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    scratch: Tensor,
    out: Tensor,
    lse: Tensor | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    ranges: Tensor | None = None,
    parents: Tensor | None = None,
    causal_seqs: Tensor | None = None,
    indices: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: list[int] | None = None,
    chunk: int | None = None,
    chunk_lookback: int = 0,
    clamp_ranges: bool = False,
    softcap: float | None = None,
    kv_format: str | None = None,
    index_block_size: int | None = None,
) -> None:
    """As ``octavo.attention``. ``causal_seqs``, ``[seqs]``, takes the place of ``causal``.

    ``window`` is a size, or ``(left, right)`` with -1 for no bound.
    """
    _, q_heads, head_dim = _shape("q", q, 3)
    _, block_size, kv_heads, _ = _shape("k_cache", k_cache, 4)
    spec = octavo.AttentionSpec(
        q_heads,
        kv_heads,
        head_dim,
        block_size,
        q.dtype,
        v_head_dim=_shape("out", out, 3)[2],
        kv_format=kv_format or ("fp8_e4m3" if k_cache.dtype == torch.float8_e4m3fn else None),
        window=_window(window),
        chunk=chunk,
        chunk_lookback=chunk_lookback,
        clamp_ranges=clamp_ranges,
        softcap=softcap,
        topk=_width(indices),
        index_block_size=index_block_size,
    )
    flags = causal if causal_seqs is None else causal_seqs
    masks = {"causal": flags, "ranges": ranges, "parents": parents}
    _bind_pages(spec, q, k_cache, scratch, query_lens, kv_lens, block_table, **masks).run(
        q,
        k_cache,
        v_cache,
        out=out,
        lse=lse,
        scale=scale,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        k_scale=k_scale,
        v_scale=v_scale,
        indices=indices,
    )


@_op()
def batch_slots(
    query_lens: Tensor, kv_lens: Tensor, block_table: Tensor, *, block_size: int, tokens: int
) -> Tensor:
    """The ``slots`` at which ``Binding.append`` would store a step, padded to ``tokens`` by -1.

    On a GPU it waits for nothing, so a token that would be refused gets -1 instead.
    """
    tokens = Check("batch_slots").integer("tokens", tokens, MAX_TOKENS)
    slots = block_table.new_empty(tokens, dtype=torch.int64)
    _batch_slots(
        query_lens.to(slots.device), kv_lens.to(slots.device), block_table, block_size, slots
    )
    return slots


def _fake_batch_slots(
    query_lens: Tensor, kv_lens: Tensor, block_table: Tensor, *, block_size: int, tokens: int
) -> Tensor:
    return block_table.new_empty(tokens, dtype=torch.int64)


torch.library.register_fake(batch_slots, _fake_batch_slots)


@_op("k_cache", "v_cache")
def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    *,
    kv_format: str | None = None,
) -> None:
    """As ``octavo.append_kv``."""
    octavo.append_kv(
        k, v, k_cache, v_cache, slots, k_scale=k_scale, v_scale=v_scale, kv_format=kv_format
    )


@_op()
def merge_states(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    """As ``octavo.merge_states``."""
    return octavo.merge_states(outs, lses)


def _fake_merge_states(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)


torch.library.register_fake(merge_states, _fake_merge_states)


@_op("scratch", "out", "lse")
def mla_attention(
    q: Tensor,
    kv_cache: Tensor,
    query_lens: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    scratch: Tensor,
    out: Tensor,
    lse: Tensor | None = None,
    indices: Tensor | None = None,
    sinks: Tensor | None = None,
    extra_kv_cache: Tensor | None = None,
    extra_block_table: Tensor | None = None,
    extra_indices: Tensor | None = None,
    *,
    scale: float,
    causal: bool = True,
    kv_format: str | None = None,
    window: int | None = None,
    compress_ratio: int | None = None,
) -> None:
    """As ``octavo.mla_attention``. ``v_dim`` is the last size of ``out``."""
    _, heads, head_dim = _shape("q", q, 3)
    spec = octavo.MlaSpec(
        heads,
        _shape("kv_cache", kv_cache, 3)[1],
        q.dtype,
        head_dim=head_dim,
        v_dim=_shape("out", out, 3)[2],
        kv_format=kv_format,
        topk=_width(indices),
        window=window,
        compress_ratio=compress_ratio,
        extra_topk=_width(extra_indices),
    )
    _bind_pages(spec, q, kv_cache, scratch, query_lens, kv_lens, block_table, causal=causal).run(
        q,
        kv_cache,
        scale=scale,
        indices=indices,
        sinks=sinks,
        extra_kv_cache=extra_kv_cache,
        extra_block_table=extra_block_table,
        extra_indices=extra_indices,
        out=out,
        lse=lse,
    )


@_op("kv_cache")
def append_mla(
    kv: Tensor, kv_cache: Tensor, slots: Tensor, *, v_dim: int = 512, kv_format: str | None = None
) -> None:
    """As ``octavo.append_mla``."""
    octavo.append_mla(kv, kv_cache, slots, v_dim=v_dim, kv_format=kv_format)


@_op("scratch", "out")
def indexer_topk(
    q: Tensor,
    weights: Tensor | None,
    k_cache: Tensor,
    query_lens: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    scratch: Tensor,
    out: Tensor,
    *,
    causal: bool = True,
    compress_ratio: int = 1,
    tail: bool = False,
    index_block_size: int | None = None,
    local_blocks: int = 0,
) -> None:
    """As ``octavo.indexer_topk``. ``topk`` is the last size of ``out``, less 1 with a ``tail``."""
    _, heads, head_dim = _shape("q", q, 3)
    spec = octavo.IndexerSpec(
        heads,
        head_dim,
        _shape("k_cache", k_cache, 3)[1],
        q.dtype,
        topk=_shape("out", out, 2 if index_block_size is None else 3)[-1] - tail,
        compress_ratio=compress_ratio,
        tail=tail,
        index_block_size=index_block_size,
        local_blocks=local_blocks,
    )
    _bind_pages(spec, q, k_cache, scratch, query_lens, kv_lens, block_table, causal=causal).run(
        q, weights, k_cache, out=out
    )


@_op("state", "scratch", "out")
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    query_lens: Tensor,
    state_slots: Tensor,
    scratch: Tensor,
    out: Tensor,
    has_state: Tensor | None = None,
    save_slots: Tensor | None = None,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
) -> None:
    """As ``octavo.gated_delta_rule``."""
    _, v_heads, k_dim, v_dim = _shape("state", state, 4)
    k_heads = _shape("q", q, 3)[1]
    spec = octavo.GatedDeltaSpec(k_heads, v_heads, k_dim, v_dim, q.dtype, normalize_qk=normalize_qk)
    _bind_states(spec, q, state, scratch, query_lens, state_slots, has_state, save_slots).run(
        q, k, v, g, beta, state, scale=scale, out=out
    )


@_op("state", "scratch", "out")
def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    query_lens: Tensor,
    state_slots: Tensor,
    scratch: Tensor,
    out: Tensor,
    D: Tensor | None = None,
    has_state: Tensor | None = None,
    save_slots: Tensor | None = None,
) -> None:
    """As ``octavo.mamba2_scan``."""
    _, heads, head_dim, state_dim = _shape("state", state, 4)
    spec = octavo.Mamba2Spec(heads, _shape("B", B, 3)[1], head_dim, state_dim, x.dtype)
    _bind_states(spec, x, state, scratch, query_lens, state_slots, has_state, save_slots).run(
        x, dt, A, B, C, state, D=D, out=out
    )


@_op("state", "scratch", "out")
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    query_lens: Tensor,
    state_slots: Tensor,
    scratch: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    has_state: Tensor | None = None,
    save_slots: Tensor | None = None,
    *,
    activation: str | None = None,
) -> None:
    """As ``octavo.causal_conv1d``."""
    _, history, channels = _shape("state", state, 3)
    spec = octavo.Conv1dSpec(channels, history + 1, x.dtype, activation=activation)
    _bind_states(spec, x, state, scratch, query_lens, state_slots, has_state, save_slots).run(
        x, weight, state, bias=bias, out=out
    )


@_op("out")
def linear(x: Tensor, weight: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
    """As ``octavo.linear``."""
    octavo.linear(x, weight, bias, out=out)
