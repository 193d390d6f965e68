"""Transformers' paged cache, as Octavo's pages and batches.

Transformers has an allocator for each kind of layer: full, sliding or MLA. A block of an allocator
holds a page of each of its layers. A step lists the slot of every key that it reads or writes.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cache_allocators import (
    FullAttentionCacheAllocator,
    MLACacheAllocator,
    SlidingAttentionCacheAllocator,
)

import octavo
from octavo._core import HEAD_DIM_STEP


def layer_pages(
    module: torch.nn.Module, allocator: Any, layer: int, most_keys: int
) -> tuple[Tensor, ...]:
    """Views of a layer's keys and values, or of its latents. Empty if they must be gathered.

    `most_keys` is the most that a request reads in this step.
    """
    size, kind = allocator.tokens_per_page, type(allocator)
    apart = allocator.block_physical_stride // size  # From a layer's page to its next.
    if kind is MLACacheAllocator:
        pages = allocator.cache_tensor.unflatten(0, (-1, size))
        return (pages[allocator.layer_indices.index(layer) :: apart],) if _absorbs(module) else ()
    if kind is SlidingAttentionCacheAllocator:
        # The keys lie in a ring of one window. A table can follow it only if it ends with a page.
        # In a step that reads more, a prompt's chunk overwrites keys that its first queries see.
        if allocator.sliding_window % size or most_keys > allocator.sliding_window:
            return ()
    elif not allocator.supports_block_table:
        return ()
    if allocator.head_dim % HEAD_DIM_STEP:
        return ()
    keys, values = FullAttentionCacheAllocator.get_cache_for_block_table(allocator, layer)
    return keys[::apart], values[::apart]


def _absorbs(module: Any) -> bool:
    """Whether an MLA layer's keys and values are its latents times ``kv_b_proj.weight``."""
    linear, expand = getattr(module, "kv_b_proj", None), getattr(module, "expand_kv", None)
    return (
        getattr(expand, "__module__", "").startswith("transformers.models.")
        and type(linear) is torch.nn.Linear
        and type(linear.weight) is torch.nn.Parameter  # Neither quantized nor sharded.
        and "forward" not in vars(linear)  # Accelerate and some adapters wrap it there.
        and linear.bias is None
        and not (linear.weight.is_meta or linear._forward_hooks or linear._forward_pre_hooks)
        and linear.in_features % HEAD_DIM_STEP == module.qk_rope_head_dim % HEAD_DIM_STEP == 0
    )


def paged_batch(allocator: Any, kwargs: dict[str, Any]) -> tuple[octavo.Batch, int]:
    """The step over `layer_pages`, and the keys that a row of its table covers."""
    slots, written = (kwargs[name][allocator.index] for name in ("read_index", "write_index"))
    if len(slots) == 0:  # A step of whole prompts reads only what it writes.
        slots = written
    elif isinstance(allocator, SlidingAttentionCacheAllocator):
        slots = slots.masked_scatter(slots == allocator.sentinel_index, written)
    offsets, last, size = kwargs["cu_seq_lens_k"], len(slots) - 1, allocator.tokens_per_page
    starts = offsets[:-1]
    skipped = slots[starts.clamp(max=last)] % size  # In a ring, the oldest key may lie mid-page.
    columns = torch.arange(0, kwargs["max_length_k"] + size, size, device=slots.device)
    first_keys = starts[:, None] + (columns - skipped[:, None]).clamp(min=0)
    table = slots[first_keys.clamp(max=last)] // allocator.block_physical_stride
    query_lens = kwargs["cu_seq_lens_q"].diff()
    batch = octavo.Batch(query_lens, skipped + offsets.diff(), table, kv_starts=skipped)
    return batch, len(columns) * size


def gathered_batch(kwargs: dict[str, Any]) -> octavo.Batch:
    """The step over one page, which holds all the keys that transformers has gathered."""
    offsets = kwargs["cu_seq_lens_k"]
    table = torch.zeros_like(offsets[:-1])[:, None]
    return octavo.Batch(kwargs["cu_seq_lens_q"].diff(), offsets[1:], table, kv_starts=offsets[:-1])
