"""The ways in which `octavo same-bits` runs a request. Each counts what the runner really did."""

import hashlib
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

import octavo
from octavo._cli.loading import make_runner
from octavo.runner import Runner
from octavo.runner._settings import BLOCK_SIZE

_TEMPERATURE = 0.7
_NEIGHBOURS = 7
_CHUNK = 13  # Odd, so that chunks end inside pages and tiles.
_DRAFTS = 3


@dataclass(frozen=True)
class Request:
    model: PreTrainedModel
    kv_dtype: str | None
    prompt: list[int]
    new_tokens: int
    seed: int

    def runner(self, **settings: Any) -> Runner:
        settings = {"prefix_cache": False} | settings
        return make_runner(self.model, kv_dtype=self.kv_dtype, **settings)


class Outcome:
    """Runs the request, in the middle of its `neighbours`, and keeps what it sampled."""

    evidence = ""  # What the runner did, in words.
    as_named = True  # Whether the run did what its way's name says.

    def __init__(
        self, request: Request, runner: Runner, neighbours: Sequence[list[int]] = ()
    ) -> None:
        own = len(neighbours) // 2
        prompts = [*neighbours[:own], request.prompt, *neighbours[own:]]
        updates = runner.stream(
            prompts,
            request.new_tokens,
            temperature=_TEMPERATURE,
            seed=[request.seed] * len(prompts),
            stop_tokens=(),
            logprobs=True,
        )
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.chunks = 0  # The steps that prefilled a part of the prompt.
        batch_sizes: Counter[float] = Counter()
        own_steps = []
        for update in updates:
            batch_sizes[runner.stats["steps"]] += 1
            if update.index == own:
                own_steps.append(runner.stats["steps"])
                self.chunks += not self.tokens
                self.tokens += update.tokens
                self.logprobs += update.logprobs
        self.steps = len(own_steps)
        self.largest_batch = max(batch_sizes[step] for step in own_steps)

    def _bits(self) -> list[bytes]:
        """Log-probs are float32. Their bytes also tell 0 from -0, which == does not."""
        return [struct.pack("<If", *pair) for pair in zip(self.tokens, self.logprobs, strict=True)]

    @property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(self._bits())).hexdigest()[:12]

    def difference_from(self, other: "Outcome") -> str | None:
        for i, (mine, theirs) in enumerate(zip(self._bits(), other._bits(), strict=True)):
            if mine != theirs:
                return (
                    f"new token {i} is {self.tokens[i]} with a log-prob of {self.logprobs[i]:.9g}, "
                    f"in place of {other.tokens[i]} with {other.logprobs[i]:.9g}"
                )
        return None


def _alone(request: Request) -> Outcome:
    outcome = Outcome(request, request.runner())
    outcome.evidence = f"{len(request.prompt)} prompt tokens, {outcome.steps} steps"
    return outcome


def _batched(request: Request) -> Outcome:
    """The neighbours are the prompt's last 1/8, 2/8 and so on, so they fit the model's context."""
    prompt, size = request.prompt, _NEIGHBOURS + 1
    neighbours = [prompt[len(prompt) * i // size :] for i in range(1, size)]
    outcome = Outcome(request, request.runner(), neighbours)
    outcome.evidence = f"{outcome.largest_batch} requests in a step"
    outcome.as_named = outcome.largest_batch > 1
    return outcome


def _chunked(request: Request) -> Outcome:
    outcome = Outcome(request, request.runner(max_tokens=_CHUNK))
    outcome.evidence = f"prefilled in {outcome.chunks} chunks of up to {_CHUNK} tokens"
    outcome.as_named = outcome.chunks > 1
    return outcome


def _cached(request: Request) -> Outcome:
    # A hybrid's default block may be longer than the prompt, and a hit is whole blocks.
    blocks = (len(request.prompt) + request.new_tokens) // BLOCK_SIZE + 2
    runner = request.runner(prefix_cache=True, layout=octavo.CacheLayout(blocks, BLOCK_SIZE))
    runner.generate([request.prompt], 1)
    outcome = Outcome(request, runner)
    outcome.evidence = f"{runner.stats['cached_tokens']} prompt tokens from the prefix cache"
    outcome.as_named = runner.stats["cached_tokens"] > 0
    return outcome


def _speculated(request: Request) -> Outcome:
    """The model drafts for itself. Drafts are greedy and the request samples, so some are wrong."""
    runner = request.runner(speculate=_DRAFTS, draft_model=request.model)
    outcome = Outcome(request, runner)
    accepted = runner.stats["accepted"]
    rejected = runner.stats["drafted"] - accepted
    outcome.evidence = f"drafts: {accepted} accepted, {rejected} rejected; {outcome.steps} steps"
    outcome.as_named = accepted > 0 and rejected > 0
    return outcome


WAYS: dict[str, Callable[[Request], Outcome]] = {
    "alone": _alone,
    "batched": _batched,
    "chunked": _chunked,
    "cached": _cached,
    "speculated": _speculated,
}


@torch.inference_mode()
def stock_differences(request: Request, tokens: list[int]) -> int:
    """How many of the tokens' log-probs change in the model's own forward pass with the batch.

    In the batch, the request is padded on the left beside one that is a token longer, as
    transformers' `generate` pads it.
    """
    own = torch.tensor(request.prompt + tokens[:-1])

    def logprobs(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = request.model(
            input_ids=ids, attention_mask=mask, position_ids=positions, logits_to_keep=len(tokens)
        ).logits
        picked: torch.Tensor = logits[0].float().log_softmax(1)[range(len(tokens)), tokens]
        return picked

    ids = torch.cat([own[:1], own]).repeat(2, 1)
    mask = torch.ones_like(ids)
    mask[0, 0] = 0
    return int((logprobs(ids, mask) != logprobs(own[None], mask[:1, 1:])).sum())
