"""Guesses at each request's next tokens. A wrong guess costs time, and changes no result.

A drafter's `propose` fills in each chunk's drafts, up to its room.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import cycle, islice

import torch

from octavo.runner._model import PagedModel
from octavo.runner._scheduler import Chunk, Request


class PromptLookup:
    """Finds where a request's last few tokens came before, and guesses what followed them there."""

    # A match of one token predicts too little to pay for verifying its drafts.
    _SIZES = (3, 2)

    def __init__(self) -> None:
        # How many tokens have been indexed, and where each run of tokens last ended.
        self._seen: dict[Request, tuple[int, dict[tuple[int, ...], int]]] = {}

    def propose(self, chunks: Sequence[Chunk], running: Sequence[Request]) -> None:
        self._seen = {r: self._seen.get(r, (0, {})) for r in running}
        for chunk in chunks:
            if chunk.draft_room == 0:
                continue
            tokens = chunk.request.tokens
            indexed, ends = self._seen[chunk.request]
            for size in self._SIZES:
                for end in range(max(indexed, size), len(tokens)):
                    ends[tuple(tokens[end - size : end])] = end
            self._seen[chunk.request] = len(tokens), ends
            if match := next(
                filter(None, (ends.get(tuple(tokens[-n:])) for n in self._SIZES)), None
            ):
                # If the match runs into the end, the text is repeating with that period.
                following = cycle(tokens[match : match + chunk.draft_room])
                chunk.drafts = list(islice(following, chunk.draft_room))


class DraftModel:
    """Decodes greedily with a smaller model, on a cache of its own.

    Its vocabulary may be padded to another size than the main model's, which is `vocabulary`.
    """

    def __init__(self, model: PagedModel, vocabulary: int) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._cache = model.cache
        self._committed: dict[Request, int] = {}  # How many tokens are committed to the cache.
        # The tokens computed since the last commit. They may end in drafts.
        self._pending: dict[Request, list[int]] = {}

    def propose(self, chunks: Sequence[Chunk], running: Sequence[Request]) -> None:
        for request in list(self._pending):
            self._commit(request)
        for request in self._committed.keys() - set(running):
            self._drop(request)
        self._share_prompts([c.request for c in chunks if c.draft_room > 0])
        waiting = deque(c for c in chunks if c.draft_room > 0 and self._admit(c.request))
        while waiting:
            self._step(waiting)

    def _share_prompts(self, requests: list[Request]) -> None:
        """Of new requests with one prompt, prefill the first and fork the others from it."""
        groups = defaultdict(list)
        for request in requests:
            if request not in self._committed and len(request.tokens) > request.prompt_length:
                groups[tuple(request.tokens[: request.prompt_length])].append(request)
        for first, *others in groups.values():
            if others and self._admit(first) and self._prefill(first):
                count = self._cache.fork(first.index, [other.index for other in others])
                self._committed |= dict.fromkeys(others[:count], first.prompt_length)

    def _prefill(self, request: Request) -> bool:
        """Compute the prompt, and return whether the cache then ends where the prompt does."""
        while (start := self._committed[request]) < request.prompt_length:
            end = min(start + self._cache.settings.max_tokens, request.prompt_length)
            if not self._cache.reserve(request.index, end - start):
                return False
            self._pending[request] = request.tokens[start:end]
            self._forward([Chunk(request, start, self._pending[request])])
            self._commit(request)
        return start == request.prompt_length

    def _forward(self, chunks: list[Chunk]) -> torch.Tensor:
        for chunk in chunks:
            # An id that the draft model lacks is read as 0, which can only spoil a guess.
            chunk.tokens = [t if t < self._model.vocabulary else 0 for t in chunk.tokens]
        return self._model.forward(chunks)

    def _step(self, waiting: deque[Chunk]) -> None:
        """For each chunk, compute the tokens that the draft model lacks, or one more draft."""
        pairs, budget = [], self._cache.settings.max_tokens
        while waiting and budget > 0:
            chunk = waiting.popleft()
            request = chunk.request
            pending = self._pending.get(request, [])
            start = self._committed[request] + len(pending)
            own = Chunk(request, start, request.tokens[start : start + budget])
            own.drafts = chunk.drafts[-1:]
            tokens = own.tokens + own.drafts
            if self._cache.reserve(request.index, len(pending) + len(tokens)):
                self._pending[request] = pending + tokens
                pairs.append((chunk, own))
                budget -= len(tokens)
            elif not pending:
                self._drop(request)
        if not pairs:
            return
        logits = self._forward([own for _, own in pairs])
        guesses = iter(logits[:, : self._vocabulary].argmax(1).tolist())
        for chunk, own in pairs:
            if own.sampled:
                chunk.drafts.append(next(guesses))
            else:
                self._commit(chunk.request)
            if len(chunk.drafts) < chunk.draft_room:
                waiting.append(chunk)

    def _admit(self, request: Request) -> bool:
        if request not in self._committed:
            hit = self._cache.admit(request.index, request.tokens, request.rope_length)
            if hit is None:
                return False
            self._committed[request] = hit
        return True

    def _commit(self, request: Request) -> None:
        """Keep the pending tokens, without the drafts that were rejected."""
        tokens, start = self._pending.pop(request), self._committed[request]
        while tokens != request.tokens[start : start + len(tokens)]:
            tokens.pop()
        self._committed[request] += len(tokens)
        self._cache.commit(request.index, tokens, self._committed[request])

    def _drop(self, request: Request) -> None:
        self._cache.free(request.index)
        del self._committed[request]
