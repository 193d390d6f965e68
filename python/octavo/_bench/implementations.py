"""Stock transformers code with ``attn_implementation="octavo"``, and with ``"sdpa"``."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import AutoModel, DynamicCache, PreTrainedModel, StaticCache

import octavo
from octavo._bench.contenders import check_close
from octavo._bench.measure import keep_freed_memory

Row = dict[str, str | float]

# A model's layers are alike, so a few give its ratio in a fraction of its time.
_LAYERS = 2
_PREFILL_TOKENS = 8192  # For each implementation: a short prompt is run many times.
_DECODE_ROUNDS = 30
_PADDED_BATCH = 4


def against_sdpa(model: PreTrainedModel, text: list[int], context: int) -> Iterator[Row]:
    """At the context, and at each quarter of that down to 32 tokens."""
    keep_freed_memory()
    trunk = _trunk(model)
    for length in (context >> shift for shift in range(8, -1, -2)):
        if length >= 32:
            yield from _steps(trunk, torch.tensor([text[:length]]))


def _trunk(model: PreTrainedModel) -> Any:
    """Layers of its kinds and sizes, with random weights and no head."""
    octavo.register_transformers()
    config = copy.deepcopy(model.config.get_text_config())
    config.num_hidden_layers = _LAYERS
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = (list(dict.fromkeys(kinds)) * _LAYERS)[:_LAYERS]
    return AutoModel.from_config(config, dtype=model.dtype).eval()


@torch.inference_mode()
def _steps(trunk: Any, prompt: torch.Tensor) -> Iterator[Row]:
    length = prompt.shape[1]

    def row(step: str, rounds: int, call: Callable[[], object]) -> Row:
        """The two take turns, each going first in every other round."""
        times: dict[str, list[float]] = {"sdpa": [], "octavo": []}
        for turn in range(rounds):
            for name in sorted(times, reverse=turn % 2 == 1):
                trunk.set_attn_implementation(name)
                start = time.perf_counter()
                call()
                times[name].append(1e3 * (time.perf_counter() - start))
        sdpa, own = map(statistics.median, times.values())
        figures = {"sdpa, ms": sdpa, "octavo, ms": own, "octavo's lead": sdpa / own}
        return {"step": step, "context": length, **figures}

    def forward(ids: torch.Tensor, cache: object, mask: torch.Tensor | None = None) -> Any:
        # By position, since the cache's keyword depends on the version.
        return trunk(ids, mask, None, cache).last_hidden_state

    # Filling the caches warms both implementations up, and shows that they agree.
    dynamic = DynamicCache(config=trunk.config)
    static = StaticCache(trunk.config, max_cache_len=length + 2 * _DECODE_ROUNDS)
    trunk.set_attn_implementation("sdpa")
    expected = forward(prompt, dynamic)
    trunk.set_attn_implementation("octavo")
    check_close("octavo", f"a prompt of {length}", forward(prompt, static), expected.double())
    batch = copy.deepcopy(dynamic)
    batch.reorder_cache(torch.LongTensor([0] * _PADDED_BATCH))
    padding = torch.arange(_PADDED_BATCH)[:, None] * length // _PADDED_BATCH
    live, token = torch.arange(length + 2 * _DECODE_ROUNDS) >= padding, prompt[:, :1]

    def padded_step() -> None:
        forward(token.expand(_PADDED_BATCH, 1), batch, live[:, : batch.get_seq_length() + 1])

    rounds = min(max(_PREFILL_TOKENS // length, 1), _DECODE_ROUNDS)
    yield row("prefill", rounds, lambda: forward(prompt, DynamicCache(config=trunk.config)))
    yield row("decode, dynamic cache", _DECODE_ROUNDS, lambda: forward(token, dynamic))
    yield row("decode, static cache", _DECODE_ROUNDS, lambda: forward(token, static))
    yield row(f"decode, {_PADDED_BATCH} left-padded", _DECODE_ROUNDS, padded_step)
