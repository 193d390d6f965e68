"""The runner against transformers' eager attention."""

import re
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2DoubleHeadsModel
from transformers.models.llama import modeling_llama

import formats
import octavo
from models import VOCAB, check_against_eager, eager_logits, odd_model, random_prompts, tiny_model
from octavo.runner import Runner
from octavo.runner._drafts import PromptLookup
from octavo.runner._families import MODEL_TYPES
from octavo.runner._invariant import InvariantFunctions, replace_forwards
from octavo.runner._scheduler import Chunk, Request

PROMPTS = random_prompts(1, 70, 16, 33, 5)
LONG_GROUPS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}


@pytest.fixture(scope="module")
def llama():
    return tiny_model("llama")


# A model with images runs its text model inside it.
@pytest.mark.parametrize("model_type", [name for name in MODEL_TYPES if "_text" not in name])
def test_each_family_equals_eager_and_keeps_its_bits_with_chunks_hits_forks_and_drafts(
    model_type, logits, monkeypatch, caplog
):
    model, prompt = odd_model(model_type), PROMPTS[3]
    prompts = [prompt, PROMPTS[0], prompt, prompt[:26] + PROMPTS[4]]

    def propose(_, chunks, __):
        """Each request's first draft is right, and the others are wrong."""
        for chunk in chunks:
            tokens = prompts[chunk.request.index] + expected[chunk.request.index]
            right, *wrong = [*tokens[chunk.end : chunk.end + 3], 0]
            chunk.drafts = [right, *((x + 1) % VOCAB for x in wrong)][: chunk.draft_room]

    expected = Runner(model).generate(prompts, 7, stop_tokens=())
    plain = list(map(logits, range(4), prompts, expected))
    monkeypatch.setattr(PromptLookup, "propose", propose)
    runner = Runner(model, speculate=3, layout=octavo.CacheLayout(24, 8), max_tokens=13, max_seqs=3)
    assert runner.generate(prompts, 7, stop_tokens=()) == expected
    assert all(map(torch.equal, map(logits, range(4), prompts, expected), plain))
    check_against_eager(model, prompts, expected, logits)
    assert runner.stats["cached_tokens"] == 33 + 24
    assert 0 < runner.stats["acceptance_rate"] < 1
    assert "not promised" not in caplog.text


@pytest.mark.parametrize("model_type", ["deepseek_v4", "qwen4_exp_text"])
def test_a_prefix_hit_may_end_inside_a_group(model_type, logits):
    """A hit of 30 tokens leaves 2 of a group of 4, and 6 of a group of 12."""
    model, prompts = tiny_model(model_type), [PROMPTS[3][:31] + PROMPTS[2]]
    runner = Runner(model, layout=octavo.CacheLayout(24, 6, 3))
    runner.generate([PROMPTS[3]], 1)
    check_against_eager(model, prompts, runner.generate(prompts, 2), logits)
    assert runner.stats["cached_tokens"] == 30


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("deepseek_v4", {"compress_rates": LONG_GROUPS}),
        ("minimax_m3_vl_text", {"index_local_blocks": 0, "index_block_size": 20}),
        ("qwen4_text", {"indexer_compress_ratio": 3}),
        ("qwen4_exp_text", {"indexer_compress_ratio": 1, "ngram_size": 2}),
        ("gemma4_text", {"global_head_dim": 512, "num_kv_shared_layers": 0}),
        ("granitemoehybrid", {"position_embedding_type": "rope", "num_local_experts": 0}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 5}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
        ("llama", {"rope_parameters": YARN}),
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
        ("bamba", {"time_step_limit": (0.3, 0.9), "mamba_conv_bias": False}),
    ],
)
def test_other_configurations(model_type, changes, logits):
    model = tiny_model(model_type, **changes)
    outputs = Runner(model, max_tokens=24, max_seqs=3).generate(PROMPTS[:3], 6)
    assert [len(new) for new in outputs] == [6] * 3
    check_against_eager(model, PROMPTS[:3], outputs, logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {}),
        ("bamba", {}),
        ("qwen4_text", {"indexer_budget": 96}),
        ("kimi_linear", {"first_k_dense_replace": 2}),
        ("deepseek_v4", {"index_topk": 24, "mlp_layer_types": ["hash_moe"] * 3}),
        # Rounding must not decide between experts, or between keys.
        ("deepseek_v32", {"first_k_dense_replace": 2, "index_topk": 96}),
    ],
)
def test_16_bit_models_are_as_close_to_float32_as_eager_is(model_type, changes, dtype, logits):
    model = tiny_model(model_type, **changes).to(dtype)
    exact = tiny_model(model_type, **changes).to(dtype).float()
    [new] = Runner(model).generate([PROMPTS[1]], 12)
    expected = eager_logits(exact, PROMPTS[1], new)
    eager_error = (eager_logits(model, PROMPTS[1], new) - expected).abs().max()
    assert (logits(0, PROMPTS[1], new) - expected).abs().max() <= 2 * eager_error


