"""A transformers model whose layers read and write Octavo's cache."""

import copy
from collections import deque
from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from octavo.runner._cache import KvCache
from octavo.runner._mixers import FORWARDS, IMPLEMENTATION
from octavo.runner._scheduler import Chunk


def twin(model: PreTrainedModel) -> Any:
    """The model on Octavo, in eval mode. It shares weights and hooks, and changes nothing."""
    configs: dict[int, Any] = {}

    def clone(module: Any) -> Any:
        own = object.__new__(type(module))
        vars(own).update(vars(module), training=False, _compiled_call_impl=None)
        own._modules = {
            name: None if child is None else clone(child) for name, child in own._modules.items()
        }
        if isinstance(vars(own).get("config"), PreTrainedConfig):
            own.config = copy.deepcopy(own.config, configs)
        for kind in type(module).__mro__:
            if kind.__name__ in FORWARDS:
                own.forward = MethodType(FORWARDS[kind.__name__], own)
        return own

    result = clone(model)
    result.config.get_text_config()._attn_implementation = IMPLEMENTATION
    return result


class PagedModel:
    """Runs a model on a cache; if `decoder` is given, with that in place of its own."""

    def __init__(
        self, model: PreTrainedModel, cache: KvCache, decoder: torch.nn.Module | None = None
    ) -> None:
        self.cache = cache
        self.padded_tokens = 0
        self._model = twin(model)
        if decoder is not None:
            setattr(self._model, model.base_model_prefix, decoder)

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> Sequence[torch.Tensor]:
        """Run the chunks as one flat batch, and return the logits of each one's `sampled` rows."""
        tokens: list[int] = []
        positions: list[int] = []
        kept: list[int] = []
        query_lens, kv_lens = [], []
        for chunk in chunks:
            tokens += chunk.tokens + chunk.drafts
            query_lens.append(len(chunk.tokens) + len(chunk.drafts))
            kv_lens.append(chunk.start + query_lens[-1])
            positions += range(chunk.start, kv_lens[-1])
            kept += range(len(tokens) - chunk.sampled, len(tokens))
        requests, drafts = [c.request.index for c in chunks], [len(c.drafts) for c in chunks]
        layers = deque(self.cache.bind(requests, query_lens, kv_lens, drafts))
        buckets = self.cache.settings.buckets
        padding = [] if buckets is None else [0] * (buckets.cover(len(tokens)) - len(tokens))
        self.padded_tokens += len(padding)
        with torch.autocast("cpu", enabled=False):
            logits: torch.Tensor = self._model(
                input_ids=torch.tensor([tokens + padding]),
                position_ids=torch.tensor([positions + padding]),
                logits_to_keep=torch.tensor(kept, dtype=torch.int64),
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
