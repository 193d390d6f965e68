"""Octavo's side. It appends and then attends, since OpenVINO cannot do the second alone."""

import itertools
import math
from typing import Any

import torch

import octavo
from octavo._bench.contenders import BLOCK_SIZE, Call, bind
from octavo._bench.formats import layers_of
from octavo._bench.pool import Pool
from octavo._bench.probes import Footprint
from problems import HEAD_DIM, HEADS, Judge, Problem


def _spec(problem: Problem) -> Any:
    kv_format = None if problem.cache == "bfloat16" else problem.cache
    sizes = HEADS, problem.kv_heads, HEAD_DIM, BLOCK_SIZE
    return octavo.AttentionSpec(*sizes, "bfloat16", kv_format=kv_format)


def prepare(problem: Problem, pool: Pool) -> tuple[Call, float]:
    """The call, and its error."""
    spec, table, inputs = _spec(problem), problem.table(BLOCK_SIZE), problem.inputs()
    q, k, v = (torch.from_numpy(x).bfloat16() for x in inputs)
    blocks = int(table.max()) + 1

    def bound(rows: Any, queries: int) -> Any:
        limits = {"max_tokens": len(rows) * queries, "max_seqs": len(rows)}
        plan = octavo.Plan(spec, num_blocks=blocks, max_kv_len=problem.context, **limits)
        batch = octavo.Batch([queries] * len(rows), [problem.context] * len(rows), rows)
        return bind(plan, batch, pool.device)

    first, *others = layers = layers_of(spec, blocks, pool)
    for seq in range(problem.batch):
        bound(table[seq : seq + 1], problem.context).append(k, v, *first)
    for layer in others:
        for cache, filled in zip(layer, first, strict=True):
            cache.copy_(filled)

    binding, cycle, q = bound(table, problem.queries), itertools.cycle(layers), q.flatten(0, 1)
    new = [x[-problem.queries :].repeat(problem.batch, 1, 1) for x in (k, v)]
    out = torch.empty_like(q)

    def call() -> None:
        caches = next(cycle)
        binding.append(*new, *caches)
        binding.run(q, *caches, out=out)

    call()
    return call, Judge(problem, *inputs).check(out.float().numpy())


def footprint(problem: Problem) -> Footprint:
    """A layer is all pages of K and then all of V, which may be smaller."""
    spec, item_bytes = _spec(problem), 2 if problem.cache == "bfloat16" else 1
    pages = torch.tensor(list(dict.fromkeys(problem.table(BLOCK_SIZE).flatten().tolist())))
    rows, row_sizes = problem.kv_heads * BLOCK_SIZE, (spec.row_size, spec.v_row_size)
    piece = math.gcd(*row_sizes)
    in_k, in_v = (size // piece for size in row_sizes)
    k = pages[:, None] * in_k + torch.arange(in_k)
    v = pages[:, None] * in_v + torch.arange(in_v) + k.numel()
    both, piece_bytes = torch.cat([k, v], 1), rows * piece * item_bytes
    return Footprint(both.numel() * piece_bytes, piece_bytes, [both])
