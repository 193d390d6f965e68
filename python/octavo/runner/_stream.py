"""What `Runner.stream` returns."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from octavo.runner._settings import integer


@dataclass(frozen=True)
class Update:
    """What one step did for one prompt."""

    index: int
    prefilled: int  # How many tokens of the prompt are in the cache.
    tokens: tuple[int, ...]  # The new ones; none until the prefill is complete.
    finished: bool
    logprobs: tuple[float, ...] = ()  # One for each of `tokens`, if the call asked for them.


class Stream(Generator[Update, None, None]):
    """A call's updates. The call gives its cache back when it ends, is closed or is dropped."""

    def __init__(
        self, updates: Generator[Update, None, None], prompts: int, cancelled: set[int]
    ) -> None:
        self._updates, self._prompts, self._cancelled = updates, prompts, cancelled
        next(updates)  # This borrows the caches, and gives no update.

    def cancel(self, index: int) -> None:
        """End ``prompts[index]`` and free its blocks before the next step. It gets no more updates.

        Cancelling a prompt that has ended does nothing.
        """
        self._cancelled.add(integer("index", index, 0, self._prompts - 1, "the last prompt's is"))

    def send(self, value: None, /) -> Update:
        while (update := self._updates.send(value)).index in self._cancelled:
            pass
        return update

    def throw(self, *error: Any) -> Update:
        return self._updates.throw(*error)
