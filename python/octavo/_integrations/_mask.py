"""What transformers hands from layer to layer in place of a mask tensor."""

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers import masking_utils

from octavo import _core
from octavo._check import Check
from octavo._integrations._sequences import Flags, Sequences, joined, scan, whole_rows, within

_PIECE_BYTES = 1 << 24
_NO_TENSOR = (
    "octavo: this model computes with its attention mask, but Octavo's Mask is no tensor; "
    'load it with attn_implementation="sdpa" or "eager"'
)


class Mask:
    """One step's sequences, and their bindings, which the layers share.

    It is no tensor, so a model that computes with its mask fails instead of ignoring it.
    """

    ndim = 4  # To transformers, this says that the mask is ready.

    def __init__(self, sequences: Sequences, batch: int, queries: int, keys: int) -> None:
        self.shape = (batch, 1, queries, keys)
        self._sequences = sequences
        self._steps: dict[int, _core._DenseStep] = {}

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float | None, sinks: Any
    ) -> Tensor:
        """From ``[batch, heads, tokens, dim]`` tensors to ``[batch, tokens, heads, dim]``."""
        own = self._sequences
        apart = 0  # The pages from one batch row to the next, if each key is a page.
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
    if 0 in sizes:  # One sequence, of padding.
        return Mask(whole_rows([(0, 0)], 0, 0, (None, None)), *sizes)
    window, position = _window(mask_function, local_size), q_offset - kv_offset
    if window is None or position < 0:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

        def piece(first: int, count: int) -> Any:
            place = (batch_size, count, kv_length, q_offset + first, kv_offset)
            return masking_utils.sdpa_mask(*place, mask_function, attention_mask, **options)

        return Mask(joined(scan(_pieces(piece, *sizes))), *sizes)
    if attention_mask is None:
        return Mask(whole_rows([(0, kv_length)] * batch_size, q_length, position, window), *sizes)

    # Keys past the end of the tokenizer's mask are a static cache's free room.
    known = attention_mask.cpu().numpy()[:, kv_offset : kv_offset + kv_length].astype(np.bool_)
    rows = [row.tobytes() for row in known] * (batch_size if len(known) == 1 else 1)
    if not any(0 in row.strip(b"\0") for row in rows):
        spans = [(max(row.find(1), 0), row.rfind(1) + 1) for row in rows]
        return Mask(whole_rows(spans, q_length, position, window), *sizes)
    live = np.zeros((batch_size, kv_length), np.bool_)
    live[:, : known.shape[1]] = known
    positions = np.arange(position, position + q_length)
    left, right = (position + q_length + kv_length if side is None else side for side in window)
    return Mask(joined(within(live, positions - left, positions + right + 1)), *sizes)


def read_mask(check: Check, mask: Tensor, batch: int, queries: int, keys: int) -> Mask:
    """From a caller's own ``[batch, 1, queries, keys]`` tensor, of flags or to be added."""
    own = getattr(mask, "shape", ())
    rows, tokens = (1 if own[i : i + 1] == (1,) else size for i, size in ((0, batch), (2, queries)))
    check.shape("attention_mask", mask, rows, "heads", tokens, keys)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        check.fail(f"attention_mask is {mask.dtype}, but must be bool or a float", TypeError)
    mask = mask.expand(batch, -1, queries, keys)
    sizes = (batch, queries, keys)
    return Mask(joined(scan(_pieces(lambda i, n: mask[:, :, i : i + n], *sizes))), *sizes)


def _pieces(
    piece: Callable[[int, int], Tensor], batch: int, queries: int, keys: int
) -> Iterator[Flags]:
    step = max(_PIECE_BYTES // (batch * keys), 1)
    for first in range(0, queries, step):
        mask = seen = piece(first, min(step, queries - first))
        if mask.is_floating_point():
            seen = mask == 0
            if len(bias := mask[~(seen | (mask <= torch.finfo(mask.dtype).min))]):
                raise ValueError(
                    f"octavo: attention_mask holds {float(bias[0])}, but must hold only 0, and "
                    f"-inf or the least {mask.dtype}; a bias is not supported"
                )
        if seen.shape[1] > 1 and (seen != seen[:, :1]).any():
            raise ValueError("octavo: attention_mask differs between heads, but must not")
        yield seen[:, 0].cpu().numpy()


def _window(function: object, size: int | None) -> tuple[int | None, int | None] | None:
    """How far a query sees to the left and right, under the rules that need no scan."""
    if function is masking_utils.causal_mask_function:
        return None, 0
    if function is masking_utils.bidirectional_mask_function:
        return None, None
    if size is None:
        return None
    if _same(function, masking_utils.sliding_window_causal_mask_function(size)):
        return size - 1, 0
    if _same(function, masking_utils.sliding_window_bidirectional_mask_function(size)):
        return size, size
    return None


def _same(a: object, b: object) -> bool:
    """Whether two closures have the same code over the same numbers and closures."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        cells = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b))
        return a.__code__ is b.__code__ and _same(*cells)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, int) and isinstance(b, int) and a == b
