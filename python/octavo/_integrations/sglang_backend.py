"""Octavo as an attention back end of SGLang 1.0."""

import logging
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

import octavo
from octavo._tensors import bind, dense_rows

_logger = logging.getLogger(__name__)


@dataclass
class _Step:
    """One step's requests. The first layer of each kind binds them for the others."""

    query_lens: Tensor
    kv_lens: Tensor
    first_slots: Tensor  # [requests, pages]: each page's first slot in the pool of full layers.
    parents: Tensor | None  # Of a tree of drafts.
    bindings: dict[tuple[object, ...], octavo.Binding] = field(default_factory=dict)


def _refuse(features: dict[str, object]) -> None:
    for feature, wanted in features.items():
        if wanted:
            raise ValueError(
                f"Octavo's back end does not support {feature}; choose another --attention-backend"
            )


class OctavoBackend(AttentionBackend):
    """Extend, decode and verify, over SGLang's pools in place and with any page size."""

    def __init__(self, runner: Any) -> None:
        super().__init__()
        _refuse(
            {
                "MLA": runner.use_mla_backend,
                "cross attention": runner.model_config.is_encoder_decoder,
                f"a {runner.kv_cache_dtype} cache in a {runner.dtype} model": (
                    runner.kv_cache_dtype != runner.dtype
                ),
                "unified memory or context parallelism": runner.runner_ids.needs_read_translate,
            }
        )
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self._page_size = runner.page_size
        self._chunk = runner.model_config.attention_chunk_size
        self._has_window_pool = self.kv_layers.routes_to(IdSpaceKind.SLIDING_WINDOW)
        _logger.info("Using Octavo %s for attention.", octavo.__version__)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> NoReturn:
        raise ValueError(
            "Octavo's back end does not support CUDA graphs of decode steps; "
            "pass --cuda-graph-backend-decode disabled"
        )

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        """A request that pads a step has no key, so it reads nothing."""
        return 0

    get_cpu_graph_seq_len_fill_value = get_cuda_graph_seq_len_fill_value

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        mode, kv_lens, parents = forward_batch.forward_mode, forward_batch.seq_lens, None
        if mode.is_idle():
            return
        host_lens = forward_batch.seq_lens_cpu
        longest = int((kv_lens if host_lens is None else host_lens).max())
        if mode.is_decode():
            query_lens = kv_lens.clamp(max=1)
        elif mode.is_target_verify():  # In this mode alone, seq_lens leaves out the step's tokens.
            _refuse({"unequal numbers of drafts": forward_batch.ragged_verify_layout is not None})
            drafts = forward_batch.spec_info.draft_token_num
            parents = _parents(forward_batch.spec_info, kv_lens)
            query_lens = (kv_lens > 0) * drafts
            kv_lens, longest = kv_lens + query_lens, longest + drafts
        else:
            _refuse({"a bidirectional block in a prompt": forward_batch.bidir_blocks is not None})
            query_lens = forward_batch.extend_seq_lens
        slots = self.req_to_token_pool.req_to_token[:, : max(longest, 1) : self._page_size]
        first_slots = slots[forward_batch.req_pool_indices]
        self.forward_metadata = _Step(query_lens, kv_lens, first_slots, parents)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        _refuse(
            {
                "cross attention": layer.is_cross_attention,
                f"the position encoding {layer.pos_encoding_mode}": layer.pos_encoding_mode
                != "NONE",
                "a temperature by position": layer.xai_temperature_len > 0,
                "a window that is anchored at the step's start": layer.window_anchor_at_start,
                **{f"the argument {name}": x is not None for name, x in options.items()},
            }
        )
        if save_kv_cache and k is not None:
            self._store(layer, forward_batch.out_cache_loc, k, v)
        pool = self.kv_layers.read(layer.layer_id)
        keys, values = self._pages(pool.key()), self._pages(pool.value())
        q = dense_rows(q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim))
        out: Tensor = self._binding(layer, q, len(keys)).run(
            q,
            keys,
            values,
            scale=layer.scaling,
            sinks=None if sinks is None else sinks.detach().float(),
        )
        return out.flatten(1)

    forward_decode = forward_extend

    def _store(self, layer: RadixAttention, slots: Tensor, k: Tensor, v: Tensor | None) -> None:
        """SGLang's pool writes the rows. It sends padding to slot 0, which no request holds."""
        window_slots = self._window_slots(slots) if self._in_window_pool(layer) else None
        places = KVWriteLoc(slots, window_locs=window_write_locs(self.runner_ids, window_slots))
        self.kv_layers.layer(layer.layer_id).store(layer, places, k, v)

    def _pages(self, rows: Tensor) -> Tensor:
        """``[slots, kv_heads, dim]`` as ``[pages, page_size, kv_heads, dim]``."""
        _refuse({"a pool in another layout than slots, heads, channels": rows.ndim != 3})
        pages = len(rows) // self._page_size
        return rows[: pages * self._page_size].view(pages, self._page_size, *rows.shape[1:])

    def _in_window_pool(self, layer: RadixAttention) -> bool:
        return bool(
            self._has_window_pool
            and self.kv_layers.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW)
        )

    def _window_slots(self, slots: Tensor) -> Any:
        """Sliding layers may have a smaller pool, whose slots have their own numbers."""
        return self.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots)

    def _binding(self, layer: RadixAttention, q: Tensor, pages: int) -> octavo.Binding:
        step: _Step = self.forward_metadata
        spec = octavo.AttentionSpec(
            q_heads=layer.tp_q_head_num,
            kv_heads=layer.tp_k_head_num,
            head_dim=layer.qk_head_dim,
            v_head_dim=layer.v_head_dim,
            block_size=self._page_size,
            dtype=q.dtype,
            # SGLang's size does not count the query's own key.
            window=layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None,
            chunk=self._chunk if layer.use_irope else None,
            softcap=layer.logit_cap or None,
        )
        causal = layer.attn_type == AttentionType.DECODER
        in_window_pool = self._in_window_pool(layer)
        if (kind := (spec, causal, in_window_pool, pages, len(q))) not in step.bindings:
            # Octavo gives a tree's tokens consecutive positions, and SGLang their depths.
            by_position = layer.sliding_window_size > 0 or spec.chunk is not None
            _refuse({"a tree of drafts in a local layer": by_position and step.parents is not None})
            slots = self._window_slots(step.first_slots) if in_window_pool else step.first_slots
            table = slots // self._page_size
            batch = octavo.Batch(
                step.query_lens, step.kv_lens, table, causal=causal, parents=step.parents
            )
            step.bindings[kind] = bind(
                spec,
                batch,
                q.device,
                num_blocks=pages,
                max_tokens=len(q),
                max_seqs=len(table),
                max_kv_len=table.shape[1] * self._page_size,
            )
        return step.bindings[kind]


def _parents(drafts: Any, cached: Tensor) -> Tensor | None:
    """Each draft's parent, from SGLang's flat mask. None if every request's drafts are a chain."""
    mask, count = drafts.custom_mask, drafts.draft_token_num
    if mask is None or mask.numel() == 0 or drafts.tree_topk == 1:
        return None
    own = torch.arange(count, device=mask.device)
    if mask.numel() != len(cached) * count * count:
        # Each request's rows begin with a column for each of its cached keys.
        widths = (cached + count)[:, None, None]
        starts = (widths.cumsum(0) - widths) * count
        places = starts + (own[:, None] + 1) * widths - count + own
        mask = mask[places]
    # Parents come before their children, so a draft's parent is its last ancestor.
    ancestors = mask.view(-1, count, count).bool() & (own < own[:, None])
    return torch.where(ancestors, own, -1).amax(2).flatten()
