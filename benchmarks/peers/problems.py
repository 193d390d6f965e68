"""The steps that are raced, their inputs and their right answers. Both environments import this."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

HEADS, HEAD_DIM = 32, 128
SCALE = HEAD_DIM**-0.5
# Each call takes the next of as many layers as fill this, so it reads from DRAM.
POOL_BYTES = 512 << 20
# The relative error that is allowed: about twice what rounding to each cache costs.
MOST_ERROR = {"bfloat16": 0.01, "int8": 0.02, "k8v4": 0.2}


@dataclass(frozen=True)
class Problem:
    """A causal step of equal sequences. `context` and `shared` fill whole pages of any peer."""

    batch: int
    queries: int
    context: int
    kv_heads: int = 8
    shared: int = 0  # The first keys of every sequence, which lie in the same pages.
    cache: str = "bfloat16"

    def inputs(self) -> tuple[Array, Array, Array]:
        """q is [batch, queries, heads, dim], and k and v [context, kv_heads, dim].

        Every sequence has the same k and v. All are float32 that bfloat16 holds exactly.
        """
        rows = (self.context, self.kv_heads, HEAD_DIM)
        q = _noise(0, (self.batch, self.queries, HEADS, HEAD_DIM))
        return q, _noise(1, rows), _noise(2, rows)

    def table(self, page_size: int) -> Array:
        """Each sequence's pages, shuffled."""
        shared, own = self.shared // page_size, (self.context - self.shared) // page_size
        pages = np.random.default_rng(3).permutation(shared + self.batch * own).astype(np.int32)
        return np.hstack(
            [np.tile(pages[:shared], (self.batch, 1)), pages[shared:].reshape(-1, own)]
        )


def _noise(seed: int, shape: tuple[int, ...]) -> Array:
    """It repeats, since drawing is slow. Its period is a prime, so no two rows are alike."""
    values = np.random.default_rng(seed).standard_normal(1_000_003, np.float32)
    return np.resize((values.view(np.uint32) & 0xFFFF0000).view(np.float32), shape)


class Judge:
    """Holds the float64 answers of the last sequence's first, middle and last query."""

    def __init__(self, problem: Problem, q: Array, k: Array, v: Array) -> None:
        self._problem = problem
        self._queries = sorted({0, problem.queries // 2, problem.queries - 1})
        keys, values = (x.transpose(1, 0, 2).astype(np.float64) for x in (k, v))
        answers = []
        for query in self._queries:
            seen = problem.context - problem.queries + query + 1
            rows = q[-1, query].reshape(problem.kv_heads, -1, HEAD_DIM)
            weights = np.exp(rows @ keys[:, :seen].mT * SCALE)
            answers.append(weights @ values[:, :seen] / weights.sum(2, keepdims=True))
        self._answers = np.reshape(answers, (-1, HEADS, HEAD_DIM))

    def check(self, out: Array) -> float:
        """Returns the relative error, or raises if it is too large for the time to count."""
        rows = out.reshape(self._problem.batch, -1, HEADS, HEAD_DIM)[-1, self._queries]
        norms = (np.linalg.norm(x, axis=(1, 2)) for x in (rows - self._answers, self._answers))
        error = float(np.divide(*norms).max())
        if not error <= MOST_ERROR[self._problem.cache]:
            raise ValueError(f"its result is off by {error:.1e}")
        return error


_DECODE, _VERIFY, _PREFILL = Problem(1, 1, 8192), Problem(1, 5, 8192), Problem(1, 2048, 2048)

PROBLEMS = {
    "decode b1 8192": _DECODE,
    "decode b1 27008": replace(_DECODE, context=27008),
    "decode b8 8192": replace(_DECODE, batch=8),
    "decode 8192, group 1": replace(_DECODE, kv_heads=HEADS),
    "verify 8192": _VERIFY,
    "prefill 2048": _PREFILL,
    "256 over 8192": replace(_DECODE, queries=256),
    "decode b16 shared 8192": Problem(16, 1, 8192 + 128, shared=8192),
    **{
        f"{name}, {cache}": replace(problem, cache=cache)
        for cache in ("int8", "k8v4")
        for name, problem in (
            ("decode b1 8192", _DECODE),
            ("verify 8192", _VERIFY),
            ("prefill 2048", _PREFILL),
        )
    },
}
