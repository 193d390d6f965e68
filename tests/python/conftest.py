import os
import sys
import zlib

import pytest
from hypothesis import settings

import devices

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKS = {
    "any_device": "also runs with --device",
    "cpu_only": "left out with --device, although its file is not",
    "cuda_only": "runs only with --device, and a refusal fails it",
    "large": "left out on the emulator, unless -m asks for it",
    "host_metadata": "with --device, its lengths and tables stay on the host",
}
KERNELS = ("portable", "hopper")
REFUSAL = "CUDA does not support"
# A back end that refused everything must not pass.
MOST_REFUSED = 0.05
refused = []
failed = []


def pytest_configure(config):
    for name, meaning in MARKS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_ignore_collect(collection_path):
    """With --device, do not even import the files that have no test for a device."""
    if devices.current and collection_path.match("test_*.py"):
        text = collection_path.read_text()
        return not ("any_device" in text or "cuda_only" in text) or None
    return None


def pytest_collection_modifyitems(config, items):
    def runs(item):
        marks, device = {mark.name for mark in item.iter_markers()}, config.getoption("device")
        if device == "cpu":
            return "cuda_only" not in marks
        if device == "emulated" and "large" in marks and "large" not in config.option.markexpr:
            return False
        return marks & {"any_device", "cuda_only"} and "cpu_only" not in marks

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (TypeError, ValueError) as error:
        if not devices.current or REFUSAL not in str(error) or item.get_closest_marker("cuda_only"):
            raise
        pytest.skip(str(error))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """After a kernel's fault, every CUDA call of a process fails, so the process ends there."""
    failures = len(failed)
    result = yield
    if len(failed) > failures and (error := devices.sticky_error()):
        if hasattr(item.config, "workerinput"):
            os._exit(1)  # xdist reports this test again as a crash, and starts another worker.
        item.session.shouldfail = f"the GPU cannot be used after {item.nodeid}: {error}"
    return result


def pytest_runtest_logreport(report):
    if report.failed:
        failed.append(report.nodeid)
    if report.skipped and REFUSAL in str(report.longrepr):
        refused.append(report.nodeid)


def pytest_sessionfinish(session):
    if len(refused) > MOST_REFUSED * max(session.testscollected, 200):
        print(f"\nFAILED: CUDA refused {len(refused)} of {session.testscollected} tests")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def _same_start(request):
    """Use two threads. On a device, the test's name seeds every random choice of the harness."""
    import octavo

    octavo.set_num_threads(2)
    if devices.current:
        import shim

        seed = zlib.crc32(request.node.name.encode())
        place = request.config.getoption("metadata") or ("host", "device")[seed >> 16 & 1]
        must_stay = request.node.get_closest_marker("host_metadata")
        shim.metadata_on_device = place == "device" and not must_stay
        devices.choose_kernel(request.config.getoption("kernel") or KERNELS[seed >> 17 & 1])
        if devices.current.name == "emulated":
            devices.current.controls.reset(seed)


@pytest.fixture(params=KERNELS)
def kernel(request, _same_start):
    """Runs a test with each of CUDA's attention kernels."""
    if not devices.choose_kernel(request.param):
        pytest.skip(f"this device has no {request.param} kernel")
    return request.param


@pytest.fixture(scope="session")
def pretrained():
    """The name of a pretrained model that is on this machine, or could be fetched."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        AutoTokenizer.from_pretrained(PRETRAINED)
        AutoModelForCausalLM.from_pretrained(PRETRAINED)
    except OSError:
        pytest.skip(f"offline: the pretrained model {PRETRAINED} could not be downloaded")
    return PRETRAINED


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command; return its exit code or message, its stdout and its stderr."""
    from octavo._cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["octavo", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def fake(monkeypatch):
    """A stand-in for the GPU, which records and replays graphs on the CPU."""
    from fake_gpu import FakeGpu
    from octavo.runner._settings import Settings

    monkeypatch.setattr(Settings, "on_gpu", True)
    stand_in = FakeGpu(monkeypatch)
    yield stand_in
    stand_in.graphs.clear()  # A module that was imported meanwhile may keep the stand-in.


@pytest.fixture
def logits(monkeypatch):
    """The logits that the sampler is given, by request and position."""
    import torch

    from octavo.runner._sampling import Sampler

    seen, pick = {}, Sampler.pick

    def record(self, logits, rows):
        seen.update({place: logits[row].to("cpu", copy=True) for place, row in rows.items()})
        return pick(self, logits, rows)

    monkeypatch.setattr(Sampler, "pick", record)
    return lambda request, prompt, new: torch.stack(
        [seen[request, len(prompt) + i] for i in range(len(new))]
    )
