"""How scripts/test-gpu judges what it runs."""

import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/test-gpu")))

PASSED = "test_a.py::test_b PASSED [100%]\n===== 1 passed in 0.50s =====\n"
SKIPPED = "test_a.py::test_b SKIPPED [100%]\n===== 1 skipped in 61.00s (0:01:01) =====\n"
CLEAN = "========= ERROR SUMMARY: 0 errors\n"
RACES = "========= RACECHECK SUMMARY: {0} hazards displayed (0 errors, {0} warnings)\n"


@pytest.mark.parametrize(
    ("status", "text", "verdict"),
    [
        (0, PASSED + CLEAN, "passed"),
        (0, PASSED + RACES.format(0), "passed"),
        (0, PASSED + RACES.format(2), "FAILED"),
        (86, PASSED + "========= ERROR SUMMARY: 10 errors\n", "FAILED"),
        (1, PASSED + CLEAN, "FAILED"),
        (0, PASSED, "FAILED"),
        (0, SKIPPED + CLEAN, "FAILED"),
        (None, "test_a.py::test_b PASSED [ 50%]\n", "TIMED OUT"),
        (0, "========= Error: Device not supported. See the manual\n" + PASSED + CLEAN, "REFUSED"),
    ],
)
def test_a_sanitizer_passes_only_if_tests_ran_under_it_and_it_found_nothing(status, text, verdict):
    assert script.judge_sanitizer("tool", script.Run(status, text)).verdict == verdict


def test_a_missing_sanitizer_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    assert [outcome.verdict for outcome in script.sanitize(tmp_path, 0)] == ["MISSING"] * 3


@pytest.mark.parametrize(
    ("second", "seconds", "status"),
    [(["sh", "-c", "exit 3"], 60, 3), (["sleep", "60"], 0.5, None), (["/absent"], 60, 127)],
)
def test_commands_end_with_the_first_that_fails(tmp_path, second, seconds, status):
    commands = [["true"], second, ["echo", "third"]]
    result = script.run(commands, tmp_path / "log", time.monotonic() + seconds)
    assert (result.status, "third" in result.text, script.running) == (status, False, set())
