"""scripts/test-gpu, with stand-ins for its workers and for NVIDIA's tools."""

import json
import os
import random
import re
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest

from gpu import bench, build, main, profiles, report, sanitize, suites, sweep
from gpu.context import ROOT, Context
from gpu.process import Run
from gpu.report import Report, Row, Verdict
from gpu.supervisor import Job

# An item named "kernel:deed" does that deed, and any other item gives a case's figures.
WORKER = """
import os, signal, time
from gpu.worker import Item, Request, serve

broken = False

def work(name):
    global broken
    deed = name.partition(":")[2]
    broken |= deed == "fault"
    if broken:
        raise RuntimeError("an illegal memory access\\nand advice")
    if deed == "wrong":
        raise ValueError("off by 1")
    if deed == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if deed in ("hang", "stall"):
        print(f"worker {os.getpid()} waits", flush=True)
        time.sleep(600)
    figures = dict.fromkeys(("of_roofline", "vs_torch", "vs_best_peer"))
    result = dict(case=name, milliseconds=1, gigaflops=1, comparisons=[], met=True, **figures)
    return dict(result=result, ways={}, gigabytes_per_second=1)

def item(name):
    patience = 0 if name.endswith("hang") else 600
    needs = name.removesuffix("+peer") if "+" in name else None
    return Item(name, name[0], lambda: work(name), patience, needs, optional=name[0] == "z")

serve(Request.from_command_line(), map(item, os.environ["ITEMS"].split()))
"""
NCU = """#!/bin/sh
if [ "$1" = --import ]; then exec cat "$2"; fi
while [ "$1" != --export ]; do shift; done
echo "entry (1, 1, 1)x(128, 1, 1), Context 1, Stream 7" > "$2"
shift 2
exec "$@"
"""


@pytest.fixture
def context(tmp_path):
    folder, work = tmp_path / "results", tmp_path / "work"
    folder.mkdir()
    context = Context(Report(folder, emulated=False), work)
    context.site.mkdir(parents=True)
    (context.site / "planted.py").write_text(WORKER)
    context.worker_module = "planted"
    return context


@pytest.fixture
def run_bench(context, monkeypatch):
    monkeypatch.setattr(bench, "_facts", lambda *_: {"other_gpu_users": []})

    def run(items):
        context.environment["ITEMS"] = items
        bench.run(context, soon())
        return json.loads((context.report.folder / "bench.json").read_text())

    return run


def soon():
    return time.monotonic() + 60


def wait_for(condition):
    deadline = soon()
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


@pytest.mark.parametrize(
    ("deed", "cause"),
    [
        ("fault", "an illegal memory access"),
        ("crash", "it died with status -9"),
        ("hang", "it hung"),
    ],
)
def test_the_benchmark_goes_on_after_a_kernel_fails_and_runs_that_kernel_last(
    context, run_bench, deed, cause
):
    figures = run_bench(f"a1 b:{deed} b2 c1 b:{deed}+peer")
    assert [result["case"] for result in figures["results"]] == ["a1", "b2", "c1"]
    assert (context.work / "bench.log").read_text().endswith("== c1\n== b2\n")
    assert figures["failures"] == {
        f"b:{deed}": cause,
        f"b:{deed}+peer": f"not tried, since b:{deed} failed",
    }
    assert context.report.rows[0].verdict == Verdict.FAILED


def test_another_library_comes_last_and_its_failure_fails_no_stage(context, run_bench):
    figures = run_bench("z:wrong z1 a1")
    assert [result["case"] for result in figures["results"]] == ["a1", "z1"]
    assert (figures["failures"], context.report.passed()) == ({"z:wrong": "off by 1"}, True)


def test_a_worker_that_cannot_start_is_not_started_again(context):
    context.worker_module = "absent"
    job = Job(context, "bench")
    job.run(soon())
    assert job.verdict() == Verdict.FAILED
    assert (context.work / "bench.log").read_text().count("No module named absent") == 1


def test_when_the_time_runs_out_no_kernel_is_blamed(context, monkeypatch):
    context.environment["ITEMS"] = "a1 b:stall c1"
    job, clock, log = Job(context, "bench"), time.monotonic, context.work / "bench.log"
    deadline = soon()
    monkeypatch.setattr(
        time, "monotonic", lambda: clock() + 100 * (log.exists() and "waits" in log.read_text())
    )
    job.run(deadline)
    assert (list(job.results), job.errors, job.unreached) == (["a1"], {}, ["b:stall", "c1"])
    assert job.verdict() == Verdict.TIMED_OUT


