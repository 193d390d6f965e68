"""The runner's public face: it checks the arguments, and hands each call to the loop."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from functools import partial

from transformers import PreTrainedModel

import octavo
from octavo._core import MAX_SEQS, MAX_STATE_SLOTS, MAX_TOKENS
from octavo._kv_dtypes import KV_DTYPES
from octavo.runner._loop import STATS, Call
from octavo.runner._requests import count_lists, make_requests, read_tokens, stop_set
from octavo.runner._resident import Resident
from octavo.runner._sampling import Sampler
from octavo.runner._scoring import score
from octavo.runner._settings import (
    PerPrompt,
    Settings,
    flag,
    integer,
    per_prompt,
    step_sizes,
)
from octavo.runner._sizing import TooLongError
from octavo.runner._stream import Stream
from octavo.runner._support import check_draft_vocabulary, check_model


class Runner:
    """Generates with a loaded transformers causal LM, in one flat batch per step.

    Args:
        model: Its weights are used in place, and nothing in it is changed. The cache and the
            steps are where they are: on the CPU, or on one GPU.
        prefix_cache: Whether to keep full blocks for requests that start with the same tokens,
            those of later calls too.
        speculate: How many tokens to draft for each step to verify. The result stays the same.
        buckets: The token counts that a step is padded to. A longer step is chunked.
        compile: Whether to compile the model between Octavo's layers, here and now, for every
            bucket. The buckets are then by default the powers of two.
        layout: The cache. By default it holds a call's requests, as far as half of the free memory
            allows. When it is full, requests wait or are preempted.
            Layers with a sliding window have a pool of their own, and give pages back as they go.
        state_slots: How many recurrent states a hybrid model keeps. A running request holds
            ``1 + speculate``, and the prefix cache uses the rest.
        kv_dtype: Of the cache, if not the model's: "float32", "bfloat16", "float16", "fp8", or the
            name of another ``kv_format``.
        draft_model: A smaller model with the same tokenizer, to draft tokens. By default drafts
            are looked up in the request's own text.
        max_tokens: The most tokens in a step; by default the largest bucket, or 512. Longer
            prompts are prefilled in chunks.
        max_seqs: The most requests that run together.
        graphs: Whether, on a GPU, steps of up to 512 tokens replay a CUDA graph of their bucket.

    Attributes:
        stats: Counts for the latest call: ``steps``, ``preemptions``, ``kv_blocks`` (of the largest
            pool), ``state_slots``, ``cached_tokens`` (of the prompts, from the prefix cache or an
            equal prompt), ``padded_tokens``, ``replayed_steps`` (from a CUDA graph), ``drafted``,
            ``accepted`` and ``acceptance_rate``.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        prefix_cache: bool = True,
        speculate: int = 0,
        buckets: Iterable[int] | None = None,
        compile: bool = False,
        layout: octavo.CacheLayout | None = None,
        *,
        state_slots: int | None = None,
        kv_dtype: str | None = None,
        draft_model: PreTrainedModel | None = None,
        max_tokens: int | None = None,
        max_seqs: int = 64,
        graphs: bool = True,
    ) -> None:
        check_model(model)
        if layout is not None and not isinstance(layout, octavo.CacheLayout):
            raise TypeError(f"layout is {layout!r}, but must be an octavo.CacheLayout")
        if kv_dtype is not None and kv_dtype not in KV_DTYPES:
            raise ValueError(f"kv_dtype is {kv_dtype!r}, but must be one of {', '.join(KV_DTYPES)}")
        speculate = integer("speculate", speculate, at_least=0, at_most=MAX_TOKENS - 1)
        if state_slots is not None:
            state_slots = integer("state_slots", state_slots, 1 + speculate, MAX_STATE_SLOTS)
        buckets, max_tokens = step_sizes(buckets, max_tokens, flag("compile", compile))
        settings = Settings(
            layout=layout,
            kv_dtype=kv_dtype,
            max_tokens=max_tokens,
            max_seqs=integer("max_seqs", max_seqs, at_least=1, at_most=MAX_SEQS),
            speculate=min(speculate, max_tokens - 1),
            prefix_cache=flag("prefix_cache", prefix_cache),
            state_slots=state_slots,
            buckets=buckets,
            compile=compile,
            models=1 if draft_model is None else 2,
            device=model.device,
            graphs=flag("graphs", graphs),
        )
        if draft_model is not None:
            check_model(draft_model, "draft_model")
            if speculate == 0:
                raise ValueError("speculate is 0, but must be at least 1 with a draft_model")
            check_draft_vocabulary(model, draft_model)
        self._settings = settings
        self._residents = [
            Resident(each, settings, role)
            for role, each in {"model": model, "draft_model": draft_model}.items()
            if each is not None
        ]
        self.stats: dict[str, float] = dict.fromkeys(STATS, 0)

    def clear_cache(self) -> None:
        """Forget every cached prefix, and free the memory.

        A call forgets them itself if a model's weights, modules, hooks or settings have changed.
        Call this after a change that lies outside the model, such as to a variable that a hook
        reads.
        """
        for resident in self._residents:
            resident.clear_cache()

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int | Sequence[int] = 32,
        *,
        temperature: float | Sequence[float] = 0.0,
        top_p: float | Sequence[float] = 1.0,
        seed: int | Sequence[int | None] | None = None,
        stop_tokens: Collection[int] | None = None,
    ) -> list[list[int]]:
        """Return the new token ids for each prompt, with the stop token if one ended it.

        A temperature of 0 is greedy. ``stop_tokens`` are by default the model's end tokens.
        ``max_new_tokens``, ``temperature``, ``top_p`` and ``seed`` each take one value, or a list
        with one for each prompt. A prompt with its own seed draws the same tokens wherever it
        stands in the list. Equal prompts are prefilled once.
        """
        updates = self._start(
            prompts, max_new_tokens, temperature, top_p, seed, stop_tokens, False, watched=False
        )
        outputs: list[list[int]] = [[] for _ in prompts]
        with closing(updates):
            for update in updates:
                outputs[update.index] += update.tokens
        return outputs

    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int | Sequence[int] = 32,
        *,
        temperature: float | Sequence[float] = 0.0,
        top_p: float | Sequence[float] = 1.0,
        seed: int | Sequence[int | None] | None = None,
        stop_tokens: Collection[int] | None = None,
        logprobs: bool = False,
    ) -> Stream:
        """Check all requests as ``generate`` does, and then yield its progress step by step.

        The iterator's ``cancel(index)`` ends one prompt, and its ``close()`` ends them all.
        With ``logprobs``, each update has its tokens' log-probs, before temperature and ``top_p``.
        """
        return self._start(
            prompts, max_new_tokens, temperature, top_p, seed, stop_tokens, logprobs, watched=True
        )

    def score(self, sequences: Sequence[Sequence[int]]) -> list[list[float]]:
        """Return, for each sequence, the log-probs of its tokens after the first.

        On the CPU, they are exactly those that ``stream`` reports for the same tokens.
        """
        count_lists("sequences", sequences)
        checked = read_tokens("sequences", sequences, [self._residents[0].model])
        self.stats = dict.fromkeys(STATS, 0)
        try:
            return score(checked, self._residents[0], self.stats)
        except TooLongError as error:
            raise ValueError("sequences[{}] needs {}, but {}".format(*error.args)) from None

    def _start(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: PerPrompt[int],
        temperature: PerPrompt[float],
        top_p: PerPrompt[float],
        seed: PerPrompt[int | None],
        stop_tokens: Collection[int] | None,
        logprobs: bool,
        watched: bool,
    ) -> Stream:
        count = count_lists("prompts", prompts)
        limits = per_prompt("max_new_tokens", max_new_tokens, count, partial(integer, at_least=0))
        sampler = Sampler(count, temperature, top_p, seed, self._settings.on_gpu)
        models = [resident.model for resident in self._residents]
        requests = make_requests(prompts, limits, models)
        stops = stop_set(stop_tokens, models[0])
        self.stats = dict.fromkeys(STATS, 0)
        call = Call(requests, sampler, stops, flag("logprobs", logprobs), self.stats, watched)
        return Stream(call.run(self._residents), count, call.cancelled)
