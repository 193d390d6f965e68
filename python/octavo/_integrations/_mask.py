"""What transformers hands from layer to layer in place of a mask tensor."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers import masking_utils

from octavo import _core
from octavo._check import Check
from octavo._integrations._sequences import (
    Flags,
    Sequences,
    Stretches,
    Window,
    joined,
    scan,
    whole_rows,
    within,
)

_PIECE_BYTES = 1 << 24
# An additive mask hides a key with -10000 or less, as older models write it. bfloat16 rounds that
# to this value. Such a key's weight is exactly 0, unless its score leads by nearly as much.
_HIDDEN = -9984
_NO_TENSOR = (
    "octavo: this model computes with its attention mask, but Octavo's Mask is no tensor; "
    'load it with attn_implementation="sdpa" or "eager"'
)


class Origin(NamedTuple):
    """What a mask was made from, which is needed to narrow it to packed sequences."""

    stretches: Callable[[], Stretches]  # Most steps never call it.
    position: int | None  # The index of the first query's own key; None if that is unknown.
    cached: int = 0  # The tokens before this step, including those that a sliding cache dropped.
    by_position: bool = False  # What a query sees depends on where its own key is.
    from_tensor: bool = False  # The caller gave a 4D mask.
    chunk: int | None = None  # The chunk size of chunked attention.


class Mask:
    """One step's sequences, and their bindings, which the layers share.

    It is no tensor, so a model that computes with its mask fails instead of ignoring it.
    """

    ndim = 4  # transformers passes on a mask of 4 dimensions as it is.

    def __init__(
        self, sequences: Sequences, origin: Origin, batch: int, queries: int, keys: int
    ) -> None:
        self.shape = (batch, 1, queries, keys)
        self.origin = origin
        self.separated: dict[tuple[int, ...], tuple[Mask | None, object]] = {}  # See `separate`.
        self._sequences = sequences
        self._steps: dict[int, _core._DenseStep] = {}

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float | None, sinks: Any
    ) -> Tensor:
        """From ``[batch, heads, tokens, dim]`` tensors to ``[batch, tokens, heads, dim]``."""
        own = self._sequences
        # With padding between live keys, each key is a page, and a batch row has `apart` pages.
        apart = 0
        if own.keys is not None:
            apart, k, v = v.shape[1] * v.shape[2], _by_key(k), _by_key(v)
        if (step := self._steps.get(apart)) is None:
            table = own.rows * apart + own.keys if apart else own.rows
            step = self._steps[apart] = _core._DenseStep(
                own.query_lens,
                own.kv_lens,
                table,
                own.causal,
                own.q_starts,
                own.kv_starts,
                own.window,
            )
        out: Tensor = step.attend(q, k, v, scale, softcap, sinks)
        return out

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise ValueError(_NO_TENSOR)

    __getitem__ = __torch_function__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NO_TENSOR)


def _by_key(cache: Tensor) -> Tensor:
    """Pages of one token. Key `j` of batch row `b` is page ``b * kv_heads * keys + j``."""
    batch, kv_heads, keys, dim = cache.shape
    pages = ((batch - 1) * kv_heads + 1) * keys
    return cache.contiguous().as_strided((pages, kv_heads, 1, dim), (dim, keys * dim, dim, 1))


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    **options: Any,
) -> Mask:
    """The function for ``AttentionMaskInterface``. `attention_mask` is the tokenizer's."""
    if isinstance(attention_mask, Mask):  # For a static cache, generate has made it already.
        return attention_mask
    if attention_mask is not None:
        shared = attention_mask.shape[:1] == (1,)
        Check("octavo").shape("attention_mask", attention_mask, 1 if shared else batch_size, "keys")
    q_offset, kv_offset, sizes = int(q_offset), int(kv_offset), (batch_size, q_length, kv_length)
    position = q_offset - kv_offset
    if 0 in sizes:  # One empty sequence.
        empty = Stretches(np.zeros((0, 0), np.bool_), *np.zeros((2, 0, 0), np.int64))
        return Mask(whole_rows([(0, 0)], 0, 0, (None, None)), Origin(lambda: empty, None), *sizes)
    chunk = getattr(options.get("config"), "attention_chunk_size", None)
    chunk = chunk if chunk == local_size else None
    window = _window(mask_function, None if chunk else local_size, q_length, position, options)

    # In cross attention, the queries have no keys of their own.
    full = window == (None, None)
    spare_keys = kv_length - position - q_length
    placed = position >= 0 and (spare_keys == 0 if full else spare_keys >= 0)
    facts = (position, q_offset, not full, False, chunk) if placed else (None,)
    if window is None or position < 0:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

        def piece(first: int, count: int) -> Any:
            place = (batch_size, count, kv_length, q_offset + first, kv_offset)
            return masking_utils.sdpa_mask(*place, mask_function, attention_mask, **options)

        scanned = scan(_pieces(piece, *sizes))
        return Mask(joined(scanned), Origin(lambda: scanned, *facts), *sizes)

    known = None
    if attention_mask is not None:
        known = attention_mask.cpu().numpy()[:, kv_offset : kv_offset + kv_length].astype(np.bool_)
    origin = Origin(partial(_window_stretches, window, known, position, *sizes), *facts)
    if known is None:
        spans = [(0, kv_length)] * batch_size
    else:
        rows = [row.tobytes() for row in known] * (batch_size if len(known) == 1 else 1)
        if any(0 in row.strip(b"\0") for row in rows):  # Padding lies between live keys.
            return Mask(joined(origin.stretches()), origin, *sizes)
        spans = [(max(row.find(1), 0), row.rfind(1) + 1) for row in rows]
    return Mask(whole_rows(spans, q_length, position, window), origin, *sizes)


