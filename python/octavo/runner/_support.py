"""Which models the runner computes correctly. Every other one is refused by name."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

# In these, attention is the only layer that mixes tokens. Each is tested against eager attention.
MODEL_TYPES = ("gpt2", "llama", "qwen2", "qwen3", "qwen3_moe")


def check_config(config: PreTrainedConfig) -> None:
    """Raise ValueError unless a model of this configuration can run as one flat batch."""
    if config.model_type not in MODEL_TYPES:
        raise ValueError(
            f"model type {config.model_type!r} is not supported; "
            f"the supported types are {', '.join(MODEL_TYPES)}"
        )
    layer_types = set(getattr(config, "layer_types", None) or ())
    rope = getattr(config, "rope_parameters", None) or {}
    features = {
        "sliding-window attention": layer_types - {"full_attention"}
        or (not layer_types and getattr(config, "sliding_window", None)),
        "cross-attention": getattr(config, "add_cross_attention", False),
        "bidirectional attention": not getattr(config, "is_causal", True),
        # It picks its frequencies by the longest sequence of a step, which would be a batch mate.
        "longrope": rope.get("rope_type") == "longrope",
    }
    for feature, used in features.items():
        if used:
            raise ValueError(
                f"this {config.model_type} model uses {feature}, which is not supported"
            )


def check_model(model: PreTrainedModel) -> None:
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {name}, but must be a transformers causal language model")
    check_config(model.config)
    if not model.can_generate():
        raise ValueError(f"model is a {name}, but must be a causal language model")
    if model.device.type != "cpu":
        raise ValueError(f"model is on {model.device}, but must be on the CPU")
    if model.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"model is {model.dtype}, but must be float32, bfloat16 or float16")