@pytest.mark.slow
def test_a_pretrained_model(pretrained, logits):
    model = AutoModelForCausalLM.from_pretrained(
        pretrained, dtype="float32", attn_implementation="eager"
    )
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    texts = ["The capital of France is", "One, two, three, four. " * 6]
    prompts = [tokenizer.encode(text) for text in texts]
    outputs = Runner(model, max_tokens=32).generate(prompts, 8)
    check_against_eager(model, prompts, outputs, logits)
    assert "Paris" in tokenizer.decode(outputs[0])


def test_a_full_pool_preempts_and_changes_nothing(llama, logits):
    runner = Runner(llama, layout=octavo.CacheLayout(kv_blocks=20, kv_block_size=5), max_tokens=32)
    outputs = runner.generate(PROMPTS, 31)
    assert runner.stats["preemptions"] > 0
    check_against_eager(llama, PROMPTS, outputs, logits)


def test_the_pool_is_sized_from_the_requests_and_free_memory(llama, monkeypatch):
    runner = Runner(llama, prefix_cache=False)
    expected = runner.generate(PROMPTS, 4)
    assert runner.stats["kv_blocks"] == 1 + 5 + 2 + 3 + 1

    block = 2 * 2 * 16 * 2 * 24 * 4
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=12 * block))
    assert runner.generate(PROMPTS, 4) == expected
    assert runner.stats["kv_blocks"] == 6
    with pytest.raises(ValueError, match=r"needs 7 blocks .* but free memory allows 6"):
        runner.generate(PROMPTS, 40)


def test_prefill_is_chunked_beside_decode(llama):
    updates = list(Runner(llama, max_tokens=25).stream(PROMPTS[:2], 3))
    assert [(u.index, u.prefilled, len(u.tokens), u.finished) for u in updates] == [
        (0, 1, 1, False), (1, 24, 0, False),
        (0, 1, 1, False), (1, 48, 0, False),
        (0, 1, 1, True), (1, 70, 1, False),
        (1, 70, 1, False),
        (1, 70, 1, True),
    ]  # fmt: skip


def test_an_end_token_stops_its_request_alone():
    model = tiny_model("llama")
    free = Runner(model).generate(PROMPTS, 12)
    end = model.generation_config.eos_token_id = free[1][4]
    expected = [new[: new.index(end) + 1] if end in new else new for new in free]
    assert Runner(model).generate(PROMPTS, 12) == expected != free
    assert Runner(model).generate(PROMPTS, 12, stop_tokens=()) == free


@pytest.mark.parametrize("kind", [torch.tensor, np.array, tuple])
def test_end_tokens_of_any_kind(kind):
    model = tiny_model("llama", num_hidden_layers=1)
    first, second = Runner(model).generate(PROMPTS[:2], 3)
    assert len({*first[:2], *second[:2]}) == 4
    model.generation_config.eos_token_id = kind([first[0], second[1]])
    assert Runner(model).generate(PROMPTS[:2], 3) == [first[:1], second[:2]]
    model.generation_config.eos_token_id = kind([first[0]])[0]
    assert Runner(model).generate(PROMPTS[:1], 3) == [first[:1]]


def test_stop_tokens_of_any_integer_kind(llama):
    [free] = Runner(llama).generate(PROMPTS[:1], 5)
    assert Runner(llama).generate(PROMPTS[:1], 5, stop_tokens=torch.tensor(free[:1])) == [free[:1]]


def test_autocast_does_not_reach_the_model(llama):
    expected = Runner(llama).generate(PROMPTS, 3)
    with torch.autocast("cpu"):
        assert Runner(llama).generate(PROMPTS, 3) == expected


def test_a_hook_may_give_the_logits_any_dtype_and_strides():
    model = tiny_model("llama", num_hidden_layers=1)
    expected = Runner(model).generate(PROMPTS, 3)
    model.lm_head.register_forward_hook(lambda _, __, out: out.double().mT.contiguous().mT)
    assert Runner(model).generate(PROMPTS, 3) == expected


def test_a_head_that_ignores_logits_to_keep_is_refused():
    with pytest.raises(
        ValueError, match="model is a GPT2DoubleHeadsModel, but must be a causal LM"
    ):
        Runner(GPT2DoubleHeadsModel(tiny_model("gpt2").config))


