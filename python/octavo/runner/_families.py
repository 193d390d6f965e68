"""The families of models that the runner takes. Each is tested against transformers' eager code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from octavo.runner import _specs as specs
from octavo.runner._layers import Layer
from octavo.runner._settings import Settings


@dataclass(frozen=True)
class Family:
    prefix: str  # Of the names of its classes.
    # Whose RMSNorm it copies. Any other norm is left to torch.
    norm: Literal["llama", "gemma"] | None = "llama"
    attention: specs.Build = specs.attention
    # What stands in place of attention, for each such entry of the configuration's `layer_types`.
    others: Mapping[str, specs.Build] = field(default_factory=dict)
    fused: bool = False  # Whether `_fused` can take its whole step.
    # Whether its ``generate`` computes a sequence again once that outgrows the original context.
    restarts: bool = False


_GATED_DELTA = {"linear_attention": specs.gated_delta}
_KDA = {"linear_attention": specs.kda}
_MAMBA2 = {"linear_attention": specs.mamba2}
_NEMOTRON = {"linear_attention": specs.nemotron_mamba2, "mlp": specs.nothing, "moe": specs.nothing}
_QWEN4 = {"linear_attention": specs.qwen4_gated_delta}
_SHORT_CONV = {"conv": specs.short_convolution}

# By the name of transformers' module. A model with images has a second type, ending in "_text".
FAMILIES = {
    "bamba": Family("Bamba", others=_MAMBA2),
    "deepseek_v3": Family("DeepseekV3", attention=specs.latent),
    "deepseek_v32": Family("DeepseekV32", attention=specs.sparse_latent),
    "deepseek_v4": Family("DeepseekV4", None, specs.deepseek_v4),
    "gemma2": Family("Gemma2", "gemma", specs.softcapped, fused=True),
    "gemma3": Family("Gemma3", "gemma", fused=True),
    "gemma4": Family("Gemma4", None, specs.gemma4),
    "gemma4_unified": Family("Gemma4Unified", None, specs.gemma4),
    "glm": Family("Glm"),
    "glm4": Family("Glm4"),
    "glm4_moe": Family("Glm4Moe"),
    "glm_moe_dsa": Family("GlmMoeDsa", attention=specs.sparse_latent),
    "gpt2": Family("GPT2", None),
    "gpt_oss": Family("GptOss", None),
    "granite": Family("Granite"),
    "granitemoe": Family("GraniteMoe"),
    "granitemoehybrid": Family("GraniteMoeHybrid", others=_MAMBA2),
    "kimi_linear": Family("KimiLinear", attention=specs.latent, others=_KDA),
    "lfm2": Family("Lfm2", others=_SHORT_CONV),
    "lfm2_moe": Family("Lfm2Moe", others=_SHORT_CONV),
    "llama": Family("Llama", fused=True),
    "minimax_m3_vl": Family("MiniMaxM3VL", "gemma", specs.minimax),
    "mistral": Family("Mistral", attention=specs.sliding, fused=True),
    "mixtral": Family("Mixtral", attention=specs.sliding),
    "nemotron_h": Family("NemotronH", None, others=_NEMOTRON),
    "olmo2": Family("Olmo2", None),
    "phi3": Family("Phi3", attention=specs.sliding, restarts=True),
    "qwen2": Family("Qwen2", fused=True),
    "qwen3": Family("Qwen3", fused=True),
    "qwen3_5": Family("Qwen3_5", "gemma", others=_GATED_DELTA),
    "qwen3_5_moe": Family("Qwen3_5Moe", "gemma", others=_GATED_DELTA),
    "qwen3_moe": Family("Qwen3Moe", attention=specs.sliding),
    "qwen3_next": Family("Qwen3Next", "gemma", others=_GATED_DELTA),
    "qwen4": Family("Qwen4", None, specs.qwen4, _QWEN4),
    "qwen4_exp": Family("Qwen4Exp", None, specs.qwen4, _QWEN4),
    "qwen4_moe": Family("Qwen4Moe", None, specs.qwen4, _QWEN4),
    "smollm3": Family("SmolLM3"),
}
# Those that the installed release of transformers has.
MODEL_TYPES = tuple(
    kind for name in FAMILIES for kind in (name, f"{name}_text") if kind in CONFIG_MAPPING
)


def family_of(config: PreTrainedConfig) -> Family:
    """A model with images belongs to the family of its text model."""
    for name in (config.model_type, config.get_text_config().model_type):
        if name not in MODEL_TYPES:
            raise ValueError(
                f"model type {name!r} is not supported; these are: {', '.join(MODEL_TYPES)}"
            )
    return FAMILIES[name.removesuffix("_text")]


def list_layers(model: PreTrainedModel, settings: Settings) -> list[Layer]:
    """The operations of one step, in the order in which the model calls them."""
    family, source = family_of(model.config), specs.Source(model, settings)
    return [
        layer
        for index, kind in enumerate(specs.layer_types(source.config))
        for layer in family.others.get(kind, family.attention)(source, index)
    ]
