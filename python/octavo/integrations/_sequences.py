"""States a mask as Octavo's sequences.

Keys that no query of a batch row sees are padding. Of the others, each query must see one stretch.
Neighbouring queries whose stretches move as those of one sequence do become one sequence. That
covers causal and full attention, windows, chunks, packed sequences and blocks of image tokens.

This runs once a step, in NumPy, which is far quicker than torch on arrays this small.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import octavo

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

# How a query's stretch follows from that of the query before.
_BREAKS, _GROWS, _STAYS, _SHRINKS = range(4)


class Stretches(NamedTuple):
    """A query sees the live keys from number `begin` up to number `end`, counting only those."""

    live: Flags  # [batch, keys]
    begin: Ints  # [batch, queries]
    end: Ints


def within(live: Flags, begin: Ints, end: Ints) -> Stretches:
    """From bounds that count every key. They may lie outside, and broadcast over the batch."""
    before = np.zeros((len(live), live.shape[1] + 1), np.int64)
    live.cumsum(1, out=before[:, 1:])
    rows = np.arange(len(live))[:, None]
    return Stretches(live, *(before[rows, x.clip(0, live.shape[1])] for x in (begin, end)))


def scan(pieces: Iterable[Flags]) -> Stretches:
    """From a ``[batch, queries, keys]`` mask, cut along its queries."""
    live, summaries = np.zeros((), np.bool_), []
    for seen in pieces:
        live = live | seen.any(1)
        count = np.count_nonzero(seen, axis=2)
        end = (seen.shape[2] - seen[..., ::-1].argmax(2)) * (count > 0)
        summaries.append((seen.argmax(2), end, count))
    begin, end, count = np.concatenate(summaries, axis=2)
    stretches = within(live, begin, end)
    if len(broken := np.argwhere(stretches.end - stretches.begin != count)):
        row, query = broken[0]
        raise ValueError(
            f"octavo: attention_mask hides from query {query} of batch row {row} a key between "
            f"{begin[row, query]} and {end[row, query] - 1} that another query sees, but a query "
            "must see one stretch of the keys that are not padding"
        )
    return stretches


class Sequences:
    """A batch row is one page. If padding lies between its live keys, each key is a page."""

    def __init__(self, stretches: Stretches) -> None:
        self._live, begin, end = stretches
        links, width = _links(begin, end)
        begin, end = begin.ravel(), end.ravel()

        # A sequence has one kind of link throughout.
        previous = np.concatenate([[_BREAKS], links[:-1]])
        opens = (links == _BREAKS) | ((previous != _BREAKS) & (previous != links))
        first = np.flatnonzero(opens)
        last = np.append(first[1:], len(links)) - 1
        kind = np.where(first == last, _STAYS, links[last])

        self._rows = first // stretches.begin.shape[1]
        self.paged_by_key = bool((np.diff(self._live, prepend=False).sum(1) > 2).any())
        offset = 0 if self.paged_by_key else self._live.argmax(1)[self._rows]
        begin, first_end = begin[first] + offset, end[first] + offset
        self.window = None if width is None else (width - 1, None)
        self._query_lens, self._kv_lens = last - first + 1, end[last] + offset
        self._kv_starts, self._causal = begin, kind == _GROWS
        # A growing stretch ends at its query, and a shrinking one begins with its query's window.
        shrinking = np.where(kind == _SHRINKS, begin + (width or 1) - 1, 0)
        self._q_starts = np.where(self._causal, first_end - 1, shrinking)

    def __len__(self) -> int:
        return len(self._rows)

    def batch(self, pages_per_row: int) -> octavo.Batch:
        table = self._rows[:, None] * pages_per_row
        if self.paged_by_key:
            table = table + np.argsort(~self._live, axis=1, kind="stable")[self._rows]
        return octavo.Batch(
            self._query_lens,
            self._kv_lens,
            table,
            causal=self._causal,
            q_starts=self._q_starts,
            kv_starts=self._kv_starts,
        )


def _links(begin: Ints, end: Ints) -> tuple[Ints, int | None]:
    """Each query's link, and the width of the window if a stretch's beginning ever moves."""
    links = np.full(begin.shape, _BREAKS)
    if begin.shape[1] == 1:
        return links.ravel(), None
    left, right, size = np.diff(begin), np.diff(end), (end - begin)[:, :-1]
    stays = (left == 0) & (right == 0)
    grows = (left == 0) & (right == 1) & (size > 0)
    slides = (left == 1) & (right == 1) & (size > 0)
    shrinks = (left == 1) & (right == 0)
    width = None
    if slides.any() or shrinks.any():
        width = int(size[slides].max() if slides.any() else (end - begin).max())
        grows = (grows & (size < width)) | (slides & (size == width))
        # Such queries stand at 0 and on, where a window hides nothing from the first `width`.
        stays &= (np.arange(1, begin.shape[1]) % width != 0) | (size == 0)
    links[:, 1:] = np.select([grows, stays, shrinks], [_GROWS, _STAYS, _SHRINKS], _BREAKS)
    return links.ravel(), width