def test_a_killed_script_leaves_its_figures_and_no_worker(context):
    folder = context.report.folder
    program = f"""
import time
from pathlib import Path
from gpu import bench, context, main, report
bench._facts = lambda *_: dict(other_gpu_users=[])
own = context.Context(report.Report(Path({str(folder)!r}), False), Path({str(context.work)!r}))
own.worker_module = "planted"
stages = {{name: main.STAGES[name] for name in ("bench", "tests")}}
main.run_stages(own, stages, time.monotonic() + 600)
"""
    log, environment = folder / "run.log", context.environment | {"ITEMS": "a1 b:stall c1"}
    with subprocess.Popen([sys.executable, "-c", program], env=environment) as script:
        try:
            found = wait_for(
                lambda: log.exists() and re.search(r"worker (\d+) waits", log.read_text())
            )
            wait_for(lambda: "| a1 |" in (folder / "report.md").read_text())
            worker = psutil.Process(int(found[1]))
        finally:
            script.kill()

    def has_ended():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended)
    figures = json.loads((folder / "bench.json").read_text())
    assert (figures["results"][0]["case"], figures["unfinished"]) == ("a1", ["b:stall", "c1"])
    assert re.search(
        r"bench \| UNFINISHED.*\n\| tests \| not run", (folder / "report.md").read_text()
    )


def test_a_stage_that_breaks_or_lacks_a_package_spares_the_later_ones(context):
    stages = {
        "first": main.Stage(lambda *_: 1 / 0, 1, ()),
        "second": main.Stage(lambda *_: None, 1, ("json", "no_such_package")),
        "third": main.Stage(lambda own, _: own.report.start("third").end(Verdict.PASSED), 1, ()),
    }
    main.run_stages(context, stages, soon())
    first, second, third = context.report.rows
    assert (first.verdict, second.verdict, third.verdict) == ("FAILED", "MISSING", "passed")
    assert "ZeroDivisionError" in first.text
    assert second.detail.endswith("bring the wheels of: no_such_package")


def test_of_a_cases_measurements_the_one_with_the_best_peer_is_kept(context):
    def measurement(milliseconds, lead, ways):
        best = lead and {"value": lead}
        result = {"case": "a", "milliseconds": milliseconds, "vs_best_peer": best, "met": True}
        return {"result": result, "ways": ways, "gigabytes_per_second": 1}

    class Measured(Job):
        @property
        def results(self):
            return {
                "alone": measurement(1, None, {}),
                "fla": measurement(2, 0.5, {"torch": {"x": 7}, "fla": {"y": 1}}),
                "other": measurement(3, 2, {"torch": {"x": 8}, "other": {"z": 6}}),
            }

    figures = bench.collect(Measured(context, "bench"))
    assert [(x["milliseconds"], x["met"]) for x in figures["results"]] == [(2, True)]
    assert figures["peer_milliseconds"] == {
        "a": {"torch": {"x": 7}, "fla": {"y": 1}, "other": {"z": 6}}
    }
    context.emulated = True
    assert bench.collect(Measured(context, "bench"))["results"][0]["met"] is None


def test_a_long_log_loses_its_middle(context, monkeypatch):
    monkeypatch.setattr(report, "MOST_BYTES", 10_000)
    for name in "ab":
        context.run(["sh", "-c", f"seq 20000; echo end of {name}"], name, soon())
    context.report.save()
    text = (context.report.folder / "run.log").read_text()
    assert len(text) <= 10_000
    assert all(part in text for part in ("\n1\n2\n", "bytes are left out", "end of a", "end of b"))
    with pytest.raises(ValueError, match="not allowed"):
        context.report.write("ninth.log", b"")


def use_tool(context, monkeypatch, text):
    tool = context.work / "tool"
    tool.write_text(text)
    tool.chmod(0o755)
    monkeypatch.setattr("gpu.machine.find_tool", lambda _: str(tool))


def test_the_profiles_before_and_after_a_fault_share_an_archive(context, monkeypatch):
    use_tool(context, monkeypatch, NCU)
    context.environment["ITEMS"] = "a1 a2 a3 a4 a5 b:fault c1"
    profiles.run(context, soon())
    assert context.report.rows[0].detail == "6 of 7 done, 1 failed; 3 launches profiled"
    with zipfile.ZipFile(context.report.folder / "profiles.zip") as archive:
        assert archive.namelist() == [
            f"profile-{n}.{kind}" for kind in ("txt", "ncu-rep") for n in "123"
        ]


def test_a_profiler_without_access_to_the_counters_is_reported(context, monkeypatch):
    use_tool(context, monkeypatch, "#!/bin/sh\necho '==ERROR== ERR_NVGPUCTRPERM - No.'; exit 1")
    profiles.run(context, soon())
    assert context.report.rows[0].verdict == Verdict.REFUSED


