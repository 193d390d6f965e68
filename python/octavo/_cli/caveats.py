"""Collects what a command does not use of its input, to say it in one warning."""

import sys
from collections import Counter

from octavo._cli.terminal import printable_line


class Caveats:
    """A caveat that holds for many lines is said once, with its first place and a count."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[str, str]] = {}
        self._counts: Counter[str] = Counter()

    def add(self, place: str, text: str, topic: str | None = None) -> None:
        """Caveats with the same `topic` count as one, even if their texts quote other values."""
        self._first.setdefault(topic or text, (place, text))
        self._counts[topic or text] += 1

    def __str__(self) -> str:
        parts = []
        for topic, (place, text) in self._first.items():
            others = self._counts[topic] - 1
            parts.append(f"{text} ({place}, and {others} more)" if others else f"{text} ({place})")
        return "; ".join(parts)

    def warn(self) -> None:
        if self._first:
            print("octavo: warning:", printable_line(str(self)), file=sys.stderr)
