"""The `octavo` command, as a user runs it."""

import io
import json
import logging
import os
import shlex
import signal
import subprocess
import sys
from contextlib import redirect_stdout

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import octavo
from models import needs_gpu, tiny_model
from octavo._cli.loading import encode
from octavo._cli.prompts import read_prompts
from octavo._cli.streaming import Answer
from octavo._cli.terminal import printable
from octavo.runner import Runner, Update


@pytest.fixture(scope="module")
def tokenizer():
    """One token per byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<bot>"
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", vocab_size=256, head_dim=32, max_position_embeddings=2048)


@pytest.fixture(scope="module")
def folder(model, tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.mark.slow
def test_with_no_arguments_it_answers_the_built_in_prompts(pretrained):
    command = [sys.executable, "-m", "octavo", "generate", "-n", "12"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.count("> ") == 3
    assert "Paris" in result.stdout
    assert f"tokens/s ({octavo.cpu_isa()}, " in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("flag", "form"), [("--chat", "<user>{}<bot>"), ("--no-chat", "{}")])
def test_prompts_go_through_the_chat_template(cli, folder, model, tokenizer, tmp_path, flag, form):
    (tmp_path / "more.txt").write_text("second\n")
    code, out, _ = cli(
        "generate", "first", "-f", tmp_path / "more.txt", "-m", folder, "-n", 9, flag, "--json"
    )
    prompts = [tokenizer.encode(form.format(text)) for text in ("first", "second")]
    report = json.loads(out)
    assert code == 0
    assert [result["tokens"] for result in report["results"]] == Runner(model).generate(prompts, 9)
    assert (report["new_tokens"], report["isa"]) == (18, octavo.cpu_isa())


def test_streamed_answers_come_whole_and_in_order(cli, folder):
    arguments = ["generate", "long " * 250, "\x1b[31m[b]red", "-m", folder, "-n", 40]
    arguments += ["--temperature", 1, "--top-p", 0.9, "--seed", 5]
    first, second = (r["text"] for r in json.loads(cli(*arguments, "--json")[1])["results"])
    _, out, err = cli(*arguments)
    heading = ("long " * 20)[:97] + "..."
    assert out == f"> {heading}\n{printable(first)}\n\n> \\x1b[31m[b]red\n{printable(second)}\n\n"
    assert "prefill: 512 of 1261 tokens\nprefill: 1024 of 1261 tokens\n80 new tokens" in err


@pytest.mark.parametrize("kv_dtype", ["fp8", "nvfp4"])
def test_speculation_on_a_narrow_cache(cli, folder, model, tokenizer, kv_dtype):
    arguments = ["generate", "abc", "-m", folder, "-n", 10, "--no-chat", "--kv-dtype", kv_dtype]
    arguments += ["--speculate", 4, "--draft-model", folder]
    [result] = json.loads(cli(*arguments, "--json")[1])["results"]
    assert [result["tokens"]] == Runner(model, kv_dtype=kv_dtype).generate(
        [tokenizer.encode("abc")], 10
    )
    assert "drafts accepted: 8 of 8 (100%)" in cli(*arguments)[2]


def test_a_hybrid_with_buckets_and_the_prefix_cache(cli, tokenizer, tmp_path, caplog):
    model = tiny_model("qwen3_5", vocab_size=256)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    texts = ["the same start, " * 2 + end for end in "ab"]
    arguments = ["generate", *texts, "-m", tmp_path, "-n", 3, "--no-chat", "--buckets", "4,33"]
    arguments += ["--kv-blocks", 20, "--kv-block-size", 8, "--state-slots", 6]
    report = json.loads(cli(*arguments, "--no-prefix-cache", "--json")[1])
    expected = Runner(model).generate([tokenizer.encode(text) for text in texts], 3)
    assert [result["tokens"] for result in report["results"]] == expected
    assert (report["cached_tokens"], report["kv_blocks"], report["state_slots"]) == (0, 20, 6)
    assert report["padded_tokens"] > 0

    caplog.set_level(logging.WARNING, "octavo")  # Which pytest sets back afterwards.
    caplog.handler.setLevel(logging.INFO)
    assert "prefix cache: 32 of 66 prompt tokens" in cli(*arguments, "--verbose")[2]
    assert "kv_block_size=8" in caplog.text


@pytest.mark.slow
def test_a_compiler_that_fails_gives_one_line(cli, folder, monkeypatch):
    def fail(*_):
        raise RuntimeError("no working C++ compiler\nand a long story")

    monkeypatch.setattr("torch._inductor.compile", fail)
    code, out, _ = cli("generate", "-m", folder, "--compile")
    assert (code, out) == (
        "octavo: LlamaForCausalLM cannot be compiled: no working C++ compiler",
        "",
    )


def test_a_character_that_spans_tokens_waits_for_its_last(tokenizer):
    answer, texts = Answer("né", tokenizer.encode("né"), tokenizer), []
    for token in tokenizer.encode(" 日x"):
        answer.add(Update(0, 3, (token,), finished=False))
        texts.append(answer.text)
    assert texts == [" ", " ", " ", " 日", " 日x"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "/no/such/folder"], "cannot load model '/no/such/folder': it is not a folder"),
        (["x" * 2048], "the model's context holds 2048"),
        (["x" * 40, "--kv-blocks", 2], "but the cache has 2"),
        (["--kv-blocks", 2**31 - 1], "but free memory holds"),
        (["fine", " ", "-m", "/no/such/folder"], "prompts[1] is empty"),
        (["--draft-model", "/no/such/folder"], "--draft-model is given, but needs --speculate"),
        (["\udcff"], "prompts[0] is not valid Unicode"),
        (["--buckets", "1;2"], "--buckets is '1;2', but must be sizes"),
        (["--buckets", f"1,{2**24 + 1}"], "--buckets is '1,16777217'"),
        (["--kv-block-size", 8], "but needs --kv-blocks too"),
        (["--top-p", 0], "top_p is 0.0"),
        (["-f", "/no/such/file"], "No such file or directory: '/no/such/file'"),
    ],
)
def test_a_mistake_gives_one_line(cli, folder, arguments, message):
    code, out, err = cli("generate", "-m", folder, *arguments)
    assert message in code
    assert "\n" not in code
    assert out == err == ""


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path / "config.json").unlink(), "no usable config.json"),
        (lambda path: (path / "model.safetensors").write_bytes(b"cut short"), "cannot load model"),
        (lambda path: [file.unlink() for file in path.glob("tokenizer*")], "cannot load model"),
        (lambda path: tiny_model("bloom").save_pretrained(path), "type 'bloom' is not supported"),
    ],
)
def test_a_damaged_folder_gives_one_line(cli, model, tokenizer, tmp_path, damage, message):
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    damage(tmp_path)
    assert message in cli("generate", "-m", tmp_path)[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "one\ntwo é\n"),
        ("p.txt", "\ufeffone\r\n\r\n  two é \r\n \r\n"),
        ("p", "one\rtwo é"),
        ("P.JSONL", '\ufeff"one"\r\n\r\n{"id": 2, "prompt": "two \\u00e9"}'),
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_prompts(tmp_path / name) == ["one", "two é"]


def test_a_jsonl_line_may_be_a_chat(cli, folder, tmp_path):
    chat = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    (tmp_path / "p.jsonl").write_text(json.dumps({"messages": chat}))
    out = cli("generate", "-m", folder, "-f", tmp_path / "p.jsonl", "-n", 1, "--json")[1]
    assert json.loads(out)["prompt_tokens"] == len("<system>a<user>b<bot>")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "é".encode("utf-16"), "is not UTF-8"),
        ("p.txt", "one".encode("utf-16-le"), "holds NUL bytes"),
        ("p.txt", b"\n\n", "holds no prompt"),
        ("p.json", b'["one"]', "is a .json file"),
        ("p.jsonl", b'"one"\n\n{"prompt": two}', "line 3 is not JSON"),
        pytest.param("p.jsonl", b"[" * 100_000, "line 1 ", id="nested"),
        ("p.jsonl", b'"one"\n\n{"prompt": " "}', "line 3 has an empty prompt"),
        ("p.jsonl", b'{"text": "one"}', "line 1 must be a string"),
        ("p.jsonl", b'{"messages": ["one"]}', "line 1 must be a string"),
    ],
)
def test_prompt_files_that_cannot_be_read(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / name)


def test_a_role_that_the_template_drops_is_refused(tokenizer, monkeypatch):
    chat = [{"role": "User", "content": "why"}]
    assert tokenizer.decode(encode(tokenizer, chat, 0, True)) == "<User>why<bot>"
    only_users = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}<bot>"
    monkeypatch.setattr(tokenizer, "chat_template", only_users)
    with pytest.raises(ValueError, match=r"leaves out the role 'User' of prompts\[0\]"):
        encode(tokenizer, chat, 0, True)


@pytest.mark.parametrize(("encoding", "shown"), [("utf-8", "日"), ("ascii", r"\u65e5")])
def test_what_a_model_says_is_printed_as_text(cli, folder, tokenizer, monkeypatch, encoding, shown):
    tokens = tokenizer.encode("\x1b]0;t\x07\x9b2J\r[/b] :smile: 日")
    updates = [Update(0, 1, (token,), i == len(tokens)) for i, token in enumerate(tokens, 1)]
    monkeypatch.setattr(Runner, "stream", lambda *_, **__: updates)
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding)) as out:
        assert cli("generate", "x", "--no-chat", "-m", folder)[0] == 0
    lines = out.buffer.getvalue().decode().split("\n")
    assert lines[1] == r"\x1b]0;t\x07\x9b2J\x0d[/b] :smile: " + shown


def start(*arguments, **options):
    """As a shell does: in a group of its own, which heeds Ctrl-C, and with buffered output."""
    return subprocess.Popen(
        [sys.executable, "-m", "octavo", *map(str, arguments)],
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
        pytest.param("generate x -m {}", marks=pytest.mark.slow),
        pytest.param("bench 'decode b1 2048' --rounds 1 --pool-mib 32", marks=pytest.mark.slow),
    ],
)
def test_a_closed_pipe_ends_a_command_quietly(folder, line):
    arguments = [word.format(folder) for word in shlex.split(line)]
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe, start(*arguments, stdout=pipe) as command:
        assert (command.stderr.read(), command.wait()) == (b"", 141)


@pytest.mark.slow
def test_ctrl_c_ends_generate_quietly(folder):
    with start(
        "generate", *"abcdefgh", "-m", folder, "-n", 2000, stdout=subprocess.PIPE
    ) as command:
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
    assert "compiled and emulated but has not run on a GPU" in note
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
        2048 * 4096 / report["gigabytes_per_second"], 2048 * 16384 / report["gigaflops_per_second"]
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
    eager, same, _, fp8, nvfp4 = report["quality"]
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
    assert [row["context"] for row in report["sdpa"]] == [32] * 4 + [128] * 4
    for row in report["sdpa"]:
        assert row["octavo, ms"] * row["octavo's lead"] == pytest.approx(row["sdpa, ms"])
    own, *stock = report["throughput"]
    assert [row["tokens/s"] * row["octavo's lead"] for row in stock] == pytest.approx(
        [own["tokens/s"]] * 2
    )
