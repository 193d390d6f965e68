"""Octavo as vLLM's back ends for MLA, dense and sparse.

vLLM's layer absorbs the key's weights into the query for the tokens that a step calls decode
tokens, and expands the cache to heads for the others. Here every token is a decode token. So the
cache is always read in place, and a prompt's tokens have the bits that decoding gives them.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionLayer,
    AttentionType,
    CommonAttentionMetadata,
    MLAAttentionImpl,
)

import octavo
from octavo._integrations.vllm_backend import Builder, bind_step

# Octavo's kv_format for each value of --kv-cache-dtype.
_KV_FORMATS = {"auto": None, "float16": None, "bfloat16": None, "fp8_ds_mla": "fp8_ds_mla"}


@dataclass
class _Step:
    """One step of a group of layers. The first layer of each kind binds it for the others."""

    common: CommonAttentionMetadata
    bindings: dict[tuple[object, ...], octavo.MlaBinding] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # What vLLM's layer reads, to split a step into its decode and prefill tokens.
        self.num_actual_tokens = self.num_decode_tokens = self.common.num_actual_tokens
        self.num_decodes, self.num_prefills = self.common.num_reqs, 0
        self.decode, self.prefill = self.common, None
        self.shardq = None  # Every rank has all of a step's queries.


class _Builder(Builder):
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Any:
        return _Step(common_attn_metadata)


class _Impl(MLAAttentionImpl[_Step]):
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        kv_lora_rank: int,
        indexer: Any = None,
        topk_indices_buffer: torch.Tensor | None = None,
        sinks: torch.Tensor | None = None,
        **_: Any,
    ) -> None:
        if kv_cache_dtype not in _KV_FORMATS:
            raise ValueError(
                f"kv_cache_dtype is {kv_cache_dtype!r}, but for MLA Octavo takes "
                + ", ".join(_KV_FORMATS)
            )
        for feature, wanted in {
            "ALiBi": alibi_slopes is not None,
            "a sliding window": sliding_window is not None,
            "softcap": bool(logits_soft_cap),
            "sinks": sinks is not None,
            f"{attn_type} attention": attn_type != AttentionType.DECODER,
        }.items():
            if wanted:
                raise ValueError(
                    f"Octavo's MLA back end does not support {feature}; unset OCTAVO_VLLM"
                )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_lora_rank = kv_lora_rank
        self._kv_format = _KV_FORMATS[kv_cache_dtype]
        # A layer without an indexer takes the lists of the last layer that has one.
        self._indexer, self._indices = indexer, topk_indices_buffer

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:
            return
        slots = slot_mapping.flatten()
        tokens = min(len(kv_c_normed), len(slots))  # A CUDA graph may pad either tensor.
        octavo.append_mla(
            torch.cat([kv_c_normed[:tokens], k_pe[:tokens].flatten(1)], dim=1),
            kv_cache,
            slots[:tokens],
            v_dim=self.kv_lora_rank,
            kv_format=self._kv_format,
        )

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: _Step,
        layer: AttentionLayer,
    ) -> tuple[torch.Tensor, None]:
        q = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        cache, indices = kv_c_and_k_pe_cache, self._lists(len(q))
        spec = octavo.MlaSpec(
            self.num_heads,
            cache.shape[1],
            q.dtype,
            head_dim=self.head_size,
            v_dim=self.kv_lora_rank,
            kv_format=self._kv_format,
            topk=None if indices is None else indices.shape[1],
        )
        bindings, common = attn_metadata.bindings, attn_metadata.common
        if (kind := (len(cache), spec)) not in bindings:
            table, query_lens = common.block_table_tensor, common.query_start_loc.diff()
            batch = octavo.Batch(query_lens, common.seq_lens, table, causal=common.causal)
            bindings[kind] = bind_step(spec, batch, common, cache, table)
        return bindings[kind].run(q, cache, scale=self.scale, indices=indices), None

    def _lists(self, tokens: int) -> torch.Tensor | None:
        return None


class _SparseImpl(_Impl):
    is_sparse = True
    supports_dense_mha_prefill = False

    def _lists(self, tokens: int) -> torch.Tensor:
        """vLLM's indexer lists positions in the token's own request, and -1, as Octavo does."""
        indices = self._indices if self._indexer is None else self._indexer.topk_indices_buffer
        if indices is None:
            raise ValueError("a sparse MLA layer needs an indexer or a topk_indices_buffer")
        return indices[:tokens]

    def record_logical_topk_ready(self) -> None:
        """vLLM's own back ends start to turn positions into slots here. Octavo needs no slots."""


class OctavoMlaBackend(AttentionBackend):
    """Dense MLA, with any number of heads."""

    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar = list(_KV_FORMATS)

    @staticmethod
    def get_name() -> str:
        return "OCTAVO_MLA"

    @staticmethod
    def get_impl_cls() -> type[_Impl]:
        return _Impl

    @staticmethod
    def get_builder_cls() -> type[_Builder]:
        return _Builder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        try:
            octavo.MlaSpec(heads=1, block_size=1, head_dim=head_size, v_dim=head_size)
        except ValueError:
            return False
        return True

    @classmethod
    def _yes(cls) -> bool:
        return True

    is_mla = _yes
    supports_batch_invariance = _yes
    supports_non_causal = _yes


class OctavoSparseMlaBackend(OctavoMlaBackend):
    """MLA over the keys that the model's indexer lists."""

    @staticmethod
    def get_name() -> str:
        return "OCTAVO_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type[_Impl]:
        return _SparseImpl

    @classmethod
    def is_sparse(cls) -> bool:
        return True
