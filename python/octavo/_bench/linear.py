"""The contenders for `octavo.linear`."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

import octavo
from octavo._bench.contenders import Call, check_close, seeded
from octavo._bench.pool import Pool
from octavo._bench.probes import Footprint
from octavo._bench.shapes import LinearShape


def _timed(
    name: str, multiply: Callable[[Tensor, Tensor], Tensor], shape: LinearShape, pool: Pool
) -> Call:
    dtype = torch.float32 if shape.float32 else torch.bfloat16
    x = torch.randn(shape.rows, shape.inputs, generator=seeded(1)).to(dtype)
    weights = pool.arrays(shape.outputs, shape.inputs, dtype=dtype)
    check_close(name, shape, multiply(x, weights[0]), x.double() @ weights[0].double().T)
    weight = itertools.cycle(weights)
    return lambda: multiply(x, next(weight))


def octavo_linear(shape: LinearShape, pool: Pool) -> Call:
    return _timed("octavo", octavo.linear, shape, pool)


def footprint(shape: LinearShape) -> Footprint:
    return Footprint.whole(shape.bytes, shape.bytes // shape.outputs)


def torch_linear(shape: LinearShape, pool: Pool) -> dict[str, Call]:
    ways: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "linear": functional.linear,
        "transposed": lambda x, weight: (weight @ x.T).T,
    }
    if not shape.float32:
        ways["through float32"] = lambda x, w: functional.linear(x.float(), w.float()).to(x.dtype)
    return {name: _timed(name, multiply, shape, pool) for name, multiply in ways.items()}
