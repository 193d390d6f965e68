"""Guesses at each request's next tokens. A wrong guess costs time, and changes no result."""

from collections.abc import Sequence
from typing import Protocol

from octavo.runner._model import PagedModel
from octavo.runner._scheduler import Chunk, Request


class Drafter(Protocol):
    def propose(self, chunks: Sequence[Chunk], running: Sequence[Request]) -> None:
        """Fill in each chunk's drafts, up to its room."""


class PromptLookup:
    """Finds where a request's last few tokens came before, and guesses what followed them there."""

    # A single token is too weak a sign to pay for its drafts.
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
                chunk.drafts = (tokens[match : match + chunk.draft_room] * chunk.draft_room)[
                    : chunk.draft_room
                ]


class DraftModel:
    """Decodes greedily with a smaller model, on a cache of its own."""

    def __init__(self, model: PagedModel) -> None:
        self._model = model
        self._cached: dict[Request, int] = {}

    def propose(self, chunks: Sequence[Chunk], running: Sequence[Request]) -> None:
        cache = self._model.cache
        for request in self._cached.keys() - set(running):
            self._drop(request)
        # It follows the same chunks. Drafts are never committed, so the accepted ones come again.
        pairs = []
        for chunk in chunks:
            request = chunk.request
            if (
                chunk.start == 0
                and request not in self._cached
                and cache.admit(request.index, request.tokens)
            ):
                self._cached[request] = 0
            if (start := self._cached.get(request)) is None:
                continue
            if cache.reserve(request.index, chunk.end - start + chunk.draft_room):
                pairs.append((chunk, Chunk(request, start, request.tokens[start : chunk.end])))
            else:
                self._drop(request)

        active = pairs
        while active:
            following = []
            for (chunk, own), logits in zip(
                active, self._model.forward([own for _, own in active]), strict=True
            ):
                if chunk.draft_room > 0:
                    chunk.drafts.append(int(logits.argmax()))
                if len(chunk.drafts) < chunk.draft_room:
                    following.append((chunk, Chunk(chunk.request, own.end, chunk.drafts[-1:])))
            active = following
        for chunk, own in pairs:
            cache.commit(chunk.request.index, own.tokens, own.end)
            self._cached[chunk.request] = own.end

    def _drop(self, request: Request) -> None:
        self._model.cache.free(request.index)
        del self._cached[request]
