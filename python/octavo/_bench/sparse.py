"""The contenders for sparse GQA and for DeepSeek V4's attention.

Torch gets caches without pages, gathers the listed keys into buffers that it reuses, and has the
rows to gather ready made.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import octavo
from octavo._bench.contenders import (
    BLOCK_SIZE,
    DTYPES,
    LISTS,
    Call,
    bind_decode,
    check_close,
    paged_rows,
    seeded,
    shuffled_pages,
)
from octavo._bench.pool import Pool
from octavo._bench.probes import Footprint
from octavo._bench.shapes import ExtraKeysShape, SparseShape


def _query(heads: int, head_dim: int) -> Tensor:
    return torch.randn(1, heads, head_dim, generator=seeded(1)).bfloat16()


def _lists(count: int, topk: int, end: int) -> list[Tensor]:
    """Each is [count, topk] of entries below `end`, ascending as the indexer gives them."""
    noise = (torch.rand(count, end, generator=seeded(i)) for i in range(LISTS))
    return [x.topk(topk).indices.sort().values.int() for x in noise]


def _cycling(call: Callable[[Any, Any], Tensor], layers: Any, lists: Any) -> Call:
    return lambda: call(next(layers), next(lists))


def _gqa_lists(shape: SparseShape) -> list[Tensor]:
    return _lists(shape.kv_heads if shape.per_head else 1, shape.topk, shape.context // shape.span)


def _check_gqa(name: str, shape: SparseShape, out: Tensor, layer: Any, entries: Tensor) -> None:
    """`layer` has K and V as [kv_heads, context, head_dim]."""
    positions = (entries[..., None] * shape.span + torch.arange(shape.span)).flatten(1)
    k, v = (x[torch.arange(shape.kv_heads)[:, None], positions].double() for x in layer)
    q = _query(shape.q_heads, shape.head_dim).double().view(shape.kv_heads, -1, shape.head_dim)
    expected = (q @ k.mT * shape.head_dim**-0.5).softmax(-1) @ v
    check_close(name, shape, out.reshape(expected.shape), expected)


def octavo_sparse(shape: SparseShape, pool: Pool) -> Call:
    sizes = shape.q_heads, shape.kv_heads, shape.head_dim, BLOCK_SIZE
    spec = octavo.AttentionSpec(*sizes, "bfloat16", topk=shape.topk, index_block_size=shape.block)
    binding, table = bind_decode(spec, 1, shape.context, shape.context, pool.device)
    pages = pool.layers(table.shape[1], shape.kv_heads, BLOCK_SIZE, shape.head_dim)
    layers = [(k.transpose(1, 2), v.transpose(1, 2)) for k, v in pages]
    q, lists = _query(shape.q_heads, shape.head_dim), _gqa_lists(shape)
    indices = [entries[None] if shape.per_head else entries for entries in lists]
    out = binding.run(q, *layers[0], indices=indices[0])
    in_order = [cache[table[0]].flatten(0, 1).transpose(0, 1) for cache in layers[0]]
    _check_gqa("octavo", shape, out, in_order, lists[0])
    return _cycling(
        lambda layer, own: binding.run(q, *layer, indices=own, out=out),
        itertools.cycle(layers),
        itertools.cycle(indices),
    )


def sparse_footprint(shape: SparseShape) -> Footprint:
    """A piece is one head's rows of K or V that an entry has in one page."""
    pages, run = shuffled_pages(shape.context // BLOCK_SIZE), min(shape.span, BLOCK_SIZE)
    per_page, heads = BLOCK_SIZE // run, torch.arange(shape.kv_heads)
    in_k = len(pages) * shape.kv_heads * per_page

    def pieces(entries: Tensor) -> Tensor:
        starts = (entries[..., None] * shape.span + torch.arange(0, shape.span, run)).flatten(1).T
        tiles = pages[starts // BLOCK_SIZE] * shape.kv_heads + heads
        k = tiles * per_page + starts % BLOCK_SIZE // run
        return torch.stack([k, k + in_k], 2)

    piece_bytes = run * shape.head_dim * 2
    return Footprint(2 * in_k * piece_bytes, piece_bytes, [pieces(x) for x in _gqa_lists(shape)])


def torch_sparse(shape: SparseShape, pool: Pool) -> dict[str, Call]:
    """SDPA or two products, with a group's heads as the queries. It gathers whole blocks."""
    layers, lists = pool.layers(shape.kv_heads, shape.context, shape.head_dim), _gqa_lists(shape)
    first_rows = torch.arange(shape.kv_heads)[:, None] * (shape.context // shape.span)
    rows = [(entries + first_rows).flatten() for entries in lists]
    width = shape.span * shape.head_dim
    buffers = torch.empty(2, len(rows[0]), width, dtype=torch.bfloat16).unbind()

    def products(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q @ k.mT).mul_(shape.head_dim**-0.5).softmax(-1) @ v

    def attend(way: Callable[..., Tensor], q: Tensor, layer: Any, own: Tensor) -> Tensor:
        gathered = (
            torch.index_select(cache.view(-1, width), 0, own, out=buffer)
            for cache, buffer in zip(layer, buffers, strict=True)
        )
        return way(q, *(x.view(1, shape.kv_heads, -1, q.shape[3]).to(q.dtype) for x in gathered))

    calls: dict[str, Call] = {}
    q = _query(shape.q_heads, shape.head_dim).view(1, shape.kv_heads, -1, shape.head_dim)
    cycles = itertools.cycle(layers), itertools.cycle(rows)
    ways: dict[str, Any] = {"folded": scaled_dot_product_attention, "two products": products}
    for (label, way), (suffix, dtype) in itertools.product(ways.items(), DTYPES.items()):
        call = partial(attend, way, q.to(dtype))
        _check_gqa(f"torch ({label}{suffix})", shape, call(layers[0], rows[0]), layers[0], lists[0])
        calls[label + suffix] = _cycling(call, *cycles)
    return calls


def _sinks(shape: ExtraKeysShape) -> Tensor:
    """Heavy enough that a contender which left them out would fail its check."""
    return (5 + torch.randn(shape.heads, generator=seeded(3))).bfloat16().float()


def _extra_layers(shape: ExtraKeysShape, pool: Pool) -> list[tuple[Tensor, Tensor]]:
    """Each has the window's keys and the compressed keys, as [keys, head_dim]."""
    layers = pool.arrays(shape.window + shape.compressed, shape.head_dim)
    return [(x[: shape.window], x[shape.window :]) for x in layers]


def _extra_lists(shape: ExtraKeysShape) -> list[Any]:
    return [None] if shape.topk is None else _lists(1, shape.topk, shape.compressed)


def _check_extra(name: str, shape: ExtraKeysShape, out: Tensor, layer: Any, entries: Any) -> None:
    window, compressed = layer
    keys = torch.cat([window, compressed if entries is None else compressed[entries[0]]]).double()
    scores = _query(shape.heads, shape.head_dim)[0].double() @ keys.T * shape.head_dim**-0.5
    weights = torch.cat([scores, _sinks(shape)[:, None]], 1).softmax(1)[:, :-1]
    check_close(name, shape, out.reshape(shape.heads, -1), weights @ keys)


def octavo_extra_keys(shape: ExtraKeysShape, pool: Pool) -> Call:
    spec = octavo.MlaSpec(
        shape.heads,
        BLOCK_SIZE,
        "bfloat16",
        head_dim=shape.head_dim,
        v_dim=shape.head_dim,
        window=shape.window,
        compress_ratio=shape.compress_ratio,
        extra_topk=shape.topk,
    )
    binding, _ = bind_decode(spec, 1, shape.context, shape.window, pool.device)
    table = shuffled_pages(shape.compressed // BLOCK_SIZE)[None]
    rows, lists = _extra_layers(shape, pool), _extra_lists(shape)
    layers = [[x.view(-1, BLOCK_SIZE, shape.head_dim) for x in layer] for layer in rows]
    q = _query(shape.heads, shape.head_dim)
    out, sinks, scale = torch.empty_like(q), _sinks(shape), shape.head_dim**-0.5

    def run(layer: Any, entries: Any) -> Any:
        extra = {"extra_kv_cache": layer[1], "extra_block_table": table, "extra_indices": entries}
        return binding.run(q, layer[0], scale=scale, sinks=sinks, out=out, **extra)

    in_order = rows[0][0], layers[0][1][table[0]].flatten(0, 1)
    _check_extra("octavo", shape, run(layers[0], lists[0]), in_order, lists[0])
    return _cycling(run, itertools.cycle(layers), itertools.cycle(lists))


def extra_keys_footprint(shape: ExtraKeysShape) -> Footprint:
    """The window's rows, and all or the listed compressed rows."""
    pages, every = shuffled_pages(shape.compressed // BLOCK_SIZE), torch.arange(shape.compressed)
    rows = (paged_rows(pages, every if x is None else x[0]) for x in _extra_lists(shape))
    lists = [torch.cat([torch.arange(shape.window), shape.window + x]) for x in rows]
    row_bytes = shape.head_dim * 2
    return Footprint((shape.window + shape.compressed) * row_bytes, row_bytes, lists)


def torch_extra_keys(shape: ExtraKeysShape, pool: Pool) -> dict[str, Call]:
    """The sink is a last key of zeros, to whose score a mask adds it."""
    layers, lists = _extra_layers(shape, pool), _extra_lists(shape)
    keys = torch.zeros(shape.keys + 1, shape.head_dim, dtype=torch.bfloat16)
    own, extra = keys[: shape.window], keys[shape.window : -1]
    bias = torch.zeros(shape.heads, len(keys))
    bias[:, -1] = _sinks(shape)

    def fused(q: Tensor, k: Tensor, mask: Tensor) -> Tensor:
        return scaled_dot_product_attention(q[None, None], k[None, None], k[None, None], mask)

    def products(q: Tensor, k: Tensor, mask: Tensor) -> Tensor:
        return torch.addmm(mask, q, k.T, alpha=shape.head_dim**-0.5).softmax(1) @ k

    def attend(way: Any, q: Tensor, mask: Tensor, layer: Any, entries: Any) -> Any:
        own.copy_(layer[0])
        if entries is None:
            extra.copy_(layer[1])
        else:
            torch.index_select(layer[1], 0, entries[0], out=extra)
        return way(q, keys.to(q.dtype), mask)

    calls: dict[str, Call] = {}
    cycles = itertools.cycle(layers), itertools.cycle(lists)
    ways = {"folded": fused, "two products": products}
    for (label, way), (suffix, dtype) in itertools.product(ways.items(), DTYPES.items()):
        call = partial(
            attend, way, _query(shape.heads, shape.head_dim)[0].to(dtype), bias.to(dtype)
        )
        out = call(layers[0], lists[0])
        _check_extra(f"torch ({label}{suffix})", shape, out, layers[0], lists[0])
        calls[label + suffix] = _cycling(call, *cycles)
    return calls
