"""The runner's prefix cache, state slots and buckets, against transformers' eager code."""

import copy
import logging
import pickle
import re
import weakref
from collections import Counter

import pytest
import torch

import octavo
from models import check_against_eager, random_prompts, tiny_model
from octavo.runner import Runner
from octavo.runner._cache import KvCache

HYBRIDS = ["qwen3_next", "qwen3_5_text", "bamba"]
START, *ENDS = random_prompts(43, 1, 30, 9, 17)
PROMPTS = [START + end for end in ENDS]


@pytest.fixture(scope="module")
def llama():
    return tiny_model("llama")


def idle_caches(runner):
    return [kept.cache for resident in runner._residents for kept in resident._idle]


def assert_nothing_is_held(runner):
    assert len(idle_caches(runner)) == len(runner._residents)
    for cache in idle_caches(runner):
        for window, pool in cache.pools.items():
            assert pool.free_blocks == cache.layouts[window].kv_blocks
            assert pool.free_state_slots == cache.state_slots


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt_oss", "glm_moe_dsa", *HYBRIDS])
def test_a_later_call_goes_on_from_an_earlier_ones_answer(model_type, logits):
    model = tiny_model(model_type)
    runner = Runner(model)
    [answer] = runner.generate([START], 12)
    assert runner.stats["cached_tokens"] == 0

    prompts = [START + answer + ENDS[1], START[:35] + ENDS[2], ENDS[1]]
    check_against_eager(model, prompts, runner.generate(prompts, 5), logits)
    size = idle_caches(runner)[0].layouts.popitem()[1].kv_block_size
    assert runner.stats["cached_tokens"] == 54 // size * size + 35 // size * size > 0


PREEMPTED, FEW_SLOTS, ONE_REQUESTS_SLOTS = (14, 64, "another"), (60, 9, "itself"), (14, 4, "lookup")


@pytest.mark.parametrize(
    ("model_type", "blocks", "slots", "drafter"),
    [
        ("bamba", *PREEMPTED),
        ("bamba", *ONE_REQUESTS_SLOTS),
        pytest.param("qwen4_exp_text", *FEW_SLOTS, marks=pytest.mark.slow),
    ],
)
def test_prefix_cache_speculation_and_buckets_together(model_type, blocks, slots, drafter, logits):
    model = tiny_model(model_type)
    draft_model = None if drafter == "lookup" else tiny_model(model_type)
    if drafter == "another":  # It is right about half of the time.
        torch.nn.init.zeros_(draft_model.lm_head.weight[::2])
    runner = Runner(
        model,
        speculate=3,
        buckets=octavo.Buckets.linear(min=1, step=8, max=32),
        layout=octavo.CacheLayout(blocks, 8, 4),
        state_slots=slots,
        draft_model=draft_model,
    )
    outputs = runner.generate(PROMPTS, 22, stop_tokens=())
    assert [len(new) for new in outputs] == [22] * 4
    check_against_eager(model, PROMPTS, outputs, logits)
    assert_nothing_is_held(runner)

    stats = runner.stats
    assert stats["padded_tokens"] > 0
    assert (stats["cached_tokens"] > 0) == (stats["state_slots"] != 4)
    if drafter == "itself":
        assert stats["acceptance_rate"] == 1
    elif drafter == "another":
        assert 0 < stats["acceptance_rate"] < 1
        assert stats["preemptions"] > 0


def test_a_draft_model_has_its_own_prefix_cache(llama):
    draft_model, rows = tiny_model("llama"), []
    draft_model.model.norm.register_forward_hook(lambda _, __, out: rows.append(out.shape[1]))
    runner = Runner(llama, speculate=2, draft_model=draft_model)
    assert runner.generate([START], 9) == runner.generate([START], 9)
    assert [count for count in rows if count > 2] == [43, 43 - 32]


