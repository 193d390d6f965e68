"""The fused step of a Llama-like model, against the model's own modules."""

import pytest
import torch

import octavo
from models import random_prompts, tiny_model
from octavo import _core
from octavo.runner import Runner, _fused, _model

PROMPTS = random_prompts(21, 3)


def random_model(model_type, dtype, **changes):
    """Its norms and biases are random too, and few of its sizes are whole vectors."""
    model = tiny_model(model_type, hidden_size=72, intermediate_size=85, **changes)
    for weight in model.parameters():
        if weight.ndim == 1:
            torch.nn.init.normal_(weight, mean=0.5, std=0.3)
    return model.to(dtype)


@pytest.fixture
def run(monkeypatch, logits):
    """Gives whether the model was fused, and all logits of a chunked batch with padding."""

    def run(model, fuse=_fused.fuse, **options):
        made = []
        monkeypatch.setattr(_model, "fuse", lambda *args: made.append(fuse(*args)) or made[-1])
        outputs = Runner(model, buckets=[3, 8], **options).generate(PROMPTS, 4)
        rows = [logits(i, PROMPTS[i], new) for i, new in enumerate(outputs)]
        return any(made), torch.cat(rows)

    return run


@pytest.mark.parametrize(
    ("model_type", "dtype", "changes", "options"),
    [
        ("llama", torch.bfloat16, {"attention_bias": True, "mlp_bias": True}, {}),
        ("llama", torch.float32, {"hidden_act": "gelu"}, {"kv_dtype": "fp8"}),
        ("llama", torch.float16, {"tie_word_embeddings": True}, {"kv_dtype": "float16"}),
        ("mistral", torch.bfloat16, {}, {"speculate": 2}),
        ("qwen2", torch.float32, {}, {}),
        ("qwen3", torch.bfloat16, {}, {}),
        ("gemma2", torch.bfloat16, {"final_logit_softcapping": 3.0}, {}),
        ("gemma3_text", torch.float32, {}, {}),
    ],
    ids=str,
)
def test_it_gives_the_bits_of_the_modules(model_type, dtype, changes, options, run):
    model = random_model(model_type, dtype, **changes)
    fused, found = run(model, **options)
    assert fused
    assert torch.equal(found, run(model, lambda *_: None, **options)[1])


def transpose_a_weight(model):
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.data = weight.data.T.contiguous().T


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (transpose_a_weight, {}),
        (lambda model: setattr(model.model.layers[1].mlp, "act_fn", torch.nn.ReLU()), {}),
        (lambda model: setattr(model.model, "norm", torch.nn.Identity()), {}),
        (lambda _: None, {"kv_dtype": "bfloat16"}),
    ],
    ids=["transposed weight", "other activation", "no final norm", "narrower cache"],
)
def test_what_it_cannot_compute_is_left_to_the_modules(change, options, run):
    model = random_model("llama", torch.float32)
    change(model)
    fused, found = run(model, **options)
    assert not fused
    assert torch.equal(found, run(model, lambda *_: None, **options)[1])


def test_a_window_that_contradicts_the_configuration_is_refused():
    model = tiny_model("gemma2")
    model.model.layers[0].self_attn.sliding_window = 5
    with pytest.raises(ValueError, match="asks for window 5"):
        Runner(model).generate(PROMPTS, 1)


def step_of_ones(kept=(1,), head_dim=8, layers=1, **changes):
    """One layer of one head of 8. Returns its call, its weight and its cache."""
    ones, cache = torch.ones(8, 8), torch.zeros(2, 1, 2, 1, 8)
    norm, projection = (torch.ones(8), 0.0), (ones, None)
    decoder = _core._Decoder(norm, projection, unit_offset=False)
    parts = dict.fromkeys(("q", "k", "v", "o", "gate", "up", "down"), projection)
    parts |= dict.fromkeys(("q_norm", "k_norm", "attention_out", "mlp_out"))
    parts |= {"attention_in": norm, "mlp_in": norm, "scale": 1.0, "activation": "silu"}
    decoder.add_layer(**parts | changes)
    spec = octavo.AttentionSpec(1, 1, 8, 2)
    plan = octavo.Plan(spec, num_blocks=1, max_tokens=2, max_seqs=1, max_kv_len=2)
    scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8)
    step = plan.bind(scratch, octavo.Batch([2], [2], [[0]])), *cache, *torch.ones(2, 2, head_dim)
    return lambda: decoder.run(torch.ones(2, 8), torch.tensor(kept), [step] * layers), ones, cache


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kept": (2,)}, r"kept\[0\] is 2, but must be from 0 to 1"),
        ({"layers": 2}, "the step has 2 layers, but must have the model's 1"),
        ({"head_dim": 6}, r"cos\[0\] has 6 channels, but must have an even number that divides"),
        ({"down": (torch.ones(8, 9), None)}, r"down\[0\] has shape \[8, 9\], but must be"),
        ({"up": (torch.ones(8, 8), torch.ones(7))}, r"up\[0\] has shape \[7\], but must be"),
        ({"mlp_in": (torch.ones(8), -1.0)}, r"the eps of mlp_in\[0\] is -1, but must be"),
    ],
)
def test_bad_weights_are_named_before_a_cache_is_written(changes, message):
    call, _, cache = step_of_ones(**changes)
    with pytest.raises(ValueError, match=message):
        call()
    assert not cache.any()


def test_weights_are_read_in_place():
    call, weight, _ = step_of_ones()
    torch.testing.assert_close(call(), torch.full((1, 8), 8.0))
    weight.zero_()
    assert not call().any()


def test_a_weight_whose_memory_moves_during_a_stream_is_read_anew():
    model = tiny_model("llama")
    [expected] = Runner(model).generate(PROMPTS[:1], 6)
    storage, tokens = model.lm_head.weight.untyped_storage(), []
    for update in Runner(model).stream(PROMPTS[:1], 6):
        tokens += update.tokens
        storage.resize_(2 * storage.nbytes())
    assert tokens == expected
