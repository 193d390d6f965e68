"""The loop that joins the scheduler, the model and the sampler."""

import heapq
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import psutil
from transformers import PreTrainedModel

import octavo
from octavo.runner._model import PagedModel, block_bytes
from octavo.runner._sampling import Sampler
from octavo.runner._scheduler import Request, Scheduler
from octavo.runner._support import check_model

BLOCK_SIZE = 16
# The rest of the free memory is left for activations, and for other programs.
_MEMORY_SHARE = 0.5


@dataclass(frozen=True)
class Update:
    """What one step did for one prompt."""

    index: int
    prefilled: int  # How many tokens of the prompt are in the cache.
    tokens: tuple[int, ...]  # The new ones; none until the prefill is complete.
    finished: bool


class Runner:
    """Generates with a loaded transformers causal LM, in one flat batch per step.

    Args:
        model: It is used in place, and is unchanged whenever no step is running.
        layout: The cache. By default it holds the requests of each call, as far as half of the
            free memory allows. When it is full, requests wait or are preempted.
        max_tokens: The most tokens in a step. Longer prompts are prefilled in chunks.
        max_seqs: The most requests that run together.

    Attributes:
        stats: Counts for the latest call: ``steps``, ``preemptions`` and ``kv_blocks``.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        layout: octavo.CacheLayout | None = None,
        max_tokens: int = 512,
        max_seqs: int = 64,
    ) -> None:
        check_model(model)
        if layout is not None and not isinstance(layout, octavo.CacheLayout):
            raise TypeError(f"layout is {layout!r}, but must be an octavo.CacheLayout")
        self._model = model
        self._layout = layout
        self._max_tokens = _integer("max_tokens", max_tokens, at_least=1)
        self._max_seqs = _integer("max_seqs", max_seqs, at_least=1)
        self._block_size = layout.kv_block_size if layout else BLOCK_SIZE
        self._block_bytes = block_bytes(model, self._block_size)
        self.stats: dict[str, float] = {}

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int = 32,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_tokens: Collection[int] | None = None,
    ) -> list[list[int]]:
        """Return the new token ids for each prompt, with the stop token if one ended it.

        A temperature of 0 is greedy. ``stop_tokens`` are by default the model's end tokens.
        """
        updates = self.stream(
            prompts,
            max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            stop_tokens=stop_tokens,
        )
        outputs: list[list[int]] = [[] for _ in prompts]
        for update in updates:
            outputs[update.index] += update.tokens
        return outputs

    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int = 32,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_tokens: Collection[int] | None = None,
    ) -> Iterator[Update]:
        """Check all requests as ``generate`` does, and then yield its progress step by step."""
        max_new_tokens = _integer("max_new_tokens", max_new_tokens, at_least=0)
        sampler = Sampler(temperature, top_p, seed)
        if not isinstance(prompts, Collection):
            raise TypeError(f"prompts is a {type(prompts).__name__}, but must be a list of prompts")
        requests = [self._request(i, prompt, max_new_tokens) for i, prompt in enumerate(prompts)]
        if not requests or max_new_tokens == 0:
            return (Update(request.index, 0, (), finished=True) for request in requests)
        if stop_tokens is None:
            ends = self._model.generation_config.eos_token_id
            stop_tokens = [ends] if isinstance(ends, int) else ends or ()
        layout = self._layout_for(requests, max_new_tokens)
        return self._run(requests, layout, max_new_tokens, sampler, set(stop_tokens))

    def _request(self, index: int, prompt: Iterable[int], max_new_tokens: int) -> Request:
        name = f"prompts[{index}]"
        if isinstance(prompt, str) or not isinstance(prompt, Iterable):
            raise TypeError(f"{name} is a {type(prompt).__name__}, but must be a list of token ids")
        config = self._model.config
        tokens = [
            _integer(f"{name}[{i}]", token, at_least=0, below=config.vocab_size)
            for i, token in enumerate(prompt)
        ]
        if not tokens:
            raise ValueError(f"{name} is empty, but must have at least one token")
        if len(tokens) + max_new_tokens > config.max_position_embeddings:
            raise ValueError(
                f"{name} has {len(tokens)} tokens and max_new_tokens is {max_new_tokens}, "
                f"but the model's context holds {config.max_position_embeddings} in all"
            )
        return Request(index, tokens, len(tokens))

    def _layout_for(self, requests: list[Request], max_new_tokens: int) -> octavo.CacheLayout:
        # The last new token is never fed back, so it takes no slot.
        needs = [-(-(len(r.tokens) + max_new_tokens - 1) // self._block_size) for r in requests]
        available = psutil.virtual_memory().available // self._block_bytes
        if self._layout is None:
            wanted = sum(heapq.nlargest(self._max_seqs, needs))
            blocks, source = min(wanted, int(available * _MEMORY_SHARE)), "free memory allows"
        else:
            blocks, source = self._layout.kv_blocks, "the cache has"
            if blocks > available:
                raise ValueError(
                    f"the cache has {blocks} blocks, but free memory holds {available}"
                )
        if max(needs) > blocks:
            raise ValueError(
                f"prompts[{needs.index(max(needs))}] needs {max(needs)} blocks of "
                f"{self._block_size} tokens with its new tokens, but {source} {blocks}"
            )
        return self._layout or octavo.CacheLayout(blocks, self._block_size)

    def _run(
        self,
        requests: list[Request],
        layout: octavo.CacheLayout,
        max_new_tokens: int,
        sampler: Sampler,
        stop_tokens: set[int],
    ) -> Iterator[Update]:
        model = PagedModel(self._model, layout, self._max_tokens, self._max_seqs)
        pool = octavo.BlockPool(layout)
        scheduler = Scheduler(requests, pool, self._max_tokens, self._max_seqs)
        stats = self.stats = {"steps": 0, "preemptions": 0, "kv_blocks": layout.kv_blocks}
        while chunks := scheduler.next_step():
            rows = iter(model.forward(chunks, pool.table([c.request.index for c in chunks])))
            stats.update(steps=stats["steps"] + 1, preemptions=scheduler.preemptions)
            for chunk in chunks:
                request = chunk.request
                scheduler.commit(chunk)
                new = [sampler.pick(next(rows), request.index, chunk.end)] if chunk.is_last else []
                request.tokens += new
                generated = len(request.tokens) - request.prompt_length
                finished = generated == max_new_tokens or not stop_tokens.isdisjoint(new)
                if finished:
                    scheduler.finish(request)
                yield Update(
                    request.index, min(chunk.end, request.prompt_length), (*new,), finished
                )


def _integer(name: str, value: int, at_least: int, below: int | None = None) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be an integer") from None
    if value < at_least:
        raise ValueError(f"{name} is {value}, but must be at least {at_least}")
    if below is not None and value >= below:
        raise ValueError(f"{name} is {value}, but the vocabulary has ids 0 to {below - 1}")
    return value
