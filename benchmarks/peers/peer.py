"""A peer's process, as the race sees it."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from octavo._bench.turns import ROUND_SECONDS, Timer
from problems import Problem

# Idle threads spin for a while, and would take cores from the next process's turn.
_SETTLE_SECONDS = 0.03
# torch's allocator then asks for huge pages, as Octavo's pool and OpenVINO's do.
_ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1"}


class PeerError(Exception):
    """Why a peer has no time."""


class Peer:
    """Starts its worker when it is first asked, and again after a crash."""

    def __init__(self, python: Path, module: str, threads: int, cores: Iterable[int]) -> None:
        worker = Path(__file__).with_name("worker.py")
        self._command = [str(word) for word in (python, worker, module, threads, *cores)]
        self._process: subprocess.Popen[str] | None = None
        self.version: str | None = None

    def choose(self, problem: Problem) -> dict[str, Any]:
        """The peer's best `way`, or None if it has none; its `error`; and the ways `refused`."""
        answer: dict[str, Any] = self.ask(asdict(problem))
        if answer["refused"] and not answer["way"]:
            raise PeerError("; ".join(f"{way}: {why}" for way, why in answer["refused"].items()))
        return answer

    def ask(self, request: object) -> Any:
        if self._process is None:
            self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(
                self._command, **pipes, stderr=self._log, text=True, env=os.environ | _ENVIRONMENT
            )
            self.version = self._answer()
        with suppress(BrokenPipeError):  # The missing answer will say why.
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._answer()

    def close(self) -> str:
        """Ends the worker, and returns how it ended."""
        if self._process is None:
            return ""
        process, self._process = self._process, None
        process.communicate()
        with self._log as log:
            log.seek(0)
            last_words = log.read().strip().rpartition("\n")[2]
        if process.returncode < 0:
            return f"its process died of {signal.Signals(-process.returncode).name}"
        return last_words or f"its process ended with status {process.returncode}"

    def _answer(self) -> Any:
        assert self._process is not None
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise PeerError(self.close())


class PeerTimer(Timer):
    """Takes a round's time in one turn, since each turn costs two pauses."""

    def __init__(self, peer: Peer) -> None:
        super().__init__(lambda: peer.ask(ROUND_SECONDS))
        self.failure: str | None = None

    def take_turn(self) -> None:
        time.sleep(_SETTLE_SECONDS)
        turn: Any = (ROUND_SECONDS, 1)  # After a failure, this only lets the others finish.
        if self.failure is None:
            try:
                turn = self._call()
            except PeerError as error:
                self.failure = str(error)
        self.elapsed, self._calls = turn
        time.sleep(_SETTLE_SECONDS)
