"""`octavo generate`, as a user runs it."""

import io
import json
import logging
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch

import octavo
from models import tiny_model
from octavo._cli.loading import load
from octavo._cli.terminal import printable
from octavo.runner import Runner, Update
from tiny_tokenizers import byte_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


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
def test_with_no_arguments_it_answers_the_built_in_prompts(cli, pretrained):
    code, out, err = cli("generate", "-n", 12)
    assert (code, out.count("> ")) == (0, 3)
    assert "Paris" in out
    assert f"tokens/s ({octavo.cpu_isa()}, " in err.splitlines()[-1]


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
    assert "prefill: 512 of 1261 tokens\nprefill: 1024 of 1261 tokens\n" in err
    assert "80 new tokens" in err


@pytest.mark.parametrize("kv_dtype", ["fp8", "k8v4"])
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
        (["--file-format", "csv"], "but needs --file too"),
        (["a", "b", "--seeds", "1"], "--seeds has 1, but must have one for each of the 2 prompts"),
        (["a", "--seeds", "-1"], '--seeds is "-1", but must be whole numbers'),
        (["a", "--seeds", 1, "--seed", 1], "--seed and --seeds are both given"),
        (["--logprobs"], "--logprobs is given, but needs --json too"),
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


@pytest.fixture
def answer_lines(cli, folder, tmp_path):
    """Run the command on a file of these JSON lines."""

    def run(lines, *arguments):
        (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return cli("generate", "-m", folder, "-f", tmp_path / "p.jsonl", *arguments)

    return run


def script(monkeypatch, prompt, tokens):
    """Make the model write `tokens` after the ids of `prompt`."""

    def pick(_, logits, rows):
        return {(index, position): tokens[position - len(prompt)] for index, position in rows}

    monkeypatch.setattr("octavo.runner._sampling.Sampler.pick", pick)


def test_each_line_runs_with_its_own_settings(answer_lines, model, tokenizer):
    sampling = {"temperature": 2, "top_p": 0.7, "seed": 3}
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    lines = [
        {"id": "a1", "system": "Be brief.", "prompt": "Why?", "max_tokens": 3},
        {"custom_id": "x", "body": {"messages": chat, "max_completion_tokens": 9, **sampling}},
        {"custom_id": "y", "url": "/v1/completions", "body": {"prompt": "Once"}},
        {"id": 0, "prompt": "None", "max_tokens": 0},
    ]
    code, out, err = answer_lines(lines, "-n", 5, "--json")

    def alone(text, count, **settings):
        return Runner(model).generate([tokenizer.encode(text)], count, **settings)[0]

    assert (code, err) == (0, "")
    assert [(r["id"], r["tokens"], r["finish_reason"]) for r in json.loads(out)["results"]] == [
        ("a1", alone("<system>Be brief.<user>Why?<bot>", 3), "length"),
        ("x", alone("<user>Hi<bot>", 9, **sampling), "length"),
        ("y", alone("Once", 5), "length"),
        (0, [], "length"),
    ]


def test_the_seed_option_serves_the_lines_without_a_seed(answer_lines):
    lines = ["a", "a", {"prompt": "a", "seed": 1}]
    arguments = ["-n", 6, "--temperature", 5, "--seed", 7, "--json"]
    first, again = (json.loads(answer_lines(lines, *arguments)[1])["results"] for _ in range(2))
    assert first == again
    assert first[0]["tokens"] != first[1]["tokens"]


def test_each_prompt_may_have_a_seed(cli, folder, model, tokenizer):
    arguments = ["a", "a", "-m", folder, "-n", 6, "--temperature", 5, "--no-chat", "--json"]
    results = json.loads(cli("generate", *arguments, "--seeds", "7, 3")[1])["results"]
    expected = Runner(model).generate([tokenizer.encode("a")] * 2, 6, temperature=5, seed=[7, 3])
    assert [result["tokens"] for result in results] == expected


def test_logprobs_end_with_the_tokens_at_a_stop_string(answer_lines, folder):
    arguments = ["-n", 9, "--logprobs", "--json", "--speculate", 8, "--draft-model", folder]
    [whole] = json.loads(answer_lines(["a"], *arguments)[1])["results"]
    stop = next(character for character in whole["text"] if character.isascii())
    [cut] = json.loads(answer_lines([{"prompt": "a", "stop": stop}], *arguments)[1])["results"]
    assert len(cut["tokens"]) < len(whole["tokens"]) == len(whole["logprobs"])
    assert cut["logprobs"] == whole["logprobs"][: len(cut["tokens"])]


@pytest.mark.parametrize(
    ("saved", "option", "loaded"),
    [
        ("bfloat16", None, "bfloat16"),
        ("bfloat16", "float32", "float32"),
        ("float64", None, "float32"),
    ],
)
def test_the_cpu_takes_a_checkpoint_in_its_own_dtype(saved, option, loaded, tokenizer, tmp_path):
    tiny_model("llama").to(getattr(torch, saved)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert load(str(tmp_path), option)[0].dtype == getattr(torch, loaded)


def test_a_checkpoint_with_images_and_no_causal_class_is_loaded(cli, tokenizer, tmp_path):
    model = tiny_model("minimax_m3_vl", vocab_size=256)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    report = json.loads(cli("generate", "abc", "-m", tmp_path, "-n", 3, "--no-chat", "--json")[1])
    assert [report["results"][0]["tokens"]] == Runner(model).generate([tokenizer.encode("abc")], 3)


def test_score_gives_the_logprobs_of_generate(cli, answer_lines, folder, tmp_path):
    lines = [{"id": "x", "prompt": "Why?"}, {"prompt": "No", "max_tokens": 0}]
    out = answer_lines(lines, "-n", 5, "--temperature", 1, "--logprobs", "--json")[1]
    (tmp_path / "out.json").write_text(out)
    code, scored, err = cli("score", "-m", folder, "--results", tmp_path / "out.json", "--json")
    keys = ("id", "prompt_ids", "tokens", "logprobs")
    expected = [{key: result[key] for key in keys} for result in json.loads(out)["results"]]
    assert (code, json.loads(scored)["results"]) == (0, expected)
    assert [len(result["logprobs"]) for result in expected] == [5, 0]
    assert "warning" not in err

    (tmp_path / "out.json").write_text(json.dumps(json.loads(out) | {"model": "other"}))
    err = cli("score", "-m", folder, "--results", tmp_path / "out.json")[2]
    assert f'"model" is "other", but {folder} scores ({tmp_path}/out.json, result 1, and 1' in err


def test_score_writes_valid_json_for_any_logprob(cli, folder, monkeypatch):
    monkeypatch.setattr(Runner, "score", lambda *_: [[-1.5, float("nan"), float("-inf")]])
    [result] = json.loads(cli("score", "abcd", "-m", folder, "--json")[1])["results"]
    assert result["logprobs"] == [-1.5, None, None]


def test_score_takes_texts_as_they_are_and_chats_in_their_template(
    cli, folder, model, tokenizer, tmp_path
):
    chat = [{"role": "user", "content": "Hi"}]
    (tmp_path / "p.jsonl").write_text(json.dumps({"id": 7, "messages": chat}))
    texts = ["abc", "a", tokenizer.apply_chat_template(chat, tokenize=False)]
    first, _, third = map(sum, Runner(model).score([tokenizer.encode(text) for text in texts]))
    count = len(texts[2]) - 1
    assert cli("score", *texts[:2], "-m", folder, "-f", tmp_path / "p.jsonl")[1].splitlines() == [
        f"prompts[0]: 2 tokens, log-prob {first:.4f}, {first / 2:.4f} a token",
        "prompts[1]: 0 tokens, log-prob 0.0000",
        f"[7]: {count} tokens, log-prob {third:.4f}, {third / count:.4f} a token",
    ]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], 'r.json has no list of "results"'),
        ({"results": [{"tokens": [1]}]}, 'r.json, result 1 must have "prompt_ids" and "tokens"'),
        (
            {"results": [{"prompt_ids": [1], "tokens": ["2"]}]},
            'result 1 has "2", which is no token',
        ),
        ({"results": [{"prompt_ids": [1], "tokens": [256]}]}, "result 1[1] is 256, but the voc"),
    ],
)
def test_bad_results_give_one_line(cli, folder, tmp_path, document, message):
    (tmp_path / "r.json").write_text(json.dumps(document))
    assert message in cli("score", "-m", folder, "--results", tmp_path / "r.json")[0]
    assert "nothing to score" in cli("score")[0]


