"""Which models the runner computes correctly. Every other one is refused by name."""

import inspect

import torch
from transformers import PreTrainedConfig, PreTrainedModel

# In these, attention is the only layer that mixes tokens. Each is tested against eager attention.
MODEL_TYPES = (
    "gemma2",
    "gemma3",
    "gemma3_text",
    "gpt2",
    "gpt_oss",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)


def check_config(config: PreTrainedConfig) -> None:
    """Raise ValueError unless a model of this configuration can run as one flat batch."""
    name = config.model_type
    if name not in MODEL_TYPES:
        raise ValueError(
            f"model type {name!r} is not supported; these are: {', '.join(MODEL_TYPES)}"
        )
    config = config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    features = {
        **dict.fromkeys(layer_types - {"full_attention", "sliding_attention"}, True),
        "cross-attention": getattr(config, "add_cross_attention", False),
        "bidirectional attention": not getattr(config, "is_causal", True)
        or getattr(config, "use_bidirectional_attention", False),
        # It picks its frequencies by the longest sequence of a step, which would be a batch mate.
        "longrope": "longrope" in str(getattr(config, "rope_parameters", None)),
    }
    for feature, used in features.items():
        if used:
            raise ValueError(f"this {name} model uses {feature}, which is not supported")


def check_model(model: PreTrainedModel, role: str = "model") -> None:
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"{role} is a {name}, but must be a transformers causal language model")
    check_config(model.config)
    if "logits_to_keep" not in inspect.signature(model.forward).parameters:
        raise ValueError(f"{role} is a {name}, but must be a causal LM that takes logits_to_keep")
    if model.device.type != "cpu":
        raise ValueError(f"{role} is on {model.device}, but must be on the CPU")
    if model.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"{role} is {model.dtype}, but must be float32, bfloat16 or float16")


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    """Each layer's sliding window. The layers confirm it when they run."""
    window = getattr(config, "sliding_window", None)
    if config.model_type in ("mistral", "qwen3_moe"):
        return [window] * int(config.num_hidden_layers)
    kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]
