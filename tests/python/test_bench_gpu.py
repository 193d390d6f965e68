"""`octavo bench --device cuda`, on a stand-in for the GPU."""

import json
import sys
from dataclasses import replace

import pytest
import torch

from octavo._bench import attention, gpu
from octavo._bench.cases import GPU_CASES
from octavo._bench.measure import Timing
from octavo._bench.shapes import MlaShape, RecurrentShape


def shrunk(shape):
    if isinstance(shape, RecurrentShape):
        return replace(shape, batch=2)
    if isinstance(shape, MlaShape):
        return replace(shape, context=64, topk=shape.topk and 8, batch=2)
    query_lens = tuple(min(count, 40) for count in shape.query_lens[:2])
    return replace(shape, query_lens=query_lens, kv_lens=(40,) * len(query_lens), head_dim=16)


SMALL_CASES = tuple(
    replace(
        case,
        shape=shrunk(case.shape),
        comparisons=tuple(replace(x, shape=shrunk(x.shape)) for x in case.comparisons),
    )
    for case in GPU_CASES
)


@pytest.fixture
def bench(fake, monkeypatch, cli):
    command = sys.modules["octavo._cli.bench"]
    monkeypatch.setattr(command, "GPU_CASES", SMALL_CASES)
    monkeypatch.setattr(command, "find_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr(gpu, "_COPY_BYTES", 1 << 16)
    monkeypatch.setattr(gpu, "_CALLS", 2)
    return lambda *names: cli(
        "bench", *names, "--device", "cuda", "--rounds", 1, "--pool-mib", 16, "--json"
    )


def test_the_benchmark_sets_every_case_beside_its_target(bench):
    code, out, table = bench()
    report = json.loads(out)
    assert (code, report["failures"]) == (0, {})
    assert [result["case"] for result in report["results"]] == [case.name for case in GPU_CASES]
    assert all(f"(>= {x})" in table for x in ("85%", "80%", "60%", "1.00x", "4.30x"))
    assert "(<= 1.20x)" in table
    ways = report["torch_milliseconds"]
    assert {"math, folded", "flash_attention, enable_gqa, lower right"} < {*ways["verify b8 8192"]}
    assert all(way.startswith("flash") for way in ways["prefill 8192"])
    assert report["results"][0]["torch_milliseconds"] == min(ways["decode b8 8192"].values())


def test_a_wrong_case_fails_the_benchmark_and_spares_the_others(bench, monkeypatch):
    monkeypatch.setattr(attention, "_layers", lambda *a, f=attention._layers: noisy(f(*a)))

    def noisy(layers):
        return [(k, torch.full_like(v, torch.nan)) for k, v in layers[:1]]

    code, out, _ = bench("verify b1", "MLA 4 heads b32 8192")
    assert "verify b1 27000: octavo is off by nan" in code
    assert [result["case"] for result in json.loads(out)["results"]] == ["MLA 4 heads b32 8192"]


@pytest.mark.parametrize(
    ("name", "traffic", "share", "torch_ratio", "met"),
    [
        ("decode b8 8192", 8 * 8192 * 4096, 0.86, 1.01, True),
        ("decode b8 8192", 8 * 8192 * 4096, 0.84, 1.5, False),
        ("decode b8 8192", 8 * 8192 * 4096, 0.95, 0.99, False),
        ("MLA 4 heads b32 8192", 32 * 8192 * 1152, 0.79, None, False),
        ("sparse MLA 16 heads b32, 2048 of 32768", 32 * 2048 * 1152, 0.61, None, True),
        ("gated delta decode b64", 2 * 64 * 32 * 128 * 128 * 4, 0.61, None, True),
    ],
)
def test_a_case_on_a_gpu_must_meet_all_its_targets(name, traffic, share, torch_ratio, met):
    [case] = (case for case in GPU_CASES if case.name == name)
    result = gpu._result(Timing(case, 1, torch_ratio, "", ()), bandwidth=traffic / share)
    assert (result.of_roofline.value, result.met) == (pytest.approx(share), met)
