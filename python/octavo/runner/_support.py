"""Which models the runner computes correctly. Any other is refused by name."""

import inspect

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from octavo.runner._families import family_of
from octavo.runner._rope import dynamic_ropes
from octavo.runner._specs import layer_types

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_config(config: PreTrainedConfig) -> None:
    """Raise ValueError unless a model of this configuration can run as one flat batch."""
    name, family = config.model_type, family_of(config)
    config = config.get_text_config()
    features = {
        "recurrent layers alone": set(layer_types(config)) <= family.others.keys(),
        "cross-attention": getattr(config, "add_cross_attention", False),
        "bidirectional attention": not getattr(config, "is_causal", True)
        or getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"),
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
    if model.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{role} is on {model.device}, but must be on the CPU or CUDA")
    if model.dtype not in DTYPES:
        raise TypeError(f"{role} is {model.dtype}, but must be float32, bfloat16 or float16")
    for path, module in model.named_modules():
        # Its weight is folded into queries and results, so an adapter round it would be skipped.
        if path.endswith(".kv_b_proj") and type(module) is not torch.nn.Linear:
            raise ValueError(f"{role}.{path} is wrapped or quantized, but must be a plain Linear")


def check_draft_vocabulary(model: PreTrainedModel, draft_model: PreTrainedModel) -> None:
    """Models with one tokenizer often pad its vocabulary to different sizes, but not by much."""
    size, draft_size = (each.config.get_text_config().vocab_size for each in (model, draft_model))
    if 4 * abs(size - draft_size) > max(size, draft_size):
        raise ValueError(
            f"draft_model has a vocabulary of {draft_size}, but must have the model's {size}, "
            "apart from padding of up to a quarter of the larger one"
        )


def check_compilable(model: PreTrainedModel) -> None:
    if dynamic_ropes(model):
        raise ValueError(
            f"{type(model).__name__} cannot be compiled: its dynamic RoPE computes new frequencies "
            "for each request's length; use compile=False"
        )


def check_device(model: PreTrainedModel, device: torch.device) -> None:
    for path, weight in model.named_parameters():
        if weight.device != device:
            raise ValueError(
                f"{type(model).__name__}'s {path} is on {weight.device}, but all weights must be "
                f"on {device}, where the model was when its runner was made"
            )
