"""Tiny random transformers models, and their own eager attention as the reference."""

import random
import sys

import pytest
import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

import octavo

# Where fla is installed, transformers would call its GPU kernels for the reference on the CPU.
sys.modules.setdefault("fla", None)

needs_gpu = pytest.mark.skipif(
    not (octavo._core._cuda()[1] and torch.cuda.is_available()), reason="there is no GPU"
)

VOCAB = 97
# One model type for each way in which the runner mixes tokens.
KINDS = (
    *("bamba", "deepseek_v4", "gemma4_unified_text", "glm_moe_dsa", "gpt2", "gpt_oss"),
    *("kimi_linear", "lfm2", "minimax_m3_vl_text", "qwen4_exp_text"),
)
_MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
}
# With few heads, many keys would tie at a score of 0, and transformers breaks ties in no set order.
_SPARSE = {**_LATENT, "index_topk": 8, "index_n_heads": 24, "index_head_dim": 16}
_GATED_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_GATED_DELTA_MOE = {**_GATED_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 32}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 32}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GRANITE = {"attention_multiplier": 0.15, "residual_multiplier": 0.7, "logits_scaling": 2.0}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
# The last two layers share the keys and values of the two before them, and not of the first.
_GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *_MIXED["layer_types"] * 2],
    "sliding_window": 9,
    "tie_word_embeddings": False,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "final_logit_softcapping": 30.0,
    "pad_token_id": 0,
}
# Of up to 20 groups, a token chooses 3. As in `_SPARSE`, many heads keep scores from tying.
_QWEN4 = {
    **_GATED_DELTA,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
    "hc_lowrank": 8,
}
_QWEN4_MOE = {
    **_GATED_DELTA_MOE,
    **_QWEN4,
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "eos_token_id": 25,  # It stands in the prompts, and cuts an n-gram short.
}
_SIZES = {
    "bamba": {**_MAMBA2, "num_hidden_layers": 3, "attn_layer_indices": [1]},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _SPARSE,
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
        ],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 12},
        "sliding_window": 9,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 24,
        "o_groups": 2,
        "o_lora_rank": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "hc_sinkhorn_iters": 2,
        "index_n_heads": 24,
        "index_head_dim": 16,
        "index_topk": 3,
    },
    "gemma2": {**_MIXED, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 10},
    "gemma3": _MIXED,
    "gemma4": {
        **_GEMMA4,
        **_EXPERTS,
        "enable_moe_block": True,
        "top_k_experts": 2,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 8,
    },
    "gemma4_unified": _GEMMA4,
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "glm_moe_dsa": {**_SPARSE, "num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"]},
    "gpt_oss": {**_MIXED, **_LOCAL_EXPERTS},
    "granite": _GRANITE,
    "granitemoe": {**_GRANITE, **_LOCAL_EXPERTS},
    "granitemoehybrid": {
        **_GRANITE,
        **_LOCAL_EXPERTS,
        **_MAMBA2,
        "layer_types": ["linear_attention", "full_attention"],
        "shared_intermediate_size": 32,
    },
    "kimi_linear": {
        **_LATENT,
        **_LOCAL_EXPERTS,
        "q_lora_rank": None,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_heads": 2,
        "linear_head_dim": 16,
    },
    "lfm2": {**_LFM2, "conv_bias": True, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {**_LFM2, **_EXPERTS, "num_dense_layers": 1},
    "minimax_m3_vl": {
        **_LOCAL_EXPERTS,
        "sparse_attention_config": {"sparse_attention_freq": [0, 1]},
        "mlp_layer_types": ["dense", "sparse"],
        "dense_intermediate_size": 96,
        "shared_intermediate_size": 32,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 6,
        "index_topk_blocks": 3,
    },
    "mistral": {"sliding_window": 9},
    "mixtral": _LOCAL_EXPERTS,
    "nemotron_h": {
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 12,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 32,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
        "moe_latent_size": 40,
    },
    "phi3": {"sliding_window": 60},
    "qwen3_5": _GATED_DELTA,
    "qwen3_5_moe": _GATED_DELTA_MOE,
    "qwen3_moe": _EXPERTS,
    "qwen3_next": _GATED_DELTA_MOE,
    "qwen4": _QWEN4,
    "qwen4_exp": {**_QWEN4_MOE, "output_gate_type": "sigmoid"},
    "qwen4_moe": _QWEN4_MOE,
    "smollm3": {"no_rope_layers": [1, 0]},
}
_CONSTANT_AT_FIRST = (
    *(".dt_bias", ".D", ".conv1d.bias", ".conv.bias"),
    *(".position_bias", ".sinks", ".ple.conv1d.weight"),
)
# Under the names of all the towers.
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    **dict.fromkeys(("depth", "num_hidden_layers", "num_heads", "num_attention_heads"), 1),
}


