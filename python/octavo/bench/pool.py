"""Memory for keys and values that is too large for any cache."""

import contextlib
import mmap

import torch

_HUGE_PAGE = 2 << 20


class Pool:
    """Random bfloat16 values on huge pages, where the system grants them."""

    def __init__(self, size_bytes: int) -> None:
        memory = mmap.mmap(-1, size_bytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        raw = torch.frombuffer(memory, dtype=torch.uint8)
        start = -raw.data_ptr() % _HUGE_PAGE
        self.bytes = raw[start : start + size_bytes]
        # An odd length, so that no two pages come out alike.
        noise = torch.randn(4_000_037, generator=torch.Generator().manual_seed(0)).bfloat16()
        # Without this bit, no byte is NaN in FP8 either.
        noise.view(torch.int16).bitwise_and_(~0x40)
        for part in self.bytes.view(torch.bfloat16).split(len(noise)):
            part.copy_(noise[: len(part)])

    def layers(
        self, *shape: int, at_most: int, dtype: torch.dtype = torch.bfloat16
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Cut the pool into K and V arrays of this shape, as a model's layers would lie."""
        size = torch.Size(shape).numel()
        values = self.bytes.view(dtype)
        count = min(len(values) // (2 * size), at_most)
        if count == 0:
            raise ValueError(
                f"the pool has {len(self.bytes) >> 20} MiB, but this case needs "
                f"{(4 * size >> 20) + 1}; raise --pool-mib"
            )
        return [(k, v) for k, v in values[: count * 2 * size].view(count, 2, *shape)]
