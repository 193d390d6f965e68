"""The loop that joins the scheduler, the model and the sampler."""

import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

import octavo
from octavo.runner._cache import KV_DTYPES, KvCache, Settings
from octavo.runner._drafts import Drafter, DraftModel, PromptLookup
from octavo.runner._model import PagedModel
from octavo.runner._sampling import Sampler
from octavo.runner._scheduler import Chunk, Request, Scheduler
from octavo.runner._support import check_model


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
            Layers with a sliding window have a pool of their own, and give pages back as they go.
        kv_dtype: Of the cache, if not the model's: "fp8", "bfloat16", "float16" or "float32".
        speculate: How many tokens to draft for each step to verify. The result stays the same.
        draft_model: A smaller model with the same vocabulary to draft them. By default they are
            looked up in the request's own text.
        max_tokens: The most tokens in a step. Longer prompts are prefilled in chunks.
        max_seqs: The most requests that run together.

    Attributes:
        stats: Counts for the latest call: ``steps``, ``preemptions``, ``kv_blocks`` (of the largest
            pool), ``drafted``, ``accepted`` and ``acceptance_rate``.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        layout: octavo.CacheLayout | None = None,
        kv_dtype: str | None = None,
        speculate: int = 0,
        draft_model: PreTrainedModel | None = None,
        max_tokens: int = 512,
        max_seqs: int = 64,
    ) -> None:
        check_model(model)
        if layout is not None and not isinstance(layout, octavo.CacheLayout):
            raise TypeError(f"layout is {layout!r}, but must be an octavo.CacheLayout")
        if kv_dtype is not None and kv_dtype not in KV_DTYPES:
            raise ValueError(f"kv_dtype is {kv_dtype!r}, but must be one of {', '.join(KV_DTYPES)}")
        self._settings = Settings(
            layout=layout,
            kv_dtype=kv_dtype,
            max_tokens=_integer("max_tokens", max_tokens, at_least=1),
            max_seqs=_integer("max_seqs", max_seqs, at_least=1),
            speculate=_integer("speculate", speculate, at_least=0),
            models=1 if draft_model is None else 2,
        )
        self._settings.spec(model, None)  # It refuses head sizes that Octavo lacks.
        self._model, self._draft_model = model, draft_model
        config = model.config.get_text_config()
        self._vocabulary: int = config.vocab_size
        self._context: int = config.max_position_embeddings
        self._limiter = "model"
        if draft_model is not None:
            check_model(draft_model, "draft_model")
            config = draft_model.config.get_text_config()
            self._settings.spec(draft_model, None)
            if config.max_position_embeddings < self._context:
                self._context, self._limiter = config.max_position_embeddings, "draft model"
            if speculate == 0:
                raise ValueError("speculate is 0, but must be at least 1 with a draft_model")
            if config.vocab_size != self._vocabulary:
                raise ValueError(
                    f"draft_model has a vocabulary of {config.vocab_size}, "
                    f"but must have the model's {self._vocabulary}"
                )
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
        self.stats = {}
        if not requests or max_new_tokens == 0:
            return (Update(request.index, 0, (), finished=True) for request in requests)
        if stop_tokens is None:
            ends = self._model.generation_config.eos_token_id
            stop_tokens = [ends] if isinstance(ends, int) else ends or ()
        if not isinstance(stop_tokens, Iterable):
            raise TypeError(f"stop_tokens is {stop_tokens!r}, but must be a list of token ids")
        stops = {_integer("a stop token", token, at_least=0) for token in stop_tokens}
        # The last new token is never fed back, so it takes no slot.
        lengths = [request.limit - 1 for request in requests]
        model = PagedModel(self._model, KvCache(self._model, lengths, self._settings))
        return self._run(requests, model, self._drafter(lengths), sampler, stops)

    def _drafter(self, lengths: list[int]) -> Drafter:
        if self._draft_model is None:
            return PromptLookup()
        # Its steps are the model's, and the tokens that each request has accepted since.
        settings = self._settings
        catching_up = settings.speculate * min(settings.max_seqs, len(lengths))
        settings = replace(settings, max_tokens=settings.max_tokens + catching_up)
        return DraftModel(
            PagedModel(self._draft_model, KvCache(self._draft_model, lengths, settings))
        )

    def _request(self, index: int, prompt: Iterable[int], max_new_tokens: int) -> Request:
        name = f"prompts[{index}]"
        if isinstance(prompt, str) or not isinstance(prompt, Iterable):
            raise TypeError(f"{name} is a {type(prompt).__name__}, but must be a list of token ids")
        tokens = [
            _integer(f"{name}[{i}]", token, at_least=0, below=self._vocabulary)
            for i, token in enumerate(prompt)
        ]
        if not tokens:
            raise ValueError(f"{name} is empty, but must have at least one token")
        if len(tokens) + max_new_tokens > self._context:
            raise ValueError(
                f"{name} has {len(tokens)} tokens and max_new_tokens is {max_new_tokens}, "
                f"but the {self._limiter}'s context holds {self._context} in all"
            )
        return Request(index, tokens, len(tokens), len(tokens) + max_new_tokens)

    def _run(
        self,
        requests: list[Request],
        model: PagedModel,
        drafter: Drafter,
        sampler: Sampler,
        stops: set[int],
    ) -> Iterator[Update]:
        scheduler = Scheduler(requests, model.cache, self._settings)
        stats = self.stats = dict.fromkeys(("steps", "drafted", "accepted", "acceptance_rate"), 0)
        stats["kv_blocks"] = max(model.cache.blocks.values())
        while chunks := scheduler.next_step():
            drafter.propose(chunks, scheduler.running)
            stats.update(steps=stats["steps"] + 1, preemptions=scheduler.preemptions)
            for chunk, logits in zip(chunks, model.forward(chunks), strict=True):
                request = chunk.request
                new = _verify(chunk, logits, sampler, stops)
                accepted = sum(map(operator.eq, new, chunk.drafts))
                stats["drafted"] += len(chunk.drafts)
                stats["accepted"] += accepted
                stats["acceptance_rate"] = stats["accepted"] / max(stats["drafted"], 1)
                request.tokens += new
                finished = len(request.tokens) == request.limit or not stops.isdisjoint(new)
                if finished:
                    scheduler.finish(request)
                else:
                    scheduler.commit(request, chunk.end + accepted)
                yield Update(
                    request.index, min(chunk.end, request.prompt_length), (*new,), finished
                )


def _verify(chunk: Chunk, logits: torch.Tensor, sampler: Sampler, stops: set[int]) -> list[int]:
    """Pick tokens as plain decoding would, for as long as the drafts foresaw them."""
    new: list[int] = []
    for row, draft in zip(logits, [*chunk.drafts, None], strict=False):
        new.append(sampler.pick(row, chunk.request.index, chunk.end + len(new)))
        if new[-1] != draft or new[-1] in stops:
            break
    return new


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
