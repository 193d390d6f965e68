"""A transformers model whose attention layers read and write Octavo's paged cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

import octavo
from octavo._types import Integers
from octavo.runner._scheduler import Chunk

# No mask function is registered under this name, so transformers builds no mask.
_IMPLEMENTATION = "octavo_runner"


@dataclass
class _Step:
    """What the attention layers of one forward pass share. It travels as a keyword argument."""

    binding: octavo.Binding
    caches: list[tuple[torch.Tensor, torch.Tensor]]
    layers_run: int = 0


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    octavo_step: _Step,
    scaling: float,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Take [1, heads, tokens, dim] from the model, and give back [1, tokens, heads, dim]."""
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    k_cache, v_cache = octavo_step.caches[octavo_step.layers_run]
    octavo_step.layers_run += 1
    octavo_step.binding.append(k, v, k_cache, v_cache)
    out = octavo_step.binding.run(q, k_cache, v_cache, scale=scaling)
    return out[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)


def attention_spec(model: PreTrainedModel, block_size: int) -> octavo.AttentionSpec:
    config = model.config
    heads = config.num_attention_heads
    return octavo.AttentionSpec(
        q_heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        block_size=block_size,
        dtype=model.dtype,
    )


def block_bytes(model: PreTrainedModel, block_size: int) -> int:
    """The memory of one page, over all layers."""
    spec = attention_spec(model, block_size)
    layers: int = model.config.num_hidden_layers
    return layers * 2 * block_size * spec.kv_heads * spec.head_dim * model.dtype.itemsize


class PagedModel:
    """Owns the caches, the plan and the scratch. Between steps the model is unchanged."""

    def __init__(
        self, model: PreTrainedModel, layout: octavo.CacheLayout, max_tokens: int, max_seqs: int
    ) -> None:
        self._model = model
        self._in_training = [module for module in model.modules() if module.training]
        spec = attention_spec(model, layout.kv_block_size)
        self._plan = octavo.Plan(
            spec,
            num_blocks=layout.live_blocks,
            max_tokens=max_tokens,
            max_seqs=max_seqs,
            max_kv_len=model.config.max_position_embeddings,
        )
        self._scratch = torch.empty(self._plan.scratch_bytes, dtype=torch.uint8)
        # Head-major pages are the faster kind. They need no clearing: unused slots are never read.
        shape = (2, layout.kernel_blocks, spec.kv_heads, spec.block_size, spec.head_dim)
        layers = range(model.config.num_hidden_layers)
        pairs = (torch.empty(shape, dtype=model.dtype).transpose(2, 3) for _ in layers)
        self._caches = [(k, v) for k, v in pairs]

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk], table: Integers) -> torch.Tensor:
        """Run the chunks as one flat batch; return logits for each that ends its request."""
        query_lens = [len(chunk.tokens) for chunk in chunks]
        batch = octavo.Batch(query_lens, [chunk.end for chunk in chunks], table)
        step = _Step(self._plan.bind(self._scratch, batch), self._caches)
        last_rows = torch.tensor(query_lens).cumsum(0) - 1
        with self._on_octavo():
            logits: torch.Tensor = self._model(
                input_ids=torch.tensor([[token for chunk in chunks for token in chunk.tokens]]),
                position_ids=torch.cat([torch.arange(c.start, c.end) for c in chunks])[None],
                logits_to_keep=last_rows[[chunk.is_last for chunk in chunks]],
                use_cache=False,
                return_dict=True,
                octavo_step=step,
            ).logits
        if step.layers_run != len(self._caches):
            raise ValueError(
                f"{type(self._model).__name__} is not supported: {step.layers_run} of its "
                f"{len(self._caches)} layers use transformers' attention interface"
            )
        return logits[0]

    @contextmanager
    def _on_octavo(self) -> Iterator[None]:
        config = self._model.config
        before = config._attn_implementation
        try:
            config._attn_implementation = _IMPLEMENTATION
            for module in self._in_training:
                module.training = False
            yield
        finally:
            config._attn_implementation = before
            for module in self._in_training:
                module.training = True