def test_the_example_scores_its_rollouts_exactly(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rollouts.py", str(folder)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "rollouts.py"))
    *samples, last = capsys.readouterr().out.splitlines()
    assert (len(set(samples)), last) == (16, "largest difference of log-probs: 0.0")


def test_the_plain_output_has_ids_and_why_answers_ended(answer_lines, tokenizer, monkeypatch):
    script(monkeypatch, "<user>a<bot>", tokenizer.encode("one. two"))
    lines = [
        {"id": "\x1b[2J\n", "prompt": "a", "stop": ". ", "max_tokens": 1000},
        {"id": 0, "prompt": "b", "max_tokens": 2},
    ]
    _, out, err = answer_lines(lines)
    assert out == (
        "> [\\x1b[2J\\x0a] a\none\n[finish_reason: stop]\n\n"
        "> [0] b\non\n[finish_reason: length]\n\n"
    )
    assert "cut short by the token limit: 1 of 2 responses\n7 new tokens" in err


def test_all_that_is_not_used_is_named_in_one_warning(answer_lines, folder, tmp_path):
    chat = [{"role": "user", "content": "a", "name": "Ada"}]
    lines = [{"body": {"model": "gpt-4o", "messages": chat, "n": 2}}] * 3
    lines += [{"prompt": "a", "model": folder.name, "\x9b": 1}]
    code, _, err = answer_lines(lines, "-n", 1, "--json")
    assert (code, err.replace(f"{tmp_path}/p.jsonl, ", "")) == (
        0,
        'octavo: warning: "n" is not used (line 1, and 2 more); "\\x9b" is not used (line 4); '
        f'"model" is "gpt-4o", but {folder} answers (line 1, and 2 more); '
        '"name" in a message is not used by the chat template (line 1, and 2 more)\n',
    )


def test_lines_that_do_not_fit_the_context(answer_lines):
    _, out, err = answer_lines([{"prompt": "x" * 2045, "max_tokens": 9}], "--no-chat", "--json")
    assert json.loads(out)["new_tokens"] == 3
    assert "the limit of 9 new tokens is lowered to 3" in err
    assert "p.jsonl, line 2 has 2048 tokens" in answer_lines(["a", "x" * 2048], "--no-chat")[0]


@pytest.mark.parametrize("declared_by", ["tokenizer", "config", "generation_config"])
def test_any_declared_end_token_ends_an_answer(cli, tmp_path, monkeypatch, declared_by):
    tokenizer = byte_tokenizer(["<end>", "<other>"], eos_token="<other>")
    model = tiny_model("llama", vocab_size=258, eos_token_id=257)
    if declared_by == "tokenizer":
        tokenizer.eos_token = "<end>"
    else:
        getattr(model, declared_by).eos_token_id = [257, 256]
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    script(monkeypatch, "x", tokenizer.encode("ok<end>user"))
    out = cli("generate", "x", "--no-chat", "-m", tmp_path, "-n", 7, "--json")[1]
    [result] = json.loads(out)["results"]
    assert (result["text"], result["finish_reason"]) == ("ok", "stop")
    assert result["tokens"] == tokenizer.encode("ok<end>")


def test_piped_input_without_the_file_option_is_named(cli, folder, tmp_path, monkeypatch):
    (tmp_path / "p").write_text("a")
    with (tmp_path / "p").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert "only with --file -" in cli("generate", "-m", folder, "-n", 0)[2]


@pytest.mark.parametrize(("encoding", "shown"), [("utf-8", "日"), ("ascii", r"\u65e5")])
def test_what_a_model_says_is_printed_as_text(cli, folder, tokenizer, monkeypatch, encoding, shown):
    tokens = tokenizer.encode("\x1b]0;t\x07\x9b2J\r[/b] :smile: 日")
    updates = [Update(0, 1, (token,), i == len(tokens)) for i, token in enumerate(tokens, 1)]
    monkeypatch.setattr(Runner, "stream", lambda *_, **__: updates)
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding)) as out:
        assert cli("generate", "x", "--no-chat", "-m", folder)[0] == 0
    lines = out.buffer.getvalue().decode().split("\n")
    assert lines[1] == r"\x1b]0;t\x07\x9b2J\x0d[/b] :smile: " + shown
