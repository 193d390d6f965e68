"""AMD PACE's attention over its slab pool, which its server uses. It has no integer cache."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pace
import torch

from problems import HEAD_DIM, POOL_BYTES, SCALE, Array, Problem

VERSION = pace.__version__

_PAGE_SIZES = (32, 64, 128)

Call = Callable[[], Any]


def _layer(problem: Problem, k: torch.Tensor, v: torch.Tensor, page_size: int) -> Any:
    """The pool hands out its own pages, so they are not shuffled."""
    pages = int(problem.table(page_size).max()) + 1 + 2 * problem.batch
    pool = torch.classes.pace.SlabPool(pages, problem.kv_heads, HEAD_DIM, page_size)
    for seq in range(problem.batch):
        pool.create_sequence(seq, problem.context)
        cached = problem.shared if seq else 0
        if cached:
            pool.assign_prefix_blocks(seq, pool.get_block_indices(0)[: cached // page_size], cached)
        pool.cache_update([seq], k[None, cached:], v[None, cached:], [])
    return pool


def _prepare(problem: Problem, inputs: tuple[Array, ...], page_size: int) -> tuple[Call, Array]:
    q, k, v = (torch.from_numpy(x).bfloat16() for x in inputs)
    layer_bytes = (int(problem.table(1).max()) + 1) * (k[0].nbytes + v[0].nbytes)
    count = max(POOL_BYTES // layer_bytes, 1)
    layers = itertools.cycle([_layer(problem, k, v, page_size) for _ in range(count)])
    seqs, no_sinks = list(range(problem.batch)), torch.empty(0)

    def call() -> Any:
        return next(layers).attention(seqs, q, [], [], SCALE, 0, no_sinks, 0)

    return call, call().float().numpy()


def ways(
    problem: Problem, inputs: tuple[Array, ...], threads: int
) -> Iterator[tuple[str, Callable[[], tuple[Call, Array]]]]:
    torch.set_num_threads(threads)
    if problem.cache == "bfloat16":
        for page_size in _PAGE_SIZES:
            yield f"pages of {page_size}", partial(_prepare, problem, inputs, page_size)
