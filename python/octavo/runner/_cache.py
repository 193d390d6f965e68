"""A model's KV cache. Layers with the same window share a pool, a table and a plan."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch
from transformers import PreTrainedModel

import octavo
from octavo.runner._support import layer_windows

BLOCK_SIZE = 16
KV_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp8": torch.float8_e4m3fn,
}
# The rest of the free memory is left for activations, and for other programs.
_MEMORY_SHARE = 0.5


@dataclass(frozen=True)
class Settings:
    """What the runner's arguments say about any model's cache."""

    layout: octavo.CacheLayout | None
    kv_dtype: str | None
    max_tokens: int
    max_seqs: int
    speculate: int
    models: int = 1  # That share the memory.

    @property
    def block_size(self) -> int:
        return self.layout.kv_block_size if self.layout else BLOCK_SIZE

    def stored_dtype(self, model: PreTrainedModel) -> torch.dtype:
        return KV_DTYPES[self.kv_dtype] if self.kv_dtype else model.dtype

    def spec(self, model: PreTrainedModel, window: int | None) -> octavo.AttentionSpec:
        config = model.config.get_text_config()
        heads = config.num_attention_heads
        fp8 = self.kv_dtype == "fp8"
        return octavo.AttentionSpec(
            q_heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
            block_size=self.block_size,
            dtype=model.dtype if fp8 else self.stored_dtype(model),
            kv_format="fp8_e4m3" if fp8 else None,
            window=window,
            softcap=config.attn_logit_softcapping if config.model_type == "gemma2" else None,
        )


@dataclass(frozen=True)
class Layer:
    """What one attention layer needs in a step."""

    binding: octavo.Binding
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    window: int | None
    spec: octavo.AttentionSpec


class _Group:
    def __init__(
        self, spec: octavo.AttentionSpec, blocks: int, longest: int, settings: Settings
    ) -> None:
        self.layout = octavo.CacheLayout(blocks, spec.block_size)
        self.pool = octavo.BlockPool(self.layout)
        self.plan = octavo.Plan(
            spec,
            num_blocks=self.layout.live_blocks,
            max_tokens=settings.max_tokens,
            max_seqs=settings.max_seqs,
            max_kv_len=longest,
        )
        self.scratch = torch.empty(self.plan.scratch_bytes, dtype=torch.uint8)

    def new_pages(self, dtype: torch.dtype) -> torch.Tensor:
        """Head-major, the faster kind. They need no clearing: unused slots are never read."""
        spec = self.plan.spec
        shape = (self.layout.kernel_blocks, spec.kv_heads, spec.block_size, spec.head_dim)
        return torch.empty(shape, dtype=dtype).transpose(1, 2)


class KvCache:
    """Room for requests that will grow to `lengths` tokens; any one of them fits alone."""

    def __init__(self, model: PreTrainedModel, lengths: Sequence[int], settings: Settings) -> None:
        self._windows = layer_windows(model.config.get_text_config())
        self._max_tokens = settings.max_tokens
        dtype = settings.stored_dtype(model)
        spec = settings.spec(model, None)
        page_bytes = 2 * spec.block_size * spec.kv_heads * spec.head_dim * dtype.itemsize
        self.blocks = _size_pools(self._windows, lengths, page_bytes, settings)
        self._groups = {
            window: _Group(settings.spec(model, window), count, max(lengths), settings)
            for window, count in self.blocks.items()
        }
        groups = [self._groups[window] for window in self._windows]
        self._pages = [(group.new_pages(dtype), group.new_pages(dtype)) for group in groups]

    def admit(self, request: int, tokens: list[int]) -> bool:
        """Take a request only with room for its whole prefill: half of one could be work wasted."""
        for group in self._groups.values():
            group.pool.admit(request, tokens)
        for window, group in self._groups.items():
            held = (
                len(tokens) if window is None else min(len(tokens), window - 1 + self._max_tokens)
            )
            if not group.pool.reserve(request, held):
                self.free(request)
                return False
        return True

    def reserve(self, request: int, count: int) -> bool:
        return all(group.pool.reserve(request, count) for group in self._groups.values())

    def commit(self, request: int, tokens: list[int], end: int) -> None:
        """Keep `tokens`, which end at position `end`, and give back what the windows have left."""
        for window, group in self._groups.items():
            group.pool.commit(request, tokens)
            if window is not None:
                group.pool.release_before(request, max(end - window + 1, 0))

    def free(self, request: int) -> None:
        for group in self._groups.values():
            group.pool.free(request)

    def bind(self, requests: list[int], query_lens: list[int], kv_lens: list[int]) -> list[Layer]:
        bindings = {
            window: group.plan.bind(
                group.scratch, octavo.Batch(query_lens, kv_lens, group.pool.table(requests))
            )
            for window, group in self._groups.items()
        }
        return [
            Layer(bindings[window], k, v, window, self._groups[window].plan.spec)
            for window, (k, v) in zip(self._windows, self._pages, strict=True)
        ]


def _size_pools(
    windows: list[int | None], lengths: Sequence[int], page_bytes: int, settings: Settings
) -> dict[int | None, int]:
    """The blocks of each window's pool: what the requests can use, as far as memory allows."""

    def blocks(tokens: int) -> int:
        return -(-tokens // settings.block_size)

    def held(length: int, window: int | None, step: int) -> int:
        whole = blocks(length)
        return whole if window is None else min(whole, blocks(window - 1 + step) + 1)

    def pages(sizes: dict[int | None, int]) -> int:
        return sum(sizes[window] for window in windows)

    longest = heapq.nlargest(settings.max_seqs, lengths)
    needed = {window: held(longest[0], window, settings.max_tokens) for window in windows}
    available = psutil.virtual_memory().available // page_bytes
    if settings.layout is not None:
        sizes, source = dict.fromkeys(windows, settings.layout.kv_blocks), "the cache has"
        if pages(sizes) > available:
            raise ValueError(
                f"the cache has {settings.layout.kv_blocks} blocks, "
                f"but free memory holds {available // len(windows)}"
            )
    else:
        # Each request holds its window while it decodes, and they share one step of prefill.
        decoding = {w: sum(held(n, w, 1 + settings.speculate) for n in longest[1:]) for w in needed}
        wanted = {
            w: min(needed[w] + decoding[w] + blocks(settings.max_tokens), sum(map(blocks, longest)))
            for w in needed
        }
        budget = int(available * _MEMORY_SHARE / settings.models)
        floor = needed if pages(needed) <= budget else dict.fromkeys(needed, 0)
        extra, asked = budget - pages(floor), max(pages(wanted) - pages(floor), 1)
        sizes = {
            w: min(floor[w] + (wanted[w] - floor[w]) * extra // asked, wanted[w]) for w in wanted
        }
        source = "free memory allows"
    for window, count in needed.items():
        if count > sizes[window]:
            raise ValueError(
                f"prompts[{lengths.index(longest[0])}] needs {count} blocks of "
                f"{settings.block_size} tokens with its new tokens, but {source} {sizes[window]}"
            )
    return sizes
