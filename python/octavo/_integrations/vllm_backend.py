"""Octavo as an attention back end of vLLM 0.35 and 0.36."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import vllm
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.utils import compute_mm_prefix_range_tensor
from vllm.v1.kv_cache_interface import KVCacheLayout, KVCacheSpec

import octavo
from octavo._tensors import bind

# vLLM shows only the loggers under its own name.
_logger = init_logger("vllm.octavo")

# Octavo's kv_format for each value of --kv-cache-dtype.
_KV_FORMATS = {
    "auto": None,
    "float16": None,
    "bfloat16": None,
    "fp8": "fp8_e4m3",
    "fp8_e4m3": "fp8_e4m3",
}
_ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
# From vLLM 0.36 on, `layer.use_mm_prefix` turns a layer's image ranges on or off. In 0.35 it only
# helps to choose a back end, and is False in some models whose ranges count.
_LAYERS_SWITCH_RANGES = not getattr(vllm, "__version__", "").startswith("0.35.")


@dataclass
class _Step:
    """One step of a group of layers.

    They share pages, but may differ in heads, window, softcap or use of image ranges. So the
    first layer of each kind binds the step, and the others run on its binding.
    """

    common: CommonAttentionMetadata
    # Each request's image ranges. vLLM 0.35's Gemma 4 sets a field of this name to None, to turn
    # them off for its full layers.
    mm_prefix_range: dict[int, list[tuple[int, int]]] | None
    bindings: dict[tuple[object, ...], octavo.Binding] = field(default_factory=dict)

    def bind(
        self, spec: octavo.AttentionSpec, pages: torch.Tensor, paged: bool, with_ranges: bool
    ) -> octavo.Binding:
        common, device = self.common, pages.device
        starts = common.query_start_loc
        query_lens = starts.diff()
        if paged:
            kv_lens, table = common.seq_lens, common.block_table_tensor
        else:
            kv_lens = query_lens
            table = starts[:-1, None] + torch.arange(common.max_query_len, device=device)
        ranges = self.mm_prefix_range if with_ranges else None
        batch = octavo.Batch(
            query_lens,
            kv_lens,
            table,
            causal=common.causal if paged else False,
            ranges=compute_mm_prefix_range_tensor(ranges, len(kv_lens), device),
        )
        binding: octavo.Binding = bind_step(spec, batch, common, pages, table)
        return binding


def bind_step(
    spec: Any,
    batch: octavo.Batch,
    common: CommonAttentionMetadata,
    pages: torch.Tensor,
    table: torch.Tensor,
) -> Any:
    """Bind a step of attention or of MLA, within limits that are known without reading a GPU."""
    return bind(
        spec,
        batch,
        pages.device,
        num_blocks=len(pages),
        max_tokens=common.num_actual_tokens,
        max_seqs=common.num_reqs,
        max_kv_len=table.shape[1] * spec.block_size,
    )


class Builder(AttentionMetadataBuilder[_Step]):
    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # The CPU platform does not ask a back end what it supports.
        for feature, wanted in {
            "R-SWA": vllm_config.model_config.rswa_window is not None,
            "context parallelism": vllm_config.parallel_config.decode_context_parallel_size > 1,
        }.items():
            if wanted:
                raise ValueError(f"Octavo's back end does not support {feature}; unset OCTAVO_VLLM")
        _logger.info_once("Using Octavo %s for attention.", octavo.__version__)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> _Step:
        ranges = common_attn_metadata.mm_req_doc_ranges
        # vLLM gives a request's ranges in any order.
        ranges = {request: sorted(own) for request, own in ranges.items()} if ranges else None
        return _Step(common_attn_metadata, ranges)


class _Impl(AttentionImpl[_Step]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        if kv_cache_dtype not in _KV_FORMATS:
            raise ValueError(
                f"kv_cache_dtype is {kv_cache_dtype!r}, but Octavo takes {', '.join(_KV_FORMATS)}"
            )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads or num_heads
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes).float()
        self.sliding_window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.logits_soft_cap = logits_soft_cap or None
        self.attn_type = attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks  # A weight, which is loaded later.
        self._paged = attn_type not in _ENCODERS
        self._kv_format = _KV_FORMATS[kv_cache_dtype] if self._paged else None

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if not self._paged or kv_cache.numel() == 0:
            return
        if key.shape[0] != slot_mapping.shape[0]:  # A CUDA graph may pad either tensor.
            tokens = min(len(key), len(slot_mapping))
            key, value, slot_mapping = key[:tokens], value[:tokens], slot_mapping[:tokens]
        octavo.append_kv(
            key,
            value,
            *self._split(kv_cache),
            slot_mapping,
            kv_format=self._kv_format,
            **self._kv_scales(layer),
        )

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: _Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("output_scale is given, but Octavo does not quantize its output")
        if getattr(layer, "logical_mask_mod", None) is not None:
            raise ValueError(
                "the layer has a logical_mask_mod, but Octavo takes no mask function; "
                "use vLLM's FLEX_ATTENTION back end"
            )
        if attn_metadata is None:  # A profiling run, in which vLLM measures its memory.
            return output.zero_()

        if self.alibi_slopes is not None:
            self.alibi_slopes = self.alibi_slopes.to(query.device)
        # An encoder has no cache: each of its tokens serves as a page.
        keys, values = self._split(kv_cache) if self._paged else (key[:, None], value[:, None])
        self._binding(attn_metadata, layer, query.dtype, keys, values).run(
            query,
            keys,
            values,
            out=output,
            scale=self.scale,
            sinks=None if self.sinks is None else self.sinks.detach().float(),
            alibi_slopes=self.alibi_slopes,
            **self._kv_scales(layer),
        )
        return output

    def _binding(
        self,
        step: _Step,
        layer: AttentionLayer,
        dtype: torch.dtype,
        keys: torch.Tensor,
        values: torch.Tensor,
    ) -> octavo.Binding:
        spec: dict[str, Any] = {
            "q_heads": self.num_heads,
            "kv_heads": self.num_kv_heads,
            "head_dim": self.head_size,
            "v_head_dim": values.shape[-1],
            "block_size": keys.shape[1],
            "dtype": dtype,
            "kv_format": self._kv_format,
            "window": self.sliding_window,
            "clamp_ranges": getattr(layer, "mm_prefix_clamp_sliding_window", False),
            "softcap": self.logits_soft_cap,
        }
        # Ranges are positions among a decoder's tokens.
        with_ranges = (
            step.mm_prefix_range is not None
            and self.attn_type == AttentionType.DECODER
            and (not _LAYERS_SWITCH_RANGES or getattr(layer, "use_mm_prefix", True))
        )
        kind = (keys.shape[0], with_ranges, *spec.values())
        if kind not in step.bindings:
            step.bindings[kind] = step.bind(
                octavo.AttentionSpec(**spec), keys, self._paged, with_ranges
            )
        return step.bindings[kind]

    def _split(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Octavo's two views of ``[blocks, kv_heads, block_size, key and then value]``."""
        sizes = self.head_size, kv_cache.shape[3] - self.head_size
        keys, values = kv_cache.transpose(1, 2).split_with_sizes(sizes, 3)
        return keys, values

    def _kv_scales(self, layer: AttentionLayer) -> dict[str, Any]:
        if self._kv_format is None:
            return {}
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale}


class OctavoBackend(AttentionBackend):
    """Decoder, encoder and cross attention, in any of vLLM's cache layouts."""

    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar = list(_KV_FORMATS)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[_Impl]:
        return _Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Every layout. The first is head-major, which is the fastest."""
        return tuple(KVCacheLayout)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        try:
            octavo.AttentionSpec(q_heads=1, kv_heads=1, head_dim=head_size, block_size=1)
        except ValueError:
            return False
        return True

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def _yes(cls, *_: object) -> bool:
        return True

    supports_attn_type = _yes
    supports_batch_invariance = _yes
    supports_mm_prefix = _yes
    supports_non_causal = _yes
    supports_per_head_quant_scales = _yes
    supports_sink = _yes
    supports_sliding_window = _yes
