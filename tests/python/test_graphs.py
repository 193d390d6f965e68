"""The runner's use of CUDA graphs, on a stand-in for the GPU."""

import inspect

import pytest
import torch

import octavo
from models import KINDS, check_against_eager, random_prompts, tiny_model
from octavo._graphs import Recorder, SynchronizesError
from octavo.runner import Runner

PROMPTS = random_prompts(1, 45, 16, 5)
slow = pytest.mark.slow


def capturable(model_type, **changes):
    model = tiny_model(model_type, **changes)
    model.config.get_text_config()._experts_implementation = "batched_mm"
    return model


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(name, marks=() if name in ("gpt_oss", "bamba") else slow)
        for name in KINDS
        if name != "deepseek_v4"
    ],
)
def test_every_step_is_a_replay(model_type, fake, logits):
    model = capturable(model_type)
    runner = Runner(model, speculate=2, buckets=[4, 24], max_seqs=3)
    with torch.device("meta"):  # A tensor that is made without the model's device fails here.
        outputs = runner.generate(PROMPTS, 6)
    check_against_eager(model, PROMPTS, outputs, logits)
    assert runner.stats["replayed_steps"] == runner.stats["steps"] > len(fake.graphs) == 2


def test_graphs_last_as_long_as_what_they_point_to(fake, logits):
    model = tiny_model("llama", num_hidden_layers=1)
    runner = Runner(model, prefix_cache=False, buckets=[16], layout=octavo.CacheLayout(20, 16))

    def captures(*lengths):
        prompts, before = random_prompts(*lengths), len(fake.graphs)
        check_against_eager(model, prompts, runner.generate(prompts, 2), logits)
        return len(fake.graphs) - before

    assert [captures(20), captures(31, 3), captures(32), captures(5)] == [1, 0, 1, 0]
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)
    assert captures(5) == 1
    runner.clear_cache()
    assert captures(5) == 1


def test_steps_are_padded_to_default_buckets_and_the_largest_run_eagerly(fake, logits):
    model = tiny_model("llama", num_hidden_layers=1, max_position_embeddings=1024)
    runner, prompts = Runner(model, max_tokens=600), random_prompts(2, 3, 660)
    check_against_eager(model, prompts, runner.generate(prompts, 2), logits)
    # 600 tokens, then 67 as 128, then 1.
    counts = [runner.stats[name] for name in ("steps", "replayed_steps", "padded_tokens")]
    assert counts == [3, 2, 61]
    assert fake.checks == 3


def test_sampling_and_a_draft_model_give_the_tokens_of_the_cpu(request):
    model, draft = (tiny_model("llama", num_hidden_layers=n) for n in (2, 1))
    options = {"temperature": 0.8, "top_p": 0.9, "seed": 3}
    expected = Runner(model).generate(PROMPTS, 6, **options)
    request.getfixturevalue("fake")
    runner = Runner(model, speculate=2, draft_model=draft, buckets=[32])
    with torch.device("meta"):
        assert runner.generate(PROMPTS, 6, **options) == expected
    assert runner.stats["drafted"] > 0


def test_a_model_that_waits_for_the_gpu_runs_eagerly_and_says_so_once(fake, logits, caplog):
    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    model.set_experts_implementation("eager")
    runner = Runner(model)
    check_against_eager(model, PROMPTS, runner.generate(PROMPTS, 3), logits)
    assert (runner.stats["replayed_steps"], fake.graphs) == (0, [])
    [message] = caplog.messages
    assert "Qwen3MoeForCausalLM runs without CUDA graphs, because it waits for the GPU" in message


def test_deepseek_v4_runs_without_graphs_and_says_so(fake, logits, caplog):
    model = tiny_model("deepseek_v4")
    with torch.device("meta"):
        outputs = Runner(model).generate(PROMPTS, 2)
    check_against_eager(model, PROMPTS, outputs, logits)
    assert fake.graphs == []
    assert "without CUDA graphs, because it compresses another number of groups" in caplog.text


def test_a_wait_is_found_by_the_debug_mode_whatever_its_message(fake):
    def call():
        if torch.cuda.get_sync_debug_mode() == 2:
            raise RuntimeError("any text")

    line = inspect.getsourcelines(call)[1] + 2
    with pytest.raises(SynchronizesError, match=rf"at test_graphs\.py:{line}$"):
        Recorder(torch.device("cpu")).capture(call)
    assert (torch.cuda.get_sync_debug_mode(), fake.graphs) == (0, [])


def test_a_fault_that_shows_only_at_the_second_call_is_not_taken_for_a_wait(fake):
    calls = []

    def call():
        calls.append(None)
        if len(calls) > 1:
            raise RuntimeError("an illegal memory access")

    with pytest.raises(RuntimeError, match="illegal memory access"):
        Recorder(torch.device("cpu")).capture(call)
    assert torch.cuda.get_sync_debug_mode() == 0


def test_a_capture_that_fails_names_the_way_out(fake):
    def hook(*_):
        if fake.capturing:
            raise RuntimeError("operation not permitted when stream is capturing\nand more")

    model = tiny_model("llama", num_hidden_layers=1)
    model.lm_head.register_forward_hook(hook)
    with pytest.raises(ValueError, match=r"cannot be captured .* is capturing; graphs=False"):
        Runner(model).generate(PROMPTS, 2)
    runner = Runner(model, graphs=False)
    runner.generate(PROMPTS, 2)
    assert (runner.stats["replayed_steps"], runner.stats["padded_tokens"]) == (0, 0)


def test_the_stand_in_replays_stale_values_as_a_gpu_would(fake, logits):
    model, calls = tiny_model("llama", num_hidden_layers=1), []
    model.lm_head.register_forward_hook(lambda *args: calls.append(0) or args[-1] * 0 + len(calls))
    [new] = Runner(model, buckets=[1]).generate([[1]], 3)
    assert logits(0, [1], new).unique().tolist() == [3]  # Two runs, and then the capture.


def test_the_cache_is_sized_from_the_gpus_memory(fake):
    fake.free = 12 * (2 * 16 * 2 * 24 * 4)
    runner = Runner(tiny_model("llama", num_hidden_layers=1), graphs=False)
    runner.generate(PROMPTS, 2)
    assert runner.stats["kv_blocks"] == 6


def test_weights_must_stay_on_one_device():
    model = tiny_model("llama", num_hidden_layers=1)
    runner = Runner(model)
    model.lm_head.to("meta")
    for call in (lambda: Runner(model), lambda: runner.generate(PROMPTS)):
        with pytest.raises(ValueError, match=r"lm_head\.weight is on meta, but all .* on cpu"):
            call()