def test_window_layers_give_their_pages_back(logits):
    """Each request is over 50 tokens long, in a cache of 24."""
    model = tiny_model("mistral")
    runner = Runner(model, layout=octavo.CacheLayout(6, 4), max_tokens=8, speculate=2)
    check_against_eager(model, PROMPTS[1:4], runner.generate(PROMPTS[1:4], 40), logits)


def check_with_the_same_projections(model, *run):
    """A key that differed in its last bit could round to another value of a narrow cache."""
    replace_forwards(model)
    with InvariantFunctions(pytest.fail):
        check_against_eager(model, *run)


@pytest.mark.parametrize(
    ("kv_dtype", "stored"),
    [
        ("bfloat16", torch.Tensor.bfloat16),
        ("fp8", formats.to_fp8),
        ("nvfp4", lambda x: formats.nvfp4(x, 1.0)[1]),
    ],
)
def test_a_narrow_cache_equals_eager_attention_on_rounded_values(
    kv_dtype, stored, logits, monkeypatch
):
    model = tiny_model("llama", num_hidden_layers=1, head_dim=32)
    outputs = Runner(model, kv_dtype=kv_dtype).generate(PROMPTS, 6)
    eager = modeling_llama.eager_attention_forward

    def rounded(module, q, k, v, *args, **kwargs):
        q = stored(q).float() if kv_dtype == "bfloat16" else q
        return eager(module, q, stored(k).float(), stored(v).float(), *args, **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", rounded)
    check_with_the_same_projections(model, PROMPTS, outputs, logits)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "deepseek_v32"])
def test_the_fp8_record_equals_eager_attention_on_rounded_latents(model_type, logits):
    model = tiny_model(model_type, num_hidden_layers=1)
    outputs = Runner(model, kv_dtype="fp8").generate(PROMPTS, 6)
    attention = model.model.layers[0].self_attn
    expand = attention.expand_kv

    def rounded(latent, rope):
        _, value = formats.fp8_ds_mla(torch.cat([latent, rope], -1), 32)
        return expand(*value.float().split([32, 8], -1))

    attention.expand_kv = rounded
    check_with_the_same_projections(model, PROMPTS, outputs, logits)


def test_deepseek_v4s_fp8_cache_equals_a_plain_one_of_rounded_keys(logits, monkeypatch):
    from octavo.runner._groups import WindowLatent

    with pytest.raises(ValueError, match="in 'fp8_ds_v4_mla' both must be 512"):
        Runner(tiny_model("deepseek_v4"), kv_dtype="fp8")
    model = tiny_model("deepseek_v4", head_dim=512, index_head_dim=128)
    prompt, run = PROMPTS[1], WindowLatent.run

    def logits_with(**options):
        [output] = Runner(model, **options).generate([prompt], 6)
        return logits(0, prompt, output)

    def rounded(self, binding, storage, out, q, *inputs):
        keys = [x if x is None else formats.fp8_ds_v4_mla(x)[1].float() for x in inputs[:2]]
        run(self, binding, storage, out, q, *keys, *inputs[2:])

    narrow, plain = logits_with(kv_dtype="fp8"), logits_with()
    monkeypatch.setattr(WindowLatent, "run", rounded)
    assert (narrow - logits_with()).abs().max() < (narrow - plain)[0].abs().max() / 20


def test_what_a_latent_cache_cannot_do_is_refused():
    model = tiny_model("deepseek_v3")
    with pytest.raises(ValueError, match="deepseek_v3's latent cache has no such format"):
        Runner(model, kv_dtype="nvfp4")
    attention = model.model.layers[1].self_attn
    attention.kv_b_proj = torch.nn.Sequential(attention.kv_b_proj)
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.kv_b_proj is wrapped"):
        Runner(model)


@pytest.mark.parametrize(
    ("model_type", "source", "blocks"),
    [
        ("llama", "lookup", 25),
        ("llama", "another", None),
        ("llama", "itself", 25),
        ("gemma2", "another", 25),
    ],
)
def test_speculation_changes_no_token(model_type, source, blocks, logits):
    model = tiny_model(model_type, initializer_range=0.1)
    drafter = {"lookup": None, "itself": model, "another": tiny_model("mistral")}[source]
    layout = blocks and octavo.CacheLayout(blocks, 5)
    runner = Runner(model, speculate=4, draft_model=drafter, layout=layout, max_tokens=32)
    outputs = runner.generate(PROMPTS, 50)
    assert [len(new) for new in outputs] == [50] * 5
    check_against_eager(model, PROMPTS, outputs, logits)
    stats = runner.stats
    assert stats["acceptance_rate"] == stats["accepted"] / stats["drafted"]
    assert (stats["acceptance_rate"] == 1) == (source == "itself")
    assert (stats["preemptions"] > 0) == (blocks is not None)


