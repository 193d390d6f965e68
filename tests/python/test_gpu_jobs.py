"""The jobs of scripts/test-gpu, as `--emulated` runs them."""

import time

import pytest

import devices
from gpu.context import Context
from gpu.report import Report, Verdict
from gpu.supervisor import Job

is_emulated = getattr(devices.current, "name", None) == "emulated"
pytestmark = [
    pytest.mark.cuda_only,
    pytest.mark.skipif(not is_emulated, reason="needs --device emulated"),
]


def finished(tmp_path, name, *arguments):
    job = Job(Context(Report(tmp_path, emulated=True), tmp_path), name, arguments)
    job.run(time.monotonic() + 600)
    assert (job.errors, job.failed_start, job.verdict()) == ({}, None, Verdict.PASSED)
    return job


@pytest.mark.parametrize("name", ["check", "profile"])
def test_every_kernel_runs(tmp_path, name):
    assert len(finished(tmp_path, name).context.sound_kernels) == 7


def test_every_case_is_measured_alone_and_then_beside_torch(tmp_path):
    results = finished(tmp_path, "bench").results
    assert results.pop("the host's time")["host_microseconds"]["run"] > 0
    alone = [name for name in results if ", with " not in name]
    assert list(results)[: 2 * len(alone)] == [*alone, *(f"{name}, with torch" for name in alone)]
    assert all(results[f"{name}, with torch"]["result"]["vs_torch"] for name in alone)


def test_a_trial_of_the_sweep_runs_with_its_values(tmp_path):
    [trial] = finished(tmp_path, "sweep", "segment=384 rows_per_load=5").results.values()
    assert (trial["row"]["segment"], trial["row"]["rows_per_load"]) == (384, 5)
