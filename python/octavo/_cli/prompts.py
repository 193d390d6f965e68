"""Reads the user's prompts."""

import json
from pathlib import Path

# Plain text, or a chat as a list of {"role": ..., "content": ...}.
Prompt = str | list[dict[str, str]]

_BUILT_IN_PROMPTS: list[Prompt] = [
    "Why is the sky blue? Answer in two sentences.",
    "Write a Python function that reverses a string.",
    "What is the capital of France?",
]


def gather_prompts(texts: list[str], file: Path | None) -> list[Prompt]:
    """Those of the command line and then the file's, or else a few built in."""
    for index, text in enumerate(texts):
        if not text.strip():
            raise ValueError(f"prompts[{index}] is empty, but must have some text")
    return [*texts, *(read_prompts(file) if file else ())] or _BUILT_IN_PROMPTS


def read_prompts(path: Path) -> list[Prompt]:
    """One prompt per line, as text or, in a .jsonl file, as JSON. Blank lines are skipped."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        raise ValueError(
            f"{path} is a .json file, but prompts go in a text or .jsonl file, one per line"
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 (see byte {error.start}); save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    lines = ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1))
    prompts = [
        _parse(line, f"{path}, line {number}") if suffix in (".jsonl", ".ndjson") else line
        for number, line in lines
        if line
    ]
    if not prompts:
        raise ValueError(f"{path} holds no prompt")
    return prompts


def _parse(line: str, place: str) -> Prompt:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{place} is not JSON: {error.msg} at column {error.colno}") from None
    except RecursionError:
        value = None  # No prompt is nested so deeply.
    match value:
        case str(text) | {"prompt": str(text)}:
            if not text.strip():
                raise ValueError(f"{place} has an empty prompt")
            return text
        case {"messages": [_, *_] as messages} if all(map(_is_message, messages)):
            return list(messages)
    raise ValueError(
        f'{place} must be a string, {{"prompt": "..."}} or '
        '{"messages": [{"role": "...", "content": "..."}]}'
    )


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(k), str) for k in ("role", "content")
    )
