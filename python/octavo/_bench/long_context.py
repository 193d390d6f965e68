"""A model at its full context, over each format of the cache: what it recalls, and how fast."""

import copy
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any

from transformers import AutoTokenizer, PreTrainedModel

from octavo._bench.implementations import Row
from octavo._kv_dtypes import KV_FORMATS
from octavo.runner import Runner

_OWNERS = ("Alder", "Birch", "Cedar", "Elm", "Hazel", "Maple", "Rowan", "Willow")
_TOKENS_PER_NEEDLE = 1024
_ANSWER_TOKENS = 8
_STEPS = 32


def _haystack(
    tokenizer: Any, text: list[int], context: int
) -> tuple[list[int], list[list[int]], list[str]]:
    """The text with needles at even depths, each needle's question, and its answer."""

    def encode(words: str) -> list[int]:
        return list(tokenizer.encode(words, add_special_tokens=False))

    owners = _OWNERS[: max(context // _TOKENS_PER_NEEDLE, 1)]
    answers = [str(n) for n in random.Random(0).sample(range(10_000, 100_000), len(owners))]
    openings = [f"\nThe secret number of {owner} is" for owner in owners]
    needles = [encode(f"{a} {b}.\n") for a, b in zip(openings, answers, strict=True)]
    questions = [encode(opening) for opening in openings]
    room = context - sum(map(len, needles)) - max(map(len, questions)) - 1 - _STEPS
    if room > len(text):
        raise ValueError(
            f"the context is {context}, but the text has {len(text)} tokens; set --context"
        )
    hay = text[: max(room, 0)]
    for i in reversed(range(len(needles))):
        depth = room * (2 * i + 1) // (2 * len(needles))
        hay[depth:depth] = needles[i]
    return hay, questions, answers


def _decode_seconds(runners: list[Runner], prompt: list[int]) -> list[float]:
    """The median time of a step of each. They take turns."""
    streams = [runner.stream([prompt], 1 + _STEPS, stop_tokens=()) for runner in runners]
    waits: list[list[float]] = [[] for _ in runners]
    for _ in range(1 + _STEPS):
        for stream, own in zip(streams, waits, strict=True):
            start = time.perf_counter()
            next(stream)
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in waits]


def long_context(model: PreTrainedModel, text: list[int], context: int) -> Iterator[Row]:
    """In bfloat16. The prefix cache lets all questions share one prefill."""
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    hay, questions, answers = _haystack(tokenizer, text, context)
    model = copy.deepcopy(model).bfloat16()
    runners, found = {}, {}
    for kv_dtype in ("bfloat16", *KV_FORMATS):
        runner = Runner(model, kv_dtype=kv_dtype)
        try:
            runner.generate([hay], 1)
        except ValueError:
            if kv_dtype in KV_FORMATS:  # Not every cache or head size has every format.
                continue
            raise
        replies = runner.generate([hay + question for question in questions], _ANSWER_TOKENS)
        runners[kv_dtype] = runner
        found[kv_dtype] = sum(map(str.__contains__, tokenizer.batch_decode(replies), answers))
    for kv_dtype, seconds in zip(runners, _decode_seconds([*runners.values()], hay), strict=True):
        yield {
            "kv_dtype": kv_dtype,
            "context": len(hay),
            "needles found": f"{found[kv_dtype]} of {len(answers)}",
            "tokens/s": 1 / seconds,
        }
