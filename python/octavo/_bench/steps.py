"""A model's steps in bfloat16, as a caller of `Runner.stream` waits for them."""

import copy
import statistics
import time
from collections.abc import Iterator

import numpy as np
from transformers import PreTrainedModel

from octavo import _core
from octavo._bench.implementations import Row
from octavo.runner import Runner

_SHORT, _LONG, _SAMPLES, _STEPS = 64, 4096, 8, 32
_PIECE_BYTES = 4096


def _waits(runner: Runner, prompt: list[int], samples: int) -> Iterator[float]:
    """The seconds until every sample has its first token, and then until each further one."""
    start, counts = time.perf_counter(), [0] * samples
    for update in runner.stream([prompt] * samples, 1 + _STEPS, stop_tokens=()):
        before = min(counts)
        counts[update.index] += len(update.tokens)
        if min(counts) > before:
            yield time.perf_counter() - start
            start = time.perf_counter()


def _reading(probe: _core._MemoryProbe, streams: int) -> float:
    start = time.perf_counter()
    probe.read(streams, lines_ahead=32 // streams)
    return time.perf_counter() - start


def steps(model: PreTrainedModel, text: list[int], context: int) -> Iterator[Row]:
    """Decode's times are medians. Its steps take turns with a bare read of the weights' size."""
    model = copy.deepcopy(model).bfloat16()
    memory = np.ones(sum(weight.nbytes for weight in model.parameters()), np.uint8)
    pieces = range(len(memory) // _PIECE_BYTES)
    probe = _core._MemoryProbe(memory, len(memory), _PIECE_BYTES, [list(pieces)])
    runner = Runner(model)
    long = min(_LONG, context - 1 - _STEPS, len(text))
    for length, samples in ((min(_SHORT, long), 1), (long, 1), (long, _SAMPLES)):
        if samples == 1:  # The samples find their prompt in the cache.
            runner.clear_cache()
        waits = _waits(runner, text[:length], samples)
        prefill = next(waits)
        turns = [(wait, _reading(probe, 4), _reading(probe, 8)) for wait in waits]
        decode, *readings = map(statistics.median, zip(*turns, strict=True))
        timed = [("prefill", length, prefill)] if samples == 1 else []
        for step, tokens, seconds in (*timed, (f"decode b{samples}", samples, decode)):
            yield {
                "step": step,
                "context": length,
                "ms": 1e3 * seconds,
                "tokens/s": tokens / seconds,
                "readings of the weights": seconds / min(readings),
            }
