"""``attn_implementation="octavo/flash"``: continuous batching, against eager attention."""

import functools
import os

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import ContinuousBatchingConfig, GenerationConfig

import octavo
from models import eager_logits, random_prompts, tiny_model

if Version(transformers.__version__) < Version("5.27"):
    pytest.skip("continuous batching has another interface", allow_module_level=True)

from transformers.generation.continuous_batching import PagedAttentionCache

octavo.register_transformers()

NAME = "octavo/flash"
SLOW = pytest.mark.slow
NEW_TOKENS = 6
# With 24 tokens a step, prompts are cut into chunks, and mixed with decoding requests.
BATCHING = {"page_size": 8, "num_blocks": 40, "max_batch_tokens": 24, "return_logprobs": True}


def generate(model, prompts, name=NAME, **options):
    model.set_attn_implementation(name)
    assert model.config._attn_implementation == name
    greedy = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(**BATCHING | options)
    return list(model.generate_batch(prompts, greedy, batching).values())


def check_against_eager(model, prompts, **options):
    results = generate(model, prompts, **options)
    model.set_attn_implementation("eager")
    for prompt, result in zip(prompts, results, strict=True):
        assert result.error is None
        best = eager_logits(model, prompt, result.generated_tokens).log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        assert len(result.generated_tokens) == NEW_TOKENS
        torch.testing.assert_close(torch.tensor(result.logprobs), best.values, rtol=0, atol=1e-4)
    return results


@pytest.fixture
def gathers(monkeypatch):
    """Fills each new cache with NaN, and notes the layers whose keys transformers copies out."""
    layers, create, update = set(), PagedAttentionCache.__init__, PagedAttentionCache.update

    def create_with_nan(self, *args, **kwargs):
        create(self, *args, **kwargs)
        self.cache_tensor.fill_(0xFF)

    def noted_update(self, key_states, value_states, layer_idx, kwargs):
        layers.add(layer_idx)
        return update(self, key_states, value_states, layer_idx, kwargs)

    monkeypatch.setattr(PagedAttentionCache, "__init__", create_with_nan)
    monkeypatch.setattr(PagedAttentionCache, "update", noted_update)
    return layers


@pytest.mark.parametrize(
    ("model_type", "changes", "gathered"),
    [
        pytest.param("llama", {}, set(), id="in place"),
        pytest.param("gemma2", {}, {0}, id="a window that ends mid-page, and softcap"),
        pytest.param("deepseek_v3", {}, set(), id="MLA"),
        pytest.param("llama", {"head_dim": 20}, {0, 1}, id="heads off the grid", marks=SLOW),
        pytest.param("gpt2", {}, set(), id="gpt2", marks=SLOW),
    ],
)
def test_chunked_prompts_beside_decoding_requests(gathers, model_type, changes, gathered):
    check_against_eager(tiny_model(model_type, **changes), random_prompts(50, 3, 17, 8, 1))
    assert gathers == gathered


@pytest.mark.parametrize(
    ("window", "lengths", "gathered"),
    [
        pytest.param(8, (8, 7, 5), set(), id="decoding round a ring of one page"),
        pytest.param(16, (15, 16, 13), set(), id="of two pages", marks=SLOW),
        pytest.param(8, (30, 7), {0, 1}, id="chunks that overrun the ring", marks=SLOW),
    ],
)
def test_sliding_layers(gathers, window, lengths, gathered):
    model = tiny_model("gemma2", sliding_window=window, layer_types=["sliding_attention"] * 2)
    check_against_eager(model, random_prompts(*lengths))
    assert gathers == gathered


@SLOW
def test_latents_are_gathered_for_a_projection_that_is_more_than_its_weight(gathers):
    model = tiny_model("deepseek_v3")
    wrapped, hooked = (layer.self_attn.kv_b_proj for layer in model.model.layers)
    wrapped.forward = lambda x, forward=wrapped.forward: 2 * forward(x)
    hooked.register_forward_hook(lambda *call: 2 * call[2])
    check_against_eager(model, random_prompts(30, 4))
    assert gathers == {0, 1}


@SLOW
def test_sinks(monkeypatch):
    model = tiny_model("gpt_oss")
    # With its own list of flash kernels, it would refuse the name.
    monkeypatch.setattr(type(model), "_compatible_flash_implementations", None)
    check_against_eager(model, random_prompts(30, 3))


def test_requests_that_share_pages(gathers):
    prefix, ending = random_prompts(32, 5)
    check_against_eager(tiny_model("llama"), [prefix + ending, prefix, prefix, prefix[:20]])
    assert not gathers


@SLOW
def test_a_cache_that_the_requests_fill(gathers):
    check_against_eager(tiny_model("llama"), random_prompts(22, 21, 23, 15), num_blocks=6)


def test_a_second_pass_over_a_steps_tensors_reads_them_again(monkeypatch):
    """As the capture of a CUDA graph must. Here the first pass finds every request empty."""
    model = tiny_model("llama")
    forward = model.forward

    @functools.wraps(forward)
    def twice(*args, **kwargs):
        if (offsets := kwargs.get("cu_seq_lens_q")) is not None:
            kept = offsets.clone()
            offsets.zero_()
            forward(*args, **kwargs)
            offsets.copy_(kept)
        return forward(*args, **kwargs)

    monkeypatch.setattr(model, "forward", twice)
    check_against_eager(model, random_prompts(30, 4))


def test_a_model_goes_back_to_sdpa():
    model, prompts = tiny_model("llama"), random_prompts(30, 4)
    ours, theirs = (generate(model, prompts, name) for name in (NAME, "sdpa"))
    assert [x.generated_tokens for x in ours] == [x.generated_tokens for x in theirs]
    assert len(ours[0].generated_tokens) == NEW_TOKENS


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [0, 7])
def test_generate_without_continuous_batching(cache, padding):
    model, ids = tiny_model("gemma2"), torch.tensor(random_prompts(20, 20))
    mask = (torch.arange(20) >= torch.tensor([[0], [padding]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 4, "pad_token_id": 0}
    expected = model.generate(ids, **options)
    model.set_attn_implementation(NAME)
    assert model.generate(ids, cache_implementation=cache, **options).equal(expected)


def test_generate_with_a_paged_cache():
    model, ids = tiny_model("llama"), torch.tensor(random_prompts(20, 20))
    expected = model.generate(ids, max_new_tokens=4)
    model.set_attn_implementation(NAME)
    batching = ContinuousBatchingConfig(**BATCHING)
    options = {"cache_implementation": "paged", "continuous_batching_config": batching}
    assert model.generate(ids, max_new_tokens=4, **options)[0].equal(expected)


def test_a_model_that_changes_its_cached_values_is_refused():
    (result,) = generate(tiny_model("diffllama"), random_prompts(5))
    assert "changes its keys or values after it has cached them" in result.error


def test_local_kernels_keeps_other_entries(cli, monkeypatch):
    ours = os.environ["LOCAL_KERNELS"].split(":")[-1]
    monkeypatch.setenv("LOCAL_KERNELS", f"{NAME}=/elsewhere:a/b=/c")
    assert cli("info", "--local-kernels")[:2] == (0, f"a/b=/c:{ours}\n")
