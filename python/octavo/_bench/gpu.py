"""Times Octavo and its peers on a GPU, in turns, and sets them against its copy bandwidth."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch

from octavo._bench.cases import Case
from octavo._bench.contenders import Call
from octavo._bench.gpu_peers import TORCH, Ways, installed_libraries, ways_of
from octavo._bench.gpu_timers import EventTimer, GraphTimer
from octavo._bench.host_time import host_microseconds
from octavo._bench.measure import Timing, octavo_call
from octavo._bench.pool import Pool
from octavo._bench.report import Figure, Result, compared
from octavo._bench.shapes import AnyShape
from octavo._errors import first_line
from octavo._graphs import Recorder, SynchronizesError

_COPY_BYTES = 1 << 30
# Each call of a graph reads another layer. Together they should read this much, far more than any
# L2 cache holds, so a graph of small calls has more of them.
_GRAPH_BYTES = 512 << 20
_FEWEST_CALLS, _MOST_CALLS = 8, 64
# With more flops for each byte than this, the cache does not affect a call's time.
_COMPUTE_BOUND = 1000
# After two rounds, a peer's way that takes this many times as long as its best is timed no more.
_HOPELESS = 2


@dataclass(frozen=True)
class GpuResult:
    result: Result
    gigabytes_per_second: float  # Of a copy, timed in turns with the case: bytes read plus written.
    ways: dict[str, dict[str, float]]  # By peer, the milliseconds of each way of calling it.


@dataclass(frozen=True)
class GpuReport:
    gigabytes_per_second: float
    results: tuple[Result, ...]
    torch_milliseconds: dict[str, dict[str, float]]  # By case, of each way that torch can run it.
    host_microseconds: dict[str, float]
    failures: dict[str, str]  # By case, why it has no result.


class GpuBench:
    """The memory and the timers that all cases share. `device` must be the current GPU."""

    def __init__(self, device: torch.device, pool_bytes: int, rounds: int) -> None:
        self.pool, self.rounds = Pool(pool_bytes, device), rounds
        self._recorder = Recorder(device)
        self._copy_bytes = min(_COPY_BYTES, pool_bytes // 2)
        source, target = self.pool.states.arrays(self._copy_bytes // 4, dtype=torch.float32)[:2]
        # In a graph, a memcpy may go to a copy engine, which is slower than a kernel.
        copies = (lambda: target.copy_(source), lambda: torch.neg(source, out=target))
        self._copiers = [GraphTimer(self._recorder, copy, _FEWEST_CALLS) for copy in copies]

    def octavo_timer(self, shape: AnyShape) -> GraphTimer:
        return GraphTimer(self._recorder, octavo_call(shape, self.pool), _calls(shape))

    def measure(self, case: Case, peers: Iterable[str]) -> GpuResult:
        """Each round gives a turn to Octavo, to each way of calling each peer, and to a copy."""
        shapes = [case.shape, *(other.shape for other in case.comparisons)]
        own = [self.octavo_timer(shape) for shape in shapes]
        timed = {
            peer: [self._peer_timers(ways, case.shape) for ways in parts]
            for peer in peers
            if (parts := ways_of(peer, case.shape, self.pool))
        }
        rivals = [list(ways.values()) for parts in timed.values() for ways in parts]
        for copier in self._copiers:
            copier.forget()
        for round_number in range(self.rounds):
            if round_number == 2:
                rivals = [_hopeful(timers) for timers in rivals]
            for timer in chain(own, *rivals, self._copiers):
                timer.burst()

        bandwidth = 2 * self._copy_bytes / min(copier.seconds for copier in self._copiers)
        ways = {peer: _milliseconds(parts) for peer, parts in timed.items()}
        seconds, *others = (timer.seconds for timer in own)
        result = judged(case, seconds, tuple(others), ways, bandwidth)
        return GpuResult(result, bandwidth / 1e9, ways)

    def _peer_timers(self, ways: Ways, shape: AnyShape) -> dict[str, EventTimer]:
        def timer(name: str, call: Call) -> tuple[str, EventTimer]:
            try:
                return name, GraphTimer(self._recorder, call, _calls(shape))
            except SynchronizesError:
                return f"{name}, without a graph", EventTimer(call)

        return dict(timer(name, call) for name, call in ways.items())


def _calls(shape: AnyShape) -> int:
    if shape.flops > _COMPUTE_BOUND * shape.bytes:
        return _FEWEST_CALLS
    return min(max(math.ceil(_GRAPH_BYTES / shape.bytes), _FEWEST_CALLS), _MOST_CALLS)


def _hopeful(timers: list[EventTimer]) -> list[EventTimer]:
    limit = _HOPELESS * min(timer.seconds for timer in timers)
    return [timer for timer in timers if timer.seconds <= limit]


def _milliseconds(parts: list[dict[str, EventTimer]]) -> dict[str, float]:
    """A peer that needs a call for each part of a batch takes the fastest way for each part."""
    times = [{name: timer.seconds * 1e3 for name, timer in ways.items()} for ways in parts]
    if len(times) == 1:
        return times[0]
    fastest = [min(ways, key=ways.__getitem__) for ways in times]
    return {" + ".join(fastest): sum(min(ways.values()) for ways in times)}


def judged(
    case: Case,
    seconds: float,
    comparison_seconds: tuple[float, ...],
    ways: dict[str, dict[str, float]],
    bandwidth: float,
) -> Result:
    """The case's figures beside their targets. `ways` is as in `GpuResult`."""
    ranking = sorted((ms, peer, way) for peer, times in ways.items() for way, ms in times.items())
    of_torch = (((ms / 1e3,), way) for ms, peer, way in ranking if peer == TORCH)
    torch_seconds, torch_way = next(of_torch, (None, None))
    # Each time is a median already, so it stands as a single round.
    others = tuple((other,) for other in comparison_seconds)
    result = compared(Timing(case, (seconds,), torch_seconds, torch_way, others))
    share = (case.shape.bytes + case.shape.written_bytes) / bandwidth / seconds
    of_copy = Figure("of copy bandwidth", share, case.of_roofline)
    # Without torch's time, a target that refers to it has not been met.
    beats_torch = result.vs_torch.met if result.vs_torch else case.vs_torch is None
    result = replace(
        result,
        gigaflops=case.shape.flops / 1e9,
        of_roofline=of_copy,
        met=result.met and of_copy.met and beats_torch,
    )
    if not ranking:
        return result
    milliseconds, peer, way = ranking[0]
    return replace(result, vs_best_peer=Figure(f"{peer}: {way}", milliseconds / 1e3 / seconds))


