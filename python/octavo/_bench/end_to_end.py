"""A real model through the runner: throughput, speculation, and what a quantized cache costs."""

import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import PreTrainedModel

from octavo._bench.continuous import continuous_batching
from octavo._bench.implementations import Row, against_sdpa
from octavo._bench.long_context import long_context
from octavo._bench.steps import steps
from octavo._kv_dtypes import KV_FORMATS
from octavo.runner import Runner
from octavo.runner._cache import KvCache
from octavo.runner._model import PagedModel
from octavo.runner._scheduler import Chunk, Request
from octavo.runner._settings import Settings

_REQUESTS = 8
_NEW_TOKENS = 64
_DRAFTS = 4
_SCORED_TOKENS = 2048


def corpus(tokenizer: Any) -> list[int]:
    """Python's language reference: real prose and code that every installation has."""
    text = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    return list(tokenizer.encode(text, add_special_tokens=False))


def _prompts(text: list[int], lengths: list[int]) -> list[list[int]]:
    if max(lengths) > len(text):
        raise ValueError(
            f"the context is {max(lengths)}, but the text has {len(text)} tokens; set --context"
        )
    step = (len(text) - max(lengths)) // len(lengths)
    return [text[i * step : i * step + length] for i, length in enumerate(lengths)]


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def throughput(model: PreTrainedModel, text: list[int], context: int) -> Iterator[Row]:
    """Requests of one to eight eighths of the context, from their prompts to their last tokens."""
    longest = context - _NEW_TOKENS
    prompts = _prompts(text, [longest * (i + 1) // _REQUESTS for i in range(_REQUESTS)])

    def stock(batch: list[list[int]]) -> None:
        width = max(map(len, batch))
        generate: Any = model.generate
        generate(
            torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in batch]),
            attention_mask=torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in batch]),
            max_new_tokens=_NEW_TOKENS,
            min_new_tokens=_NEW_TOKENS,
            do_sample=False,
            pad_token_id=0,
        )

    def one_by_one() -> None:
        for prompt in prompts:
            stock([prompt])

    stock([text[:8]])  # This brings the weights into memory.
    own = _seconds(
        lambda: Runner(model, prefix_cache=False).generate(prompts, _NEW_TOKENS, stop_tokens=())
    )
    tokens = _REQUESTS * _NEW_TOKENS
    yield {"engine": "octavo", "tokens/s": tokens / own, "octavo's lead": 1.0}
    for name, call in (("one by one", one_by_one), ("one padded batch", lambda: stock(prompts))):
        seconds = _seconds(call)
        yield {
            "engine": f"transformers, {name}",
            "tokens/s": tokens / seconds,
            "octavo's lead": seconds / own,
        }


def speculation(model: PreTrainedModel, text: list[int], context: int) -> Iterator[Row]:
    """Each request's time per output token once all prefills are done, with prompt lookup."""
    for batch in (1, _REQUESTS):
        for length in (context // 16, context // 4, context - _NEW_TOKENS):
            prompts = _prompts(text, [length] * batch)
            row: Row = {"batch": batch, "context": length}
            for label, drafts in (("ms/token", 0), (f"with {_DRAFTS} drafts", _DRAFTS)):
                # One step holds all prefills, so that the requests decode together.
                runner = Runner(
                    model,
                    prefix_cache=False,
                    speculate=drafts,
                    max_tokens=batch * (length + drafts),
                )
                updates = runner.stream(prompts, _NEW_TOKENS, stop_tokens=())
                prefills = [next(updates) for _ in prompts]
                if len({update.index for update in prefills if update.tokens}) < batch:
                    raise ValueError(f"{batch} prompts of {length} do not fit; set --context")
                first = sum(len(update.tokens) for update in prefills)
                start = time.perf_counter()
                waited = sum(time.perf_counter() - start for update in updates if update.finished)
                row[label] = 1e3 * waited / (batch * _NEW_TOKENS - first)
            yield row | {"accepted": runner.stats["acceptance_rate"]}


@torch.inference_mode()
def quality(model: PreTrainedModel, text: list[int], context: int) -> Iterator[Row]:
    """Perplexity on the text, and how often the likeliest next token is eager attention's."""
    tokens = text[: min(context, _SCORED_TOKENS)]
    before = model.config._attn_implementation
    model.set_attn_implementation("eager")
    eager = model(torch.tensor([tokens[:-1]]), use_cache=False).logits[0]
    model.set_attn_implementation(before)

    def row(name: str, logits: torch.Tensor) -> Row:
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:]))
        agreement = (logits.argmax(-1) == eager.argmax(-1)).float().mean()
        return {
            "attention": name,
            "perplexity": float(loss.exp()),
            "greedy agreement": float(agreement),
        }

    yield row("eager, float32", eager)
    for kv_dtype in ("float32", "bfloat16", *KV_FORMATS):
        settings = Settings(None, kv_dtype, max_tokens=len(tokens), max_seqs=1, speculate=0)
        try:
            cache = KvCache(model, [len(tokens)], settings)
        except ValueError:
            if kv_dtype in KV_FORMATS:  # Not every cache or head size has every format.
                continue
            raise
        cache.admit(0, tokens)
        # Given as drafts, all tokens get their logits.
        chunk = Chunk(Request(0, tokens[:1], 1, len(tokens)), 0, tokens[:1], drafts=tokens[1:-1])
        yield row(f"octavo, kv_dtype {kv_dtype}", PagedModel(model, cache).forward([chunk]))


PARTS = {
    "paged": continuous_batching,
    "quality": quality,
    "sdpa": against_sdpa,
    "speculation": speculation,
    "steps": steps,
    "throughput": throughput,
    "needles": long_context,
}
