"""The `octavo` command, as a user runs it."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import pytest
import torch

import octavo
from models import needs_gpu, tiny_model
from tiny_tokenizers import byte_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    model = tiny_model("llama", vocab_size=256, head_dim=32, max_position_embeddings=2048)
    model.save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return path


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return os.fdopen(writer, "w")


def start(*arguments, python=("-m", "octavo"), **options):
    """As a shell does: in a group of its own, which heeds Ctrl-C, and with buffered output."""
    return subprocess.Popen(
        [sys.executable, *python, *map(str, arguments)],
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONUNBUFFERED": ""},
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


@pytest.mark.parametrize(
    "line",
    [
        "info",
        "audit layout --kv-blocks 4 --kv-block-size 16 --pad-block 4",
        pytest.param("audit kernel octavo:append_kv", marks=pytest.mark.slow),
    ],
)
def test_a_closed_pipe_ends_a_command_quietly(line):
    with closed_pipe() as pipe, start(*line.split(), stdout=pipe) as command:
        assert (command.stderr.read(), command.wait()) == (b"", 141)


@pytest.mark.parametrize(
    "line", ["generate x -m {}", "bench 'decode b1 2048' --rounds 1 --pool-mib 32"]
)
def test_a_closed_pipe_ends_a_command_that_imports_torch_quietly(cli, folder, line):
    """These run in this process, since another would take seconds to start."""
    pipe = closed_pipe()
    with redirect_stdout(pipe), redirect_stderr(sys.stderr):  # typer wraps both streams.
        assert cli(*(word.format(folder) for word in shlex.split(line))) == (141, "", "")
        sys.stdout.flush()  # As Python does when it exits.
    with suppress(BrokenPipeError):
        pipe.close()


@pytest.mark.slow
def test_ctrl_c_ends_generate_quietly_and_python_may_exit_in_the_midst_of_a_stream(folder):
    program = (
        "from models import tiny_model; from octavo.runner import Runner; import runpy; "
        "updates = Runner(tiny_model('gpt2')).stream([[1, 2, 3]], 40); next(updates); "
        "runpy.run_module('octavo', run_name='__main__')"
    )
    arguments = ["generate", *"abcdefgh", "-m", folder, "-n", 1000]
    options = {"cwd": Path(__file__).parent, "stdout": subprocess.PIPE}
    with start(*arguments, python=("-c", program), **options) as command:
        assert command.stdout.readline() == b"> a\n"
        os.killpg(command.pid, signal.SIGINT)
        assert (command.communicate()[1], command.returncode) == (b"", 130)


def test_ctrl_c_ends_an_audit_and_its_worker_quietly(tmp_path):
    (tmp_path / "stuck.py").write_text("import os, time; print(os.getpid()); time.sleep(60)")
    with start("audit", "kernel", tmp_path / "stuck.py:f") as command:
        worker = int(command.stderr.readline())
        os.killpg(command.pid, signal.SIGINT)
        assert (command.stderr.read(), command.wait()) == (b"", 130)
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_ctrl_c_ends_bench_quietly(cli, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("octavo._bench.measure.Contest.take_turns", interrupt)
    assert cli("bench", "decode b1 2048", "--pool-mib", 32) == (130, "", "")


@needs_gpu
def test_generate_on_a_gpu(cli, folder):
    code, out, _ = cli("generate", "-m", folder, "--device", "cuda", "-n", 4, "--json")
    report = json.loads(out)
    assert (code, report["device"], report["new_tokens"]) == (0, "cuda:0", 12)
    assert report["replayed_steps"] == report["steps"]


def test_info(cli):
    report = json.loads(cli("info", "--json")[1])
    assert (report["octavo"], report["isa"], report["threads"]) == (
        octavo.__version__,
        octavo.cpu_isa(),
        2,
    )
    assert report["build"] in cli("info")[1]
    assert cli("--version") == (0, f"octavo {octavo.__version__}\n", "")


@pytest.mark.parametrize(
    ("status", "lines"),
    [
        (("", [], "not in this build"), ["not built", "none: not in this build"]),
        (("80 90", [], "no driver"), ["sm_80, sm_90", "none: no driver"]),
        (("90", ["A (sm_90)", "B (sm_90)"], ""), ["sm_90", "A (sm_90); B (sm_90)"]),
    ],
)
def test_info_tells_of_cuda(cli, monkeypatch, status, lines):
    monkeypatch.setattr(octavo._core, "_cuda", lambda: status)
    *_, built, gpus, note = cli("info")[1].splitlines()
    assert [line.split(maxsplit=1)[1] for line in (built, gpus)] == lines
    assert "is compiled and emulated" in note
    cuda = json.loads(cli("info", "--json")[1])["cuda"]
    assert (cuda["gpus"], cuda["problem"], cuda["note"]) == (status[1], status[2] or None, note)


@pytest.mark.parametrize("command", ["generate", "bench"])
@pytest.mark.parametrize(
    ("device", "gpus", "in_torch", "message"),
    [
        ("gpu", ["A"], True, "--device is 'gpu', but must be cpu, cuda or cuda:N"),
        ("cuda", [], True, "--device is cuda, but no GPU can be used: no driver"),
        ("cuda", ["A"], False, "cannot use CUDA here"),
        ("cuda:1", ["A"], True, "--device is cuda:1, but the last GPU is cuda:0"),
    ],
)
def test_a_device_that_cannot_be_used(cli, monkeypatch, command, device, gpus, in_torch, message):
    monkeypatch.setattr(octavo._core, "_cuda", lambda: ("90", gpus, "no driver"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: in_torch)
    assert message in cli(command, "--device", device)[0]


@pytest.mark.parametrize("command", ["generate", "bench"])
def test_a_missing_extra_is_named(cli, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert cli(command)[0] == "octavo: this command needs torch: pip install 'octavo[models]'"


def test_the_runner_names_its_extra():
    program = "import sys; sys.modules['torch'] = None; import octavo.runner"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith("pip install 'octavo[models]'\n")


@pytest.mark.parametrize("command", ["generate", "bench", "info"])
def test_help_has_an_example(cli, command):
    assert f"octavo {command}" in cli(command, "-h")[1].partition("Example:")[2]


@pytest.mark.parametrize(
    ("option", "value", "needed"), [("--picture", "a.png", "--plot"), ("--context", 128, "--model")]
)
def test_an_option_of_bench_that_needs_another(cli, option, value, needed):
    assert cli("bench", option, value)[0] == f"octavo: {option} is {value}, but needs {needed} too"


def test_bench_derives_its_figures_from_its_timings(cli):
    arguments = ["bench", "decode b1 2048", "--rounds", 1, "--pool-mib", 32]
    report = json.loads(cli(*arguments, "--json")[1])
    [result] = report["results"]
    floor = max(
        2048 * 4096 / result["gigabytes_per_second"], 2048 * 16384 / result["gigaflops_per_second"]
    )
    assert result["of_roofline"]["value"] == pytest.approx(floor / 1e6 / result["milliseconds"])
    assert result["vs_torch"]["value"] == pytest.approx(
        result["torch_milliseconds"] / result["milliseconds"]
    )
    assert "decode b1 2048" in cli(*arguments)[1]
    assert "no case is named 'nothing'" in cli("bench", "nothing")[0]


def test_bench_draws_its_picture(cli, tmp_path):
    arguments = ["bench", "b1 2048 window", "--rounds", 1, "--pool-mib", 32, "--plot", "--picture"]
    assert cli(*arguments, tmp_path / "bench.svg")[0] == 0
    assert "verify b1 2048 window 1024" in (tmp_path / "bench.svg").read_text()
    assert "in a folder that exists" in cli(*arguments, tmp_path / "no" / "bench.png")[0]
    (tmp_path / "taken.svg").mkdir()
    code, out, _ = cli(*arguments, tmp_path / "taken.svg")
    assert "taken.svg" in code
    assert "verify b1 2048 window 1024" in out


@pytest.mark.slow
def test_bench_of_a_model(cli, folder):
    report = json.loads(cli("bench", "--model", folder, "--context", 128, "--json")[1])
    eager, same, _, fp8, nvfp4, int8, k8v4 = report["quality"]
    assert int8["greedy agreement"] >= k8v4["greedy agreement"] > 0.5
    assert [row["kv_dtype"] for row in report["needles"]] == [
        "bfloat16",
        "fp8",
        "nvfp4",
        "int8",
        "k8v4",
    ]
    assert same["perplexity"] == pytest.approx(eager["perplexity"], rel=1e-4)
    assert (
        same["greedy agreement"]
        == 1
        > fp8["greedy agreement"]
        > max(nvfp4["greedy agreement"], 0.5)
    )
    assert [(row["batch"], row["context"]) for row in report["speculation"]] == [
        (batch, context) for batch in (1, 8) for context in (8, 32, 64)
    ]
    for row in report["paged"]:
        if "not measured" not in row:  # As with an older transformers.
            assert row["same tokens"] == 1
            assert row["sdpa, tokens/s"] * row["octavo's lead"] == pytest.approx(
                row["octavo, tokens/s"]
            )
    assert [row["context"] for row in report["sdpa"]] == [32] * 4 + [128] * 4
    for row in report["sdpa"]:
        assert row["octavo, ms"] * row["octavo's lead"] == pytest.approx(row["sdpa, ms"])
    assert [(row["step"], row["context"]) for row in report["steps"]] == [
        *((step, context) for context in (64, 95) for step in ("prefill", "decode b1")),
        ("decode b8", 95),
    ]
    assert [round(row["ms"] * row["tokens/s"] / 1e3) for row in report["steps"]] == [
        64,
        1,
        95,
        1,
        8,
    ]
    own, *stock = report["throughput"]
    assert [row["tokens/s"] * row["octavo's lead"] for row in stock] == pytest.approx(
        [own["tokens/s"]] * 2
    )
