"""Hands the prompts to the runner, each with its own settings, and collects the responses."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from octavo._cli.caveats import Caveats
from octavo._cli.decoding import TextDecoder, lead_in_tokens
from octavo._cli.encoding import encode
from octavo._cli.prompts import Prompt, naming_places
from octavo._cli.reasoning import ReasoningSplitter, reasoning_marks
from octavo._cli.responses import Response
from octavo._cli.terminal import quote
from octavo.runner import Runner


@dataclass(frozen=True)
class Defaults:
    """The command's options, for the prompts that lack a setting of their own."""

    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int | None


class Batch:
    def __init__(
        self,
        prompts: list[Prompt],
        model: PreTrainedModel,
        tokenizer: Any,
        chat: bool,
        caveats: Caveats,
    ) -> None:
        self._prompts = prompts
        self._caveats = caveats
        self._end_tokens = _end_tokens(model, tokenizer)
        self.responses: list[Response] = []
        lead_in, marks = lead_in_tokens(tokenizer), reasoning_marks(tokenizer)
        name = str(model.name_or_path)
        for prompt in prompts:
            if prompt.model not in (None, name, Path(name).name):
                caveats.add(prompt.place, f'"model" is {quote(prompt.model)}, but {name} answers')
            text, ids = encode(tokenizer, prompt, chat, caveats)
            decoder, splitter = TextDecoder(tokenizer, lead_in), ReasoningSplitter(marks, text)
            self.responses.append(Response(prompt, ids, self._end_tokens, decoder, splitter))

    def run(
        self, runner: Runner, defaults: Defaults, context: int, logprobs: bool
    ) -> Iterator[int]:
        """Warn of the caveats and generate. Yields the index of each response that has changed.

        `context` is the most tokens that a prompt and its response may have together.
        """
        with naming_places("prompts", [prompt.place for prompt in self._prompts]):
            updates = runner.stream(
                [response.prompt_ids for response in self.responses],
                [self._limit(response, defaults, context) for response in self.responses],
                temperature=_or_default(
                    [p.temperature for p in self._prompts], defaults.temperature
                ),
                top_p=_or_default([p.top_p for p in self._prompts], defaults.top_p),
                seed=self._seeds(defaults.seed),
                stop_tokens=self._end_tokens,
                logprobs=logprobs,
            )
            self._caveats.warn()
            for update in updates:
                response = self.responses[update.index]
                response.add(update)
                if response.finish_reason and not update.finished:
                    updates.cancel(update.index)
                yield update.index

    def _limit(self, response: Response, defaults: Defaults, context: int) -> int:
        """A file that was written for a larger model may allow more than this context holds."""
        limit = response.prompt.max_new_tokens
        if limit is None:
            return defaults.max_new_tokens
        room = context - len(response.prompt_ids)
        if not 0 < room < limit:
            return limit
        self._caveats.add(
            response.prompt.place,
            f"the limit of {limit} new tokens is lowered to {room}, to fit a context of {context}",
            topic="lowered limit",
        )
        return room

    def _seeds(self, default: int | None) -> int | list[int | None] | None:
        if all(prompt.seed is None for prompt in self._prompts):
            return default
        # Adding the index keeps equal prompts from drawing equal answers.
        return [
            default + index if prompt.seed is None and default is not None else prompt.seed
            for index, prompt in enumerate(self._prompts)
        ]


def _or_default(values: list[float | None], default: float) -> float | list[float]:
    """One value if no prompt has its own, so that an error in it is reported without an index."""
    if all(value is None for value in values):
        return default
    return [default if value is None else value for value in values]


def _end_tokens(model: PreTrainedModel, tokenizer: Any) -> set[int]:
    """A fine-tuned model often declares the token that ends its turn in only one of its files."""
    tokens: set[int] = set()
    for source in (
        model.config,
        model.config.get_text_config(),
        model.generation_config,
        tokenizer,
    ):
        ends = getattr(source, "eos_token_id", None)
        tokens.update([ends] if isinstance(ends, int) else ends or ())
    return {token for token in tokens if token >= 0}
