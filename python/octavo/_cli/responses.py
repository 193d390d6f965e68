"""What the model writes for one prompt: its tokens, their text, and why it ended."""

from collections.abc import Collection
from typing import Any, Literal

from octavo._cli.decoding import StopStrings, TextDecoder
from octavo._cli.prompts import Prompt
from octavo._cli.reasoning import ReasoningSplitter
from octavo.runner import Update


class Response:
    def __init__(
        self,
        prompt: Prompt,
        prompt_ids: list[int],
        end_tokens: Collection[int],
        decoder: TextDecoder,
        splitter: ReasoningSplitter,
    ) -> None:
        self.prompt = prompt
        self.prompt_ids = prompt_ids
        self.prefilled = 0
        self.tokens: list[int] = []
        self._logprobs: list[float] = []  # They may go on past a stop string.
        self.finish_reason: Literal["stop", "length"] | None = None  # In OpenAI's words.
        self._end_tokens = end_tokens
        self._decoder = decoder
        self._stops = StopStrings(prompt.stop)
        self._splitter = splitter
        self._text: list[str] = []
        self._unshown: list[str] = []

    def add(self, update: Update) -> None:
        """A stop string sets `finish_reason` without the runner's knowing; cancel it then."""
        self.prefilled = update.prefilled
        self._logprobs += update.logprobs
        for token in update.tokens:
            self.tokens.append(token)
            if token in self._end_tokens:
                self._write(self._decoder.flush(), "stop")
            else:
                self._write(self._decoder.add(token))
            if self.finish_reason:
                return
        if update.finished:
            self._write(self._decoder.flush(), "length")

    def _write(self, text: str, finish_reason: Literal["stop", "length"] | None = None) -> None:
        text = self._stops.add(text, last=finish_reason is not None)
        self.finish_reason = "stop" if self._stops.found else finish_reason
        self._text.append(text)
        self._unshown.append(self._splitter.add(text, last=self.finish_reason is not None))

    def take_unshown(self) -> str:
        """The text for the terminal that has come since the previous call."""
        text, self._unshown = "".join(self._unshown), []
        # A CR waits for the next character, since `printable` takes CR LF as one line break.
        if text.endswith("\r") and not self.finish_reason:
            text, self._unshown = text[:-1], ["\r"]
        return text

    def result(self, logprobs: bool = False) -> dict[str, Any]:
        scored = {"prompt_ids": self.prompt_ids, "logprobs": self._logprobs[: len(self.tokens)]}
        return {
            "id": self.prompt.id,
            "prompt": self.prompt.content,
            "text": "".join(self._text),
            "reasoning": self._splitter.reasoning,
            "answer": self._splitter.answer,
            "finish_reason": self.finish_reason,
            "tokens": self.tokens,
        } | (scored if logprobs else {})
