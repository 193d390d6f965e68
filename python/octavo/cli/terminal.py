"""What the subcommands share in talking to the user."""

import json
import re
from typing import Annotated

import typer

import octavo

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Threads = Annotated[
    int | None, typer.Option(min=1, help="Threads for Octavo and torch. [default: all cores]")
]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, so that no prompt or model can drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def use_threads(threads: int | None) -> None:
    """Give both libraries one count, since they share one pool."""
    import torch

    octavo.set_num_threads(threads or torch.get_num_threads())
    torch.set_num_threads(octavo.num_threads())
