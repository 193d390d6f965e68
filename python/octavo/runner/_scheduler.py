"""Continuous batching: which tokens of which requests go into the next step."""

import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from octavo._core import MAX_TOKENS
from octavo.runner._cache import KvCache


@dataclass(eq=False)
class Request:
    index: int
    tokens: list[int]  # The prompt, and then what has been generated.
    prompt_length: int
    limit: int  # Its length once all new tokens are there.
    cached: int = 0  # How many of its tokens are in the cache.
    admitted: bool = False  # Whether it has ever run.
    stopped: bool = False  # By a stop token.
    scored: int | None = None  # For `score`: how many of its log-probs are known.
    restarted_at: int = 0  # Its length when it had to be computed again with another RoPE.
    # Requests with the same tokens, which wait for this one's prefill and are then forked from it.
    followers: list["Request"] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.tokens) == self.limit

    @property
    def rope_length(self) -> int:
        """The length by which dynamic RoPE rotates all tokens up to it."""
        return max(self.prompt_length, self.restarted_at)

    @property
    def first_sampled(self) -> int:
        """The first position whose logits are wanted."""
        return len(self.tokens) - 1 if self.scored is None else self.scored


def group_equal(requests: Iterable[Request]) -> list[Request]:
    """The first request with each list of tokens. The others become its followers."""
    groups = defaultdict(list)
    for request in requests:
        request.followers = []
        groups[request.prompt_length, *request.tokens].append(request)
    for first, *others in groups.values():
        first.followers = others
    return [group[0] for group in groups.values()]


@dataclass
class Chunk:
    """A request's share of one step."""

    request: Request
    start: int
    tokens: list[int]
    draft_room: int = 0  # Slots reserved after the tokens.
    drafts: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def sampled(self) -> int:
        """How many of its last rows need logits: none in the middle of a prefill."""
        return max(self.end - max(self.start, self.request.first_sampled), 0) + len(self.drafts)


class Scheduler:
    """First come, first served. When pages run out, the youngest request is preempted.

    Each request fits the cache alone, so the oldest always advances. `cancelled` has the indices
    of requests to drop, and may grow between steps.
    """

    def __init__(
        self,
        requests: Iterable[Request],
        cache: KvCache,
        stats: dict[str, float],
        cancelled: Collection[int] = (),
        most_tokens: int = MAX_TOKENS,
    ) -> None:
        self._waiting = deque(requests)
        self._cache, self._stats, self._cancelled = cache, stats, cancelled
        self._settings = cache.settings
        self._budget = min(most_tokens, cache.settings.max_tokens)
        # The requests that hold pages, oldest first. Forks can make them more than `max_seqs`.
        self.running: list[Request] = []
        stats["kv_blocks"] = max(layout.kv_blocks for layout in cache.layouts.values())
        stats["state_slots"] = cache.state_slots

    def next_step(self) -> list[Chunk]:
        """The chunks of the next step, with their pages reserved; none when all is done."""
        for request in [each for each in self.running if self._is_cancelled(each)]:
            self.finish(request)
        for request in [each for each in reversed(self.running) if self._must_restart(each)]:
            self._requeue(request)
        chunks: list[Chunk] = []
        budget, admitting = self._budget, True
        while budget > 0 and len(chunks) < self._settings.max_seqs:
            if len(chunks) == len(self.running) and not (admitting and self._admit()):
                break
            request = self.running[len(chunks)]
            room = min(budget, self._restart_length(request) - request.cached)
            tokens = request.tokens[request.cached : request.cached + room]
            # A step gives one token more than it accepts drafts.
            wanted = min(self._settings.speculate, request.limit - len(request.tokens) - 1)
            # Followers are forked at the prompt's end, so no draft may follow it.
            draft_room = 0 if request.followers else min(wanted, room - len(tokens))
            if self._cache.reserve(request.index, len(tokens) + draft_room):
                chunks.append(Chunk(request, request.cached, tokens, draft_room))
                budget -= len(tokens) + draft_room
            else:
                self._requeue(self.running[-1])
                self._stats["preemptions"] += 1
                admitting = False
        return chunks

    def commit(self, request: Request, end: int) -> None:
        """Keep the request's tokens up to `end`. Rejected drafts after it are overwritten later."""
        self._cache.commit(request.index, request.tokens[request.cached : end], end)
        request.cached = end

    def fork(self, request: Request) -> None:
        """Start the followers from a request's finished prefill. Those without room wait."""
        followers, request.followers = request.followers, []
        children = [each for each in followers if not each.finished]
        count = self._cache.fork(request.index, [child.index for child in children])
        self.running += children[:count]
        self._waiting.extendleft(reversed(children[count:]))
        for follower in children[:count] + [each for each in followers if each.finished]:
            self._resume(follower, request.cached)

    def finish(self, request: Request) -> None:
        self.running.remove(request)
        self._cache.free(request.index)

    def _is_cancelled(self, request: Request) -> bool:
        """A cancelled request still does the prefill that a follower waits for."""
        return request.index in self._cancelled and all(map(self._is_cancelled, request.followers))

    def _restart_length(self, request: Request) -> int:
        """How many tokens the request can compute with the frequencies that its keys have."""
        length = self._cache.restart_length
        return length if length is not None and request.rope_length <= length else sys.maxsize

    def _must_restart(self, request: Request) -> bool:
        return request.first_sampled >= self._restart_length(request)

    def _admit(self) -> bool:
        while self._waiting and self._is_cancelled(self._waiting[0]):
            self._waiting.popleft()
        if not self._waiting:
            return False
        if sum(1 + len(each.followers) for each in self.running) >= self._settings.max_seqs:
            return False
        request = self._waiting[0]
        if self._must_restart(request):
            request.restarted_at = self._restart_length(request) + 1
        hit = self._cache.admit(
            request.index, request.tokens, request.rope_length, request.first_sampled
        )
        if hit is None:
            return False
        self._resume(request, hit)
        self.running.append(self._waiting.popleft())
        return True

    def _resume(self, request: Request, cached: int) -> None:
        self._stats["cached_tokens"] += 0 if request.admitted else cached
        request.cached, request.admitted = cached, True

    def _requeue(self, request: Request) -> None:
        self.finish(request)
        self._waiting.appendleft(request)
