"""Times each case on the CPU, in turns with torch and with the probes that give its limit."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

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
from octavo._bench.probes import Footprint, Limits, Probes
from octavo._bench.turns import Rounds, Timer, play_round

# A way of calling torch is dropped once it is this far behind the best, after 1, 2 and more rounds.
_HOPELESS = (1.6, 1.25, 1.1)
# The machine's own bandwidth is that of a read of such layers, from start to end.
_LONG_READ_BYTES, _LONG_READ_PIECE = 64 << 20, 32 << 10


class _Kind(NamedTuple):
    """What is timed for a kind of shape. One that is no kernel has no peer and no footprint."""

    octavo: Callable[[Any, Pool], Call]
    torch: Callable[[Any, Pool], dict[str, Call]] | None = None
    footprint: Callable[[Any], Footprint] | None = None


_KINDS: dict[type, _Kind] = {
    shapes.Shape: _Kind(attention.octavo_attention, attention.torch_attention, attention.footprint),
    shapes.MlaShape: _Kind(latent.octavo_mla, latent.torch_mla, latent.footprint),
    shapes.IndexerShape: _Kind(indexer.octavo_indexer, indexer.torch_indexer, indexer.footprint),
    shapes.SparseShape: _Kind(sparse.octavo_sparse, sparse.torch_sparse, sparse.sparse_footprint),
    shapes.ExtraKeysShape: _Kind(
        sparse.octavo_extra_keys, sparse.torch_extra_keys, sparse.extra_keys_footprint
    ),
    shapes.RecurrentShape: _Kind(
        recurrent.octavo_recurrent, recurrent.torch_recurrent, recurrent.footprint
    ),
    shapes.LinearShape: _Kind(linear.octavo_linear, linear.torch_linear, linear.footprint),
    shapes.PoolShape: _Kind(block_pool.octavo_pool),
    shapes.FormatShape: _Kind(formats.octavo_format),
    shapes.BindShape: _Kind(attention.octavo_bind),
}


def octavo_call(shape: shapes.AnyShape, pool: Pool) -> Call:
    """Octavo's call for a shape. It has run once, and its result was right."""
    return _KINDS[type(shape)].octavo(shape, pool)


@dataclass(frozen=True)
class Timing:
    """The times of a case's contenders, and its limits, over the same rounds."""

    case: Case
    seconds: Rounds
    torch_seconds: Rounds | None
    torch_variant: str | None
    comparison_seconds: tuple[Rounds, ...]
    limits: Limits | None = None


@dataclass(frozen=True)
class Measurement:
    """The rates describe the machine, and no case is judged by them."""

    timings: tuple[Timing, ...]
    bytes_per_second: float
    flops_per_second: float
    float32_flops_per_second: float


class Contest:
    """A case's timers: its probes, Octavo on its shape and its comparisons, and torch's ways."""

    def __init__(self, case: Case, pool: Pool) -> None:
        self.case, shape, kind = case, case.shape, _KINDS[type(case.shape)]
        self._own = Timer(octavo_call(shape, pool))
        self._others = [Timer(octavo_call(other.shape, pool)) for other in case.comparisons]
        ways = kind.torch(shape, pool) if kind.torch else {}
        self._peers = {name: Timer(call) for name, call in ways.items()}
        float32 = getattr(shape, "float32", False)
        self._probes = Probes(kind.footprint(shape), pool, float32) if kind.footprint else None

    def take_turns(self) -> None:
        probes = self._probes.timers if self._probes else ()
        play_round([*probes, self._own, *self._others, *self._peers.values()])
        best = {name: min(peer.rounds) for name, peer in self._peers.items()}
        limit = _HOPELESS[: len(self._own.rounds)][-1] * min(best.values(), default=0)
        self._peers = {name: peer for name, peer in self._peers.items() if best[name] <= limit}

    def timing(self) -> Timing:
        variant = min(self._peers, key=lambda name: median(self._peers[name].rounds), default=None)
        return Timing(
            self.case,
            self._own.rounds,
            self._peers[variant].rounds if variant else None,
            variant,
            tuple(timer.rounds for timer in self._others),
            self._probes.limits() if self._probes else None,
        )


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
    long_read = Footprint.whole(min(_LONG_READ_BYTES, pool_bytes), _LONG_READ_PIECE)
    machine, float32 = Probes(long_read, pool), Probes(long_read, pool, float32=True)
    contests: list[Contest] = []
    for turn in track(range(rounds * len(cases))):
        round_number, index = divmod(turn, len(cases))
        if round_number == 0:
            contests.append(Contest(cases[index], pool))
        contests[index].take_turns()
        if index == 0:
            play_round([*machine.timers, *float32.timers])
    return Measurement(
        timings=tuple(contest.timing() for contest in contests),
        bytes_per_second=median(machine.limits().bytes_per_second),
        flops_per_second=median(machine.limits().flops_per_second),
        float32_flops_per_second=median(float32.limits().flops_per_second),
    )
