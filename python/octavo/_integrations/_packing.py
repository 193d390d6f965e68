"""Keeps apart the sequences that a caller has packed into one batch row.

transformers puts their boundaries into the mask only if there is no cache and no padding mask.
Otherwise they reach the attention function as keywords, which FlashAttention reads, and Octavo too.
"""

import operator
from typing import Any

import numpy as np
import torch

from octavo._check import Check
from octavo._integrations._mask import Mask, Origin
from octavo._integrations._sequences import Ints, Stretches, joined, within

_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "position_ids")

# For each query, [batch, queries]: the first key of its sequence, and the key after the last.
_Bounds = tuple[Ints, Ints]


def separate(check: Check, mask: Mask, kwargs: dict[str, Any], maybe_foreign: bool) -> Mask:
    """`mask`, narrowed so that each query sees only its own sequence.

    A model may hand its text's keywords to its vision tower too. With `maybe_foreign`, keywords
    that count other tokens than this layer's are taken to be those, and are ignored.
    """
    if mask.shape[2] == 1 and kwargs.get("cu_seq_lens_q") is kwargs.get("cu_seq_lens_k") is None:
        return mask
    given = tuple(map(kwargs.get, _KEYWORDS))
    # All layers of a step pass the same tensors. `mask.separated` holds them, so no id is reused.
    key = (maybe_foreign, *map(id, given))
    if key not in mask.separated:
        bounds = _bounds(check, mask, maybe_foreign, *given)
        mask.separated[key] = (None if bounds is None else _narrowed(check, mask, bounds), given)
    return mask.separated[key][0] or mask


def _bounds(check: Check, mask: Mask, maybe_foreign: bool, *given: Any) -> _Bounds | None:
    cu_q, cu_k, seq_idx, position_ids = given
    origin, (batch, _, queries, _) = mask.origin, mask.shape
    if cu_q is not None or cu_k is not None:
        return _from_offsets(check, mask, cu_q, cu_q if cu_k is None else cu_k, maybe_foreign)

    name, labels = ("position_ids", position_ids) if seq_idx is None else ("seq_idx", seq_idx)
    # With a caller's own mask, positions may repeat for other reasons, as in a tree of drafts.
    if labels is None or (seq_idx is None and origin.from_tensor):
        return None
    labels = labels if isinstance(labels, torch.Tensor) else torch.as_tensor(labels)
    if labels.shape not in ((1, queries), (batch, queries)):
        if seq_idx is None or maybe_foreign:  # Images have position_ids of other shapes.
            return None
        check.shape(name, labels, batch, queries)
    if origin.position is None and not origin.from_tensor:  # Cross attention has other keys.
        return None
    # Most prompts are one sequence. For a short one, lists tell that faster than NumPy.
    rows, goes_on = labels.tolist(), operator.lt if seq_idx is None else operator.eq
    if all(all(map(goes_on, row, row[1:])) for row in rows):
        return None

    values = np.broadcast_to(rows, (batch, queries))
    position = origin.position or 0
    starts = np.zeros((batch, queries), np.bool_)
    for row, live in enumerate(origin.stretches().live[:, position : position + queries]):
        if len(tokens := np.flatnonzero(live)):  # The labels of padding mean nothing.
            own = values[row, tokens]
            starts[row, tokens[1:]] = own[1:] == own.min() if seq_idx is None else np.diff(own) != 0
    if not starts.any():
        return None
    if origin.position is None or origin.cached:
        row, query = np.argwhere(starts)[0]
        check.fail(
            f"{name} starts a new sequence at token {query} of batch row {row}, but does not say "
            "to which sequence the cache's keys belong; pass cu_seq_lens_q and cu_seq_lens_k"
        )
    index = np.arange(queries)
    ends = np.where(np.roll(starts, -1, axis=1), index + 1, queries)
    return (
        np.maximum.accumulate(index * starts, axis=1),
        np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1],
    )


def _from_offsets(
    check: Check, mask: Mask, cu_q: Any, cu_k: Any, maybe_foreign: bool
) -> _Bounds | None:
    """The offsets count through the batch rows, laid end to end."""
    origin, (batch, _, queries, keys) = mask.origin, mask.shape
    if cu_q is None:
        check.fail("cu_seq_lens_k is given, but needs cu_seq_lens_q, which is None")
    q_ends = _offsets(check, "cu_seq_lens_q", cu_q)
    k_ends = _offsets(check, "cu_seq_lens_k", cu_k)
    if origin.by_position and batch == 1 and len(q_ends) == 2:
        return None  # One sequence. generate repeats the prompt's offsets at every step.
    if q_ends[-1] != batch * queries:
        if maybe_foreign:
            return None
        if not _padding_follows(origin, batch, queries, q_ends[-1]):
            check.fail(
                f"cu_seq_lens_q ends with {q_ends[-1]}, but must end with the number of queries, "
                f"{batch * queries}"
            )
        q_ends, k_ends = np.append(q_ends, queries), np.append(k_ends, queries)

    # The offsets count the keys that a sliding cache has dropped, but not a static one's free room.
    row_keys = keys if origin.position is None else origin.cached + queries
    dropped = 0 if origin.position is None else origin.cached - origin.position
    rows = np.arange(batch)[:, None]
    seqs = np.searchsorted(q_ends, rows * queries + np.arange(queries), side="right") - 1
    begin, end = k_ends[seqs] - rows * row_keys, k_ends[seqs + 1] - rows * row_keys
    wrong = (begin < 0) | (end > row_keys)
    rule = f"lie within its batch row's {row_keys} keys"
    if origin.by_position:
        own_keys = origin.cached + np.arange(queries)
        wrong |= (begin > own_keys) | (end != origin.cached + q_ends[seqs + 1] - rows * queries)
        rule += ", and end with those of its queries"
    if wrong.any():
        seq = seqs[wrong][0]
        check.fail(
            f"cu_seq_lens_k[{seq}:{seq + 2}] is {k_ends[seq : seq + 2].tolist()}, but a "
            f"sequence's keys must {rule}"
        )
    return begin - dropped, end - dropped


def _offsets(check: Check, name: str, given: Any) -> Ints:
    offsets = torch.as_tensor(given).cpu()
    check.lengths(name, offsets)
    return offsets.long().numpy()


def _padding_follows(origin: Origin, batch: int, queries: int, tokens: int) -> bool:
    """Whether the step may be one row of `tokens` packed tokens that is padded at its end."""
    return (
        origin.by_position
        and (batch, origin.cached) == (1, 0)
        and tokens < queries
        and bool(origin.stretches().live[0, :tokens].all())
    )


def _narrowed(check: Check, mask: Mask, bounds: _Bounds) -> Mask | None:
    """None if `mask` keeps the sequences apart already."""
    live, begin, end = mask.origin.stretches()
    own = within(live, *bounds)
    new_begin, new_end = np.maximum(begin, own.begin), np.minimum(end, own.end)
    counts = (new_end - new_begin).clip(0)
    if (counts == end - begin).all():
        return None
    batch, _, queries, keys = mask.shape
    if (chunk := mask.origin.chunk) is not None and mask.origin.cached + queries > chunk:
        check.fail(
            f"sequences are packed into a row of more than attention_chunk_size, {chunk}, but the "
            "mask counts chunks from the row's start; pass use_cache=False and no attention_mask"
        )
    narrow = Stretches(live, new_begin * (counts > 0), new_end * (counts > 0))
    return Mask(
        joined(narrow), mask.origin._replace(stretches=lambda: narrow), batch, queries, keys
    )
