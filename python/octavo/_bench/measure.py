"""Times all contenders in turns, so that a drifting machine treats them alike."""

import contextlib
import ctypes
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import octavo
from octavo import _core
from octavo._bench import (
    attention,
    block_pool,
    formats,
    indexer,
    latent,
    linear,
    recurrent,
    shapes,
    sparse,
)
from octavo._bench.cases import Case
from octavo._bench.contenders import Call
from octavo._bench.pool import Pool

_BURST_SECONDS = 0.03
_PROBE_BYTES = 256 << 20
_PROBE_FLOPS_PER_THREAD = 1 << 30
# After two rounds, a way of calling torch that is this far behind its best is dropped.
_HOPELESS = 1.3

# For each kind of shape, what makes Octavo's call and what makes torch's.
_CONTENDERS: dict[
    type, tuple[Callable[[Any, Pool], Call], Callable[[Any, Pool], dict[str, Call]]]
] = {
    shapes.Shape: (attention.octavo_attention, attention.torch_attention),
    shapes.MlaShape: (latent.octavo_mla, latent.torch_mla),
    shapes.IndexerShape: (indexer.octavo_indexer, indexer.torch_indexer),
    shapes.SparseShape: (sparse.octavo_sparse, sparse.torch_sparse),
    shapes.ExtraKeysShape: (sparse.octavo_extra_keys, sparse.torch_extra_keys),
    shapes.RecurrentShape: (recurrent.octavo_recurrent, recurrent.torch_recurrent),
    shapes.LinearShape: (linear.octavo_linear, linear.torch_linear),
    shapes.PoolShape: (block_pool.octavo_pool, lambda *_: {}),
    shapes.FormatShape: (formats.octavo_format, lambda *_: {}),
    shapes.BindShape: (attention.octavo_bind, lambda *_: {}),
}


def octavo_call(shape: shapes.AnyShape, pool: Pool) -> Call:
    """Octavo's call for a shape. It has run once, and its result was right."""
    return _CONTENDERS[type(shape)][0](shape, pool)


@dataclass(frozen=True)
class Timing:
    """The time of each contender of a case."""

    case: Case
    seconds: float
    torch_seconds: float | None
    torch_variant: str | None
    comparison_seconds: tuple[float, ...]


@dataclass(frozen=True)
class Measurement:
    timings: tuple[Timing, ...]
    bytes_per_second: float
    flops_per_second: float
    float32_flops_per_second: float


class _Timer:
    """Keeps the best mean time of a call over bursts."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.seconds = float("inf")

    def burst(self) -> None:
        start = time.perf_counter()
        count = 0
        while (elapsed := time.perf_counter() - start) < _BURST_SECONDS:
            self._call()
            count += 1
        self.seconds = min(self.seconds, elapsed / count)


class Contest:
    """The timers of a case: Octavo on its shape and on its comparisons, and torch's ways."""

    def __init__(self, case: Case, pool: Pool, peers: dict[str, Call]) -> None:
        self.case = case
        self._own = _Timer(octavo_call(case.shape, pool))
        self._others = [_Timer(octavo_call(other.shape, pool)) for other in case.comparisons]
        self.peers = {name: _Timer(call) for name, call in peers.items()}

    def drop_hopeless(self) -> None:
        limit = _HOPELESS * min((peer.seconds for peer in self.peers.values()), default=0)
        self.peers = {name: peer for name, peer in self.peers.items() if peer.seconds <= limit}

    def take_turns(self) -> None:
        for timer in (self._own, *self._others, *self.peers.values()):
            timer.burst()

    def timing(self) -> Timing:
        seconds, variant = min(
            ((peer.seconds, name) for name, peer in self.peers.items()), default=(None, None)
        )
        others = tuple(timer.seconds for timer in self._others)
        return Timing(self.case, self._own.seconds, seconds, variant, others)


def keep_freed_memory() -> None:
    """Otherwise glibc unmaps torch's large temporaries, and each call pays to fault them in."""
    trim_threshold, mmap_max = -1, -4
    with contextlib.suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def measure(
    cases: Sequence[Case], rounds: int, pool_bytes: int, track: Callable[[range], Iterable[int]]
) -> Measurement:
    """Each round visits every case, so that no case lies wholly in a slow minute of the machine."""
    keep_freed_memory()
    pool = Pool(pool_bytes)
    size = min(_PROBE_BYTES, pool_bytes)
    parts = itertools.cycle(pool.bytes[: pool_bytes // size * size].view(-1, size).numpy())
    readers = [_Timer(partial(lambda n: _core._read_memory(next(parts), n), n)) for n in (4, 8)]
    flops = _PROBE_FLOPS_PER_THREAD * octavo.num_threads()
    multiplier = _Timer(partial(_core._multiply_registers, flops, bfloat16=True))
    float32 = _Timer(partial(_core._multiply_registers, flops, bfloat16=False))

    contests: list[Contest] = []
    for turn in track(range(rounds * len(cases))):
        round_number, index = divmod(turn, len(cases))
        if round_number == 0:
            case = cases[index]
            _, torch_calls = _CONTENDERS[type(case.shape)]
            contests.append(Contest(case, pool, torch_calls(case.shape, pool)))
        elif round_number == 2:
            contests[index].drop_hopeless()
        contests[index].take_turns()
        for probe in (*readers, multiplier, float32):
            probe.burst()
    return Measurement(
        timings=tuple(contest.timing() for contest in contests),
        bytes_per_second=size / min(reader.seconds for reader in readers),
        flops_per_second=flops / min(multiplier.seconds, float32.seconds),
        float32_flops_per_second=flops / float32.seconds,
    )
