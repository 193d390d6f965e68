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
    lists = read_tokens("prompts", prompts, models, max_new_tokens)
    return [Request(i, x, len(x), len(x) + max_new_tokens[i]) for i, x in enumerate(lists)]


def read_tokens(
    argument: str,
    lists: Iterable[Iterable[int]],
    models: Sequence[PreTrainedModel],
    max_new_tokens: Sequence[int] = (),
) -> list[list[int]]:
    """Of each list, it reads at most one token more than the context holds."""
    contexts = [context_length(model.config) for model in models]
    context, last_id, result = min(contexts), _vocabulary(models[0]) - 1, []
    for index, given in enumerate(lists):
        name, new = f"{argument}[{index}]", max_new_tokens[index] if max_new_tokens else 0
        _check_list(name, given, Iterable, "token ids")
        if not (tokens := list(islice(given, context + 1))):
            raise ValueError(f"{name} is empty, but must have at least one token")
        if set(map(type, tokens)) != {int} or min(tokens) < 0 or max(tokens) > last_id:
            rule = "the vocabulary has ids 0 to"
            tokens = [integer(f"{name}[{i}]", x, 0, last_id, rule) for i, x in enumerate(tokens)]
        if len(tokens) + new > context:
            length = len(given) if isinstance(given, Sized) else f"at least {len(tokens)}"
            more = f" and max_new_tokens is {new}" if max_new_tokens else ""
            limiter = "model" if context == contexts[0] else "draft model"
            raise ValueError(
                f"{name} has {length} tokens{more}, "
                f"but the {limiter}'s context holds {context} in all"
            )
        result.append(tokens)
    return result


def count_lists(name: str, lists: Sized) -> int:
    _check_list(name, lists, Collection, name)
    return integer(f"the number of {name}", len(lists), at_least=0, at_most=MAX_TOKENS)


def _check_list(name: str, value: object, kind: type, items: str) -> None:
    is_scalar = getattr(value, "ndim", 1) == 0  # An array of no axes only claims to be iterable.
    if is_scalar or isinstance(value, str) or not isinstance(value, kind):
        found = "scalar" if is_scalar else type(value).__name__
        raise TypeError(f"{name} is a {found}, but must be a list of {items}")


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
