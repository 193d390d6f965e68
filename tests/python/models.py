"""Tiny random transformers models, and their own eager attention as the reference."""

import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB = 97
_MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_FAMILIES = {
    "gemma2": {**_MIXED, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 10},
    "gemma3": _MIXED,
    "gemma3_text": _MIXED,
    "gpt_oss": {**_MIXED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "mistral": {"sliding_window": 9},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def tiny_model(model_type, **changes):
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
    sizes |= _FAMILIES.get(model_type, {}) | changes
    if model_type == "gemma3":
        vision = {
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        }
        sizes = {"text_config": sizes, "vision_config": vision, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **sizes)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def random_prompts(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(VOCAB), k=length) for length in lengths]


@torch.no_grad()
def eager_logits(model, prompt, new):
    """The logits from which each of the new tokens should have been picked."""
    return model(torch.tensor([prompt + new[:-1]])).logits[0, len(prompt) - 1 :]
