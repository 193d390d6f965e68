"""Times Octavo, its limit and the peers in turns, and judges each lead."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from rich.console import Console
from rich.table import Table

import with_octavo
from octavo._bench.pool import Pool
from octavo._bench.probes import Probes
from octavo._bench.shapes import Shape
from octavo._bench.turns import Rounds, Timer, play_round, ratio
from peer import Peer, PeerError, PeerTimer
from problems import Problem

# A peer under this share of the limit leaves room, and Octavo must then lead it clearly.
_ROOMY_SHARE, _CLEAR_LEAD = 0.65, 1.25


@dataclass(frozen=True)
class Rival:
    way: str
    error: float
    refused: dict[str, str]  # Its other ways that failed, and why.
    milliseconds: float
    of_limit: float
    lead: float  # Its time over Octavo's.
    target: float
    met: bool


@dataclass(frozen=True)
class Outcome:
    case: str
    error: float
    milliseconds: float
    limit_milliseconds: float
    of_limit: float
    peers: dict[str, Rival] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def judged(own: Rounds, theirs: Rounds, limit: Rounds) -> tuple[float, float, float, float, bool]:
    """The figures of a `Rival`."""
    share, lead = ratio(limit, theirs), ratio(theirs, own)
    target = _CLEAR_LEAD if share < _ROOMY_SHARE else 1
    return median(theirs) * 1e3, share, lead, target, lead >= target


def race(name: str, problem: Problem, peers: dict[str, Peer], pool: Pool, rounds: int) -> Outcome:
    call, error = with_octavo.prepare(problem, pool)
    footprint = with_octavo.footprint(problem)
    own, probes = Timer(call), Probes(footprint, pool)
    choices, failures = {}, {}
    for library, peer in peers.items():
        try:
            choices[library] = peer.choose(problem)
        except PeerError as failure:
            failures[library] = str(failure)
    timers = {library: PeerTimer(peers[library]) for library, x in choices.items() if x["way"]}
    for _ in range(rounds):
        play_round([*timers.values(), *probes.timers, own])

    lengths = (problem.queries,) * problem.batch, (problem.context,) * problem.batch
    limit = probes.limits().least(footprint.bytes, Shape(*lengths).flops)
    times = median(own.rounds) * 1e3, median(limit) * 1e3, ratio(limit, own.rounds)
    outcome = Outcome(name, error, *times, failures=failures)
    for library, timer in timers.items():
        if timer.failure:
            failures[library] = timer.failure
            continue
        choice, figures = choices[library], judged(own.rounds, timer.rounds, limit)
        outcome.peers[library] = Rival(choice["way"], choice["error"], choice["refused"], *figures)
    return outcome


def print_table(outcomes: Sequence[Outcome]) -> None:
    columns = "case", "ms", "of limit", "peer", "its way", "its share", "lead", "target"
    table = Table(*columns, box=None)
    for outcome in outcomes:
        own = outcome.case, f"{outcome.milliseconds:.3f}", f"{outcome.of_limit:.0%}"
        for library, x in outcome.peers.items():
            verdict = f">= {x.target:.2f}x: {'met' if x.met else 'MISSED'}"
            table.add_row(*own, library, x.way, f"{x.of_limit:.0%}", f"{x.lead:.2f}x", verdict)
        for library, why in outcome.failures.items():
            table.add_row(*own, library, f"did not run: {why}")
        if not outcome.peers and not outcome.failures:
            table.add_row(*own)
    console = Console()
    Console(width=None if console.is_terminal else 160, markup=False).print(table)
