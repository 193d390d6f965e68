"""Scaled RoPE, against transformers' own ``generate`` on a model that has not run before."""

import copy

import pytest
import torch

import octavo
from models import eager_logits, random_prompts, rollout, tiny_model
from octavo.runner import Runner

[TEXT] = random_prompts(100)


def scaled_model(kind, model_type="llama", **changes):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 1e4}
    if kind == "longrope":
        factors = {"short_factor": [1] * 12, "long_factor": [3] * 12}
        rope |= factors | {"original_max_position_embeddings": 32}
    if model_type == "gemma3_text":
        plain = {"rope_type": "default", "rope_theta": 1e4}
        rope = {"full_attention": rope, "sliding_attention": plain}
    context = 128 if kind == "longrope" else 32
    return tiny_model(model_type, max_position_embeddings=context, rope_parameters=rope, **changes)


def check_against_generate(model, prompts, outputs, logits):
    for request, (prompt, new) in enumerate(zip(prompts, outputs, strict=True)):
        eager = copy.deepcopy(model).generate(
            torch.tensor([prompt]),
            max_new_tokens=len(new),
            output_logits=True,
            return_dict_in_generate=True,
        )
        expected = torch.cat(eager.logits)
        atol = 2e-5 * float(expected.abs().max())
        torch.testing.assert_close(logits(request, prompt, new), expected, rtol=0, atol=atol)
        assert new == eager.sequences[0, len(prompt) :].tolist()


@pytest.mark.parametrize("kind", ["yarn", "linear", "dynamic"])
def test_a_factor_stretches_the_context(kind, logits):
    model = scaled_model(kind)
    runner = Runner(model)
    check_against_generate(model, [TEXT[:60]], runner.generate([TEXT[:60]], 4), logits)
    with pytest.raises(ValueError, match="the model's context holds 128 in all"):
        runner.generate([TEXT], 29)


def test_a_context_that_includes_its_yarn_factor_is_not_stretched_again():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    with pytest.raises(ValueError, match="the model's context holds 256 in all"):
        Runner(tiny_model("llama", rope_parameters=rope)).generate([TEXT], 157)


@pytest.mark.parametrize(
    ("kind", "model_type"),
    [
        ("dynamic", "llama"),
        ("longrope", "llama"),
        *(
            pytest.param("dynamic", name, marks=pytest.mark.slow)
            for name in ("gemma3_text", "deepseek_v3", "qwen3_5_text")
        ),
    ],
)
def test_dynamic_rope_ignores_batch_mates_earlier_calls_and_preemption(kind, model_type, logits):
    model = scaled_model(kind, model_type)
    prompts = [TEXT[:28], TEXT[:60], TEXT[:44], TEXT[:60]]
    layout = octavo.CacheLayout(23, 4)
    runner = Runner(model, speculate=2, draft_model=model, layout=layout, buckets=[8, 24])
    runner.generate([TEXT[:70]], 1)
    outputs = runner.generate(prompts, 12)
    check_against_generate(model, prompts, outputs, logits)
    if model_type == "llama":
        assert runner.stats["preemptions"] > 0
    assert runner.generate(prompts[2:3], 12) == outputs[2:3]
    assert runner.stats["cached_tokens"] == 40


def test_phi3_computes_a_sequence_again_when_it_outgrows_the_original_context(logits):
    model = scaled_model("longrope", "phi3", hidden_size=96, original_max_position_embeddings=32)
    prompts = [TEXT[:29], TEXT[:32], TEXT[:32], TEXT[:40]]
    runner = Runner(model, speculate=3, draft_model=model, max_tokens=24)
    outputs, logprobs = rollout(runner, prompts, 7)
    for request, (prompt, new) in enumerate(zip(prompts, outputs, strict=True)):
        # Without a cache, each length is rotated by its own frequencies.
        expected = torch.cat([eager_logits(model, prompt + new[:i], [0]) for i in range(7)])
        atol = 2e-5 * float(expected.abs().max())
        torch.testing.assert_close(logits(request, prompt, new), expected, rtol=0, atol=atol)
    assert runner.score([prompts[0] + outputs[0]])[0][28:] == logprobs[0]


@pytest.mark.parametrize(("kind", "shared"), [("longrope", 48), ("dynamic", 0)])
def test_long_prompts_share_a_prefix_if_their_frequencies_are_equal(kind, shared, logits):
    model = scaled_model(kind)
    runner = Runner(model)
    for length, cached in ((32, 0), (50, 0), (70, shared), (31, 16)):
        prompts = [TEXT[:length]]
        check_against_generate(model, prompts, runner.generate(prompts, 3), logits)
        assert runner.stats["cached_tokens"] == cached


def test_the_model_and_its_runner_share_no_rope_state(logits):
    model = scaled_model("dynamic")
    fresh = copy.deepcopy(model)
    before = model(torch.tensor([TEXT])).logits
    check_against_generate(fresh, [TEXT[:9]], Runner(model).generate([TEXT[:9]], 2), logits)
    assert torch.equal(model(torch.tensor([TEXT])).logits, before)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_past_the_original_context_equal_bits_are_not_promised(kind, caplog):
    model = scaled_model(kind)
    runner, frequencies = Runner(model), model.model.rotary_emb.inv_freq.clone()
    runner.generate([TEXT[:30]], 3)
    assert caplog.messages == []
    runner.generate([TEXT[:30]], 4)
    runner.score([TEXT[:40]])
    assert caplog.messages == [
        "equal bits are not promised for LlamaForCausalLM: "
        "its RoPE depends on a prompt's length past 32 tokens"
    ]
    assert torch.equal(model.model.rotary_emb.inv_freq, frequencies)


def test_a_runner_adds_no_hook_to_a_model_that_collects_hidden_states():
    model = tiny_model("llama", num_hidden_layers=1, output_hidden_states=True)
    Runner(model).generate([TEXT], 1)
    assert not any(module._forward_hooks for module in model.modules())


def test_dynamic_rope_is_neither_captured_nor_compiled(fake, logits, caplog):
    model = scaled_model("dynamic")
    outputs = Runner(model).generate([TEXT[:40]], 3)
    assert fake.graphs == []
    assert "runs without CUDA graphs, because its RoPE is dynamic" in caplog.text
    check_against_generate(model, [TEXT[:40]], outputs, logits)
    with pytest.raises(ValueError, match="cannot be compiled: its dynamic RoPE"):
        Runner(model, compile=True)
