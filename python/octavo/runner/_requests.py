"""Checks a call's token ids against the models as they are now."""

from collections.abc import Collection, Iterable, Sequence, Sized
from itertools import islice

import numpy as np
import torch
from transformers import PreTrainedModel

from octavo._core import MAX_TOKENS
from octavo.runner._rope import context_length
from octavo.runner._scheduler import Request
from octavo.runner._settings import integer


def make_requests(
    prompts: Iterable[Iterable[int]], max_new_tokens: list[int], models: Sequence[PreTrainedModel]
) -> list[Request]:
    """`models` has the model, and then the draft model if there is one."""
    contexts = [context_length(model.config) for model in models]
    context = min(contexts)
    requests = []
    for index, (prompt, new) in enumerate(zip(prompts, max_new_tokens, strict=True)):
        name = f"prompts[{index}]"
        tokens = _token_ids(name, prompt, context, models[0])
        if len(tokens) + new > context:
            limiter = "model" if context == contexts[0] else "draft model"
            raise ValueError(
                f"{name} has {_length(prompt, tokens)} tokens and max_new_tokens is {new}, "
                f"but the {limiter}'s context holds {context} in all"
            )
        requests.append(Request(index, tokens, len(tokens), len(tokens) + new))
    return requests


def read_sequences(sequences: Iterable[Iterable[int]], model: PreTrainedModel) -> list[list[int]]:
    context, result = context_length(model.config), []
    for index, sequence in enumerate(sequences):
        name = f"sequences[{index}]"
        result.append(tokens := _token_ids(name, sequence, context, model))
        if len(tokens) > context:
            raise ValueError(
                f"{name} has {_length(sequence, tokens)} tokens, "
                f"but the model's context holds {context}"
            )
    return result


def count_lists(name: str, lists: object) -> int:
    if not isinstance(lists, Collection):
        raise TypeError(f"{name} is a {type(lists).__name__}, but must be a list of {name}")
    return integer(f"the number of {name}", len(lists), at_least=0, at_most=MAX_TOKENS)


def _token_ids(name: str, given: Iterable[int], context: int, model: PreTrainedModel) -> list[int]:
    """It reads at most one token more than the context holds."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"{name} is a {type(given).__name__}, but must be a list of token ids")
    tokens, last_id = list(islice(given, context + 1)), _vocabulary(model) - 1
    if not tokens:
        raise ValueError(f"{name} is empty, but must have at least one token")
    if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) <= last_id:
        return tokens
    return [
        integer(f"{name}[{i}]", token, 0, last_id, "the vocabulary has ids 0 to")
        for i, token in enumerate(tokens)
    ]


def _length(given: Iterable[int], read: list[int]) -> str:
    return str(len(given)) if isinstance(given, Sized) else f"at least {len(read)}"


def _vocabulary(model: PreTrainedModel) -> int:
    return int(model.config.get_text_config().vocab_size)


def stop_set(stop_tokens: Collection[int] | None, model: PreTrainedModel) -> set[int]:
    """The ids that end a request: `stop_tokens`, or by default the model's end tokens."""
    name = "a stop token"
    if stop_tokens is None:
        name, ends = "the model's eos_token_id", model.generation_config.eos_token_id
        if isinstance(ends, torch.Tensor | np.ndarray):
            ends = ends.flatten().tolist()
        stop_tokens = () if ends is None else ends if isinstance(ends, Collection) else [ends]
    if not isinstance(stop_tokens, Iterable) or getattr(stop_tokens, "ndim", 1) == 0:
        raise TypeError(f"stop_tokens is {stop_tokens!r}, but must be a list of token ids")
    vocabulary = _vocabulary(model)
    if len(listed := list(islice(stop_tokens, vocabulary + 1))) > vocabulary:
        raise ValueError(f"stop_tokens is longer than the vocabulary of {vocabulary}")
    return {integer(name, token, at_least=0) for token in listed}
