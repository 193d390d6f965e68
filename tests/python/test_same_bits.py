"""`octavo same-bits`."""

import re
import sys

import numpy as np
import pytest
import torch

from models import tiny_model
from octavo._cli import ways
from octavo.runner._model import PagedModel
from tiny_tokenizers import byte_tokenizer

PROMPT = "Twenty-nine bytes of a prompt"  # 40 tokens in the chat template.


def save(path, model_type):
    tiny_model(model_type, vocab_size=256).save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), "llama")


def rows(out):
    """Each way's digest and evidence."""
    return {name: rest for name, *rest in re.findall(r"^  (\w+) +([0-9a-f]{12})  (.*)", out, re.M)}


def test_each_way_is_shown_with_the_same_digest(cli, folder):
    code, out, _ = cli("same-bits", PROMPT, "-m", folder, "-n", 16)
    digests, evidence = zip(*rows(out).values(), strict=True)
    assert (code, len(set(digests))) == (0, 1)
    assert evidence[:4] == (
        "40 prompt tokens, 16 steps",
        "8 requests in a step",
        "prefilled in 4 chunks of up to 13 tokens",
        "32 prompt tokens from the prefix cache",
    )
    accepted, rejected, steps = map(int, re.findall(r"\d+", evidence[4]))
    assert (accepted + steps, min(accepted, rejected) > 0) == (16, True)
    assert "Same bits: all 16 tokens" in out

    other = cli("same-bits", PROMPT, "-m", folder, "-n", 16, "--seed", 1)[1]
    assert rows(other)["alone"][0] != digests[0]


@pytest.mark.slow
def test_a_hybrid_hits_the_prefix_cache_with_a_short_prompt(cli, tmp_path):
    code, out, _ = cli("same-bits", PROMPT, "-m", save(tmp_path, "qwen3_next"), "-n", 16)
    assert (code, rows(out)["cached"][1]) == (0, "32 prompt tokens from the prefix cache")


STEPS = {
    "batched": lambda chunks: len(chunks) > 1,
    "chunked": lambda chunks: [(c.start, c.end) for c in chunks] == [(39, 40)],
    "cached": lambda chunks: [(c.start, c.end) for c in chunks] == [(32, 40)],
    "speculated": lambda chunks: len(chunks[0].drafts) > 1,
}


@pytest.mark.parametrize("way", STEPS)
def test_a_tiny_change_in_the_steps_of_one_way_is_reported(cli, folder, monkeypatch, way):
    forward = PagedModel.forward

    def changed(self, chunks, stats=None):
        return forward(self, chunks, stats) * (1 + 1e-6 * STEPS[way](chunks))

    monkeypatch.setattr(PagedModel, "forward", changed)
    code, out, _ = cli("same-bits", PROMPT, "-m", folder, "-n", 8)
    digests = {name: digest for name, (digest, _) in rows(out).items()}
    assert [name for name in digests if digests[name] != digests["alone"]] == [way]
    assert (code, re.findall(r"Different bits when (\w+)", out)) == (1, [way])
    token, value, right_token, right = re.search(
        r"is (\d+) with a log-prob of (\S+), in place of (\d+) with (\S+)\.", out
    ).groups()
    assert token == right_token
    assert 0 < abs(np.float32(value) - np.float32(right)) < 1e-4
    assert "Same bits" not in out


def test_a_way_that_did_not_happen_is_no_success(cli, folder):
    code, out, _ = cli("same-bits", "a", "-m", folder, "-n", 1)
    assert code == 2
    assert "did not do all that they should: chunked, cached, speculated." in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "octavo: the prompt is empty, but must have some text"),
        ([PROMPT, "-n", 999], "the prompt has 40 tokens and max_new_tokens is 999, but the model"),
        (["--kv-dtype", "int8"], "must be a multiple of 16"),
        (["--seed", -1], "Invalid value for '--seed'"),
    ],
)
def test_bad_input_is_not_taken_for_a_difference(cli, folder, arguments, message):
    code, out, error = cli("same-bits", "-m", folder, *arguments)
    assert (code, out) == (2, "")
    assert message in error


def test_a_missing_extra_is_not_taken_for_a_difference(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    hint = "octavo: this command needs torch: pip install 'octavo[models]'\n"
    assert cli("same-bits") == (2, "", hint)


@pytest.mark.parametrize(
    ("owner", "name", "status"), [(PagedModel, "forward", 2), (ways, "stock_differences", 0)]
)
def test_a_crash_is_not_taken_for_a_difference(cli, folder, monkeypatch, owner, name, status):
    def crash(*_, **__):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(owner, name, crash)
    code, out, error = cli("same-bits", PROMPT, "-m", folder, "-n", 16)
    assert code == status
    assert "out of memory" in out + error


@pytest.mark.parametrize("changed", [0, 2])
def test_the_contrast_counts_the_log_probs_that_a_batch_changes(changed):
    model = tiny_model("llama")

    def replace_logits(_module, _inputs, logits):
        own = torch.zeros_like(logits)
        own[0, :changed, 0] = len(logits)
        return own

    model.lm_head.register_forward_hook(replace_logits)
    assert ways.stock_differences(ways.Request(model, None, [1, 2], 3, 0), [3, 4, 5]) == changed
