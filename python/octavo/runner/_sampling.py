"""Picks each request's next token."""

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from octavo.runner._settings import integer

Place = tuple[int, int]  # A request, and a position in it.


class Sampler:
    """Each draw is seeded by its request and position, so batching changes none."""

    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        for name, value in {"temperature": temperature, "top_p": top_p}.items():
            if not isinstance(value, Real):
                raise TypeError(f"{name} is {value!r}, but must be a number")
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature is {temperature}, but must be finite and at least 0")
        if not 0 < top_p <= 1:
            raise ValueError(f"top_p is {top_p}, but must be above 0 and at most 1")
        if seed is not None:
            seed = integer("seed", seed, at_least=0)
        self._temperature = temperature
        self._top_p = top_p
        self._entropy = np.random.SeedSequence(seed).entropy

    def pick(self, rows: Mapping[Place, Tensor]) -> dict[Place, int]:
        """A token for each row of logits. They come back from a GPU in one transfer."""
        if not rows:
            return {}
        logits = torch.stack(list(rows.values()))
        top, best = logits.max(1)
        if self._temperature > 0:
            best = self._draw(logits.double() - top[:, None], list(rows))
        tops, tokens = torch.stack([top.double(), best.double()]).tolist()
        for (request, _), logit in zip(rows, tops, strict=True):
            if not math.isfinite(logit):
                raise ValueError(f"the model gave a logit of {logit} for prompts[{request}]")
        return dict(zip(rows, map(int, tokens), strict=True))

    def _draw(self, logits: Tensor, places: list[Place]) -> Tensor:
        # Dividing by a number would multiply by its inverse on a GPU, and that may overflow.
        seeds = (np.random.SeedSequence(self._entropy, spawn_key=place) for place in places)
        numbers = [[self._temperature], *([np.random.default_rng(x).random()] for x in seeds)]
        temperature, draws = logits.new_tensor(numbers).tensor_split([1])
        weights = (logits / temperature).softmax(1)
        if self._top_p < 1:
            ranked, order = weights.sort(descending=True, stable=True)
            ranked[:, 1:].masked_fill_(ranked.cumsum(1)[:, :-1] >= self._top_p, 0)
            weights.scatter_(1, order, ranked)
        bounds = weights.cumsum(1)
        return torch.searchsorted(bounds / bounds[:, -1:], draws, right=True)[:, 0]
