"""Times the contenders of a case in turns, so that a drifting machine treats them alike."""

import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import octavo
from octavo import _core
from octavo.bench.cases import Case
from octavo.bench.contenders import Call, octavo_call, torch_calls
from octavo.bench.pool import Pool

_BURST_SECONDS = 0.03
_PROBE_BYTES = 256 << 20
_PROBE_FLOPS_PER_THREAD = 1 << 30
# After two rounds, a way of calling torch that is this far behind its best is dropped.
_HOPELESS = 1.3


@dataclass(frozen=True)
class Timing:
    """The best time of each contender of a case, and the best that the probes reached beside it."""

    case: Case
    seconds: float
    torch_seconds: float
    torch_variant: str
    comparison_seconds: tuple[float, ...]
    bytes_per_second: float
    flops_per_second: float


def _burst(call: Call) -> float:
    """The mean time of as many calls as fill a burst."""
    start = time.perf_counter()
    count = 0
    while (elapsed := time.perf_counter() - start) < _BURST_SECONDS:
        call()
        count += 1
    return elapsed / count


def measure(cases: Iterable[Case], rounds: int, pool_bytes: int) -> Iterator[Timing]:
    pool = Pool(pool_bytes)
    size = min(_PROBE_BYTES, pool_bytes)
    parts = itertools.cycle(pool.bytes[: pool_bytes // size * size].view(-1, size).numpy())
    readers: list[Call] = [
        partial(lambda n: _core._read_memory(next(parts), n), streams) for streams in (4, 8)
    ]
    flops = _PROBE_FLOPS_PER_THREAD * octavo.num_threads()
    multiplier: Call = partial(_core._multiply_registers, flops)

    for case in cases:
        own = octavo_call(case.shape, pool)
        others = [octavo_call(comparison.shape, pool) for comparison in case.comparisons]
        peers = torch_calls(case.shape, pool)
        best = dict.fromkeys([own, *others, *peers.values(), *readers, multiplier], float("inf"))
        for done in range(rounds):
            if done == 2:
                limit = _HOPELESS * min(best[call] for call in peers.values())
                peers = {name: call for name, call in peers.items() if best[call] <= limit}
            for call in (own, *others, *peers.values(), *readers, multiplier):
                best[call] = min(best[call], _burst(call))
        torch_seconds, variant = min((best[call], name) for name, call in peers.items())
        yield Timing(
            case=case,
            seconds=best[own],
            torch_seconds=torch_seconds,
            torch_variant=variant,
            comparison_seconds=tuple(best[call] for call in others),
            bytes_per_second=size / min(best[call] for call in readers),
            flops_per_second=flops / best[multiplier],
        )
