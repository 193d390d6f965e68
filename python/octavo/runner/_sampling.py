"""Picks each request's next token, and gives its log-prob."""

import math
import sys
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from octavo import _core
from octavo.runner._settings import PerPrompt, integer, is_list, per_prompt

Place = tuple[int, int]  # A request's index, and a position in its tokens.
NO_TOKEN = -1
Draw = tuple[int, float, float, float]  # A row of logits, a temperature, a top_p and a uniform.
# A GPU takes this many draws at a time, which bounds its memory however many prompts are equal.
_MOST_GPU_DRAWS = 256


def log_probs(logits: Tensor, rows: Sequence[int], tokens: Sequence[int]) -> list[float]:
    """Of a token in each of the rows, in float32."""
    values: Any
    if logits.is_cpu:
        values = np.asarray(_core._log_softmax(logits))[rows, tokens]
    else:
        places = torch.tensor([rows, tokens], dtype=torch.int64, device=logits.device)
        values = logits.log_softmax(1, torch.float32)[places[0], places[1]]
    return list(values.tolist())


class Sampler:
    """Each draw is seeded by its request and position, so the batch has no effect on it."""

    def __init__(
        self,
        prompts: int,
        temperature: PerPrompt[float],
        top_p: PerPrompt[float],
        seed: PerPrompt[int | None],
        on_gpu: bool = False,
    ) -> None:
        self._on_gpu = on_gpu
        self._temperatures = per_prompt("temperature", temperature, prompts, _temperature)
        self._top_ps = per_prompt("top_p", top_p, prompts, _top_p)
        self._entropies = per_prompt("seed", seed, prompts, _entropy)
        self._own_seeds = is_list(seed)

    def pick(self, logits: Tensor, rows: Mapping[Place, int]) -> dict[Place, int]:
        """A token for each place from its row, or NO_TOKEN if the largest logit is not finite."""
        draws = [self._draw(row, *place) for place, row in rows.items()]
        tokens = _sample_on_gpu(logits, draws) if self._on_gpu else _core._sample(logits, draws)
        return dict(zip(rows, tokens, strict=True))

    def _draw(self, row: int, request: int, position: int) -> Draw:
        temperature = self._temperatures[request]
        uniform = self._uniform(request, position) if temperature > 0 else 0
        return row, temperature, self._top_ps[request], uniform

    def _uniform(self, request: int, position: int) -> float:
        # Prompts that share the call's seed differ by their index. A prompt with its own seed
        # draws as if it were alone in the call.
        key = 0 if self._own_seeds else request, position
        seed = np.random.SeedSequence(self._entropies[request], spawn_key=key)
        return np.random.default_rng(seed).random()


def _sample_on_gpu(logits: Tensor, draws: list[Draw]) -> list[int]:
    """As `_core._sample`. Each part's tokens come back in one transfer."""
    tokens: list[int] = []
    for start in range(0, len(draws), _MOST_GPU_DRAWS):
        part = draws[start : start + _MOST_GPU_DRAWS]
        rows = [draw[0] for draw in part]
        own = logits
        if rows != list(range(len(logits))):
            own = logits[logits.new_tensor(rows, dtype=torch.int64)]
        top, picked = own.max(1)
        if any(temperature > 0 for _, temperature, _, _ in part):
            picked = _draw_on_gpu(own.double() - top[:, None], picked, part)
        tokens += picked.where(top.isfinite(), NO_TOKEN).tolist()
    return tokens


def _draw_on_gpu(logits: Tensor, greedy: Tensor, draws: list[Draw]) -> Tensor:
    """Sample each row, except that a row with temperature 0 keeps its `greedy` token."""
    _, temperature, top_p, uniform = logits.new_tensor(draws).split(1, dim=1)
    weights = (logits / temperature.where(temperature > 0, 1)).softmax(1)
    if any(share < 1 for _, _, share, _ in draws):
        ranked, order = weights.sort(descending=True, stable=True)
        # A rounded sum can reach 1 early, which must not cut a row whose top_p is 1.
        ranked[:, 1:].masked_fill_((ranked.cumsum(1)[:, :-1] >= top_p) & (top_p < 1), 0)
        weights.scatter_(1, order, ranked)
    bounds = weights.cumsum(1)
    drawn = torch.searchsorted(bounds / bounds[:, -1:], uniform.contiguous(), right=True)
    return drawn[:, 0].where(temperature[:, 0] > 0, greedy)


def _temperature(name: str, value: float) -> float:
    if not 0 <= _number(name, value) < math.inf:
        raise ValueError(f"{name} is {value}, but must be finite and at least 0")
    return float(min(value, sys.float_info.max))


def _top_p(name: str, value: float) -> float:
    if not 0 < _number(name, value) <= 1:
        raise ValueError(f"{name} is {value}, but must be above 0 and at most 1")
    return max(float(value), sys.float_info.min)


def _number(name: str, value: float) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}, but must be a number")
    return value


def _entropy(name: str, seed: int | None) -> int:
    if seed is None:
        return cast("int", np.random.SeedSequence().entropy)
    return integer(name, seed, at_least=0)
