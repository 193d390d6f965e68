"""Shows answers in the order of their prompts, while all of them are generated together."""

from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.progress import Progress

from octavo._cli.prompts import Prompt
from octavo._cli.terminal import printable
from octavo.runner import Update


@dataclass
class Answer:
    """One prompt's tokens, and their text so far."""

    prompt: Prompt
    ids: list[int]  # The prompt's, and then the new ones.
    tokenizer: Any
    text: str = ""
    prefilled: int = 0
    finished: bool = False
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = self._decoded = len(self.ids)
        # A token's text can depend on the one before it, as a leading space does.
        self._context = max(self._decoded - 4, 0)

    def add(self, update: Update) -> None:
        self.ids += update.tokens
        self.prefilled, self.finished = update.prefilled, update.finished
        known, text = (
            self.tokenizer.decode(
                self.ids[self._context : end],
                skip_special_tokens=True,
                clean_up_tokenization_spaces=False,
            )
            for end in (self._decoded, None)
        )
        # A character may span tokens; until its last one, it decodes as U+FFFD.
        if len(text) > len(known) and (self.finished or not text.endswith("\ufffd")):
            self.text += text[len(known) :]
            self._context, self._decoded = self._decoded, len(self.ids)


class Display:
    """Streams the first unfinished answer to stdout; the later ones catch up in their turn."""

    def __init__(self, answers: list[Answer]) -> None:
        self._answers = answers
        self._current = 0
        self._shown: int | None = None  # Characters of the current answer; None before its heading.
        self._console = Console(stderr=True)
        self._progress: Progress | None = None

    def refresh(self, changed: int) -> None:
        if changed != self._current:
            return
        for answer in self._answers[self._current :]:
            if (
                self._shown is None
                and answer.prefilled < answer.prompt_length
                and not answer.finished
            ):
                self._show_prefill(answer)
                return
            self.close()
            if self._shown is None:
                prompt = (
                    answer.prompt
                    if isinstance(answer.prompt, str)
                    else answer.prompt[-1]["content"]
                )
                line = " ".join(prompt.split())
                print(">", printable(line if len(line) <= 100 else line[:97] + "..."))
            print(printable(answer.text[self._shown :]), end="", flush=True)
            self._shown = len(answer.text)
            if not answer.finished:
                return
            print("\n", flush=True)
            self._current, self._shown = self._current + 1, None

    def _show_prefill(self, answer: Answer) -> None:
        if answer.prefilled == 0:
            return
        if not self._console.is_terminal:
            self._console.print(f"prefill: {answer.prefilled} of {answer.prompt_length} tokens")
            return
        if self._progress is None:
            self._progress = Progress(console=self._console, transient=True, auto_refresh=False)
            self._progress.add_task(
                f"Prefill of {answer.prompt_length} tokens", total=answer.prompt_length
            )
            self._progress.start()
        self._progress.update(self._progress.task_ids[0], completed=answer.prefilled, refresh=True)

    def close(self) -> None:
        if self._progress is not None:
            self._progress.stop()
            self._progress = None
