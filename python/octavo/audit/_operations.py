"""Each operation's arguments for a case, and the right answer in float64."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from octavo.audit._cases import Case, Request

Array: TypeAlias = NDArray[Any]

PAGE, DIM, HEADS = 16, 64, 8
MLA_DIM, MLA_V_DIM, MLA_HEADS = 576, 512, 16


@dataclass(frozen=True)
class Part:
    """Where one request's results lie, and what they should be."""

    request: Request
    array: str  # "out", or an argument that is written in place.
    index: Any
    expected: Array


@dataclass
class Problem:
    arguments: dict[str, Array]  # In the order of Octavo's signature.
    summary: dict[str, object]
    memory: tuple[str, ...]  # The arguments that outlive the step.
    parts: list[Part]
    out_shape: tuple[int, ...] | None = None
    options: dict[str, Any] = field(default_factory=dict)


class _Data:
    """One request's random numbers."""

    def __init__(self, request: Request) -> None:
        self._rng = np.random.default_rng([request.seed, request.query_len, request.kv_len])
        self._factor = 1.0 if request.role == "live" else np.nan

    def normal(self, *shape: int) -> Array:
        return self._rng.standard_normal(shape, np.float32) * self._factor

    def stored(self, *shape: int) -> Array:
        """Exact in bfloat16 and float16, so that an adapter may convert memory there and back."""
        return self._rng.integers(-128, 129, shape, np.int16).astype(np.float32) / 64 * self._factor


def _integers(values: Any) -> Array:
    return np.array(values, np.int64)


def _rows(lens: list[int]) -> list[slice]:
    ends = np.cumsum(lens).tolist()
    return [slice(end - length, end) for end, length in zip(ends, lens, strict=True)]


def _padding(tokens: int, *shape: int) -> Array:
    return np.full((tokens, *shape), np.nan, np.float32)


