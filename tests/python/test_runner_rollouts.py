"""Log-probs, `score`, and equal prompts that share one prefill."""

import re

import pytest
import torch

import octavo
from models import check_against_eager, eager_logprobs, random_prompts, rollout, tiny_model
from octavo.runner import Runner
from octavo.runner._cache import KvCache
from test_runner_cache import assert_nothing_is_held

PROMPT, OTHER = random_prompts(43, 32)
SAMPLING = {"temperature": 1.5, "top_p": 0.9}


@pytest.fixture(scope="module")
def llama():
    return tiny_model("llama", num_hidden_layers=1, max_position_embeddings=2048)


def count_rows(module):
    """The rows that the module gets in each step."""
    rows = []
    module.register_forward_hook(lambda _, __, out: rows.append(out.shape[1]))
    return rows


@pytest.mark.parametrize("gpu", [False, True])
def test_logprobs_are_the_models_own_before_temperature(llama, gpu, request):
    if gpu:
        request.getfixturevalue("fake")
    runner, prompts = Runner(llama, speculate=2, buckets=[8, 64], max_seqs=3), [PROMPT, OTHER] * 2
    samples, logprobs = rollout(runner, prompts, 6, seed=1, **SAMPLING)
    sequences = [prompt + sample for prompt, sample in zip(prompts, samples, strict=True)]
    for sequence, drawn, scored in zip(sequences, logprobs, runner.score(sequences), strict=True):
        expected = eager_logprobs(llama, sequence)
        assert drawn == pytest.approx(expected[-6:], abs=1e-4)
        assert scored == pytest.approx(expected, abs=1e-4)
    assert {update.logprobs for update in runner.stream(prompts, 2)} == {()}


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "bamba"])
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_sequences_that_overlap_score_as_they_do_alone(model_type, prefix_cache):
    model = tiny_model(model_type)
    sequences = [PROMPT + OTHER, PROMPT, [5], [*PROMPT, 0], PROMPT, [*PROMPT[:-1], 1], OTHER[:2]]
    runner = Runner(model, prefix_cache, layout=octavo.CacheLayout(11, 8), max_tokens=20)
    scores = runner.score(sequences)
    assert scores == [Runner(model, False).score([sequence])[0] for sequence in sequences]
    assert [len(own) + 1 for own in scores] == list(map(len, sequences))
    assert (runner.stats["cached_tokens"] > 0) == prefix_cache
    assert runner.score(sequences) == scores
    assert (runner.score([]), runner.score([[3]])) == ([], [[]])


def test_score_holds_the_logits_of_few_rows_and_computes_each_once():
    model = tiny_model("llama", num_hidden_layers=1, max_position_embeddings=2048)
    rows, [long] = count_rows(model.lm_head), random_prompts(1200)
    Runner(model, max_tokens=2048).score([[*long, 1, 1], [*long, 2, 2]])
    assert (max(rows), sum(rows)) == (512, 1201 + 2)


@pytest.mark.parametrize(
    ("sequences", "error", "message"),
    [
        (iter([]), TypeError, "sequences is a list_iterator, but must be a list of sequences"),
        ([1, 2], TypeError, "sequences[0] is a int, but must be a list of token ids"),
        (torch.tensor([1, 2]), TypeError, "sequences[0] is a scalar, but must be a list of token"),
        (torch.tensor(1), TypeError, "sequences is a scalar, but must be a list of sequences"),
        ([[1], []], ValueError, "sequences[1] is empty"),
        ([[1, 97]], ValueError, "sequences[0][1] is 97, but the vocabulary has ids 0 to 96"),
        ([[1] * 2049], ValueError, "sequences[0] has 2049 tokens, but the model's context holds"),
        (
            [[1], [1] * 66],
            ValueError,
            "sequences[1] needs 5 blocks of 16 tokens, but the cache has",
        ),
    ],
)
def test_bad_sequences_are_refused(llama, sequences, error, message):
    with pytest.raises(error, match=re.escape(message)):
        Runner(llama, layout=octavo.CacheLayout(4, 16)).score(sequences)


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss", "glm_moe_dsa", "qwen3_next", "bamba"])
def test_equal_prompts_are_prefilled_once(model_type, logits):
    """Also without a prefix cache, beyond `max_seqs`, and by the draft model."""
    model, draft = tiny_model(model_type), tiny_model("bamba")
    rows, draft_rows = (count_rows(each.get_input_embeddings()) for each in (model, draft))
    prompts = [PROMPT, OTHER] * 3
    runner = Runner(model, prefix_cache=False, max_tokens=24, max_seqs=2)
    outputs = runner.generate(prompts, 3)
    assert sum(rows) == 43 + 32 + 6 * 2
    assert runner.stats["cached_tokens"] == 2 * (43 + 32)
    check_against_eager(model, prompts, outputs, logits)

    runner = Runner(model, prefix_cache=False, speculate=1, draft_model=draft)
    assert runner.generate(prompts, 3) == outputs
    assert sum(draft_rows) == 43 + 32 + 6


