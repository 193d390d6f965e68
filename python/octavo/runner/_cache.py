"""A model's cache. Layers with the same window share a pool and a table."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

import octavo
from octavo.runner._device import Graphs, free_memory
from octavo.runner._families import list_layers
from octavo.runner._layers import BoundLayer
from octavo.runner._settings import Settings
from octavo.runner._sizing import STATES, base_layout, size_pools

_log = logging.getLogger("octavo.runner")


class KvCache:
    """Room for requests that will grow to `lengths` tokens; any one of them fits alone."""

    def __init__(self, model: PreTrainedModel, lengths: Sequence[int], settings: Settings) -> None:
        self.settings = settings
        self._name = type(model).__name__
        self._layers = layers = list_layers(model, settings)
        self._memory = free_memory(settings)
        self._sizes = size_pools(layers, lengths, settings, self._memory, keep=True)
        self.state_slots = self._sizes.get(STATES, 0)
        base = base_layout(layers, settings)
        self.layouts = {
            window: octavo.CacheLayout(
                self._sizes[window], base.kv_block_size, base.kernel_block_size, base.shared
            )
            for window in dict.fromkeys(layer.window for layer in layers if not layer.recurrent)
        }
        # A hybrid has no window, so its one pool manages the state slots too.
        self.pools = {
            window: octavo.BlockPool(
                layout,
                settings.prefix_cache,
                window=window,
                state_slots=self.state_slots,
                speculate=settings.speculate if self.state_slots else 0,
            )
            for window, layout in self.layouts.items()
        }
        with settings.device:
            self._storage = [
                layer.allocate(
                    self.state_slots
                    if layer.recurrent
                    else self.layouts[layer.window].kernel_blocks
                )
                for layer in layers
            ]
        self._admitted: set[int] = set()
        self._plan(max(lengths))
        _log.info("%s: %s", self._name, self)

    def __str__(self) -> str:
        parts = [
            f"{layout} for window {window}" if window else str(layout)
            for window, layout in self.layouts.items()
        ]
        if self.state_slots:
            parts.append(f"{self.state_slots} state slots")
        size = sum(tensor.nbytes for storage in self._storage for tensor in storage)
        return f"{'; '.join(parts)}; {size / 2**20:.1f} MiB"

    def reuse(self, lengths: Sequence[int]) -> bool:
        """Get ready for another call's requests, unless a new cache would give them more room."""
        sizes = size_pools(self._layers, lengths, self.settings, self._memory, keep=False)
        if any(size > self._sizes[pool] for pool, size in sizes.items()):
            return False
        if max(lengths) > self._longest:
            self._plan(max(lengths))
        return True

    def _plan(self, longest: int) -> None:
        settings = self.settings
        if settings.captures:
            longest = 1 << (longest - 1).bit_length()  # New plans cost new graphs.
        plans = {}
        for layer in dict.fromkeys(self._layers):
            count = self.state_slots if layer.recurrent else self.layouts[layer.window].live_blocks
            plan = layer.plan(settings, count, longest)
            scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8, device=settings.device)
            plans[layer] = plan, scratch
        self._plans, self._longest = plans, longest
        self.graphs = Graphs(self._name, settings.device) if settings.captures else None

    def admit(self, request: int, tokens: list[int]) -> int | None:
        """Return how many tokens are cached, or None if the rest of the prefill has no room.

        A prefill that ran out of room halfway would be preempted, and its work lost.
        """
        hit = len(tokens)
        while (shortest := min(pool.lookup(tokens, hit) for pool in self.pools.values())) < hit:
            hit = shortest
        for pool in self.pools.values():
            pool.admit(request, tokens, hit)
        self._admitted.add(request)
        for window, pool in self.pools.items():
            count = len(tokens) - hit
            if window is not None:
                count = min(count, max(window - 1 - hit, 0) + self.settings.max_tokens)
            if not pool.reserve(request, count):
                self.free(request)
                return None
        return hit

    def reserve(self, request: int, count: int) -> bool:
        return all(pool.reserve(request, count) for pool in self.pools.values())

    def commit(self, request: int, tokens: list[int], end: int) -> None:
        """Keep `tokens`, which end at position `end`, and give back what the windows have left."""
        for window, pool in self.pools.items():
            pool.commit(request, tokens)
            if window is not None:
                pool.release_before(request, max(end - window + 1, 0))

    def free(self, request: int) -> None:
        self._admitted.remove(request)
        for pool in self.pools.values():
            pool.free(request)

    def free_all(self) -> None:
        for request in list(self._admitted):
            self.free(request)

    def describe(
        self, requests: list[int], query_lens: list[int], kv_lens: list[int], drafts: list[int]
    ) -> list[NDArray[Any]]:
        """A step's lengths, tables and slots, for `bind` once they are on the device."""
        arrays: list[NDArray[Any]] = [np.array(x, np.int32) for x in (query_lens, kv_lens)]
        arrays += [pool.table(requests) for pool in self.pools.values()]
        if self.state_slots:
            arrays += self.pools[None].state_step(requests, query_lens, drafts)
        return arrays

    def bind(self, step: Sequence[torch.Tensor]) -> list[BoundLayer]:
        query_lens, kv_lens, *tables = step
        if self.state_slots:
            *tables, slots, has_state, saves = tables
            states = octavo.Batch(
                query_lens, state_slots=slots, has_state=has_state, save_slots=saves
            )
        batches = {
            window: octavo.Batch(query_lens, kv_lens, table)
            for window, table in zip(self.pools, tables, strict=True)
        }
        bindings = {
            layer: plan.bind(scratch, states if layer.recurrent else batches[layer.window])
            for layer, (plan, scratch) in self._plans.items()
        }
        return [
            BoundLayer(layer, bindings[layer], storage)
            for layer, storage in zip(self._layers, self._storage, strict=True)
        ]
