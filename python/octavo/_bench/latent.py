"""The contenders for MLA. Torch gets the keys without pages."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import octavo
from octavo._bench.contenders import (
    BLOCK_SIZE,
    DTYPES,
    LISTS,
    Call,
    Offer,
    bind_decode,
    check_close,
    paged_rows,
    seeded,
    shuffled_pages,
)
from octavo._bench.pool import Pool
from octavo._bench.probes import Footprint
from octavo._bench.shapes import MlaShape

SCALE = 192**-0.5


def _layers(shape: MlaShape, pool: Pool) -> list[torch.Tensor]:
    return pool.arrays(shape.batch * shape.context // BLOCK_SIZE, BLOCK_SIZE, shape.head_dim)


def query(shape: MlaShape) -> torch.Tensor:
    return torch.randn(shape.batch, shape.heads, shape.head_dim, generator=seeded(1)).bfloat16()


def lists(shape: MlaShape, pool: Pool | None = None) -> list[Any]:
    """Lists of keys in ascending order, as the indexer gives them. All sequences use the same."""
    if shape.topk is None:
        return [None]
    shuffled = (torch.randperm(shape.context, generator=seeded(i)) for i in range(LISTS))
    chosen = (keys[: shape.topk].sort().values.int() for keys in shuffled)
    return [keys.repeat(shape.batch, 1).to(pool.device if pool else "cpu") for keys in chosen]


def slots(shape: MlaShape, keys: torch.Tensor) -> torch.Tensor:
    """The rows that a list names in a cache whose sequences lie one after another."""
    return keys + torch.arange(shape.batch).to(keys)[:, None] * shape.context


def check_mla(
    name: str, shape: MlaShape, out: torch.Tensor, cache: torch.Tensor, indices: Any
) -> None:
    """Compare the last sequence, whose pages `cache` has in order."""
    keys = cache.flatten(0, 1)[slice(None) if indices is None else indices[-1]].double()
    weights = (query(shape)[-1].to(keys) @ keys.T * SCALE).softmax(-1)
    check_close(name, shape, out[-1, ..., : shape.v_dim], weights @ keys[:, : shape.v_dim])


def octavo_mla(shape: MlaShape, pool: Pool) -> Call:
    spec = octavo.MlaSpec(shape.heads, BLOCK_SIZE, "bfloat16", topk=shape.topk)
    binding, pages = bind_decode(spec, shape.batch, shape.context, shape.context, pool.device)
    q, layers, choices = query(shape).to(pool.device), _layers(shape, pool), lists(shape, pool)
    out = binding.run(q, layers[0], scale=SCALE, indices=choices[0])
    check_mla("octavo", shape, out, layers[0][pages[-1]], choices[0])
    layer, indices = itertools.cycle(layers), itertools.cycle(choices)
    return lambda: binding.run(q, next(layer), scale=SCALE, indices=next(indices), out=out)


def footprint(shape: MlaShape) -> Footprint:
    """Whole pages, or the listed rows."""
    pages = shuffled_pages(shape.batch * shape.context // BLOCK_SIZE)
    row_bytes = shape.head_dim * 2
    layer_bytes = len(pages) * BLOCK_SIZE * row_bytes
    if shape.topk is None:
        return Footprint(layer_bytes, BLOCK_SIZE * row_bytes, [pages])
    rows = [paged_rows(pages, slots(shape, keys)) for keys in lists(shape)]
    return Footprint(layer_bytes, row_bytes, rows)


def torch_mla(shape: MlaShape, pool: Pool) -> dict[str, Call]:
    """SDPA with the heads as its queries. Its fused kernel needs values as wide as the keys."""
    layers, choices = _layers(shape, pool), lists(shape, pool)
    gathered = torch.empty(shape.keys, shape.head_dim, dtype=torch.bfloat16)

    def attend(q: torch.Tensor, width: int, cache: torch.Tensor, indices: Any) -> torch.Tensor:
        keys = cache.flatten(0, 1)
        if indices is not None:
            keys = torch.index_select(keys, 0, indices[0], out=gathered)
        keys = keys.to(q.dtype)[None, None]
        return scaled_dot_product_attention(q, keys, keys[..., :width], scale=SCALE)

    calls: dict[str, Call] = {}
    layer, indices = itertools.cycle(layers), itertools.cycle(choices)
    for width, (suffix, dtype) in itertools.product((shape.head_dim, shape.v_dim), DTYPES.items()):
        name, call = (
            f"folded, V of {width}{suffix}",
            partial(attend, query(shape)[None].to(dtype), width),
        )
        check_mla(f"torch ({name})", shape, call(layers[0], choices[0]), layers[0], choices[0])
        calls[name] = partial(lambda call: call(next(layer), next(indices)), call)
    return calls


def torch_mla_on_gpu(shape: MlaShape, pool: Pool) -> Iterator[Offer]:
    """SDPA with the heads as its queries, or two products. A sparse step first gathers its keys."""
    layers, choices = pool.arrays(shape.batch, shape.context, shape.head_dim), lists(shape, pool)
    rows = [keys if keys is None else slots(shape, keys).flatten() for keys in choices]
    q = query(shape).to(pool.device)

    def fused(width: int, keys: torch.Tensor) -> torch.Tensor:
        k = keys[:, None]
        return scaled_dot_product_attention(q[:, None], k, k[..., :width], scale=SCALE)[:, 0]

    def products(keys: torch.Tensor) -> torch.Tensor:
        return (q @ keys.mT).mul_(SCALE).softmax(-1) @ keys[..., : shape.v_dim]

    def prepare(name: str, attend: Callable[[torch.Tensor], torch.Tensor]) -> Call:
        layer, chosen = itertools.cycle(layers), itertools.cycle(rows)

        def call() -> torch.Tensor:
            keys, index = next(layer), next(chosen)
            if index is not None:
                keys = keys.flatten(0, 1).index_select(0, index).unflatten(0, (shape.batch, -1))
            return attend(keys)

        check_mla(f"torch ({name})", shape, call(), layers[0][-1:], choices[0])
        return call

    for width in (shape.head_dim, shape.v_dim):
        name = f"folded, V of {width}"
        yield name, partial(prepare, name, partial(fused, width))
    yield "two products", partial(prepare, "two products", products)
