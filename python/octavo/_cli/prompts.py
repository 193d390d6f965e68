"""Turns one entry of a prompt file into a prompt with its id and its settings."""

import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from octavo._cli.caveats import Caveats
from octavo._cli.terminal import quote

Message = dict[str, Any]  # "role" and "content" are strings; other keys go to the chat template.


@dataclass(frozen=True)
class Prompt:
    """Where a setting is None, the command's option applies."""

    place: str  # For error messages, such as "prompts.jsonl, line 3".
    content: str | list[Message]
    id: str | float | None = None
    system: str | None = None
    raw: bool = False  # From a completions request, so never put in the chat template.
    model: str | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()


@contextmanager
def naming_places(argument: str, places: list[str]) -> Iterator[None]:
    """The runner's errors name an item of `argument` by its index, but the user knows its place."""
    try:
        yield
    except ValueError as error:
        message = re.sub(rf"{argument}\[(\d+)\]", lambda match: places[int(match[1])], str(error))
        raise ValueError(message) from error


def _is_number(value: Any, low: float = -sys.float_info.max, high: float = math.inf) -> bool:
    return type(value) in (int, float) and low <= value <= min(high, sys.float_info.max)


def _is_whole(value: Any) -> bool:
    """Data frames write 3 as 3.0 in a column that has gaps."""
    return _is_number(value) and value == int(value)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class _Setting:
    keys: tuple[str, ...]  # Its names in a file. If a line has several, the first one counts.
    rule: str
    allows: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value


_ID = _Setting(
    ("custom_id", "id"), "a string or a number", lambda v: isinstance(v, str) or _is_number(v)
)
# By their field of Prompt.
_SETTINGS = {
    "system": _Setting(("system",), "a string", lambda v: isinstance(v, str)),
    "model": _Setting(("model",), "a string", lambda v: isinstance(v, str)),
    "max_new_tokens": _Setting(
        ("max_completion_tokens", "max_new_tokens", "max_tokens"),
        "a whole number of at least 0",
        lambda v: _is_whole(v) and v >= 0,
        int,
    ),
    "temperature": _Setting(
        ("temperature",), "a number of at least 0", lambda v: _is_number(v, 0), float
    ),
    # OpenAI allows a top_p of 0 and a negative seed, which the runner refuses. The smallest
    # positive top_p means the same as 0: only the likeliest token is kept.
    "top_p": _Setting(
        ("top_p",),
        "a number from 0 to 1",
        lambda v: _is_number(v, 0, 1),
        lambda v: max(float(v), sys.float_info.min),
    ),
    "seed": _Setting(
        ("seed",), "a whole number", _is_whole, lambda v: int(v) if v >= 0 else int(v) % 2**64
    ),
    "stop": _Setting(
        ("stop",),
        "a string or a list of strings, none of them empty",
        lambda v: all(isinstance(text, str) and text for text in _as_list(v)),
        lambda v: tuple(_as_list(v)),
    ),
}
NUMERIC_KEYS = frozenset(
    key
    for field in ("max_new_tokens", "temperature", "top_p", "seed")
    for key in _SETTINGS[field].keys
)


def parse_entry(entry: object, place: str, caveats: Caveats) -> Prompt:
    """An entry is a string, an object with a prompt or messages, or an OpenAI batch request."""
    if isinstance(entry, str):
        return Prompt(place, _text(entry, place))
    if not isinstance(entry, dict):
        raise ValueError(f"{place} is {quote(entry)}, but must be a string or an object")

    # Each key is removed from `keys` when it is used. A null counts as an absent key.
    keys = _without_nulls(entry)
    id = _take(_ID, keys, place, caveats, strict=False)
    batch = "body" in keys and not {"prompt", "messages"} & keys.keys()
    if batch:
        keys, content_key = _open_request(keys, place, caveats)
    elif "messages" in keys and not isinstance(keys.get("prompt"), str):
        content_key = "messages"
    elif "prompt" in keys:
        content_key = "prompt"
    else:
        raise ValueError(
            f'{place} must have a "prompt", "messages" or the "body" of an OpenAI batch request, '
            f"but has only {quote(entry)}"
        )

    value = keys.pop(content_key)
    content = _text(value, place) if content_key == "prompt" else _chat(value, place, caveats)
    # A data set's own columns may share a setting's name, so only a batch request is strict.
    settings = {
        field: setting_value
        for field, setting in _SETTINGS.items()
        if (setting_value := _take(setting, keys, place, caveats, strict=batch)) is not None
    }
    for key in keys:
        beside = f' beside "{content_key}"' if key in ("prompt", "messages", "body") else ""
        caveats.add(place, f"{quote(key)} is not used{beside}")
    return Prompt(place, content, id, raw=batch and content_key == "prompt", **settings)


