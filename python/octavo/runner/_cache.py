"""A model's cache. Layers with the same window share a pool and a table."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

import octavo
from octavo.runner._device import Graphs, free_memory, upload
from octavo.runner._families import family_of, list_layers
from octavo.runner._layers import BoundLayer, Layer, Storage
from octavo.runner._rope import dynamic_ropes, original_context, settled_length
from octavo.runner._settings import Settings
from octavo.runner._sizing import STATES, Pool, Sizing, base_layout, pool_of

_log = logging.getLogger("octavo.runner")


class KvCache:
    """Room for requests that start as `prompts` and grow to `lengths` tokens. Any one fits alone.

    `intact` is False while a method updates several things that must agree. If it stays so, that
    method was interrupted, and the cache must not be used again.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        lengths: Sequence[int],
        settings: Settings,
        prompts: Sequence[list[int]] = (),
    ) -> None:
        self._name = type(model).__name__
        ropes = dynamic_ropes(model)
        self._settled_length = max(map(settled_length, ropes), default=0)
        # The prompt length past which dynamic RoPE changes its frequencies; None without it.
        self.rope_limit = min(map(original_context, ropes), default=None)
        # The same, if a sequence that grows past it is computed again with the new frequencies.
        self.restart_length = self.rope_limit if family_of(model.config).restarts else None
        self._layers = list_layers(model, settings)
        reason = "its RoPE is dynamic" if self.rope_limit is not None else None
        if not all(layer.capturable for layer in self._layers):
            reason = "it compresses another number of groups in each step"
        if reason and settings.captures:
            _log.warning("%s runs without CUDA graphs, because %s", self._name, reason)
            settings = replace(settings, graphs=False)
        self.settings = settings
        self._memory = free_memory(settings)  # What the sizes were chosen from.
        self._set_sizes(self._sizing(lengths, prompts).grown({}, self._memory))
        self._storage = [self._allocate(layer) for layer in self._layers]
        # For each pool, how many of its first pages or slots may have been written.
        self._used: Counter[Pool] = Counter()
        self._admitted: set[int] = set()
        self.forget_prefixes()
        self._plan(max(lengths))
        self.intact = True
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

    def forget_prefixes(self) -> None:
        """Empty the pools. The memory stays where it is, so CUDA graphs stay valid."""
        # A hybrid has no window, so its one pool manages the state slots too.
        self.pools = {
            window: octavo.BlockPool(
                layout,
                self.settings.prefix_cache,
                window=window,
                state_slots=self.state_slots,
                speculate=self.settings.speculate if self.state_slots else 0,
            )
            for window, layout in self.layouts.items()
        }

    def make_room(self, lengths: Sequence[int], prompts: Sequence[list[int]]) -> None:
        """Get ready for a call's requests. If the cache must grow, it keeps what it holds."""
        sizing, sizes, memory = self._sizing(lengths, prompts), self._sizes, self._memory
        if not sizing.is_met(sizes, memory):
            memory = free_memory(self.settings) + self._resident_bytes()
            sizes = sizing.grown(sizes, memory)
        self.intact = False
        self._memory, grows = memory, sizes != self._sizes
        if grows:
            self._grow(sizes)
        if grows or max(lengths) > self._longest:
            self._plan(max(*lengths, self._longest))
        self.intact = True

    def _sizing(self, lengths: Sequence[int], prompts: Sequence[list[int]]) -> Sizing:
        sharing = [prompt for prompt in prompts if self._salt(len(prompt)) is None]
        return Sizing(self._layers, lengths, sharing, self.settings)

    def _salt(self, prompt_length: int) -> int | None:
        """With dynamic RoPE, a long prompt's keys depend on its length as well as its tokens."""
        is_scaled = self.rope_limit is not None and prompt_length > self.rope_limit
        return min(prompt_length, self._settled_length) if is_scaled else None

    def _set_sizes(self, sizes: dict[Pool, int]) -> None:
        base = base_layout(self._layers, self.settings)
        self._sizes, self.state_slots = sizes, sizes.get(STATES, 0)
        self.layouts = {
            window: octavo.CacheLayout(
                sizes[window], base.kv_block_size, base.kernel_block_size, base.shared
            )
            for window in dict.fromkeys(x.window for x in self._layers if not x.recurrent)
        }

    def _capacity(self, layer: Layer) -> int:
        return self.state_slots if layer.recurrent else self.layouts[layer.window].kernel_blocks

    def _allocate(self, layer: Layer) -> Storage:
        return layer.allocate(self._capacity(layer), self.settings.device)

    def _resident_bytes(self) -> int:
        """The memory that the cache takes now. On the CPU, only what was written takes any."""
        return sum(
            (tensor if self.settings.on_gpu else tensor[: self._used[pool_of(layer)]]).nbytes
            for layer, storage in zip(self._layers, self._storage, strict=True)
            for tensor in storage
        )

    def _grow(self, sizes: dict[Pool, int]) -> None:
        """Layers move one by one, so that only one of them is ever in memory twice."""
        self.graphs = None
        self._set_sizes(sizes)
        for window, pool in self.pools.items():
            pool._grow(sizes[window], self.state_slots)
        for i, layer in enumerate(self._layers):
            if any(len(tensor) < self._capacity(layer) for tensor in self._storage[i]):
                self._storage[i] = self._moved(layer, self._storage[i])
        _log.info("%s: %s", self._name, self)

    def _moved(self, layer: Layer, storage: Storage) -> Storage:
        larger, used = self._allocate(layer), self._used[pool_of(layer)]
        for new, old in zip(larger, storage, strict=True):
            new[:used].copy_(old[:used])
        return larger

    def _plan(self, longest: int) -> None:
        settings = self.settings
        if settings.captures:
            longest = 1 << (longest - 1).bit_length()  # New plans need new graphs, so round up.
        plans = {}
        for layer in dict.fromkeys(self._layers):
            count = self.state_slots if layer.recurrent else self.layouts[layer.window].live_blocks
            plan = layer.plan(settings, count, longest)
            size = plan.scratch_bytes if plan else 0
            plans[layer] = plan, torch.empty(size, dtype=torch.uint8, device=settings.device)
        self._plans, self._longest = plans, longest
        self.graphs = Graphs(self._name, settings.device) if settings.captures else None

    def admit(
        self, request: int, tokens: list[int], prompt_length: int = 0, limit: int | None = None
    ) -> int | None:
        """Return how many tokens are cached, or None if the rest of the prefill has no room.

        A prefill that ran out of room halfway would be preempted, and its work lost.
        """
        salt, pools = self._salt(prompt_length), list(self.pools.values())
        hit = octavo.BlockPool.lookup_all(pools, tokens, limit, salt)
        self.intact = False
        for pool in pools:
            pool.admit(request, tokens, hit, salt=salt)
        self._admitted.add(request)
        self.intact = True
        for window, pool in self.pools.items():
            count = len(tokens) - hit
            if window is not None:
                count = min(count, max(window - 1 - hit, 0) + self.settings.max_tokens)
            if not pool.reserve(request, count):
                self.free(request)
                return None
        return hit

    @torch.inference_mode()
    def fork(self, parent: int, children: Sequence[int]) -> int:
        """Give the first children the parent's tokens, and return for how many there was room."""
        self.intact = False
        copies: dict[Pool, list[tuple[int, int]]] = defaultdict(list)
        count = 0
        for child in children:
            forks = {w: own for w, pool in self.pools.items() if (own := pool.fork(parent, child))}
            if len(forks) < len(self.pools):
                for window in forks:
                    self.pools[window].free(child)
                break
            count += 1
            self._admitted.add(child)
            for window, (pages, states) in forks.items():
                copies[window] += pages
                copies[STATES] += states
        for pool in filter(copies.get, copies):
            [ids] = upload([np.array(copies[pool], np.int64)], self.settings.device)
            sources, destinations = ids.unbind(1)
            for layer, storage in zip(self._layers, self._storage, strict=True):
                for tensor in storage if pool_of(layer) == pool else ():
                    tensor[destinations] = tensor[sources]
        self.intact = True
        return count

    def reserve(self, request: int, count: int) -> bool:
        return all(pool.reserve(request, count) for pool in self.pools.values())

    def commit(self, request: int, tokens: list[int], end: int) -> None:
        """Keep `tokens`, which end at position `end`, and free the blocks behind a window."""
        for window, pool in self.pools.items():
            pool.commit(request, tokens)
            if window is not None:
                pool.release_before(request, max(end - window + 1, 0))

    def free(self, request: int) -> None:
        self.intact = False
        self._admitted.remove(request)
        for pool in self.pools.values():
            pool.free(request)
        self.intact = True

    def free_all(self) -> None:
        """End a call."""
        self.intact = False
        for window, pool in self.pools.items():
            self._used |= Counter(dict(zip((window, STATES), pool._touched(), strict=True)))
        for request in list(self._admitted):
            self.free(request)
        self.intact = True

    def describe(
        self, requests: list[int], query_lens: list[int], kv_lens: list[int], drafts: list[int]
    ) -> list[NDArray[Any]]:
        """A step's lengths, tables and slots, for `bind` once they are on the device."""
        arrays: list[NDArray[Any]] = [np.array(x, np.int32) for x in (query_lens, kv_lens)]
        arrays += [pool.table(requests) for pool in self.pools.values()]
        if self.state_slots:
            arrays += self.pools[None].state_step(requests, query_lens, drafts)
        return arrays

    def bind(self, step: Sequence[Any]) -> list[BoundLayer]:
        query_lens, kv_lens, *tables = step
        if self.state_slots:
            *tables, slots, has_state, saves = tables
            states = octavo.Batch(
                query_lens, state_slots=slots, has_state=has_state, save_slots=saves
            )
        table_of = dict(zip(self.pools, tables, strict=True))
        bindings = {
            layer: plan.bind(scratch, states)
            if layer.recurrent
            else layer.bind(plan, scratch, query_lens, kv_lens, table_of[layer.window])
            for layer, (plan, scratch) in self._plans.items()
        }
        result: list[BoundLayer] = []
        latest: dict[Layer, BoundLayer] = {}
        for layer, own in zip(self._layers, self._storage, strict=True):
            storage = [*own, latest[layer.reads]] if layer.reads else own
            latest[layer] = BoundLayer(layer, bindings[layer], storage)
            if layer.called:
                result.append(latest[layer])
        return result
