"""The benchmark's contenders, at small sizes. No time is asserted."""

import pytest
import torch

from octavo._bench import attention, latent
from octavo._bench.cases import Case
from octavo._bench.contenders import WrongResultError
from octavo._bench.measure import measure
from octavo._bench.pool import Pool
from octavo._bench.report import report
from octavo._bench.shapes import IndexerShape, MlaShape, PoolShape, RecurrentShape, Shape


@pytest.mark.parametrize(
    ("module", "calls", "shape"),
    [
        (attention, attention.torch_attention, Shape((3, 3), (40, 40))),
        (latent, latent.torch_mla, MlaShape(4, 64, topk=8)),
    ],
)
def test_a_wrong_result_is_not_timed(module, calls, shape, monkeypatch):
    pool = Pool(16 << 20)
    assert len(calls(shape, pool)) == 4
    monkeypatch.setattr(
        module, "scaled_dot_product_attention", lambda q, *_, **__: torch.zeros_like(q)
    )
    with pytest.raises(WrongResultError):
        calls(shape, pool)


def test_every_kind_of_case_is_measured():
    shapes = [
        MlaShape(4, 1024),
        IndexerShape(4, 4096, 64),
        RecurrentShape(mamba2=False, batch=1, queries=3),
        RecurrentShape(mamba2=True, batch=2, queries=1),
        PoolShape(1000),
    ]
    *kernels, pool = report(measure([Case("", s) for s in shapes], 1, 16 << 20, iter)).results
    assert [result.gigaflops for result in kernels] == [s.flops / 1e9 for s in shapes[:-1]]
    assert all(result.torch_variant for result in kernels)
    assert (pool.vs_torch, pool.of_roofline, pool.met) == (None, None, True)
