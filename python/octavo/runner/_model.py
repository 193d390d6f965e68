"""A transformers model whose layers read and write Octavo's cache."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from octavo.runner._cache import KvCache
from octavo.runner._device import upload
from octavo.runner._fused import fuse
from octavo.runner._invariant import InvariantFunctions, Warn, obstacle, replace_forwards
from octavo.runner._layers import BoundLayer
from octavo.runner._mixers import FORWARDS, IMPLEMENTATION
from octavo.runner._rope import RopePerRequest, dynamic_ropes
from octavo.runner._scheduler import Chunk
from octavo.runner._settings import MAX_GRAPH_TOKENS
from octavo.runner._sparse_mixers import SPARSE_FORWARDS
from octavo.runner._support import DTYPES

_FORWARDS = FORWARDS | SPARSE_FORWARDS


def twin(model: PreTrainedModel) -> Any:
    """A copy of the model that runs on Octavo, in eval mode.

    It shares the tensors and the hooks. Its modules, their tables of parameters and buffers, and
    its configuration are its own, so what a forward pass stores there never reaches the model.
    """
    configs: dict[int, Any] = {}

    def clone(module: Any) -> Any:
        own = object.__new__(type(module))
        vars(own).update(
            vars(module),
            training=False,
            _compiled_call_impl=None,
            _parameters=dict(module._parameters),
            _buffers=dict(module._buffers),
            _non_persistent_buffers_set=set(module._non_persistent_buffers_set),
            _modules={name: None if x is None else clone(x) for name, x in module._modules.items()},
        )
        if isinstance(vars(own).get("config"), PreTrainedConfig):
            own.config = copy.deepcopy(own.config, configs)
            # To collect these outputs, transformers would add to the hooks, which are shared.
            for name in ("output_hidden_states", "output_attentions", "output_router_logits"):
                if getattr(own.config, name, False):
                    setattr(own.config, name, False)
        for kind in type(module).__mro__:
            if kind.__name__ in _FORWARDS:
                own.forward = MethodType(_FORWARDS[kind.__name__], own)
        return own

    result = clone(model)
    result.config.get_text_config()._attn_implementation = IMPLEMENTATION
    return result


class PagedModel:
    """Runs a model on a cache. A `decoder` that is given replaces the model's own.

    On the CPU, `warn` is told of whatever may make a row's bits depend on its step.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        cache: KvCache,
        decoder: torch.nn.Module | None = None,
        warn: Warn = lambda _: None,
    ) -> None:
        self.cache = cache
        self.vocabulary: int = model.config.get_text_config().vocab_size
        self._model = twin(model)
        self._ropes = []
        for module in dynamic_ropes(self._model):
            module.forward = RopePerRequest(module)
            self._ropes.append(module.forward)
        self._forward: Callable[..., torch.Tensor] = self._stock_forward
        self._functions: AbstractContextManager[Any] = nullcontext()
        if decoder is not None:
            setattr(self._model, model.base_model_prefix, decoder)
        elif not cache.settings.on_gpu:
            replace_forwards(self._model)
            self._functions = InvariantFunctions(warn)
            if reason := obstacle(model):
                warn(reason)
            else:
                self._forward = fuse(self._model, cache.settings) or self._forward

    @torch.inference_mode()
    def forward(
        self, chunks: Sequence[Chunk], stats: dict[str, float] | None = None
    ) -> torch.Tensor:
        """Run the chunks as one flat batch, and return the logits of all their `sampled` rows.

        The next step may overwrite them. The step, its padding and a replay count in `stats`.
        """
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
        step: list[Any] = self.cache.describe(requests, query_lens, kv_lens, drafts)

        settings = self.cache.settings
        size = settings.padded(len(tokens))
        padding = [0] * (size - len(tokens))
        for rope in self._ropes:
            rope.lengths = [
                max(chunk.request.rope_length, position + 1)
                for chunk, end in zip(chunks, kv_lens, strict=True)
                for position in range(chunk.start, end)
            ] + padding
        # A graph gives logits for as many rows as generation can need, but `score` may need more.
        rows = min(size, settings.max_seqs * (1 + settings.speculate))
        graphs = self.cache.graphs if size <= MAX_GRAPH_TOKENS and len(kept) <= rows else None
        unused = [0] * (rows - len(kept) if graphs else 0)
        packed = np.array(tokens + padding + positions + padding + kept + unused, np.int64)
        if settings.on_gpu:
            inputs, *step = upload([packed, *step], settings.device)
        else:
            inputs = torch.from_numpy(packed)

        if graphs and graphs.lacks(size):
            idle = self.cache.bind([torch.zeros_like(x) for x in step])
            graphs.capture(size, inputs, partial(self._run, size, idle))
        layers = self.cache.bind(step)
        logits = graphs.replay(size, inputs) if graphs else None
        if stats is not None:
            stats["steps"] += 1
            stats["padded_tokens"] += len(padding)
            stats["replayed_steps"] += logits is not None
        if logits is None:
            logits = self._run(size, layers, inputs)
        if settings.on_gpu:  # A check waits for the GPU, but so does the sampler right after it.
            for binding in {bound.layer: bound.binding for bound in layers}.values():
                binding.check()
        return logits[: len(kept)] if unused else logits

    def _run(self, size: int, layers: Sequence[BoundLayer], inputs: torch.Tensor) -> torch.Tensor:
        """`inputs` has `size` tokens, their positions, and then the rows to give logits for."""
        tokens, positions, kept = inputs.tensor_split([size, 2 * size])
        return self._forward(tokens, positions, kept, layers)

    def _stock_forward(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        kept: torch.Tensor,
        layers: Sequence[BoundLayer],
    ) -> torch.Tensor:
        calls = deque(layers)
        with torch.autocast(tokens.device.type, enabled=False), self._functions:
            logits: torch.Tensor = self._model(
                input_ids=tokens[None],
                position_ids=positions[None],
                logits_to_keep=kept,
                use_cache=False,
                return_dict=True,
                octavo_layers=calls,
            ).logits[0]
        name = type(self._model).__name__
        if calls:
            raise ValueError(f"{name} is not supported: {len(calls)} of its layers bypass Octavo")
        if len(logits) != len(kept):
            raise ValueError(f"{name} is not supported: it ignores logits_to_keep")
        # A hook may have given them a dtype or strides that the sampler does not read.
        return (logits if logits.dtype in DTYPES else logits.float()).contiguous()