def _window_stretches(
    window: Window, known: Flags | None, position: int, batch: int, queries: int, keys: int
) -> Stretches:
    """`known` is the tokenizer's mask. Keys past its end are a static cache's free room."""
    live = np.full((batch, keys), known is None)
    if known is not None:
        live[:, : known.shape[1]] = known
    positions = np.arange(position, position + queries)
    left, right = (position + queries + keys if side is None else side for side in window)
    return within(live, positions - left, positions + right + 1)


def read_mask(check: Check, mask: Tensor, batch: int, queries: int, keys: int) -> Mask:
    """From a caller's own ``[batch, 1, queries, keys]`` tensor, boolean or additive."""
    own = getattr(mask, "shape", ())
    rows, tokens = (1 if own[i : i + 1] == (1,) else size for i, size in ((0, batch), (2, queries)))
    check.shape("attention_mask", mask, rows, "heads", tokens, keys)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        check.fail(f"attention_mask is {mask.dtype}, but must be bool or a float", TypeError)
    check.constant(attention_mask=mask)
    mask = mask.expand(batch, -1, queries, keys)
    sizes = (batch, queries, keys)
    scanned = scan(_pieces(lambda i, n: mask[:, :, i : i + n], *sizes))
    origin = Origin(lambda: scanned, 0 if queries == keys else None, from_tensor=True)
    return Mask(joined(scanned), origin, *sizes)


def _pieces(
    piece: Callable[[int, int], Tensor], batch: int, queries: int, keys: int
) -> Iterator[Flags]:
    step = max(_PIECE_BYTES // (batch * keys), 1)
    for first in range(0, queries, step):
        mask = seen = piece(first, min(step, queries - first))
        if mask.is_floating_point():
            seen = mask == 0
            if len(bias := mask[~(seen | (mask <= _HIDDEN))]):
                raise ValueError(
                    f"octavo: attention_mask holds {float(bias[0])}, but must hold only 0, and "
                    "-10000 or less; a bias is not supported"
                )
        if seen.shape[1] > 1 and (seen != seen[:, :1]).any():
            raise ValueError("octavo: attention_mask differs between heads, but must not")
        yield seen[:, 0].cpu().numpy()


def _window(
    function: object, size: int | None, queries: int, position: int, options: dict[str, Any]
) -> Window | None:
    """The mask as a window, if transformers says that it is one. `size` is a sliding window's."""
    if function is masking_utils.causal_mask_function:
        return None, 0
    if function is masking_utils.bidirectional_mask_function:
        return None, None
    if not size or "config" not in options:  # Only the config tells a window from a chunk.
        return None
    # transformers clears these flags whenever it lays another rule over the sliding window.
    if options.get("allow_is_causal_skip"):
        return size - 1, 0
    if options.get("allow_is_bidirectional_skip"):
        return size, size
    # It clears them too to decode over a static cache, which holds no key from before the window.
    # So image blocks can add no key, and a model's own rule would have set `use_vmap`.
    if queries == 1 and position < size and options.get("use_vmap") is False:
        return size - 1, 0
    return None
