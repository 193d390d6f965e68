"""FlashMLA's records and lists of cache slots, in the terms of ``octavo.mla_attention``."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

import octavo
from octavo._check import Check

State = tuple[Tensor, Tensor]

_MAX_TOPK = 4096  # The core's limit. A longer list is attended in parts.
# FlashMLA tells its quantized records apart by (head_dim, bytes).
_FORMATS = {(576, 656): "fp8_ds_mla", (512, 584): "fp8_ds_v4_mla", (512, 528): "fp8_ds_v41_mla"}
_MISSING_RECORDS = {
    (512, 288): "DeepSeek V4.1's NVFP4 record",
    (576, 352): "DeepSeek V3.2's NVFP4 record",
}
# In these, a page's scales lie after its rows, so pages cannot be joined.
_PAGED_SCALES = ("fp8_ds_v4_mla", "fp8_ds_v41_mla")


def record_format(check: Check, name: str, cache: Tensor, head_dim: int) -> str:
    """The ``kv_format`` of a quantized ``[blocks, slots, kv_heads, row]`` cache."""
    check.constant(**{name: cache})
    size = cache.shape[3] * cache.element_size()
    found = f"{name} has {size} bytes a token at a head_dim of {head_dim}"
    if record := _MISSING_RECORDS.get((head_dim, size)):
        check.fail(f"{found}, which is {record}, but Octavo reads only FlashMLA's FP8 records")
    # At other sizes, the core checks the bytes against its own record.
    return _FORMATS.get((head_dim, size), "fp8_ds_mla")


class Listed(NamedTuple):
    """A ``[blocks, slots, row]`` cache, and each token's slots in it."""

    cache: Tensor
    slots: Tensor

    def pages(self, seqs: int, kv_format: str | None) -> tuple[Tensor, Tensor]:
        """The cache and a table that has all pages in order, so that slots are positions."""
        cache = self.cache
        is_flat = cache.numel() and cache.stride(0) == cache.shape[1] * cache.stride(1)
        if is_flat and kv_format not in _PAGED_SCALES:
            cache = cache.flatten(0, 1)[None]  # As one page, it needs a table of one column.
        table = torch.arange(len(cache), dtype=torch.int32, device=cache.device)
        return cache, table.expand(seqs, -1)


def cut(lists: Tensor, lengths: Tensor) -> Tensor:
    """`lists`, with padding from each one's length on."""
    places = torch.arange(lists.shape[-1], device=lists.device)
    return lists.masked_fill(places >= lengths[..., None], -1)


def attend_lists(
    q: Tensor, query_lens: Tensor, own: Listed, extra: Listed | None = None, **options: Any
) -> Iterator[State]:
    """One softmax over both caches, or one for each part of lists that are too long for that."""
    layout = len(query_lens), options.get("kv_format")
    cache, table = own.pages(*layout)
    kv_lens = torch.full_like(query_lens, cache.shape[0] * cache.shape[1])
    extra_parts: Sequence[Tensor] = ()
    if extra is not None:
        options["extra_kv_cache"], options["extra_block_table"] = extra.pages(*layout)
        extra_parts = extra.slots.split(_MAX_TOPK, dim=1)
    parts = zip_longest(own.slots.split(_MAX_TOPK, dim=1), extra_parts, fillvalue=own.slots[:, :0])
    for indices, extra_indices in parts:
        options |= {"indices": indices, "extra_indices": None if extra is None else extra_indices}
        yield octavo.mla_attention(q, cache, query_lens, kv_lens, table, return_lse=True, **options)


def join(check: Check, parts: Sequence[State], sink: Tensor | None) -> State:
    """The sink scales the result, since FlashMLA's lse leaves it out."""
    out, lse = parts[0] if len(parts) == 1 else octavo.merge_states(*zip(*parts, strict=True))
    if sink is not None:
        # In float32, torch's sigmoid rounds by an element's place in the batch.
        share = (lse.double() - check.shape("attn_sink", sink, "heads")).sigmoid().float()
        out *= share.masked_fill(lse.isneginf(), 0)[..., None]
    return out, lse
