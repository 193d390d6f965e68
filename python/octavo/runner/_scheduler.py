"""Continuous batching: which tokens of which requests go into the next step."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import octavo


@dataclass(eq=False)
class Request:
    index: int
    tokens: list[int]  # The prompt, and then what has been generated.
    prompt_length: int
    cached: int = 0


@dataclass(frozen=True)
class Chunk:
    """A request's share of one step."""

    request: Request
    start: int
    tokens: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def is_last(self) -> bool:
        """Whether the step gives this request its next token."""
        return self.end == len(self.request.tokens)


class Scheduler:
    """First come, first served. When pages run out, the youngest request gives up its own.

    Each request fits the pool alone, so the oldest always advances.
    """

    def __init__(
        self, requests: Iterable[Request], pool: octavo.BlockPool, max_tokens: int, max_seqs: int
    ) -> None:
        self._waiting = deque(requests)
        self._running: list[Request] = []
        self._pool = pool
        self._max_tokens = max_tokens
        self._max_seqs = max_seqs
        self.preemptions = 0

    def next_step(self) -> list[Chunk]:
        """The chunks of the next step, with their pages reserved; none when all is done."""
        chunks: list[Chunk] = []
        budget = self._max_tokens
        while budget > 0 and (len(chunks) < len(self._running) or self._admit()):
            request = self._running[len(chunks)]
            tokens = request.tokens[request.cached : request.cached + budget]
            if self._pool.reserve(request.index, len(tokens)):
                chunks.append(Chunk(request, request.cached, tokens))
                budget -= len(tokens)
            else:
                self._preempt()
        return chunks

    def commit(self, chunk: Chunk) -> None:
        self._pool.commit(chunk.request.index, chunk.tokens)
        chunk.request.cached = chunk.end

    def finish(self, request: Request) -> None:
        self._running.remove(request)
        self._pool.free(request.index)

    def _admit(self) -> bool:
        """Start the next request, if all of its tokens fit: half a prefill could be work wasted."""
        if not self._waiting or len(self._running) == self._max_seqs:
            return False
        request = self._waiting[0]
        request.cached = self._pool.admit(request.index, request.tokens)
        if not self._pool.reserve(request.index, len(request.tokens) - request.cached):
            self._pool.free(request.index)
            return False
        self._running.append(self._waiting.popleft())
        return True

    def _preempt(self) -> None:
        request = self._running[-1]
        self.finish(request)
        self._waiting.appendleft(request)
        self.preemptions += 1
