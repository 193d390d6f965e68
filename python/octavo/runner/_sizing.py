"""How many blocks and state slots a model's cache gets."""

import heapq
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, count, pairwise

import octavo
from octavo.runner._layers import Layer
from octavo.runner._settings import Settings

# The rest of the free memory is left for activations, and for other programs.
_MEMORY_SHARE = 0.5
# What a prefix cache can keep beyond one call's own needs. Memory is touched only as it fills.
_KEPT_TOKENS = 16384

# A pool is named by its layers' window, by None if they have none, or by STATES.
Pool = int | str | None
STATES = "states"


def pool_of(layer: Layer) -> Pool:
    return STATES if layer.recurrent else layer.window


def base_layout(layers: Sequence[Layer], settings: Settings) -> octavo.CacheLayout:
    """The block sizes. A hybrid's KV block has the bytes of one recurrent state."""
    if settings.layout is not None:
        return settings.layout
    size, kinds = settings.kernel_block_size, set(layers)
    if state_bytes := sum(layer.unit_bytes for layer in kinds if layer.recurrent):
        page_bytes = sum(layer.unit_bytes for layer in kinds if not layer.recurrent)
        return octavo.CacheLayout.for_state(1, state_bytes, page_bytes // size, size)
    return octavo.CacheLayout(1, size)


@dataclass(frozen=True)
class _Demand:
    """Sizes for one pool, in blocks or state slots."""

    unit_bytes: int
    given: int | None  # The size that the caller chose, if any.
    needed: int  # What the longest request needs alone.
    wanted: int  # What all requests that run together need.
    kept: int  # `wanted`, plus room for the prefix cache.


class TooLongError(ValueError):
    """A request does not fit alone. `args` are its index, what it needs, and what there is."""

    def __str__(self) -> str:
        return "prompts[{}] needs {} with its new tokens, but {}".format(*self.args)


def common_length(first: list[int], second: list[int]) -> int:
    """How many tokens two lists start with alike."""
    return next(compress(count(), map(operator.ne, first, second)), min(len(first), len(second)))


def _shared_blocks(prompts: Sequence[list[int]], block_size: int, settings: Settings) -> int:
    """How many blocks the prompts can expect to share, as forks or in the prefix cache."""
    blocks = 0
    for first, second in pairwise(sorted(prompts)):
        if first == second:
            blocks += len(first) // block_size
        elif settings.prefix_cache:
            # The tokens of the step in which a request is admitted are not in the cache yet.
            blocks += max(common_length(first, second) - settings.max_tokens, 0) // block_size
    return blocks


def _demands(
    layers: Sequence[Layer],
    lengths: Sequence[int],
    prompts: Sequence[list[int]],
    settings: Settings,
) -> dict[Pool, _Demand]:
    layout = base_layout(layers, settings)
    # The forks of the prompt that was admitted last may hold pages while they wait for a step.
    most = settings.max_seqs + max(Counter(map(tuple, prompts)).values(), default=1) - 1
    longest, *others = running = heapq.nlargest(most, filter(None, lengths))

    def blocks(tokens: int) -> int:
        return -(-tokens // layout.kv_block_size)

    def held(length: int, window: int | None, step: int) -> int:
        whole = blocks(length)
        return whole if window is None else min(whole, blocks(window - 1 + step) + 1)

    distinct = sum(map(blocks, lengths)) - _shared_blocks(prompts, layout.kv_block_size, settings)
    whole = min(sum(map(blocks, running)), distinct)
    spare = blocks(max(_KEPT_TOKENS, longest)) if settings.prefix_cache else 0
    demands = {}
    for pool, layer in {pool_of(layer): layer for layer in layers}.items():
        cost = sum(other.unit_bytes for other in layers if pool_of(other) == pool)
        if layer.recurrent:
            needed = 1 + settings.speculate
            wanted, given = needed * len(running), settings.state_slots
            snapshots = settings.layout.kv_blocks if settings.layout else whole + spare
            kept = wanted + (snapshots if settings.prefix_cache else 0)
        else:
            needed = held(longest, layer.window, settings.max_tokens)
            # Each request holds its window while it decodes, and they share one step of prefill.
            decoding = sum(held(n, layer.window, 1 + settings.speculate) for n in others)
            wanted = min(needed + decoding + blocks(settings.max_tokens), whole)
            cost, kept = cost * (layout.kv_block_size // layout.kernel_block_size), wanted + spare
            given = settings.layout.kv_blocks if settings.layout else None
        demands[pool] = _Demand(cost, given, needed, wanted, kept)
    return demands


class Sizing:
    """The pool sizes for requests that start as `prompts` and grow to `lengths` tokens."""

    def __init__(
        self,
        layers: Sequence[Layer],
        lengths: Sequence[int],
        prompts: Sequence[list[int]],
        settings: Settings,
    ) -> None:
        self._demands = _demands(layers, lengths, prompts, settings)
        self._block_size = base_layout(layers, settings).kv_block_size
        self._longest_index = lengths.index(max(lengths))
        self._models = settings.models

    def cost(self, sizes: Mapping[Pool, int]) -> int:
        return sum(size * self._demands[pool].unit_bytes for pool, size in sizes.items())

    def is_met(self, sizes: Mapping[Pool, int], memory: int) -> bool:
        """Whether these sizes hold the requests as well as any that `memory` allows."""
        enough = all(sizes[pool] >= demand.needed for pool, demand in self._demands.items())
        return enough and self._grant(sizes, memory, ("wanted",)) == sizes

    def grown(self, sizes: Mapping[Pool, int], memory: int) -> dict[Pool, int]:
        """Sizes of at least `sizes`, in `memory` bytes in all. Any one request fits them alone."""
        given = self._given()
        if not sizes and self.cost(given) > memory:
            pool = max(given, key=lambda pool: self.cost({pool: given[pool]}))
            raise ValueError(
                f"the cache has {given[pool]} {'state slots' if pool == STATES else 'blocks'}, "
                f"but free memory holds {given[pool] * memory // self.cost(given)}"
            )
        result = self._grant(sizes, memory, ("needed", "wanted", "kept"))
        for pool, demand in self._demands.items():
            if demand.needed > result[pool]:
                unit = "state slots" if pool == STATES else f"blocks of {self._block_size} tokens"
                source = "free memory allows" if demand.given is None else "the cache has"
                needs, has = f"{demand.needed} {unit}", f"{source} {result[pool]}"
                raise TooLongError(self._longest_index, needs, has)
        return result

    def _given(self) -> dict[Pool, int]:
        return {pool: d.given for pool, d in self._demands.items() if d.given is not None}

    def _grant(
        self, sizes: Mapping[Pool, int], memory: int, levels: Sequence[str]
    ) -> dict[Pool, int]:
        """Raise the pools to each level of demand in turn, in proportion once memory runs short."""
        given = self._given()
        own = {pool: sizes.get(pool, 0) for pool in self._demands if pool not in given}
        share = int((memory - self.cost(given)) * _MEMORY_SHARE / self._models)
        for level in levels:
            asked = {p: max(getattr(self._demands[p], level) - own[p], 0) for p in own}
            total, budget = max(self.cost(asked), 1), max(share - self.cost(own), 0)
            own = {pool: own[pool] + asked[pool] * min(budget, total) // total for pool in own}
        return given | own
