"""States a mask as Octavo's sequences.

Keys that no query of a batch row sees are padding. Of the others, each query must see one stretch.
Neighbouring queries whose stretches move as those of one sequence do become one sequence. That
covers causal and full attention, windows, chunks, packed sequences and blocks of image tokens.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

# How a query's stretch follows from that of the query before.
_BREAKS, _GROWS, _STAYS, _SHRINKS = range(4)


class Sequences(NamedTuple):
    """The arguments of a ``Batch``, as arrays or lists, but for the table."""

    rows: Any  # [seqs, 1]: each one's batch row.
    keys: Ints | None  # [seqs, keys]: where padding lies between live keys, the live ones first.
    window: tuple[int | None, int | None]
    query_lens: Any
    kv_lens: Any
    causal: Any
    q_starts: Any
    kv_starts: Any


class Stretches(NamedTuple):
    """A query sees the live keys from number `begin` up to number `end`, counting only those."""

    live: Flags  # [batch, keys]
    begin: Ints  # [batch, queries]
    end: Ints


def whole_rows(
    spans: list[tuple[int, int]], queries: int, position: int, window: tuple[int | None, int | None]
) -> Sequences:
    """One for each batch row, if its live keys are one span and one rule holds for all.

    This is nearly every step, and takes a tenth of the time that NumPy needs for `joined`.
    """
    kv_starts, kv_lens = zip(*spans, strict=True)
    count = len(spans)
    rows = [[row] for row in range(count)]
    causal = window[1] == 0
    return Sequences(
        rows, None, window, [queries] * count, kv_lens, causal, [position] * count, kv_starts
    )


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


def joined(stretches: Stretches) -> Sequences:
    """As few sequences as the links between neighbouring queries allow."""
    live, begin, end = stretches
    links, width = _links(begin, end)
    # A sequence has one kind of link throughout.
    previous = np.concatenate([[_BREAKS], links[:-1]])
    first = np.flatnonzero((links == _BREAKS) | ((previous != _BREAKS) & (previous != links)))
    last = np.append(first[1:], len(links)) - 1
    kind = np.where(first == last, _STAYS, links[last])

    rows = first // begin.shape[1]
    holes = (np.diff(live, prepend=False).sum(1) > 2).any()
    offset = 0 if holes else live.argmax(1)[:, None]
    begin, end = (begin + offset).ravel(), (end + offset).ravel()
    # A growing stretch ends at its query, and a shrinking one begins with its query's window.
    shrinking = np.where(kind == _SHRINKS, begin[first] + (width or 1) - 1, 0)
    return Sequences(
        rows=rows[:, None],
        keys=np.argsort(~live, axis=1, kind="stable")[rows] if holes else None,
        window=(None if width is None else width - 1, None),
        query_lens=last - first + 1,
        kv_lens=end[last],
        causal=kind == _GROWS,
        q_starts=np.where(kind == _GROWS, end[first] - 1, shrinking),
        kv_starts=begin[first],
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