def _pages(case: Case, spare: int) -> tuple[Array, int]:
    """A shuffled table and its number of pages. Unused entries are 0."""
    counts = _integers([-(-request.kv_len // PAGE) for request in case.requests])
    table = np.zeros((len(counts), max(counts.max(), 1)), np.int64)
    used = np.arange(table.shape[1]) < counts[:, None]
    table[used] = spare + np.random.default_rng(0).permutation(counts.sum())
    return table, int(counts.sum()) + 2 * spare


def _softmax_mean(q: Array, k: Array, v: Array, sees: Array) -> Array:
    """`sees` is [queries, keys]. A row that sees nothing gives 0."""
    queries, heads, dim = q.shape
    grouped = q.astype(np.float64).reshape(queries, k.shape[1], -1, dim).transpose(1, 2, 0, 3)
    weights = np.exp(grouped @ k.transpose(1, 2, 0)[:, None] * dim**-0.5) * sees
    weights /= np.maximum(weights.sum(-1, keepdims=True), np.finfo(float).tiny)
    means: Array = weights @ v.transpose(1, 0, 2)[:, None]
    return means.transpose(2, 0, 1, 3).reshape(queries, heads, -1)


def _attention(case: Case, *, mla: bool) -> Problem:
    heads, kv_heads = case.heads or (MLA_HEADS if mla else HEADS, HEADS)
    kv_heads, dim, v_dim = (1, MLA_DIM, MLA_V_DIM) if mla else (kv_heads, DIM, DIM)
    query_lens = [0 if r.role == "padding" else r.query_len for r in case.requests]
    kv_lens = [request.kv_len for request in case.requests]
    table, pages = _pages(case, spare=1)
    q = _padding(sum(query_lens) + case.pad_tokens, heads, dim)
    caches = np.full((1 if mla else 2, pages, PAGE, kv_heads, dim), case.stale, np.float32)
    indices = np.full((len(q), 8), -1)
    parts = []
    for request, rows, row in zip(case.requests, _rows(query_lens), table, strict=True):
        data, keys = _Data(request), np.arange(request.kv_len)
        kv = data.stored(len(caches), request.kv_len, kv_heads, dim)
        caches[:, row[keys // PAGE], keys % PAGE] = kv
        if request.role == "padding":
            continue
        q[rows] = data.normal(request.query_len, heads, dim)
        positions = np.arange(request.kv_len - request.query_len, request.kv_len)[:, None]
        sees = keys <= positions
        if case.window:
            sees &= keys > positions - case.window
        if case.frees_pages:
            row[: sees[0].argmax() // PAGE] = pages - 1
            caches[:, -1] = np.nan
        if case.feature == "indices":
            chosen = positions - [9, 0, 2]
            indices[rows, [1, 2, 5]] = np.maximum(chosen, -1)
            sees = (keys == chosen[..., None]).any(1)
        if request.role == "live":
            expected = _softmax_mean(q[rows], kv[0], kv[-1, ..., :v_dim], sees)
            parts.append(Part(request, "out", rows, expected))

    memory = (
        {"kv_cache": caches[0, :, :, 0]} if mla else {"k_cache": caches[0], "v_cache": caches[1]}
    )
    lens = {"query_lens": query_lens, "kv_lens": kv_lens}
    problem = Problem(
        {"q": q, **memory, **{k: _integers(v) for k, v in lens.items()}, "block_table": table},
        {**lens, "tokens": len(q), "heads": heads} | ({} if mla else {"kv_heads": kv_heads}),
        tuple(memory),
        parts,
        (len(q), heads, v_dim),
        {"scale": dim**-0.5, "causal": True} | ({"v_dim": v_dim} if mla else {}),
    )
    if case.feature == "window":
        problem.options["window"] = problem.summary["window"] = case.window
        if case.frees_pages:
            problem.summary["pages_behind_window"] = "nan"
    elif case.feature == "indices":
        problem.options["indices"], problem.summary["indices"] = indices, indices.tolist()
    return problem


def _append_kv(case: Case) -> Problem:
    heads = case.heads[1] if case.heads else HEADS
    lens = [request.query_len for request in case.requests]
    # With no spare page, the first and the last slot can be live.
    table, pages = _pages(case, spare=0)
    caches = np.full((2, pages, PAGE, heads, DIM), case.stale, np.float32)
    k, v = _padding(2, sum(lens) + case.pad_tokens, heads, DIM)
    slots = np.full(len(k), -1)
    parts: list[Part] = []
    for request, rows, row in zip(case.requests, _rows(lens), table, strict=True):
        if request.role == "padding":
            continue
        k[rows], v[rows] = _Data(request).normal(2, request.query_len, heads, DIM)
        positions = np.arange(request.kv_len - request.query_len, request.kv_len)
        index = row[positions // PAGE], positions % PAGE
        slots[rows] = index[0] * PAGE + index[1]
        parts += Part(request, "k_cache", index, k[rows]), Part(request, "v_cache", index, v[rows])
    arguments = {"k": k, "v": v, "k_cache": caches[0], "v_cache": caches[1], "slots": slots}
    summary = {"slots": slots.tolist(), "pages": pages, "kv_heads": heads}
    return Problem(arguments, summary, ("k_cache", "v_cache"), parts)


def _gated_delta_rule(case: Case) -> Problem:
    heads, k_heads = case.heads or (HEADS, HEADS)
    lens = [request.query_len for request in case.requests]
    tokens, seqs = sum(lens) + case.pad_tokens, len(lens)
    (q, k), v = _padding(2, tokens, k_heads, DIM), _padding(tokens, heads, DIM)
    g, beta = _padding(2, tokens, heads)
    # Each sequence has a slot to start from and one to save in. The first and last are unused.
    state = np.full((2 * seqs + 2, heads, DIM, DIM), case.stale, np.float32)
    slots, save_slots = np.arange(seqs, 0, -1), np.full(tokens, -1)
    parts = []
    for seq, (request, rows) in enumerate(zip(case.requests, _rows(lens), strict=True)):
        if request.role == "padding":
            slots[seq] = -1 if request.query_len else slots[seq]
            continue
        data, length = _Data(request), request.query_len
        # Of unit length, so that normalizing them changes nothing.
        unit = data.normal(2, length, k_heads, DIM)
        q[rows], k[rows] = unit / np.linalg.norm(unit, axis=-1, keepdims=True)
        v[rows] = data.normal(length, heads, DIM)
        g[rows], beta[rows] = 1 / (1 + np.exp(data.normal(2, length, heads)))
        g[rows] *= -0.3
        current = np.zeros((heads, DIM, DIM))
        if case.feature != "has_state":
            state[slots[seq]] = current = data.stored(heads, DIM, DIM)
        out = []
        for t in range(rows.start, rows.stop):
            query, key = (np.repeat(x[t], heads // k_heads, axis=0)[:, None] for x in (q, k))
            current = current * np.exp(g[t].astype(np.float64))[:, None, None]
            current += key.mT * (beta[t, :, None, None] * (v[t, :, None] - key @ current))
            out.append((query @ current)[:, 0] * DIM**-0.5)
        end = slots[seq]
        if case.feature == "save_slots":
            save_slots[rows.stop - 1] = end = end + seqs
        parts.append(Part(request, "out", rows, np.array(out)))
        parts.append(Part(request, "state", slice(end, end + 1), current[None]))

    problem = Problem(
        {"q": q, "k": k, "v": v, "g": g, "beta": beta, "state": state}
        | {"query_lens": _integers(lens), "state_slots": slots},
        {"query_lens": lens, "state_slots": slots.tolist(), "tokens": tokens}
        | {"v_heads": heads, "k_heads": k_heads},
        ("state",),
        parts,
        v.shape,
        {"scale": DIM**-0.5},
    )
    if case.feature:
        value = np.zeros(seqs, bool) if case.feature == "has_state" else save_slots
        problem.options[case.feature], problem.summary[case.feature] = value, value.tolist()
    return problem


OPERATIONS: dict[str, Callable[[Case], Problem]] = {
    "attention": partial(_attention, mla=False),
    "append_kv": _append_kv,
    "mla_attention": partial(_attention, mla=True),
    "gated_delta_rule": _gated_delta_rule,
}


def problem_for(operation: str, case: Case) -> Problem:
    problem = OPERATIONS[operation](case)
    if case.stale != Case.stale:
        problem.summary["unused_memory"] = str(case.stale)
    return problem
