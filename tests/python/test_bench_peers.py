"""The race of benchmarks/peers, against a peer that the test makes. No time is asserted."""

import importlib
import os
import sys
from pathlib import Path

import pytest

from octavo._bench.pool import Pool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the race pins its processes")

# Attention in NumPy. Its wrong way is by far the fastest.
PEER = """
import os, signal
import numpy as np

VERSION = "1.0"
print("chatter")

def ways(problem, inputs, threads):
    q, k, v = inputs
    if problem.batch == 3:
        os.kill(os.getpid(), signal.SIGKILL)

    def attend():
        keys, values = (x.repeat(q.shape[2] // x.shape[1], 1) for x in (k, v))
        weights = np.exp(np.einsum("bqhd,khd->bhqk", q, keys) / 128**0.5)
        weights = np.tril(weights, problem.context - problem.queries)
        return np.einsum("bhqk,khd->bqhd", weights / weights.sum(3, keepdims=True), values)

    yield "wrong", lambda: (int, np.zeros_like(q))
    if problem.cache == "bfloat16":
        yield "right", lambda: (attend, attend())
"""


@pytest.fixture
def race(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks" / "peers")
    return importlib.import_module("race")


@pytest.mark.slow
def test_only_a_right_way_is_timed_and_a_failure_is_told(race, tmp_path, monkeypatch):
    (tmp_path / "made.py").write_text(PEER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    peer = race.Peer(sys.executable, "made", 1, os.sched_getaffinity(0))
    missing = race.Peer(sys.executable, "not_installed", 1, os.sched_getaffinity(0))

    def run(problem, **peers):
        return race.race("", problem, peers, Pool(2 << 20), rounds=1)

    crashed = run(race.Problem(3, 1, 32), made=peer)
    assert (crashed.peers, crashed.failures) == ({}, {"made": "its process died of SIGKILL"})

    outcome = run(race.Problem(2, 3, 64, shared=32), made=peer, missing=missing)
    assert "No module named 'not_installed'" in outcome.failures["missing"]
    rival = outcome.peers["made"]
    assert (rival.way, list(rival.refused), peer.version) == ("right", ["wrong"], "1.0")
    assert rival.error < 1e-5 < outcome.error < 1e-2
    assert rival.lead == pytest.approx(rival.milliseconds / outcome.milliseconds)
    assert rival.of_limit == pytest.approx(outcome.limit_milliseconds / rival.milliseconds)

    narrow = run(race.Problem(1, 1, 32, cache="k8v4"), made=peer)
    assert narrow.failures == {"made": "wrong: its result is off by 1.0e+00"}
    peer.close()


@pytest.mark.parametrize(
    ("own", "theirs", "target", "met"),
    [(80, 100, 1.25, True), (81, 100, 1.25, False), (98, 98, 1, True), (99, 98, 1, False)],
)
def test_a_peer_under_65_percent_of_the_limit_must_be_led_clearly(race, own, theirs, target, met):
    assert race.judged((own,), (theirs,), limit=(64,))[-2:] == (target, met)


@pytest.mark.parametrize(("cache", "row_bytes"), [("bfloat16", 512), ("int8", 264), ("k8v4", 200)])
def test_the_limit_reads_each_page_once(race, cache, row_bytes):
    footprint = race.with_octavo.footprint(race.Problem(3, 1, 64, shared=32, cache=cache))
    assert footprint.bytes == footprint.layer_bytes == (32 + 3 * 32) * 8 * row_bytes
    assert footprint.lists[0].unique().tolist() == list(range(footprint.lists[0].numel()))