def measure_gpu(
    cases: Sequence[Case],
    rounds: int,
    pool_bytes: int,
    device: torch.device,
    track: Callable[[range], Iterable[int]],
) -> GpuReport:
    """A case that fails is reported, and the others go on for as long as the GPU can be used."""
    measured, host, failures = [], {}, {}
    with torch.cuda.device(device):
        bench = GpuBench(device, pool_bytes, rounds)
        for index in track(range(len(cases))):
            case = cases[index]
            try:
                measured.append(bench.measure(case, [TORCH, *installed_libraries(case.shape)]))
            except (RuntimeError, TypeError, ValueError) as error:
                failures[case.name] = first_line(error)
                if not _is_usable(device):
                    why = "not run, because the fault before it left the GPU unusable"
                    failures |= {later.name: why for later in cases[index + 1 :]}
                    break
        if not failures:
            host = host_microseconds(bench.pool, rounds)
    return GpuReport(
        max((each.gigabytes_per_second for each in measured), default=0),
        tuple(each.result for each in measured),
        {each.result.case: each.ways[TORCH] for each in measured if TORCH in each.ways},
        host,
        failures,
    )


def _is_usable(device: torch.device) -> bool:
    """After a kernel's fault, every CUDA call of the process fails."""
    try:
        torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True
