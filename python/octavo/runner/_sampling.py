"""Picks each request's next token, and gives its log-prob."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import cast

import numpy as np
import torch
from torch import Tensor

from octavo import _core
from octavo.runner._settings import PerPrompt, integer, is_list, per_prompt

Place = tuple[int, int]  # A request's index, and a position in its tokens.
NO_TOKEN = -1
_FLOAT32 = torch.finfo(torch.float32)


def log_probs(logits: Tensor, tokens: Sequence[int]) -> list[float]:
    """Of one token for each row, in float32."""
    every = _core._log_softmax(logits) if logits.is_cpu else logits.log_softmax(1, torch.float32)
    columns = torch.tensor(tokens, dtype=torch.int64, device=logits.device)
    return torch.gather(cast("Tensor", every), 1, columns[:, None])[:, 0].tolist()


class Sampler:
    """Each draw is seeded by its request and position, so the batch has no effect on it."""

    def __init__(
        self,
        prompts: int,
        temperature: PerPrompt[float],
        top_p: PerPrompt[float],
        seed: PerPrompt[int | None],
    ) -> None:
        self._temperatures = per_prompt("temperature", temperature, prompts, _temperature)
        self._top_ps = per_prompt("top_p", top_p, prompts, _top_p)
        self._entropies = per_prompt("seed", seed, prompts, _entropy)
        self._own_seeds = is_list(seed)

    def pick(self, rows: Mapping[Place, Tensor]) -> dict[Place, int]:
        """A token for each row of logits, or NO_TOKEN if its largest logit is not finite.

        They come back from a GPU in one transfer.
        """
        logits = torch.stack(list(rows.values())).float()
        top, tokens = logits.max(1)
        if any(self._temperatures[request] > 0 for request, _ in rows):
            tokens = self._draw(logits.sub_(top[:, None]), tokens, list(rows))
        return dict(zip(rows, tokens.where(top.isfinite(), NO_TOKEN).tolist(), strict=True))

    def _draw(self, logits: Tensor, greedy: Tensor, places: list[Place]) -> Tensor:
        """Sample each row, except that a row with temperature 0 keeps its `greedy` token."""
        numbers = [
            (self._temperatures[request], self._top_ps[request], self._uniform(request, position))
            for request, position in places
        ]
        temperature, top_p, uniform = logits.new_tensor(numbers, dtype=torch.float64).split(1, 1)
        scale = temperature.reciprocal().clamp(_FLOAT32.tiny, _FLOAT32.max).float()
        weights, tokens = logits.mul_(scale).softmax(1), None
        if any(self._top_ps[request] < 1 for request, _ in places):
            weights, tokens = _nucleus(weights, top_p)
        bounds = weights.cumsum(1, dtype=torch.float64)
        drawn = torch.searchsorted(bounds, uniform * bounds[:, -1:], right=True)[:, 0]
        if tokens is not None:
            drawn = tokens[drawn.clamp(max=len(tokens) - 1)]  # A row of NaN finds no bound.
        return drawn.where(temperature[:, 0] > 0, greedy)

    def _uniform(self, request: int, position: int) -> float:
        # Prompts that share the call's seed differ by their index. A prompt with its own seed
        # draws as if it were alone in the call.
        key = 0 if self._own_seeds else request, position
        seed = np.random.SeedSequence(self._entropies[request], spawn_key=key)
        return np.random.default_rng(seed).random()


def _nucleus(weights: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor | None]:
    """Zero all but the likeliest weights of mass `top_p`.

    Sorting a vocabulary takes a CPU milliseconds, so there the columns that no row needs are left
    out first. The second result then has the token of each column that is left.
    """
    # Together, the weights below this have under half of the mass that is cut.
    weights.masked_fill_(weights < ((1 - top_p) / (2 * weights.shape[1])).float(), 0)
    tokens = weights.any(0).nonzero()[:, 0] if weights.is_cpu else None
    if tokens is not None:
        weights = weights[:, tokens]
    ranked, order = weights.sort(descending=True, stable=True)
    # A rounded sum can reach 1 early, which must not cut a row whose top_p is 1.
    cut = (ranked.cumsum(1, dtype=torch.float64)[:, :-1] >= top_p) & (top_p < 1)
    ranked[:, 1:].masked_fill_(cut, 0)
    return weights.scatter_(1, order, ranked), tokens


def _temperature(name: str, value: float) -> float:
    if not 0 <= _number(name, value) < math.inf:
        raise ValueError(f"{name} is {value}, but must be finite and at least 0")
    return value


def _top_p(name: str, value: float) -> float:
    if not 0 < _number(name, value) <= 1:
        raise ValueError(f"{name} is {value}, but must be above 0 and at most 1")
    return value


def _number(name: str, value: float) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}, but must be a number")
    return value


def _entropy(name: str, seed: int | None) -> int:
    if seed is None:
        return cast("int", np.random.SeedSequence().entropy)
    return integer(name, seed, at_least=0)