def test_accepted_drafts_save_steps_and_stop_at_an_end_token(llama):
    [free] = Runner(llama).generate([PROMPTS[1]], 20)
    runner = Runner(llama, speculate=4, draft_model=llama)
    assert runner.generate([PROMPTS[1]], 20) == [free]
    assert runner.stats["steps"] == 4
    assert free[7] not in free[:7]
    assert runner.generate([PROMPTS[1]], 20, stop_tokens=[free[7]]) == [free[:8]]


@pytest.mark.parametrize(("size", "draft_size"), [(128, 112), (112, 128)])
def test_either_vocabulary_may_be_the_padded_one(size, draft_size):
    model, draft = (tiny_model("llama", vocab_size=128) for _ in range(2))
    with torch.no_grad():  # The larger model often picks an id that the other lacks.
        (model if size > draft_size else draft).lm_head.weight[112:] *= 1.5
    model.resize_token_embeddings(size)
    draft.resize_token_embeddings(draft_size)
    prompts = [PROMPTS[2], [*PROMPTS[3], size - 1]]
    runner = Runner(model, speculate=2, draft_model=draft)
    expected = Runner(model).generate(prompts, 12)
    assert runner.generate(prompts, 12) == expected
    assert (max(map(max, expected)) >= 112) == (size == 128)
    assert runner.stats["acceptance_rate"] == 1 if size == 112 else runner.stats["accepted"] > 0


def test_speculation_keeps_a_seeds_samples(llama):
    options = {"temperature": 0.3, "seed": 1}
    runner = Runner(llama, speculate=3, draft_model=llama)
    assert runner.generate(PROMPTS, 20, **options) == Runner(llama).generate(PROMPTS, 20, **options)
    assert 0 < runner.stats["acceptance_rate"] < 1


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 3, 8, 1, 2, 3], [4, 5, 9]),
        ([7, 8, 7, 8], [7, 8, 7]),
        ([1, 2, 3, 2], []),
    ],
)
def test_prompt_lookup(tokens, drafts):
    request = Request(0, tokens, len(tokens), 99)
    chunk = Chunk(request, 0, tokens, draft_room=3)
    PromptLookup().propose([chunk], [request])
    assert chunk.drafts == drafts


def test_bad_settings(llama):
    for options, message in [
        ({"kv_dtype": "int4"}, "kv_dtype is 'int4', but must be one of"),
        ({"speculate": -1}, "speculate is -1"),
        ({"speculate": 2, "state_slots": 2}, "state_slots is 2, but must be at least 3"),
        ({"buckets": [4, -1]}, r"buckets\[1\] is -1"),
        ({"buckets": [0]}, "must have a size of at least 1"),
        ({"buckets": range(10**12)}, "buckets is too long"),
        ({"buckets": [1, 2**30], "max_tokens": 4}, "the largest bucket is 1073741824"),
        ({"max_tokens": 10**30, "compile": True}, "max_tokens is 1000.*at most 16777216"),
        ({"max_seqs": 10**30}, "max_seqs is 1000.*at most 1048576"),
        ({"draft_model": llama}, "speculate is 0, but must be at least 1"),
        ({"speculate": 1, "draft_model": tiny_model("llama", vocab_size=50)}, "a vocabulary of 50"),
    ]:
        with pytest.raises(ValueError, match=message):
            Runner(llama, **options)
    for name in ("prefix_cache", "buckets", "compile", "layout"):
        with pytest.raises(TypeError, match=f"{name} is 8, but must be"):
            Runner(llama, **{name: 8})


def test_a_window_pool_has_room_for_a_whole_step_of_prefill():
    updates = Runner(tiny_model("gemma2"), max_tokens=4 * 192).stream(random_prompts(*[192] * 4))
    assert [next(updates).index for _ in range(4)] == [0, 1, 2, 3]


def test_nothing_to_do(llama):
    runner = Runner(llama)
    runner.generate([[1]], 1)
    zeros = dict.fromkeys(runner.stats, 0)
    assert runner.generate([]) == []
    assert runner.generate([[1], [2]], 0) == [[], []]
    assert runner.stats == zeros