def _without_nulls(entry: dict[Any, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if value is not None}


def _take(
    setting: _Setting, keys: dict[str, Any], place: str, caveats: Caveats, strict: bool
) -> Any:
    """Remove a setting from `keys`, and return its value or None. `strict` refuses a bad value."""
    chosen, result = "", None
    for key in setting.keys:
        if (value := keys.pop(key, None)) is None:
            continue
        if not setting.allows(value):
            problem = f"is {quote(value)}, but must be {setting.rule}"
            if strict:
                raise ValueError(f'{place}: "{key}" {problem}')
            caveats.add(place, f'"{key}" is not used: it {problem}', topic=f"bad {key}")
        elif not chosen:
            chosen, result = key, setting.convert(value)
        elif setting.convert(value) != result:
            caveats.add(place, f'"{key}" is not used beside "{chosen}"')
    return result


def _open_request(keys: dict[str, Any], place: str, caveats: Caveats) -> tuple[dict[str, Any], str]:
    """Check a batch request. Return its body, and the body's key that holds the prompt."""
    method, url, body = keys.pop("method", "POST"), keys.pop("url", None), keys.pop("body")
    if str(method).upper() != "POST":
        raise ValueError(f'{place}: "method" is {quote(method)}, but must be "POST"')
    # Azure's files leave out the /v1.
    if url is not None and not re.fullmatch(r"(/v1)?(/chat)?/completions", str(url)):
        raise ValueError(
            f'{place}: "url" is {quote(url)}, but must be /v1/chat/completions or /v1/completions'
        )
    if not isinstance(body, dict):
        raise ValueError(f'{place}: "body" is {quote(body)}, but must be an object')
    for key in keys:
        caveats.add(place, f'{quote(key)} is not used outside "body"')

    body = _without_nulls(body)
    if url is None:
        content_key = "prompt" if "prompt" in body and "messages" not in body else "messages"
    else:
        content_key = "messages" if "/chat/" in url else "prompt"
    if content_key not in body:
        raise ValueError(
            f'{place}: "body" has no "{content_key}", which {url or "a chat request"} needs'
        )
    return body, content_key


def _text(value: object, place: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f'{place}: "prompt" is {quote(value)}, but must be one string')
    if not value.strip():
        raise ValueError(f"{place} has an empty prompt")
    return value


def _chat(value: object, place: str, caveats: Caveats) -> list[Message]:
    if not isinstance(value, list) or not value:
        raise ValueError(
            f'{place}: "messages" is {quote(value)}, but must be a list of one or more messages'
        )
    return [
        _message(message, f"{place}, messages[{index}]", caveats)
        for index, message in enumerate(value)
    ]


def _message(message: object, place: str, caveats: Caveats) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(
            f'{place} is {quote(message)}, but must be {{"role": "...", "content": "..."}}'
        )
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list) and content:
        content = "\n".join(_part(part, place, caveats) for part in content)
    if not isinstance(content, str):
        raise ValueError(
            f'{place}: "content" is {quote(content)}, but must be a string or a list of text parts'
        )
    return message | {"content": content}


def _part(part: object, place: str, caveats: Caveats) -> str:
    match part:
        case {"type": "text", "text": str(text), **others}:
            for key in _without_nulls(others):
                caveats.add(place, f"{quote(key)} in a text part is not used")
            return text
        case {"type": str(kind)} if kind != "text":
            raise ValueError(
                f'{place} has a part of type {quote(kind)}, but only the type "text" is supported'
            )
    raise ValueError(
        f'{place} has the part {quote(part)}, but a part must be {{"type": "text", "text": "..."}}'
    )