def tiny_model(model_type, **changes):
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {model_type}")
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        # Large enough for attention to decide the next token.
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    if model_type != "gpt2":
        sizes |= {"num_key_value_heads": 2, "head_dim": 24, "intermediate_size": 96}
    sizes |= _SIZES.get(model_type.removesuffix("_text"), {}) | changes
    build = AutoModelForCausalLM.from_config
    if f"{model_type}_text" in CONFIG_MAPPING:
        sizes = {"text_config": sizes, "vision_config": dict(_VISION), "initializer_range": 0.2}
        build = AutoModelForImageTextToText.from_config
    torch.manual_seed(0)
    model = build(AutoConfig.for_model(model_type, **sizes), attn_implementation="eager")
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # As they come, states forget a token in a step or two.
            torch.nn.init.uniform_(weight, -5, -1)
        elif name.endswith(_CONSTANT_AT_FIRST):
            torch.nn.init.normal_(weight)
        elif model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            torch.nn.init.constant_(weight, 2 / len(weight) ** 0.5)  # Its scores have no scale.
    for name, table in model.named_buffers():
        if name.endswith(".tid2eid"):  # Each token's experts.
            table.copy_(torch.rand(len(table), 4).argsort()[:, : table.shape[1]])
    return model.eval()


def odd_model(model_type):
    """Few sizes are whole vectors, so that a row's place in a step decides what a tail gets.

    A token sums three experts, and no two norms have the same weights.
    """
    sizes = {"hidden_size": 72, "intermediate_size": 85, "moe_intermediate_size": 37}
    sizes |= {"num_experts_per_tok": 3, "shared_expert_intermediate_size": 21, "hc_lowrank": 5}
    if model_type == "gpt2":
        sizes = {"hidden_size": 96, "n_inner": 85}
    model = tiny_model(model_type, **sizes)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    model.config.get_text_config()._experts_implementation = "eager"  # The others refuse the sizes.
    return model


def random_prompts(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(VOCAB), k=length) for length in lengths]


@torch.no_grad()
def eager_logits(model, prompt, new):
    """The logits from which each of the new tokens should have been picked."""
    return model(torch.tensor([prompt + new[:-1]])).logits[0, len(prompt) - 1 :]


def eager_logprobs(model, sequence):
    logits = eager_logits(model, sequence[:1], sequence[1:])
    return logits.log_softmax(1)[range(len(logits)), sequence[1:]].tolist()


def rollout(runner, prompts, count, **options):
    """Each prompt's new tokens, and their log-probs."""
    samples, logprobs = [[] for _ in prompts], [[] for _ in prompts]
    for update in runner.stream(prompts, count, logprobs=True, **options):
        assert len(update.logprobs) == len(update.tokens)
        samples[update.index] += update.tokens
        logprobs[update.index] += update.logprobs
    return samples, logprobs


def check_against_eager(model, prompts, outputs, logits):
    for request, (prompt, new) in enumerate(zip(prompts, outputs, strict=True)):
        expected = eager_logits(model, prompt, new)
        scale = float(expected.abs().max())
        torch.testing.assert_close(
            logits(request, prompt, new), expected, rtol=0, atol=2e-5 * scale
        )
        assert new == expected.argmax(-1).tolist()
