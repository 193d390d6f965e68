"""The contenders for MLA and for its indexer. Torch gets the keys without pages."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import octavo
from octavo._bench.contenders import Call, WrongResultError, bind, check_close, seeded
from octavo._bench.pool import Pool
from octavo._bench.shapes import IndexerShape, MlaShape

_BLOCK_SIZE = 16
_SCALE = 192**-0.5
# So many that a list meets the same layer again only after its keys have left all caches.
_LISTS = 61
_DTYPES = {"": torch.bfloat16, ", fp32": torch.float32}


def _bind_decode(spec: Any, shape: MlaShape | IndexerShape, pool: Pool) -> tuple[Any, torch.Tensor]:
    """The binding, and the pages of the last sequence."""
    batch, blocks = shape.batch, shape.batch * shape.context // _BLOCK_SIZE
    table = torch.randperm(blocks, generator=seeded(2), dtype=torch.int32).view(batch, -1)
    limits = {"max_tokens": batch, "max_seqs": batch, "max_kv_len": shape.context}
    plan = octavo.Plan(spec, num_blocks=blocks, device=pool.device, **limits)
    return bind(plan, octavo.Batch([1] * batch, [shape.context] * batch, table)), table[-1]


def _layers(shape: MlaShape | IndexerShape, pool: Pool) -> list[torch.Tensor]:
    return pool.arrays(shape.batch * shape.context // _BLOCK_SIZE, _BLOCK_SIZE, shape.head_dim)


def _query(shape: MlaShape | IndexerShape) -> torch.Tensor:
    return torch.randn(shape.batch, shape.heads, shape.head_dim, generator=seeded(1)).bfloat16()


def _lists(shape: MlaShape, pool: Pool) -> list[Any]:
    """In ascending order, as the indexer gives them. The sequences differ by their pages."""
    if shape.topk is None:
        return [None]
    shuffled = (torch.randperm(shape.context, generator=seeded(i)) for i in range(_LISTS))
    chosen = (keys[: shape.topk].sort().values.int() for keys in shuffled)
    return [keys.repeat(shape.batch, 1).to(pool.device) for keys in chosen]


def _check_mla(
    name: str, shape: MlaShape, out: torch.Tensor, cache: torch.Tensor, indices: Any
) -> None:
    """Compare the last sequence, whose pages `cache` has in order."""
    keys = cache.flatten(0, 1)[slice(None) if indices is None else indices[-1]].double()
    weights = (_query(shape)[-1].to(keys) @ keys.T * _SCALE).softmax(-1)
    check_close(name, shape, out[-1, ..., : shape.v_dim], weights @ keys[:, : shape.v_dim])


def octavo_mla(shape: MlaShape, pool: Pool) -> Call:
    spec = octavo.MlaSpec(shape.heads, _BLOCK_SIZE, "bfloat16", topk=shape.topk)
    binding, pages = _bind_decode(spec, shape, pool)
    q, layers, lists = _query(shape).to(pool.device), _layers(shape, pool), _lists(shape, pool)
    out = binding.run(q, layers[0], scale=_SCALE, indices=lists[0])
    _check_mla("octavo", shape, out, layers[0][pages], lists[0])
    layer, indices = itertools.cycle(layers), itertools.cycle(lists)
    return lambda: binding.run(q, next(layer), scale=_SCALE, indices=next(indices), out=out)


def torch_mla(shape: MlaShape, pool: Pool) -> dict[str, Call]:
    """SDPA with the heads as its queries. Its fused kernel needs values as wide as the keys."""
    layers, lists = _layers(shape, pool), _lists(shape, pool)
    gathered = torch.empty(shape.keys, shape.head_dim, dtype=torch.bfloat16)

    def attend(q: torch.Tensor, width: int, cache: torch.Tensor, indices: Any) -> torch.Tensor:
        keys = cache.flatten(0, 1)
        if indices is not None:
            keys = torch.index_select(keys, 0, indices[0], out=gathered)
        keys = keys.to(q.dtype)[None, None]
        return scaled_dot_product_attention(q, keys, keys[..., :width], scale=_SCALE)

    calls: dict[str, Call] = {}
    layer, indices = itertools.cycle(layers), itertools.cycle(lists)
    for width, (suffix, dtype) in itertools.product((shape.head_dim, shape.v_dim), _DTYPES.items()):
        name, call = (
            f"folded, V of {width}{suffix}",
            partial(attend, _query(shape)[None].to(dtype), width),
        )
        _check_mla(f"torch ({name})", shape, call(layers[0], lists[0]), layers[0], lists[0])
        calls[name] = partial(lambda call: call(next(layer), next(indices)), call)
    return calls


def _weights(shape: IndexerShape) -> torch.Tensor:
    return torch.randn(1, shape.heads, generator=seeded(3))


def _check_choice(
    name: str, shape: IndexerShape, chosen: torch.Tensor, cache: torch.Tensor
) -> None:
    products = _query(shape)[0].double() @ cache.flatten(0, 1).double().T
    scores = _weights(shape)[0].double() @ products.relu()
    if len(chosen.unique()) != shape.topk:
        raise WrongResultError(f"{name} repeats a key on {shape}")
    check_close(name, shape, scores[chosen].sort().values, scores.sort().values[-shape.topk :])


def octavo_indexer(shape: IndexerShape, pool: Pool) -> Call:
    spec = octavo.IndexerSpec(shape.heads, shape.head_dim, _BLOCK_SIZE, "bfloat16", topk=shape.topk)
    binding, pages = _bind_decode(spec, shape, pool)
    q, weights, layers = _query(shape), _weights(shape), _layers(shape, pool)
    out = binding.run(q, weights, layers[0])
    _check_choice("octavo", shape, out[0], layers[0][pages])
    layer = itertools.cycle(layers)
    return lambda: binding.run(q, weights, next(layer), out=out)


def torch_indexer(shape: IndexerShape, pool: Pool) -> dict[str, Call]:
    """A matmul and an unsorted `topk`, on all keys at once or on slices that stay in cache."""
    layers = _layers(shape, pool)

    def chooser(dtype: torch.dtype, step: int) -> Callable[[torch.Tensor], torch.Tensor]:
        q, weights = _query(shape)[0].to(dtype), _weights(shape)[0].to(dtype)

        def choose(cache: torch.Tensor) -> torch.Tensor:
            parts = [(k.to(dtype) @ q.T).relu_() @ weights for k in cache.flatten(0, 1).split(step)]
            return torch.cat(parts).topk(shape.topk, sorted=False).indices

        return choose

    calls: dict[str, Call] = {}
    layer = itertools.cycle(layers)
    for step, (suffix, dtype) in itertools.product((shape.context, 4096), _DTYPES.items()):
        name, choose = f"{step} keys at a time{suffix}", chooser(dtype, step)
        _check_choice(f"torch ({name})", shape, choose(layers[0]), layers[0])
        calls[name] = partial(lambda choose: choose(next(layer)), choose)
    return calls
