"""What transformers hands from layer to layer in place of a mask tensor."""

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers import masking_utils

import octavo
from octavo._check import Check
from octavo._tensors import bind
from octavo.integrations._sequences import Flags, Sequences, Stretches, scan, within

_PIECE_BYTES = 1 << 24


class Mask:
    """One step's sequences, and their bindings, which the layers share.

    It is no tensor, so a model that computes with its mask fails instead of ignoring it.
    """

    ndim = 4  # To transformers, this says that the mask is ready.

    def __init__(self, stretches: Stretches) -> None:
        self.shape = (len(stretches.live), 1, stretches.begin.shape[1], stretches.live.shape[1])
        self._sequences = Sequences(stretches)
        self._bindings: dict[tuple[object, ...], octavo.Binding] = {}

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, *, softcap: float | None, **options: Any
    ) -> Tensor:
        """From ``[tokens, heads, dim]`` over ``[batch, kv_heads, keys, dim]``."""
        sequences, (_, kv_heads, keys, _) = self._sequences, k.shape
        k, v = (_by_key(x) if sequences.paged_by_key else x.transpose(1, 2) for x in (k, v))
        layer = (q.shape, q.dtype, q.device, kv_heads, v.shape[3], softcap)
        if layer not in self._bindings:
            sizes = (q.shape[1], kv_heads, q.shape[2], k.shape[1])
            spec = octavo.AttentionSpec(
                *sizes, q.dtype, v_head_dim=v.shape[3], window=sequences.window, softcap=softcap
            )
            self._bindings[layer] = bind(
                spec,
                sequences.batch(kv_heads * keys if sequences.paged_by_key else 1),
                q.device,
                num_blocks=len(k),
                max_tokens=len(q),
                max_seqs=len(sequences),
                max_kv_len=keys,
            )
        out: Tensor = self._bindings[layer].run(q, k, v, **options)
        return out

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise ValueError(
            "octavo: this model computes with its attention mask, but Octavo's Mask is no tensor; "
            'load it with attn_implementation="sdpa" or "eager"'
        )

    __getitem__ = __torch_function__


def _by_key(cache: Tensor) -> Tensor:
    """Pages of one token. Key `j` of batch row `b` is page ``b * kv_heads * keys + j``."""
    batch, kv_heads, keys, dim = cache.shape
    pages = ((batch - 1) * kv_heads + 1) * keys
    return cache.contiguous().as_strided((pages, 1, kv_heads, dim), (dim, dim, keys * dim, 1))


@torch.compiler.disable  # type: ignore[untyped-decorator]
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
    q_offset, kv_offset = int(q_offset), int(kv_offset)
    if (reach := _reach(mask_function, local_size, q_offset + q_length + kv_length)) is not None:
        live = np.full((batch_size, kv_length), attention_mask is None)
        if attention_mask is not None:
            known = attention_mask.cpu().numpy()[:, kv_offset : kv_offset + kv_length]
            live[:, : known.shape[1]] = known
        positions = np.arange(q_length) + (q_offset - kv_offset)
        return Mask(within(live, positions - reach[0], positions + reach[1] + 1))

    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

    def piece(first: int, count: int) -> Any:
        sizes = (batch_size, count, kv_length, q_offset + first, kv_offset)
        return masking_utils.sdpa_mask(*sizes, mask_function, attention_mask, **options)

    return Mask(scan(_pieces(piece, batch_size, q_length, kv_length)))


def read_mask(check: Check, mask: Tensor, batch: int, queries: int, keys: int) -> Mask:
    """From a caller's own ``[batch, 1, queries, keys]`` tensor, of flags or to be added."""
    own = getattr(mask, "shape", ())
    rows, tokens = (1 if own[i : i + 1] == (1,) else size for i, size in ((0, batch), (2, queries)))
    check.shape("attention_mask", mask, rows, "heads", tokens, keys)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        check.fail(f"attention_mask is {mask.dtype}, but must be bool or a float", TypeError)
    mask = mask.expand(batch, -1, queries, keys)
    return Mask(scan(_pieces(lambda i, n: mask[:, :, i : i + n], batch, queries, keys)))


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


def _reach(function: object, size: int | None, far: int) -> tuple[int, int] | None:
    """How far a query sees to the left and right, under the rules that need no scan."""
    known = [
        (masking_utils.causal_mask_function, (far, 0)),
        (masking_utils.bidirectional_mask_function, (far, far)),
    ]
    if size is not None:
        known += [
            (masking_utils.sliding_window_causal_mask_function(size), (size - 1, 0)),
            (masking_utils.sliding_window_bidirectional_mask_function(size), (size, size)),
        ]
    return next((reach for rule, reach in known if _same(function, rule)), None)


def _same(a: object, b: object) -> bool:
    """Whether two closures have the same code over the same numbers and closures."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        cells = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b))
        return a.__code__ is b.__code__ and _same(*cells)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, int) and isinstance(b, int) and a == b
