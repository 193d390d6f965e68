"""Times the contenders on a GPU, as replays of CUDA graphs, against its copy bandwidth."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from octavo._bench.attention import torch_back_ends
from octavo._bench.cases import Case
from octavo._bench.contenders import Call
from octavo._bench.measure import Contest, Timing
from octavo._bench.pool import Pool
from octavo._bench.report import Figure, Result, compared
from octavo._bench.shapes import Shape
from octavo._graphs import Recorder

# Each call of a graph has its own layer or keys, and together they far exceed any L2.
_CALLS = 8
_REPLAYS = 3
_COPY_BYTES = 1 << 30


@dataclass(frozen=True)
class GpuReport:
    gigabytes_per_second: float  # Of a copy: bytes read plus bytes written.
    results: tuple[Result, ...]
    torch_milliseconds: dict[str, dict[str, float]]  # By case, of each way that torch can run it.
    failures: dict[str, str]  # By case, why it has no result.


class _GraphTimer:
    """Keeps the median time of a call over bursts of replays."""

    def __init__(self, recorder: Recorder, call: Call) -> None:
        def calls() -> None:
            for _ in range(_CALLS):
                call()

        self._call = call  # It owns what the graph reads.
        self._graph, _ = recorder.capture(calls)
        self._times: list[float] = []

    @property
    def seconds(self) -> float:
        return statistics.median(self._times)

    def burst(self) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()  # While it runs, the host gets ahead.
        start.record()
        for _ in range(_REPLAYS):
            self._graph.replay()
        end.record()
        end.synchronize()
        self._times.append(start.elapsed_time(end) / 1e3 / (_REPLAYS * _CALLS))


def measure_gpu(
    cases: Sequence[Case],
    rounds: int,
    pool_bytes: int,
    device: torch.device,
    track: Callable[[range], Iterable[int]],
) -> GpuReport:
    """A case that is refused or gives a wrong result is reported, and the others go on."""
    with torch.cuda.device(device):
        pool, timer = Pool(pool_bytes, device), partial(_GraphTimer, Recorder(device))
        size = min(_COPY_BYTES, pool_bytes // 2)
        source, target = pool.states.arrays(size // 4, dtype=torch.float32)[:2]
        # In a graph, a memcpy may go to a copy engine, which is slower than a kernel.
        copiers = [
            timer(lambda: target.copy_(source)),
            timer(lambda: torch.neg(source, out=target)),
        ]

        contests, failures = [], {}
        for index in track(range(len(cases))):
            case = cases[index]
            try:
                contests.append(Contest(case, pool, timer, _peers(case, pool)))
            except (RuntimeError, TypeError, ValueError) as error:
                failures[case.name] = str(error).strip().partition("\n")[0]
        for _ in range(rounds):
            for contest in contests:
                contest.take_turns()
            for copier in copiers:
                copier.burst()

    bandwidth = 2 * size / min(copier.seconds for copier in copiers)
    return GpuReport(
        bandwidth / 1e9,
        tuple(_result(contest.timing(), bandwidth) for contest in contests),
        {
            contest.case.name: {name: peer.seconds * 1e3 for name, peer in contest.peers.items()}
            for contest in contests
            if contest.peers
        },
        failures,
    )


def _peers(case: Case, pool: Pool) -> dict[str, Call]:
    if case.vs_torch is None or not isinstance(case.shape, Shape):
        return {}
    return torch_back_ends(case.shape, pool, case.back_ends)


def _result(timing: Timing, bandwidth: float) -> Result:
    case, result = timing.case, compared(timing)
    share = (case.shape.bytes + case.shape.written_bytes) / bandwidth / timing.seconds
    of_copy = Figure("of copy bandwidth", share, case.of_roofline)
    met = result.met and of_copy.met and (result.vs_torch is None or result.vs_torch.met)
    return replace(result, of_roofline=of_copy, met=met)