def test_a_profile_that_is_too_large_is_left_out_of_the_archive(tmp_path, monkeypatch):
    monkeypatch.setattr(profiles, "MOST_BYTES", 3000)
    for name, size in {"a": 1000, "b": 2000, "c": 1000}.items():
        (tmp_path / name).write_bytes(random.Random(0).randbytes(size))
    content, left_out = profiles.archive([tmp_path / name for name in "abc"])
    (tmp_path / "zip").write_bytes(content)
    with zipfile.ZipFile(tmp_path / "zip") as archive:
        assert (archive.namelist(), archive.testzip(), left_out) == (["a", "c"], None, ["b"])


@pytest.mark.parametrize("stage", [profiles, sanitize])
def test_a_missing_tool_is_reported(context, monkeypatch, stage):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    stage.run(context, soon())
    assert [row.verdict for row in context.report.rows] == [Verdict.MISSING]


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
    sanitize.judge(row := Row("tool"), Run(status, text))
    assert row.verdict == verdict


def test_each_sanitizer_gets_a_row_and_a_part_of_the_log(context, monkeypatch):
    use_tool(
        context,
        monkeypatch,
        f"#!/bin/sh\nprintf %s '{PASSED}'\n[ $2 = racecheck ] || echo '{CLEAN}'",
    )
    sanitize.run(context, soon())
    context.report.save()
    assert [row.verdict for row in context.report.rows] == ["passed", "FAILED", "passed"]
    assert (context.report.folder / "sanitize.log").read_text().count("1 passed") == 3


def test_a_suite_that_is_cut_off_counts_what_it_had_done():
    lines = ["a.py::b", "[gw0] [  1%] PASSED a.py::b ", *["[gw1] [  2%] FAILED a.py::c[x] "] * 2]
    suites.judge(row := Row("kernels"), Run(None, "\n".join(lines)))
    assert (row.verdict, row.detail, row.text) == (
        "TIMED OUT",
        "1 passed and 1 failed so far",
        "a.py::c[x]",
    )


@pytest.mark.slow
def test_a_test_process_ends_after_a_fault_but_not_after_a_plain_failure(tmp_path):
    (tmp_path / "test_planted.py").write_text("""
import torch

def fail():
    raise RuntimeError("an illegal memory access")

def test_plain(): assert False
def test_next(): pass
def test_fault():
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fail
    fail()
def test_later(): pass
""")
    (tmp_path / "conftest.py").write_text((ROOT / "tests/conftest.py").read_text())
    (tmp_path / "harness.py").write_text(Path(__file__).with_name("conftest.py").read_text())
    paths = [tmp_path, Path(__file__).parent, os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [*suites.PYTEST, "-p", "harness"]
    out = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True
    ).stdout
    assert "2 failed, 1 passed" in out
    assert "the GPU cannot be used after test_planted.py::test_fault" in out


def test_a_prebuilt_extension_is_used_only_if_it_fits(tmp_path):
    source, prebuilt = tmp_path / "src" / "deep" / "a.cu", tmp_path / "prebuilt"
    source.parent.mkdir(parents=True)
    source.write_text("1")
    prebuilt.mkdir()

    def cause(architectures=""):
        return build.why_unusable(prebuilt, build.sources_digest(tmp_path), architectures)

    assert cause() == "nothing is prebuilt"
    manifest = {"sources": build.sources_digest(tmp_path), "architectures": "90"}
    (prebuilt / "manifest.json").write_text(json.dumps(manifest))
    assert "another Python" in cause()
    (prebuilt / build._EXTENSION).touch()
    os.utime(source, (0, 0))
    assert (cause(), cause("90")) == (None, None)
    assert "other architectures" in cause("80")
    source.write_text("2")
    assert "other sources" in cause()


def trial(mean, worst=1.0, **fields):
    row = dict.fromkeys(sweep.CANDIDATES, 1) | fields
    return {"gpu": "H100 (sm_90)", "row": row, "mean": mean, "ratios": {"a": mean, "b": worst}}


def test_the_sweep_takes_gains_above_the_noise_that_cost_no_case_much():
    trials = {
        "unchanged": trial(1.01),
        "segment=64": trial(0.95, segment=64),
        "segment=128": trial(0.9, segment=128),
        "rows_per_load=32": trial(0.96, rows_per_load=32),
        "worker_percent=50": trial(0.8, worst=1.2, worker_percent=50),
        "tasks_per_worker=2": trial(0.985, tasks_per_worker=2),
    }
    assert sorted(sweep.combination(trials).split()) == ["rows_per_load=32", "segment=128"]
    assert re.search(
        r"{90, {.*\.segment = 128, .*\.rows_per_load = 1, \.hopper = 1}},", sweep.best_row(trials)
    )
    assert ".segment = 1," in sweep.best_row({"unchanged": trials["unchanged"]})


def test_the_sweep_names_the_tables_fields_in_their_order():
    [header] = (ROOT / "src").rglob("tuning.h")
    assert re.findall(r"std::int32_t (\w+);", header.read_text()) == list(sweep.CANDIDATES)