def test_layers_that_share_keys_or_compress_them_take_less_of_the_cache():
    def pools(model_type):
        """For each window, the floats that a token takes."""
        runner, sizes = Runner(tiny_model(model_type)), Counter()
        runner.generate([START], 1)
        [cache] = idle_caches(runner)
        for layer, storage in zip(cache._layers, cache._storage, strict=True):
            sizes[layer.window] += sum(tensor[0].numel() for tensor in storage) / 16
        return sizes

    assert pools("gemma4_text") == {9: 2 * (2 * 2 * 24), None: 2 * 32}  # 3 of its 5 layers.
    # Only compressed keys outlast a window: 4 and 2 to a page, and 4 of the indexer's.
    assert pools("deepseek_v4")[None] == (6 * 24 + 4 * 16) / 16


def test_without_the_prefix_cache_nothing_is_kept(llama):
    runner = Runner(llama, prefix_cache=False, max_seqs=1)
    assert runner.generate(PROMPTS, 3) == Runner(llama).generate(PROMPTS, 3)
    assert (runner.stats["cached_tokens"], idle_caches(runner)) == (0, [])


@pytest.mark.parametrize("model_type", ["gemma4_unified_text", "deepseek_v4", "bamba"])
def test_a_cache_that_grows_keeps_what_it_holds(model_type, logits, monkeypatch):
    monkeypatch.setattr("octavo.runner._sizing._KEPT_TOKENS", 16)
    model = tiny_model(model_type)
    runner = Runner(model, speculate=3, draft_model=model, max_seqs=8)
    runner.generate([START], 3)
    before = runner.stats
    prompts = [START + end for end in random_prompts(*range(20, 28))]
    check_against_eager(model, prompts, runner.generate(prompts, 3), logits)
    assert runner.stats["kv_blocks"] > before["kv_blocks"]
    assert (runner.stats["state_slots"] > before["state_slots"]) == (model_type == "bamba")
    assert runner.stats["cached_tokens"] == 8 * 32
    assert runner.stats["acceptance_rate"] == 1
    assert_nothing_is_held(runner)


def test_a_cache_that_grows_gets_new_graphs(fake, logits, monkeypatch):
    monkeypatch.setattr("octavo.runner._sizing._KEPT_TOKENS", 16)
    model = tiny_model("llama", num_hidden_layers=1)
    runner = Runner(model, buckets=[64])
    runner.generate(PROMPTS[1:2], 1)
    check_against_eager(model, PROMPTS, runner.generate(PROMPTS, 2), logits)
    assert (len(fake.graphs), runner.stats["cached_tokens"]) == (2, 3 * 32 + 64)


def test_a_cache_grows_layer_by_layer(llama, monkeypatch):
    monkeypatch.setattr("octavo.runner._sizing._KEPT_TOKENS", 16)
    runner = Runner(llama)
    runner.generate([START[:5]], 2)
    old = [weakref.ref(keys) for keys, _ in idle_caches(runner)[0]._storage]
    alive, allocate = [], KvCache._allocate

    def count_and_allocate(cache, layer):
        alive.append(sum(keys() is not None for keys in old))
        return allocate(cache, layer)

    monkeypatch.setattr(KvCache, "_allocate", count_and_allocate)
    runner.generate(PROMPTS, 1)
    assert alive == [2, 1]


def test_questions_on_one_document_share_its_room_in_the_cache():
    model = tiny_model("llama", num_hidden_layers=1, max_position_embeddings=8192)
    document, *questions = random_prompts(4096, *[9] * 8)
    runner = Runner(model)
    runner.generate([document], 1)
    blocks = runner.stats["kv_blocks"]
    runner.generate([document + question for question in questions], 2)
    counts = [runner.stats[name] for name in ("cached_tokens", "kv_blocks", "steps")]
    assert counts == [8 * 4096, blocks, 2]


def test_the_cache_stays_under_a_containers_memory_limit(llama, monkeypatch):
    block = 2 * 2 * 16 * 2 * 24 * 4
    monkeypatch.setattr(octavo._core, "_memory_under_limit", lambda: 12 * block)
    runner = Runner(llama)
    for _ in range(2):
        runner.generate(PROMPTS, 4)
        assert runner.stats["kv_blocks"] == 6
    with pytest.raises(ValueError, match=r"needs 15 blocks .* but free memory allows"):
        runner.generate([START], 190)


