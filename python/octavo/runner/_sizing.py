"""How many blocks and state slots a model's cache gets."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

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
    """The sizes of a block. A hybrid's holds as much as a state, which is saved at its end."""
    if settings.layout is not None:
        return settings.layout
    size, kinds = settings.kernel_block_size, set(layers)
    if state_bytes := sum(layer.unit_bytes for layer in kinds if layer.recurrent):
        page_bytes = sum(layer.unit_bytes for layer in kinds if not layer.recurrent)
        return octavo.CacheLayout.for_state(1, state_bytes, page_bytes // size, size)
    return octavo.CacheLayout(1, size)


@dataclass(frozen=True)
class _Demand:
    unit_bytes: int
    given: int | None  # By the caller.
    needed: int  # By the longest request, alone.
    wanted: int  # By all that run together.
    kept: int  # With room for the prefix cache.


def _demands(
    layers: Sequence[Layer], lengths: Sequence[int], settings: Settings
) -> dict[Pool, _Demand]:
    layout = base_layout(layers, settings)
    longest, *others = running = heapq.nlargest(settings.max_seqs, lengths)

    def blocks(tokens: int) -> int:
        return -(-tokens // layout.kv_block_size)

    def held(length: int, window: int | None, step: int) -> int:
        whole = blocks(length)
        return whole if window is None else min(whole, blocks(window - 1 + step) + 1)

    whole = sum(map(blocks, running))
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


def size_pools(
    layers: Sequence[Layer], lengths: Sequence[int], settings: Settings, memory: int, *, keep: bool
) -> dict[Pool, int]:
    """What requests of these lengths can use, as far as memory allows; any one fits alone."""
    demands = _demands(layers, lengths, settings)
    sizes = {pool: demand.given or 0 for pool, demand in demands.items()}

    def cost(counts: dict[Pool, int]) -> int:
        return sum(count * demands[pool].unit_bytes for pool, count in counts.items())

    if cost(sizes) > memory:
        pool = max(sizes, key=lambda pool: sizes[pool] * demands[pool].unit_bytes)
        raise ValueError(
            f"the cache has {sizes[pool]} {'state slots' if pool == STATES else 'blocks'}, "
            f"but free memory holds {sizes[pool] * memory // cost(sizes)}"
        )
    budget = int((memory - cost(sizes)) * _MEMORY_SHARE / settings.models)
    for level in ("needed", "wanted", "kept") if keep else ("needed", "wanted"):
        asked = {p: getattr(d, level) - sizes[p] for p, d in demands.items() if d.given is None}
        total = max(cost(asked), 1)
        granted = {pool: count * min(budget, total) // total for pool, count in asked.items()}
        sizes |= {pool: sizes[pool] + count for pool, count in granted.items()}
        budget -= cost(granted)

    for pool, demand in demands.items():
        if demand.needed > sizes[pool]:
            what = f"blocks of {base_layout(layers, settings).kv_block_size} tokens"
            what = "state slots" if pool == STATES else f"{what} with its new tokens"
            source = "free memory allows" if demand.given is None else "the cache has"
            raise ValueError(
                f"prompts[{lengths.index(max(lengths))}] needs {demand.needed} {what}, "
                f"but {source} {sizes[pool]}"
            )
    return sizes