def test_samples_decode_over_their_prompts_pages(llama, monkeypatch):
    tables, describe = [], KvCache.describe
    monkeypatch.setattr(KvCache, "describe", lambda *a: tables.append(describe(*a)) or tables[-1])
    runner = Runner(llama, prefix_cache=False)
    runner.generate([PROMPT] * 4, 2, **SAMPLING)
    assert tables[-1][2].tolist() == [[0, 1, 2 + i] for i in range(4)]
    assert (runner.stats["steps"], runner.stats["kv_blocks"]) == (2, 6)


def test_samples_that_read_a_long_prompt_together_score_exactly(llama):
    """Two of its segments of 512 keys are shared."""
    runner, [prompt] = Runner(llama), random_prompts(1100)
    samples, logprobs = rollout(runner, [prompt] * 8, 4, seed=0, **SAMPLING)
    scores = Runner(llama).score([prompt + sample for sample in samples])
    assert [own[-4:] for own in scores] == logprobs
    assert len(set(map(tuple, samples))) > 1


@pytest.mark.parametrize("model_type", ["gemma2", "bamba"])
@pytest.mark.parametrize(("blocks", "slots"), [(99, 99), (8, 99), (99, 4)])
def test_a_fork_draws_what_it_would_alone_however_little_room_there_is(model_type, blocks, slots):
    model, limits, seeds = tiny_model(model_type), [1, 9, 9, 1, 9, 4], list(range(6))
    layout = octavo.CacheLayout(blocks, 8, 4)
    runner = Runner(model, speculate=1, layout=layout, state_slots=slots, max_tokens=30)
    together = rollout(runner, [PROMPT] * 6, limits, seed=seeds, **SAMPLING)
    assert_nothing_is_held(runner)
    alone = rollout(Runner(model), [PROMPT], 9, seed=[4], **SAMPLING)
    assert (together[0][4], together[1][4]) == (alone[0][0], alone[1][0])
    assert list(map(len, together[0])) == limits
    scores = runner.score([PROMPT + sample for sample in together[0]])
    assert [own[len(PROMPT) - 1 :] for own in scores] == together[1]


@pytest.mark.parametrize("cancelled", [[0], [1], [0, 1, 2]])
def test_equal_prompts_are_cancelled_one_by_one(llama, cancelled):
    runner = Runner(llama, max_tokens=16)
    [expected] = runner.generate([PROMPT], 3)
    runner.clear_cache()
    updates = runner.stream([PROMPT] * 3, 3)
    assert next(updates).prefilled == 16
    for index in cancelled:
        updates.cancel(index)
    seen = list(updates)
    tokens = [[t for update in seen if update.index == i for t in update.tokens] for i in range(3)]
    assert tokens == [[] if i in cancelled else expected for i in range(3)]
    assert runner.stats["steps"] == (1 if len(cancelled) == 3 else 5)
    assert_nothing_is_held(runner)


def test_forks_go_on_with_a_changed_model(logits):
    model = tiny_model("bamba")
    updates = Runner(model).stream([PROMPT] * 2, 4)
    prompt = [*PROMPT, *next(updates).tokens]
    assert next(updates).tokens == tuple(prompt[-1:])
    with torch.no_grad():
        model.model.embed_tokens.weight.neg_()
    seen = list(updates)
    outputs = [[t for update in seen if update.index == i for t in update.tokens] for i in range(2)]
    check_against_eager(model, [prompt] * 2, outputs, logits)
