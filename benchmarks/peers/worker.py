"""Runs one peer in the peers' environment: `worker.py MODULE THREADS CORE...`.

It first writes the peer's version. Then each line of JSON on stdin gets one on stdout: a problem
gets the peer's fastest way that is right, and a number of seconds gets a turn of that way.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

_TRIAL_ROUNDS, _TRIAL_SECONDS = 3, 0.03

Call = Callable[[], object]


def _turn(call: Call, seconds: float) -> tuple[float, int]:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        call()
        calls += 1
    return elapsed, calls


def _choose(peer: Any, fields: dict[str, Any], threads: int) -> tuple[Call | None, dict[str, Any]]:
    from problems import Judge, Problem  # NumPy must see the cores that `main` sets.

    problem = Problem(**fields)
    inputs = problem.inputs()
    judge = Judge(problem, *inputs)
    calls, errors, refused = {}, {}, {}
    for way, prepare in peer.ways(problem, inputs, threads):
        try:
            call, out = prepare()
            errors[way], calls[way] = judge.check(out), call
        except (RuntimeError, ValueError) as error:
            refused[way] = str(error).strip().splitlines()[-1]
    if not calls:
        return None, {"way": None, "refused": refused}
    times: dict[str, list[float]] = {way: [] for way in calls}
    for _ in range(_TRIAL_ROUNDS):
        for way, call in calls.items():
            elapsed, count = _turn(call, _TRIAL_SECONDS)
            times[way].append(elapsed / count)
    best = min(times, key=lambda way: median(times[way]))
    return calls[best], {"way": best, "error": errors[best], "refused": refused}


def main(module: str, threads: str, *cores: str) -> None:
    # The parent's thread is pinned to one core, and a child inherits that.
    os.sched_setaffinity(0, map(int, cores))
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the peer prints must not be taken for an answer.
    # Where this cannot be imported, OpenVINO sends no usage statistics.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    peer, call = importlib.import_module(module), None
    print(json.dumps(peer.VERSION), file=answers, flush=True)
    for request in map(json.loads, sys.stdin):
        answer: object
        if isinstance(request, dict):
            call = None  # Frees the last problem's caches.
            call, answer = _choose(peer, request, int(threads))
        else:
            assert call is not None
            answer = _turn(call, request)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
