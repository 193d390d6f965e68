"""Octavo's layers for one layer of a model, from the model's configuration."""

from collections.abc import Callable
from functools import cache
from typing import Any

from transformers import PreTrainedModel

import octavo
from octavo._kv_dtypes import KV_FORMATS, PLAIN_KV_DTYPES
from octavo.runner import _layers as layers
from octavo.runner._layers import Layer
from octavo.runner._settings import Settings


class Source:
    """What a model's layers are made from. Equal arguments to `make` give one object."""

    def __init__(self, model: PreTrainedModel, settings: Settings) -> None:
        self.config: Any = model.config.get_text_config()
        self.block_size, self.kv_dtype = settings.kernel_block_size, settings.kv_dtype
        self.dtype = model.dtype
        self.cache_dtype = self.kv_dtype if self.kv_dtype in PLAIN_KV_DTYPES else self.dtype
        self.make: Callable[..., Layer] = cache(lambda kind, *args, **more: kind(*args, **more))

    def latent_format(self, **formats: str) -> str | None:
        """`formats` has the ``kv_format`` for each narrow ``kv_dtype`` that the model can take."""
        if self.kv_dtype in KV_FORMATS and self.kv_dtype not in formats:
            raise ValueError(
                f"kv_dtype is {self.kv_dtype!r}, but {self.config.model_type}'s latent cache has "
                "no such format"
            )
        return formats.get(self.kv_dtype or "")


# Takes the index of the model's layer.
Build = Callable[[Source, int], list[Layer]]


def layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers


def nothing(_source: Source, _index: int) -> list[Layer]:
    """For a layer that mixes no tokens."""
    return []


def _attention(source: Source, config: Any, window: int | None, **variant: Any) -> Layer:
    heads = config.num_attention_heads
    spec = octavo.AttentionSpec(
        q_heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        block_size=source.block_size,
        dtype=source.cache_dtype,
        kv_format=KV_FORMATS.get(source.kv_dtype or ""),
        window=window,
        **variant,
    )
    return source.make(layers.Attention, spec, window)


def _window(config: Any, index: int) -> int | None:
    kind = layer_types(config)[index]
    if kind not in ("full_attention", "sliding_attention"):
        raise ValueError(f"this {config.model_type} model uses {kind}, which is not supported")
    return config.sliding_window if kind == "sliding_attention" else None


def attention(source: Source, index: int) -> list[Layer]:
    return [_attention(source, source.config, _window(source.config, index))]


def sliding(source: Source, _index: int) -> list[Layer]:
    """Every layer has the configuration's window, if there is one."""
    return [_attention(source, source.config, source.config.sliding_window)]


def softcapped(source: Source, index: int) -> list[Layer]:
    config = source.config
    softcap = config.attn_logit_softcapping
    return [_attention(source, config, _window(config, index), softcap=softcap)]


def gemma4(source: Source, index: int) -> list[Layer]:
    """Heads differ by layer. The last layers read the latest cache of their own type."""
    config = source.config
    owners = config.layer_types[: max(config.num_hidden_layers - config.num_kv_shared_layers, 0)]
    if config.layer_types[index] not in owners:
        raise ValueError(
            f"layer {index} of this {config.model_type} model shares its keys and values, but no "
            f"{config.layer_types[index]} layer computes any"
        )
    layer = _attention(source, config.per_layer_config[index], _window(config, index))
    if index < len(owners):
        return [layer]
    return [source.make(layers.SharedAttention, layer.spec, layer.window, reads=layer)]


def latent(source: Source, _index: int, topk: int | None = None) -> list[Layer]:
    config = source.config
    spec = octavo.MlaSpec(
        config.num_attention_heads,
        source.block_size,
        source.cache_dtype,
        head_dim=config.kv_lora_rank + config.qk_rope_head_dim,
        v_dim=config.kv_lora_rank,
        kv_format=source.latent_format(fp8="fp8_ds_mla"),
        topk=topk,
    )
    return [source.make(layers.Latent, spec)]


def sparse_latent(source: Source, index: int) -> list[Layer]:
    config, topk = source.config, source.config.index_topk
    kinds = getattr(config, "indexer_types", None)
    if topk is None or (kinds and kinds[index] == "shared"):
        return latent(source, index, topk)
    sizes = config.index_n_heads, config.index_head_dim, source.block_size
    spec = octavo.IndexerSpec(*sizes, source.cache_dtype, topk=topk)
    return [source.make(layers.Indexer, spec), *latent(source, index, topk)]


def _convolution(source: Source, channels: int, width: int, activation: str | None = None) -> Layer:
    spec = octavo.Conv1dSpec(channels, width, source.dtype, activation=activation)
    return source.make(layers.Convolution, spec)


def short_convolution(source: Source, _index: int) -> list[Layer]:
    return [_convolution(source, source.config.hidden_size, source.config.conv_L_cache)]


def _gated_delta(source: Source, k_heads: int, v_heads: int, k_dim: int, v_dim: int) -> list[Layer]:
    config, channels = source.config, 2 * k_heads * k_dim + v_heads * v_dim
    spec = octavo.GatedDeltaSpec(k_heads, v_heads, k_dim, v_dim, source.dtype, normalize_qk=True)
    return [
        _convolution(source, channels, config.linear_conv_kernel_dim, config.hidden_act),
        source.make(layers.GatedDelta, spec),
    ]


def gated_delta(source: Source, _index: int) -> list[Layer]:
    config = source.config
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    return _gated_delta(source, *heads, config.linear_key_head_dim, config.linear_value_head_dim)


def _mamba2(source: Source, sizes: tuple[int, int, int, int], width: int, act: str) -> list[Layer]:
    heads, groups, head_dim, state_dim = sizes
    return [
        _convolution(source, heads * head_dim + 2 * groups * state_dim, width, act),
        source.make(layers.Mamba2, octavo.Mamba2Spec(*sizes, source.dtype)),
    ]


def mamba2(source: Source, _index: int) -> list[Layer]:
    config = source.config
    sizes = config.mamba_n_heads, config.mamba_n_groups, config.mamba_d_head, config.mamba_d_state
    return _mamba2(source, sizes, config.mamba_d_conv, config.hidden_act)


def nemotron_mamba2(source: Source, _index: int) -> list[Layer]:
    config = source.config
    sizes = config.mamba_num_heads, config.n_groups, config.mamba_head_dim, config.ssm_state_size
    return _mamba2(source, sizes, config.conv_kernel, config.mamba_hidden_act)
