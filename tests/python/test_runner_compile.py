"""The runner, compiled piecewise."""

import pytest
import torch
import torch._inductor.compile_fx

from models import KINDS, check_against_eager, random_prompts, tiny_model
from octavo.runner import Runner
from octavo.runner._settings import step_sizes

PROMPTS = [[token or 1 for token in prompt] for prompt in random_prompts(1, 45, 16, 5)]


@pytest.fixture
def compilations(monkeypatch):
    """The graphs that Inductor is given."""
    graphs, compile_fx = [], torch._inductor.compile_fx.compile_fx

    def record(graph, *args, **kwargs):
        graphs.append(graph)
        return compile_fx(graph, *args, **kwargs)

    monkeypatch.setattr(torch._inductor.compile_fx, "compile_fx", record)
    return graphs


@pytest.fixture
def traced_pieces(monkeypatch):
    """They run as they were traced, since Inductor would take minutes."""
    pieces = []
    monkeypatch.setattr(torch._inductor, "compile", lambda piece, _: pieces.append(piece) or piece)
    return pieces


@pytest.mark.slow
def test_after_warm_up_nothing_compiles_and_nothing_runs_eagerly(compilations, logits, monkeypatch):
    # Inductor would spend most of the time on probing the processor, and on its vector headers.
    monkeypatch.setattr(torch._inductor.config.cpp, "vec_isa_ok", False)
    model, pieces = tiny_model("qwen3_moe", num_hidden_layers=1), 2
    with torch.no_grad():
        model.model.embed_tokens.weight[0] = torch.nan  # Of the padding.
        model.lm_head.weight[0] = 0
    runner = Runner(model, speculate=2, buckets=[12], compile=True)
    assert len(compilations) == pieces

    for prompts in (PROMPTS, PROMPTS[3:], PROMPTS[::-1]):
        with torch.autograd.profiler.profile() as profile:
            outputs = runner.generate(prompts, 6)
        check_against_eager(model, prompts, outputs, logits)
        assert runner.stats["padded_tokens"] > 0
        ran = {event.name for event in profile.function_events}
        assert "aten::mm" in ran
        assert not ran & {"aten::embedding", "aten::rsqrt", "aten::silu"}
        with torch.no_grad():  # The compiled code reads the model's own weights.
            model.model.layers[0].input_layernorm.weight.neg_()
    assert len(compilations) == pieces


@pytest.mark.slow
@pytest.mark.parametrize("model_type", KINDS)
def test_every_kind_of_model_is_traced_and_cut_into_pieces(model_type, traced_pieces, logits):
    model = tiny_model(model_type)
    runner = Runner(model, buckets=[12], compile=True)
    check_against_eager(model, PROMPTS[2:], runner.generate(PROMPTS[2:], 3), logits)


@pytest.mark.slow
def test_pieces_that_are_alike_are_compiled_once_for_each_bucket(traced_pieces, logits, caplog):
    model = tiny_model("llama", num_hidden_layers=3)
    runner = Runner(model, buckets=[1, 12], compile=True)
    check_against_eager(model, PROMPTS[1:2], runner.generate(PROMPTS[1:2], 3), logits)
    assert len(traced_pieces) == 2 * 3  # Before, between and after attention.
    assert caplog.text.count("equal bits are not promised for LlamaForCausalLM: compiled") == 1


@pytest.mark.slow
def test_a_model_that_cannot_be_traced_is_refused():
    model = tiny_model("llama")
    model.model.norm.register_forward_hook(lambda _, __, out: out if out.sum() > 0 else -out)
    with pytest.raises(ValueError, match=r"LlamaForCausalLM cannot be compiled: .*data-dependent"):
        Runner(model, buckets=[4], compile=True)


@pytest.mark.parametrize(
    ("buckets", "max_tokens", "sizes", "most"),
    [
        (None, 20, [1, 2, 4, 8, 16, 20], 20),
        (None, None, [2**i for i in range(10)], 512),
        ([2048, 0, 4], None, [4, 2048], 2048),
        ([4, 32, 64], 20, [4, 32], 20),
        ([4, 32], 100, [4, 32], 32),
    ],
)
def test_only_buckets_that_a_step_can_reach_are_compiled(buckets, max_tokens, sizes, most):
    buckets, max_tokens = step_sizes(buckets, max_tokens, compile=True)
    assert (list(buckets), max_tokens) == (sizes, most)
