"""The contenders for the indexers. Torch gets the keys without pages."""

import itertools
from collections.abc import Callable
from functools import partial

import torch

import octavo
from octavo._bench.contenders import (
    BLOCK_SIZE,
    DTYPES,
    Call,
    WrongResultError,
    bind_decode,
    check_close,
    seeded,
    shuffled_pages,
)
from octavo._bench.pool import Pool
from octavo._bench.probes import Footprint
from octavo._bench.shapes import IndexerShape

_SLICE_KEYS = 4096


def _inputs(shape: IndexerShape) -> tuple[torch.Tensor, torch.Tensor]:
    """One token's q and weights."""
    q = torch.randn(1, shape.heads, shape.head_dim, generator=seeded(1)).bfloat16()
    weights = torch.randn(1, shape.heads, generator=seeded(3))
    return q, weights if shape.weighted else torch.ones_like(weights)


def _layers(shape: IndexerShape, pool: Pool) -> list[torch.Tensor]:
    return pool.arrays(shape.keys // BLOCK_SIZE, BLOCK_SIZE, shape.head_dim)


def _scores(
    shape: IndexerShape, keys_first: bool, q: torch.Tensor, weights: torch.Tensor, k: torch.Tensor
) -> torch.Tensor:
    """[1, keys], or [heads, blocks]."""
    k = k.to(q.dtype)
    products = (k @ q.T).T if keys_first else q @ k.T
    if shape.block:
        return products.view(len(q), -1, shape.block).amax(2)
    return (products.relu_().T @ weights)[None]


def _check(name: str, shape: IndexerShape, chosen: torch.Tensor, cache: torch.Tensor) -> None:
    q, weights = (x[0].double() for x in _inputs(shape))
    scores = _scores(shape, False, q, weights, cache.flatten(0, 1))
    chosen = chosen.reshape(len(scores), -1).sort().values.long()
    if not chosen.diff().all():
        raise WrongResultError(f"{name} repeats an entry on {shape}")
    if shape.block:
        if (chosen[:, -1] != scores.shape[1] - 1).any():
            raise WrongResultError(f"{name} leaves out the local block on {shape}")
        chosen, scores = chosen[:, :-1], scores[:, :-1]
    best = scores.sort().values[:, -chosen.shape[1] :]
    check_close(name, shape, scores.gather(1, chosen).sort().values, best)


def octavo_indexer(shape: IndexerShape, pool: Pool) -> Call:
    spec = octavo.IndexerSpec(
        shape.heads,
        shape.head_dim,
        BLOCK_SIZE,
        "bfloat16",
        topk=shape.topk,
        compress_ratio=shape.compress_ratio,
        tail=shape.tail,
        index_block_size=shape.block,
        local_blocks=1 if shape.block else 0,
    )
    binding, table = bind_decode(spec, 1, shape.context, shape.keys, pool.device)
    (q, weights), layers = _inputs(shape), _layers(shape, pool)
    run = partial(binding.run, q, weights if shape.weighted else None)
    out = run(layers[0])
    _check("octavo", shape, out[0, ..., : shape.topk], layers[0][table[0]])
    layer = itertools.cycle(layers)
    return lambda: run(next(layer), out=out)


def footprint(shape: IndexerShape) -> Footprint:
    pages = shuffled_pages(shape.keys // BLOCK_SIZE)
    return Footprint(shape.bytes, shape.bytes // len(pages), [pages])


def torch_indexer(shape: IndexerShape, pool: Pool) -> dict[str, Call]:
    """A matmul and an unsorted `topk`, on all keys at once or on slices that stay in cache."""
    layers = _layers(shape, pool)

    def chooser(
        dtype: torch.dtype, step: int, keys_first: bool
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        q, weights = (x[0].to(dtype) for x in _inputs(shape))
        score = partial(_scores, shape, keys_first, q, weights)

        def choose(cache: torch.Tensor) -> torch.Tensor:
            scores = torch.cat([score(k) for k in cache.flatten(0, 1).split(step)], 1)
            if shape.block:
                scores[:, -1] = torch.inf
            return scores.topk(shape.topk, sorted=False).indices

        return choose

    calls: dict[str, Call] = {}
    layer = itertools.cycle(layers)
    ways = itertools.product((shape.keys, _SLICE_KEYS), (True, False), DTYPES.items())
    for step, keys_first, (suffix, dtype) in ways:
        name = f"{'K Q' if keys_first else 'Q K'}, {step} keys at a time{suffix}"
        choose = chooser(dtype, step, keys_first)
        _check(f"torch ({name})", shape, choose(layers[0]), layers[0])
        calls[name] = partial(lambda choose: choose(next(layer)), choose)
    return calls
