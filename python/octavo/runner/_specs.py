"""Octavo's layers for one layer of a model, from the model's configuration."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from transformers import PreTrainedModel

import octavo
from octavo._kv_dtypes import KV_FORMATS, PLAIN_KV_DTYPES
from octavo.runner import _groups as groups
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
    return source.make(layers.SparseAttention if spec.topk else layers.Attention, spec, window)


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


def minimax(source: Source, index: int) -> list[Layer]:
    """In a sparse layer, each KV head attends to the blocks that its own indexer head chooses."""
    config = source.config
    if config.layer_types[index] == "full_attention":
        return attention(source, index)
    if config.index_n_heads != config.num_key_value_heads:
        raise ValueError(
            f"this {config.model_type} model has {config.index_n_heads} indexer heads, but must "
            f"have one for each of its {config.num_key_value_heads} KV heads"
        )
    lists = {"topk": config.index_topk_blocks, "index_block_size": config.index_block_size}
    sizes = config.index_n_heads, config.index_head_dim, source.block_size
    spec = octavo.IndexerSpec(
        *sizes, source.cache_dtype, local_blocks=config.index_local_blocks, **lists
    )
    return [source.make(layers.Indexer, spec), _attention(source, config, None, **lists)]


def _group_indexer(source: Source, heads: int, head_dim: int, ratio: int, **lists: Any) -> Layer:
    size = groups.keys_per_block(source.block_size, ratio)
    spec = octavo.IndexerSpec(
        heads, head_dim, size, source.cache_dtype, compress_ratio=ratio, **lists
    )
    return source.make(groups.GroupIndexer, spec, page_size=source.block_size, ratio=ratio)


def qwen4(source: Source, _index: int) -> list[Layer]:
    """A token attends to the groups that the indexer chooses, and to its own unfinished one."""
    config = source.config
    dim, ratio = config.indexer_head_dim, config.indexer_compress_ratio
    topk, tail = config.indexer_budget // ratio, ratio > 1
    rotated = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    return [
        _convolution(source, dim + 2 * rotated, ratio),
        _group_indexer(source, config.indexer_n_heads, dim, ratio, topk=topk, tail=tail),
        _attention(source, config, None, topk=topk + tail, index_block_size=ratio),
    ]


def _compressor(source: Source, head_dim: int, ratio: int, overlaps: bool) -> Layer:
    dtype = str(source.dtype).removeprefix("torch.")
    spec = groups.CompressorSpec(head_dim, ratio, overlaps, source.block_size, dtype)
    return source.make(groups.Compressor, spec, (1 + overlaps) * ratio)


def deepseek_v4(source: Source, index: int) -> list[Layer]:
    """Beside its window, a layer sees no compressed keys, all of them, or those of an indexer."""
    config, kind = source.config, source.config.layer_types[index]
    dim, window, heads = config.head_dim, config.sliding_window, config.num_attention_heads
    spec = partial(
        octavo.MlaSpec,
        dtype=source.cache_dtype,
        head_dim=dim,
        v_dim=dim,
        kv_format=source.latent_format(fp8="fp8_ds_v4_mla"),
    )
    own = partial(spec, heads, source.block_size, window=window)
    if kind == "sliding_attention":
        return [source.make(groups.WindowLatent, own(), window)]
    ratio = config.compress_rates[kind]
    topk = config.index_topk if kind == "compressed_sparse_attention" else None
    result = [_compressor(source, dim, ratio, overlaps=topk is not None)]
    if topk is not None:
        result += [
            _compressor(source, config.index_head_dim, ratio, overlaps=True),
            _group_indexer(source, config.index_n_heads, config.index_head_dim, ratio, topk=topk),
        ]
    ends = spec(1, groups.keys_per_block(source.block_size, ratio), shard=(ratio - 1, ratio, 1))
    keys = source.make(groups.CompressedKeys, ends, page_size=source.block_size, ratio=ratio)
    both = own(compress_ratio=ratio, extra_topk=topk)
    return [*result, keys, source.make(groups.WindowLatent, both, window, reads=keys)]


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


def kda(source: Source, _index: int) -> list[Layer]:
    heads, dim = source.config.linear_num_heads, source.config.linear_head_dim
    return _gated_delta(source, heads, heads, dim, dim)


def qwen4_gated_delta(source: Source, index: int) -> list[Layer]:
    """Some layers first embed the last few ids, and pass that through a dilated convolution."""
    config = source.config
    if index + 1 not in getattr(config, "ple_layer_ids", ()):
        return gated_delta(source, index)
    ids, width = config.ngram_size, (config.ple_conv_kernel_size - 1) * config.ngram_size + 1
    return [
        source.make(layers.Convolution, octavo.Conv1dSpec(ids, ids, "float32")),
        _convolution(source, config.hc_count * config.hidden_size, width, "silu"),
        *gated_delta(source, index),
    ]


def _mamba2(source: Source, sizes: tuple[int, int, int, int], width: int, act: str) -> list[Layer]:
    heads, n_groups, head_dim, state_dim = sizes
    return [
        _convolution(source, heads * head_dim + 2 * n_groups * state_dim, width, act),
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