def test_a_running_call_does_not_bring_a_cleared_cache_back(llama):
    runner = Runner(llama)
    updates = runner.stream([START], 3)
    next(updates)
    runner.clear_cache()
    list(updates)
    runner.generate([START], 1)
    assert runner.stats["cached_tokens"] == 0


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda runner: pickle.loads(pickle.dumps(runner))]
)
def test_a_copy_of_a_runner_has_its_settings_and_no_cache(llama, clone):
    buckets, layout = octavo.Buckets([4, 64]), octavo.CacheLayout(9, 8, 4)
    runner = Runner(llama, speculate=1, buckets=buckets, layout=layout, draft_model=llama)
    expected = runner.generate([START], 4)
    copied = clone(runner)
    assert copied.generate([START], 4) == expected
    assert copied.stats == runner.stats


def test_calls_may_overlap(llama):
    runner = Runner(llama)
    expected = runner.generate(PROMPTS[:2], 6)
    steps = zip(runner.stream(PROMPTS[:1], 6), runner.stream(PROMPTS[1:2], 6), strict=True)
    tokens = [(first.tokens[0], second.tokens[0]) for first, second in steps]
    assert tokens == list(zip(*expected, strict=True))


@pytest.mark.parametrize("model_type", ["gemma2", "qwen3_next"])
@pytest.mark.parametrize("end", ["refused", "never started", "abandoned", "failed"])
def test_a_call_that_ends_early_leaks_nothing(model_type, end, logits):
    model, divisor = tiny_model(model_type), [1]
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out * (1 / divisor[0]))
    layout = octavo.CacheLayout(16, 8)
    runner = Runner(model, speculate=2, draft_model=model, layout=layout, max_tokens=48)
    runner.generate([START], 1)
    if end == "refused":
        with pytest.raises(ValueError, match="but the cache has 16"):
            runner.generate([START], 200)
    elif end == "never started":
        runner.stream(PROMPTS)
    elif end == "abandoned":
        next(runner.stream(PROMPTS))
    else:
        divisor[0] = 0
        with pytest.raises(ZeroDivisionError):
            runner.generate(PROMPTS)
        divisor[0] = 1
    assert_nothing_is_held(runner)
    check_against_eager(model, PROMPTS, runner.generate(PROMPTS, 4), logits)
    assert runner.stats["cached_tokens"] >= 40


def test_each_step_is_padded_to_its_bucket_and_a_longer_one_is_chunked(llama):
    rows = []
    runner = Runner(llama, buckets=[0, 2, 8, 32])
    with llama.model.norm.register_forward_hook(lambda _, __, out: rows.append(out.shape[1])):
        runner.generate([START[:37]], 3)
    assert rows == [32, 8, 2, 2]
    assert runner.stats["padded_tokens"] == 3 + 1 + 1


def test_a_hybrids_block_holds_its_state_and_is_logged_in_one_line(caplog):
    runner = Runner(tiny_model("qwen3_next", linear_value_head_dim=64), prefix_cache=False)
    with caplog.at_level(logging.INFO, "octavo.runner"):
        runner.generate([START], 2)
    [line] = caplog.messages
    state, token = 4 * (4 * 16 * 64 + 3 * (2 * 32 + 256)), 4 * 2 * 2 * 24
    assert 48 * token < state <= 64 * token
    assert re.fullmatch(
        r"Qwen3NextForCausalLM: .*kv_block_size=64, kernel_block_size=16.*; 1 state slots; .* MiB",
        line,
    )


def test_a_cache_past_the_memory_is_refused(llama):
    with pytest.raises(ValueError, match="has 64 blocks, but free memory holds"):
        Runner(llama, layout=octavo.CacheLayout(64, 2**30)).generate([START])
    with pytest.raises(ValueError, match=f"has {2**30} state slots, but free memory holds"):
        Runner(tiny_model("bamba"), state_slots=2**30).generate([START])
