"""A transformers model whose attention layers read and write Octavo's paged cache."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

from octavo.runner._cache import KvCache, Layer
from octavo.runner._scheduler import Chunk

# No mask function is registered under this name, so transformers builds no mask.
_IMPLEMENTATION = "octavo_runner"


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    octavo_layers: deque[Layer],
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Take [1, heads, tokens, dim] from the model, and give back [1, tokens, heads, dim]."""
    layer = octavo_layers.popleft()
    if sliding_window != layer.window or (softcap is None) != (layer.spec.softcap is None):
        raise ValueError(
            f"{type(module).__name__} is not supported: it asks for window {sliding_window} and "
            f"softcap {softcap}, but its configuration says {layer.window} and {layer.spec.softcap}"
        )
    dtype = getattr(torch, layer.spec.dtype)
    q, k, v = (x[0].transpose(0, 1).to(dtype) for x in (query, key, value))
    out = torch.empty(q.shape, dtype=dtype if dtype == query.dtype else torch.float32)
    sinks = None if s_aux is None else s_aux.float()
    layer.binding.append(k, v, layer.k_cache, layer.v_cache)
    layer.binding.run(q, layer.k_cache, layer.v_cache, out=out, scale=scaling, sinks=sinks)
    return out[None].to(query.dtype), None


AttentionInterface.register(_IMPLEMENTATION, _attend)


class PagedModel:
    """Runs a model on a cache. Between steps the model is unchanged."""

    def __init__(self, model: PreTrainedModel, cache: KvCache) -> None:
        self.cache = cache
        self._model = model
        self._in_training = [module for module in model.modules() if module.training]

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> Sequence[torch.Tensor]:
        """Run the chunks as one flat batch, and return the logits of each one's `sampled` rows."""
        inputs = [chunk.tokens + chunk.drafts for chunk in chunks]
        query_lens = [len(tokens) for tokens in inputs]
        kv_lens = [chunk.end + len(chunk.drafts) for chunk in chunks]
        layers = deque(
            self.cache.bind([chunk.request.index for chunk in chunks], query_lens, kv_lens)
        )
        positions = [torch.arange(c.start, end) for c, end in zip(chunks, kv_lens, strict=True)]
        rows = torch.arange(sum(query_lens)).split(query_lens)
        kept = torch.cat([own[len(own) - c.sampled :] for c, own in zip(chunks, rows, strict=True)])
        with self._on_octavo(), torch.autocast("cpu", enabled=False):
            logits: torch.Tensor = self._model(
                input_ids=torch.tensor([[token for tokens in inputs for token in tokens]]),
                position_ids=torch.cat(positions)[None],
                logits_to_keep=kept,
                use_cache=False,
                return_dict=True,
                octavo_layers=layers,
            ).logits[0]
        name = type(self._model).__name__
        if layers:
            raise ValueError(f"{name} is not supported: {len(layers)} of its layers bypass Octavo")
        if len(logits) != len(kept):
            raise ValueError(f"{name} is not supported: it ignores logits_to_keep")
        return logits.split_with_sizes([chunk.sampled for chunk in chunks])

    @contextmanager
    def _on_octavo(self) -> Iterator[None]:
        config = self._model.config.get_text_config()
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
