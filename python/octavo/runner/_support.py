"""Which models the runner computes correctly, and their layers. Any other is refused by name."""

import inspect
from functools import cache
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

import octavo
from octavo.runner import _layers as layers
from octavo.runner._settings import PLAIN_KV_DTYPES, Settings

# Each is tested against transformers' eager code.
MODEL_TYPES = (
    "bamba",
    "deepseek_v3",
    "deepseek_v32",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "glm_moe_dsa",
    "gpt2",
    "gpt_oss",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_moe",
    "qwen3_next",
)
_LATENT_TYPES = ("deepseek_v3", "deepseek_v32", "glm_moe_dsa")
_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention"}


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
        **dict.fromkeys(layer_types - _LAYER_TYPES, name not in _LATENT_TYPES),
        "recurrent layers alone": layer_types == {"linear_attention"},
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
    if model.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{role} is on {model.device}, but must be on the CPU or CUDA")
    if model.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"{role} is {model.dtype}, but must be float32, bfloat16 or float16")
    for path, module in model.named_modules():
        # Its weight is folded into queries and results, so an adapter round it would be skipped.
        if path.endswith(".kv_b_proj") and type(module) is not torch.nn.Linear:
            raise ValueError(f"{role}.{path} is wrapped or quantized, but must be a plain Linear")


def check_device(model: PreTrainedModel, device: torch.device) -> None:
    for path, weight in model.named_parameters():
        if weight.device != device:
            raise ValueError(
                f"{type(model).__name__}'s {path} is on {weight.device}, but all weights must be "
                f"on {device}, where the model was when its runner was made"
            )


def list_layers(model: PreTrainedModel, settings: Settings) -> list[layers.Layer]:
    """The operations of one step, in the order in which the model calls them."""
    config = model.config.get_text_config()
    kv_dtype, block_size = settings.kv_dtype, settings.kernel_block_size
    dtype = kv_dtype if kv_dtype in PLAIN_KV_DTYPES else model.dtype
    if config.model_type in _LATENT_TYPES:
        return _latent_layers(config, dtype, kv_dtype, block_size)

    @cache
    def of_kind(kind: str) -> list[layers.Layer]:
        if kind == "linear_attention":
            return _recurrent_layers(config, model.dtype)
        heads = config.num_attention_heads
        window = config.sliding_window if kind == "sliding_attention" else None
        spec = octavo.AttentionSpec(
            q_heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
            block_size=block_size,
            dtype=dtype,
            kv_format={"fp8": "fp8_e4m3", "nvfp4": "nvfp4"}.get(kv_dtype or ""),
            window=window,
            softcap=config.attn_logit_softcapping if config.model_type == "gemma2" else None,
        )
        return [layers.Attention(spec, window)]

    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    if config.model_type in ("mistral", "qwen3_moe"):
        kinds = ["sliding_attention"] * config.num_hidden_layers
    return [layer for kind in kinds for layer in of_kind(kind)]


def _latent_layers(
    config: Any, dtype: object, kv_dtype: str | None, block_size: int
) -> list[layers.Layer]:
    if kv_dtype == "nvfp4":
        raise ValueError(
            f"kv_dtype is 'nvfp4', but {config.model_type}'s latent cache has no NVFP4"
        )
    topk = getattr(config, "index_topk", None) if config.model_type != "deepseek_v3" else None
    latent = layers.Latent(
        octavo.MlaSpec(
            config.num_attention_heads,
            block_size,
            dtype,
            head_dim=config.kv_lora_rank + config.qk_rope_head_dim,
            v_dim=config.kv_lora_rank,
            kv_format="fp8_ds_mla" if kv_dtype == "fp8" else None,
            topk=topk,
        )
    )
    if topk is None:
        return [latent] * int(config.num_hidden_layers)
    indexer = layers.Indexer(
        octavo.IndexerSpec(
            config.index_n_heads, config.index_head_dim, block_size, dtype, topk=topk
        )
    )
    kinds = getattr(config, "indexer_types", None) or ["full"] * config.num_hidden_layers
    return [x for kind in kinds for x in ([latent] if kind == "shared" else [indexer, latent])]


def _recurrent_layers(config: Any, dtype: torch.dtype) -> list[layers.Layer]:
    scan: layers.Layer
    if config.model_type == "bamba":
        heads, groups = config.mamba_n_heads, config.mamba_n_groups
        head_dim, state_dim = config.mamba_d_head, config.mamba_d_state
        scan = layers.Mamba2(octavo.Mamba2Spec(heads, groups, head_dim, state_dim, dtype))
        channels, width = heads * head_dim + 2 * groups * state_dim, config.mamba_d_conv
    else:
        k_heads, v_heads = config.linear_num_key_heads, config.linear_num_value_heads
        k_dim, v_dim = config.linear_key_head_dim, config.linear_value_head_dim
        scan = layers.GatedDelta(
            octavo.GatedDeltaSpec(k_heads, v_heads, k_dim, v_dim, dtype, normalize_qk=True)
        )
        channels, width = 2 * k_heads * k_dim + v_heads * v_dim, config.linear_conv_kernel_dim
    convolution = octavo.Conv1dSpec(channels, width, dtype, activation=config.hidden_act)
    return [layers.Convolution(convolution), scan]