def test_a_seed_repeats_whatever_the_batching(llama):
    options = {"temperature": 1.5, "top_p": 0.9, "seed": 3}
    expected = Runner(llama).generate(PROMPTS, 10, **options)
    cramped = Runner(llama, layout=octavo.CacheLayout(6, 16), max_tokens=7)
    assert cramped.generate(PROMPTS, 10, **options) == expected
    assert cramped.generate(PROMPTS, 10, **options | {"seed": 4}) != expected


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_p": 0.5}])
def test_a_logit_of_nan_is_an_error_unless_it_follows_a_rejected_draft(options):
    model = tiny_model("llama", num_hidden_layers=1)
    prompt, draft = [1, 2, 3], tiny_model("llama", num_hidden_layers=1)
    expected = Runner(model).generate([prompt], 4, seed=0, **options)
    with torch.no_grad():
        model.model.embed_tokens.weight[0] = torch.nan
        draft.lm_head.weight.zero_()  # It always drafts token 0.
    runner = Runner(model, speculate=2, draft_model=draft)
    assert runner.generate([prompt], 4, seed=0, **options) == expected
    with pytest.raises(ValueError, match=r"the model gave a logit of nan for prompts\[1\]"):
        runner.generate([prompt, [0]], 1, **options)


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ([], {}, ValueError, "prompts[1] is empty"),
        ([1, VOCAB], {}, ValueError, "prompts[1][1] is 97, but the vocabulary has ids 0 to 96"),
        ([-1], {}, ValueError, "prompts[1][0] is -1"),
        ([1.5], {}, TypeError, "prompts[1][0] is 1.5, but must be an integer"),
        ("text", {}, TypeError, "prompts[1] is a str, but must be a list of token ids"),
        ([1] * 250, {}, ValueError, "the model's context holds 256"),
        ([1] * 34, {}, ValueError, "prompts[1] needs 5 blocks of 16 tokens"),
        ([1], {"max_new_tokens": -1}, ValueError, "max_new_tokens is -1"),
        ([1], {"temperature": -1}, ValueError, "temperature is -1"),
        ([1], {"temperature": None}, TypeError, "temperature is None, but must be a number"),
        ([1], {"top_p": 0}, ValueError, "top_p is 0"),
        ([1], {"top_p": "0.9"}, TypeError, "top_p is '0.9', but must be a number"),
        ([1], {"seed": 1.5}, TypeError, "seed is 1.5, but must be an integer"),
        ([1], {"logprobs": 1}, TypeError, "logprobs is 1, but must be True or False"),
        ([1], {"stop_tokens": 2, "max_new_tokens": 0}, TypeError, "stop_tokens is 2"),
    ],
)
def test_bad_requests_are_refused_up_front(llama, prompt, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        Runner(llama, layout=octavo.CacheLayout(4, 16)).stream([[1], prompt], **options)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("bloom", {}, "model type 'bloom' is not supported"),
        ("gpt2", {"add_cross_attention": True}, "gpt2 model uses cross-attention"),
        ("llama", {"is_causal": False}, "llama model uses bidirectional attention"),
        ("bamba", {"attn_layer_indices": None}, "bamba model uses recurrent layers alone"),
        ("llama", {"layer_types": ["full_attention", "chunked_attention"]}, "uses chunked_att"),
        ("minimax_m3_vl_text", {"index_n_heads": 4}, "4 indexer heads, but must have one for each"),
        ("gemma4_text", {"num_kv_shared_layers": 5}, "no sliding_attention layer computes any"),
        ("llama", {"head_dim": 12}, "head_dim is 12"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "uses bidirectional attention"),
    ],
)
def test_unsupported_models_are_refused_by_name(model_type, changes, message):
    with pytest.raises(ValueError, match=message):
        Runner(tiny_model(model_type, **changes))


def test_a_layer_that_bypasses_octavo_is_found():
    model = tiny_model("llama")
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    with pytest.raises(
        ValueError, match="LlamaForCausalLM is not supported: 1 of its layers bypass"
    ):
        Runner(model).generate([[1, 2]])


def test_the_callers_model_is_left_as_it_was():
    model = tiny_model("gpt2")
    expected = Runner(model).generate(PROMPTS, 4)
    before = eager_logits(model, PROMPTS[1], [0])

    model.train()
    assert Runner(model).generate(PROMPTS, 4) == expected
    assert all(module.training for module in model.modules())

    model.eval()
    updates = Runner(model).stream(PROMPTS)
    next(updates)
    assert torch.equal(eager_logits(model, PROMPTS[1], [0]), before)
    with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        list(updates)
    assert torch.equal(eager_logits(model, PROMPTS[1], [0]), before)
