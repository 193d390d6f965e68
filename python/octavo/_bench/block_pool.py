"""The contender for `BlockPool`: requests that pass through a full prefix cache."""

import itertools

import numpy as np

import octavo
from octavo._bench.contenders import Call, WrongResultError
from octavo._bench.pool import Pool
from octavo._bench.shapes import PoolShape

_BLOCK_SIZE = 16


def octavo_pool(shape: PoolShape, _: Pool) -> Call:
    """Each call evicts and caches a request's blocks, and then hits an older request's."""
    layout = octavo.CacheLayout(shape.blocks, _BLOCK_SIZE)
    pool = octavo.BlockPool(layout, prefix_cache=True)
    tokens = np.arange(shape.request_blocks * _BLOCK_SIZE)
    capacity = shape.blocks // shape.request_blocks
    numbers = itertools.count()

    def serve(number: int) -> int:
        prompt = tokens + number
        hit = pool.admit(0, prompt)
        pool.reserve(0, len(prompt) - hit)
        pool.table([0])
        pool.commit(0, prompt[hit:])
        pool.free(0)
        return hit

    def call() -> tuple[int, int]:
        number = next(numbers)
        return serve(number), serve(number - capacity // 4)

    for _request in range(capacity):
        hits = call()
    if hits != (0, len(tokens) - _BLOCK_SIZE):
        raise WrongResultError(f"the prefix cache's hits are {hits} on {shape}")
    return call
