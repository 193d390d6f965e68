"""What all timed calls share. Each is checked against a reference before it is timed."""

from collections.abc import Callable
from typing import Any

import torch

import octavo

Call = Callable[[], object]
# The name of a way to call a peer, and a function that checks that way and returns its call.
Offer = tuple[str, Callable[[], Call]]

BLOCK_SIZE = 16
# Lists of keys for sparse attention. There are so many that, by the time a layer is read with the
# same list again, those keys have left all caches.
LISTS = 61
# What torch computes in, and the end of that way's name.
DTYPES = {"": torch.bfloat16, ", fp32": torch.float32}

# Rounding a result to bfloat16 alone costs 2e-3, and torch rounds its weights too.
_MAX_RELATIVE_ERROR = 1e-2


class WrongResultError(ValueError):
    """A contender's result is wrong, so its time would mean nothing."""


def check_close(
    name: str,
    shape: object,
    out: torch.Tensor,
    expected: torch.Tensor,
    most: float = _MAX_RELATIVE_ERROR,
) -> None:
    error = float((out.double() - expected).norm() / expected.norm())
    if not error <= most:
        raise WrongResultError(f"{name} is off by {error:.1e} on {shape}")


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def bind(plan: "octavo.Plan[Any, Any]", batch: octavo.Batch, device: torch.device) -> Any:
    return plan.bind(torch.empty(plan.scratch_bytes, dtype=torch.uint8, device=device), batch)


def shuffled_pages(count: int) -> torch.Tensor:
    return torch.randperm(count, generator=seeded(2), dtype=torch.int32)


def paged_rows(pages: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """The rows of a cache that hold these positions of a sequence."""
    return pages[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE


def bind_decode(
    spec: Any, batch: int, context: int, keys: int, device: torch.device
) -> tuple[Any, torch.Tensor]:
    """Bind one token of each sequence. Each caches `keys` keys, on shuffled pages.

    Returns the binding and those pages. With a window, the table has padding before them.
    """
    blocks = batch * keys // BLOCK_SIZE
    table = pages = shuffled_pages(blocks).view(batch, -1)
    if isinstance(spec, octavo.MlaSpec) and spec.window:
        table = torch.nn.functional.pad(pages, ((context - keys) // BLOCK_SIZE, 0), value=-1)
    limits = {"max_tokens": batch, "max_seqs": batch, "max_kv_len": context}
    plan = octavo.Plan(spec, num_blocks=blocks, device=device, **limits)
    return bind(plan, octavo.Batch([1] * batch, [context] * batch, table), device), pages
