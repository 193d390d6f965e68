"""A case's limit: bare loops that only move its memory, or only multiply."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

import octavo
from octavo import _core
from octavo._bench.pool import Pool
from octavo._bench.turns import Rounds, Timer, fastest

# Streams a thread, and the lines that each prefetches ahead. Fewer streams draw less bandwidth.
_WALKS = ((4, 0), (4, 8), (4, 32), (8, 0), (8, 4), (8, 16))
_FLOPS_PER_THREAD = 1 << 28


@dataclass(frozen=True)
class Footprint:
    """The memory that a kernel's calls touch. Each takes the pool's next layer and next list."""

    layer_bytes: int
    piece_bytes: int
    lists: Sequence[torch.Tensor]  # Equally long. Each numbers pieces from the layer's start.
    from_dram: bool = True  # If not, every call takes the first layer.
    updated: bool = False  # The pieces are states, which the kernel writes back.

    @classmethod
    def whole(cls, layer_bytes: int, piece_bytes: int, updated: bool = False) -> "Footprint":
        pieces = torch.arange(layer_bytes // piece_bytes)
        return cls(layer_bytes, piece_bytes, [pieces], updated=updated)

    @property
    def bytes(self) -> int:
        return self.lists[0].numel() * self.piece_bytes

    def probe(self, pool: Pool) -> _core._MemoryProbe:
        memory = (pool.states if self.updated else pool).bytes
        memory = memory if self.from_dram else memory[: self.layer_bytes]
        lists = [pieces.flatten().tolist() for pieces in self.lists]
        return _core._MemoryProbe(memory.numpy(), self.layer_bytes, self.piece_bytes, lists)


@dataclass(frozen=True)
class Limits:
    """What a case's probes reached in each round."""

    bytes_per_second: tuple[float, ...]
    flops_per_second: tuple[float, ...]

    def memory(self, size_bytes: int) -> Rounds:
        return tuple(size_bytes / rate for rate in self.bytes_per_second)

    def compute(self, flops: int) -> Rounds:
        return tuple(flops / rate for rate in self.flops_per_second)

    def least(self, size_bytes: int, flops: int) -> Rounds:
        """The time of a kernel that overlaps its memory and its arithmetic perfectly."""
        return tuple(map(max, self.memory(size_bytes), self.compute(flops)))


class Probes:
    """The fastest walk over a footprint, and the multipliers. `float32` bars bfloat16 products."""

    def __init__(self, footprint: Footprint, pool: Pool, float32: bool = False) -> None:
        probe = footprint.probe(pool)
        touch = probe.update if footprint.updated else probe.read
        self._bytes, self._flops = footprint.bytes, _FLOPS_PER_THREAD * octavo.num_threads()
        self._memory = Timer(fastest(partial(touch, *walk) for walk in _WALKS))
        single, paired = (partial(_core._multiply_registers, self._flops, x) for x in (False, True))
        has_pairs = octavo.cpu_isa().endswith("bf16") and not float32
        self._multipliers = Timer(fastest((single, paired)) if has_pairs else single)
        self.timers = (self._multipliers, self._memory)

    def limits(self) -> Limits:
        return Limits(
            tuple(self._bytes / seconds for seconds in self._memory.rounds),
            tuple(self._flops / seconds for seconds in self._multipliers.rounds),
        )
