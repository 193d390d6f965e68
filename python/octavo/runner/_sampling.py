"""Picks each request's next token."""

import math
import operator

import numpy as np
import torch


class Sampler:
    """Each draw is seeded by its request and position, so batching changes none."""

    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature is {temperature}, but must be finite and at least 0")
        if not 0 < top_p <= 1:
            raise ValueError(f"top_p is {top_p}, but must be above 0 and at most 1")
        if seed is not None and operator.index(seed) < 0:
            raise ValueError(f"seed is {seed}, but must be at least 0")
        self._temperature = temperature
        self._top_p = top_p
        self._entropy = np.random.SeedSequence(seed).entropy

    def pick(self, logits: torch.Tensor, request: int, position: int) -> int:
        top, best = logits.max(0)
        if not top.isfinite():
            raise ValueError(f"the model gave a logit of {float(top)} for prompts[{request}]")
        if self._temperature == 0:
            return int(best)
        weights = ((logits.double() - top) / self._temperature).softmax(0)
        if self._top_p < 1:
            ranked, order = weights.sort(descending=True, stable=True)
            weights[order[1:][ranked.cumsum(0)[:-1] >= self._top_p]] = 0
        seeds = np.random.SeedSequence(self._entropy, spawn_key=(request, position))
        return int(np.random.default_rng(seeds).choice(len(weights), p=weights / weights.sum()))
