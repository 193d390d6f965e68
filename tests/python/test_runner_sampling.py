"""The CPU's sampler, which is C++, and the GPU's, which is torch and here runs on the CPU."""

from collections import Counter

import pytest
import torch

import octavo
from octavo import _core
from octavo.runner._sampling import NO_TOKEN, Sampler, log_probs

both = pytest.mark.parametrize("on_gpu", [False, True])
INF, NAN = float("inf"), float("nan")


def draw(row, count, temperature, top_p, on_gpu):
    sampler = Sampler(1, temperature, top_p, seed=0, on_gpu=on_gpu)
    return list(sampler.pick(row[None], {(0, position): 0 for position in range(count)}).values())


@both
@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0.6, 0, 0.3]),
        (1, 0.7, [0, 2 / 3, 0, 1 / 3]),
        (1, 1e-300, [0, 1, 0, 0]),
        (0.5, 1, [1 / 46, 36 / 46, 0, 9 / 46]),
        (1e-300, 1, [0, 1, 0, 0]),
        (10**400, 1, [1 / 3, 1 / 3, 0, 1 / 3]),
    ],
    ids=lambda value: str(value)[:8],
)
def test_sampling_follows_the_distribution(temperature, top_p, expected, on_gpu):
    counts = Counter(draw(torch.tensor([0.1, 0.6, 0, 0.3]).log(), 2000, temperature, top_p, on_gpu))
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(expected, abs=0.03)
    assert {token for token in range(4) if expected[token]} == counts.keys()


@both
def test_of_equal_logits_the_first_are_taken(on_gpu):
    row = torch.zeros(1500).index_fill(0, torch.tensor([700, 701, 1100, 1200, 1499]), 50)
    assert draw(row, 1, 0, 1, on_gpu) == [700]
    assert set(draw(row, 50, 1, 0.5, on_gpu)) == {700, 701, 1100}


@both
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("place", [0, 300, 1000])
def test_a_row_whose_largest_logit_is_not_finite_gives_no_token(place, temperature, on_gpu):
    for rest, odd, token in [
        (0, NAN, NO_TOKEN),
        (0, INF, NO_TOKEN),
        (-INF, -INF, NO_TOKEN),
        (-INF, -9, place),
    ]:
        row = torch.full([1001], rest, dtype=torch.bfloat16)
        row[place] = odd
        assert draw(row, 1, temperature, 0.9, on_gpu) == [token]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_cpu_draws_the_tokens_of_float64_whatever_the_other_rows_and_threads(dtype):
    logits = (4 * torch.randn(24, 5003, generator=torch.Generator().manual_seed(0))).to(dtype)
    settings = [0, 0.7, 1.3] * 8, [1, 0.9, 0.999, 0.2] * 6, 0
    sampler, rows = Sampler(24, *settings), {(request, 0): 23 - request for request in range(24)}
    together = sampler.pick(logits, rows)
    assert together == Sampler(24, *settings, on_gpu=True).pick(logits, rows)
    octavo.set_num_threads(1)
    for place, row in rows.items():
        assert sampler.pick(logits[row][None], {place: 0}) == {place: together[place]}


@both
def test_log_probs_are_float32_and_need_no_row(on_gpu, monkeypatch):
    logits = (4 * torch.randn(3, 1001, generator=torch.Generator().manual_seed(0))).bfloat16()
    expected = logits.double().log_softmax(1)[[2, 2, 0], [1000, 0, 5]].tolist()
    monkeypatch.setattr(torch.Tensor, "is_cpu", not on_gpu, raising=False)
    assert log_probs(logits, [2, 2, 0], [1000, 0, 5]) == pytest.approx(expected, abs=1e-5)
    assert log_probs(logits[:0], range(0), []) == []


def test_the_ends_of_the_random_range_give_tokens_that_have_a_weight():
    logits = torch.full([1, 1000], -INF)
    logits[0, 300:700] = torch.linspace(0, 1, 400)
    assert _core._sample(logits, [(0, 1, 1, 0), (0, 1, 1, 1 - 2**-53)]) == [300, 699]
    with pytest.raises(ValueError, match="a draw's row is 1, but must be from 0 to 0"):
        _core._sample(logits, [(1, 0, 1, 0)])
