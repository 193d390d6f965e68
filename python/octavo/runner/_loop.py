"""The loop that joins the scheduler, the drafter, the model and the sampler."""

import operator
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count

import torch

from octavo.runner._drafts import DraftModel, PromptLookup
from octavo.runner._resident import Loan, Resident
from octavo.runner._sampling import NO_TOKEN, Place, Sampler, log_probs
from octavo.runner._scheduler import Chunk, Request, Scheduler, group_equal
from octavo.runner._stream import Update

STATS = (
    "steps",
    "preemptions",
    "kv_blocks",
    "state_slots",
    "cached_tokens",
    "padded_tokens",
    "replayed_steps",
    "drafted",
    "accepted",
    "acceptance_rate",
)

# What `Call.run` yields first. No caller sees it.
_STARTED = Update(-1, 0, (), finished=False)


@dataclass
class _Picks:
    """One step's logits, and for each place its row of them and what was picked there."""

    logits: torch.Tensor
    rows: dict[Place, int]
    tokens: dict[Place, int]
    logprobs: dict[Place, float]


@dataclass
class Call:
    """One call of `Runner.generate` or `Runner.stream`."""

    requests: list[Request]
    sampler: Sampler
    stops: set[int]
    logprobs: bool
    stats: dict[str, float]
    watched: bool  # Whether the caller's code runs between steps, and so may change a model.
    cancelled: set[int] = field(default_factory=set)

    def run(self, residents: list[Resident]) -> Generator[Update, None, None]:
        """`residents` has the model, and then the draft model if there is one.

        The first `next` borrows the caches, or raises if a request cannot fit. From then on, they
        are given back however the generator ends. If a model changes between two steps, the
        unfinished requests are computed again on the changed model, with their tokens so far.
        """
        empty = [Update(r.index, 0, (), finished=True) for r in self.requests if r.finished]
        for attempt in count():
            pending = [r for r in self.requests if self._is_pending(r)]
            # The last new token is never fed back, so it takes no room.
            lengths = [r.limit - 1 if self._is_pending(r) else 0 for r in self.requests]
            prompts = [request.tokens for request in pending]
            with ExitStack() as stack:
                loans = [
                    stack.enter_context(resident.lend(lengths, prompts, self.watched))
                    for resident in (residents if pending else ())
                ]
                if attempt == 0:
                    yield _STARTED
                    yield from empty
                if pending:
                    yield from self._until_changed(pending, loans, again=attempt > 0)
            if not any(map(self._is_pending, pending)):
                return

    def _is_pending(self, request: Request) -> bool:
        return not request.finished and request.index not in self.cancelled

    def _until_changed(
        self, requests: list[Request], loans: list[Loan], again: bool
    ) -> Iterator[Update]:
        model, *others = (model for model, _ in loans)
        drafter = DraftModel(others[0], model.vocabulary) if others else PromptLookup()
        scheduler = Scheduler(group_equal(requests), model.cache, self.stats, self.cancelled)
        while chunks := scheduler.next_step():
            if not again and any(watch.sees_change() for _, watch in loans if watch):
                return
            drafter.propose(chunks, scheduler.running)
            picks = self._sample(chunks, model.forward(chunks, self.stats))
            updates = [each for chunk in chunks for each in self._advance(chunk, picks, scheduler)]
            # A prefill that is computed again is not reported until it gives a token. Otherwise a
            # caller who changes the model after every update would restart it for ever.
            again = again and not any(update.tokens for update in updates)
            if not again:
                yield from updates

    def _sample(self, chunks: list[Chunk], logits: torch.Tensor) -> _Picks:
        """Followers draw their first tokens from the logits of the request that they follow."""
        sampled = [(c.request, c.end + i) for c in chunks for i in range(c.sampled)]
        rows = {
            (each.index, position): row
            for row, (request, position) in enumerate(sampled)
            for each in (request, *request.followers)
        }
        tokens, logprobs = self.sampler.pick(logits, rows), {}
        if self.logprobs and rows:
            values = log_probs(logits, list(rows.values()), list(tokens.values()))
            logprobs = dict(zip(rows, values, strict=True))
        return _Picks(logits, rows, tokens, logprobs)

    def _advance(self, chunk: Chunk, picks: _Picks, scheduler: Scheduler) -> list[Update]:
        request, stats = chunk.request, self.stats
        followers = request.followers if chunk.sampled else []
        updates = [self._extend(each, chunk, picks) for each in (request, *followers)]
        accepted = sum(map(operator.eq, updates[0].tokens, chunk.drafts))
        stats["drafted"] += len(chunk.drafts)
        stats["accepted"] += accepted
        stats["acceptance_rate"] = stats["accepted"] / max(stats["drafted"], 1)
        scheduler.commit(request, chunk.end + accepted)
        if followers:
            scheduler.fork(request)
        if request.finished:
            scheduler.finish(request)
        return updates

    def _extend(self, request: Request, chunk: Chunk, picks: _Picks) -> Update:
        """Take tokens as plain decoding would, up to the first that differs from its draft."""
        places: list[Place] = []
        for draft in [*chunk.drafts, None] if chunk.end == len(request.tokens) else ():
            places.append(place := (request.index, len(request.tokens)))
            if (token := picks.tokens[place]) == NO_TOKEN:
                logit = float(picks.logits[picks.rows[place]].max())
                raise ValueError(f"the model gave a logit of {logit} for prompts[{request.index}]")
            request.tokens.append(token)
            request.stopped = token in self.stops
            if token != draft or request.stopped:
                break
        return Update(
            request.index,
            min(chunk.end, request.prompt_length),
            tuple(picks.tokens[place] for place in places),
            request.finished,
            tuple(picks.logprobs[place] for place in places) if self.logprobs else (),
        )
