"""Turns a prompt into token ids, through the model's chat template."""

import json
from contextlib import suppress
from copy import deepcopy
from typing import Any

import jinja2

from octavo._cli.caveats import Caveats
from octavo._cli.prompts import Message, Prompt
from octavo._cli.terminal import quote

_ROLES = ("system", "user", "assistant", "tool")


def encode(
    tokenizer: Any, prompt: Prompt, chat: bool, caveats: Caveats, open_answer: bool = True
) -> tuple[str, list[int]]:
    """The text that the model reads, and its ids. `chat` allows the chat template.

    With `open_answer`, the template ends by opening the assistant's turn.
    """
    templated = chat and not prompt.raw and tokenizer.chat_template is not None
    if templated:
        text = _apply_template(tokenizer, prompt, caveats, open_answer)
    elif isinstance(prompt.content, str):
        text = prompt.content
        if prompt.system:
            caveats.add(prompt.place, '"system" is not used without a chat template')
    else:
        cause = "the model has no chat template" if chat else "--no-chat is given"
        raise ValueError(f"{prompt.place} is a chat, but {cause}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{prompt.place} is not valid Unicode: {error}") from error
    return text, list(tokenizer.encode(text, add_special_tokens=not templated))


def _apply_template(tokenizer: Any, prompt: Prompt, caveats: Caveats, open_answer: bool) -> str:
    if isinstance(prompt.content, str):
        messages = [{"role": "user", "content": prompt.content}]
    else:
        messages = [_adapt(message, tokenizer) for message in prompt.content]
    text = _render(tokenizer, messages, prompt.place)

    if prompt.system and messages[0]["role"] in ("system", "developer"):
        caveats.add(prompt.place, '"system" is not used beside a system message')
    elif prompt.system:
        with_system = [{"role": "system", "content": prompt.system}, *messages]
        try:
            text, messages = _render(tokenizer, with_system, prompt.place), with_system
        except ValueError:
            caveats.add(prompt.place, '"system" is not used: the chat template refuses that role')

    _check_messages_are_used(messages, text, prompt.place, caveats)
    _check_keys_are_used(tokenizer, messages, text, prompt.place, caveats)
    return text if open_answer else _render(tokenizer, messages, prompt.place, open_answer)


def _adapt(message: Message, tokenizer: Any) -> Message:
    """Translate OpenAI's conventions into those of chat templates."""
    message = deepcopy(message)
    if message["role"] == "developer" and not _names_developer_role(str(tokenizer.chat_template)):
        message["role"] = "system"
    # OpenAI gives a tool call's arguments as JSON text, but templates expect an object.
    with suppress(KeyError, TypeError, ValueError):
        for call in message["tool_calls"]:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


def _names_developer_role(template: str) -> bool:
    return '"developer"' in template or "'developer'" in template


def _render(tokenizer: Any, messages: list[Message], place: str, open_answer: bool = True) -> str:
    try:
        return str(
            tokenizer.apply_chat_template(
                messages, add_generation_prompt=open_answer, tokenize=False
            )
        )
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"the chat template refuses {place}: {error}") from error


def _check_messages_are_used(
    messages: list[Message], text: str, place: str, caveats: Caveats
) -> None:
    """Many templates skip a message whose role they do not know, such as "User"."""
    for message in messages:
        role, content = message["role"], message["content"]
        # Templates remove the reasoning of earlier answers, and some write tool results as JSON.
        if role == "assistant":
            content = content.rpartition("</think>")[2]
        if content.strip() in text or json.dumps(content, ensure_ascii=False) in text:
            continue
        if role not in (*_ROLES, "developer"):
            raise ValueError(
                f"the chat template leaves out the role {role!r} of {place}; "
                f"the usual roles are {', '.join(_ROLES)}"
            )
        caveats.add(place, f"the chat template leaves out or alters a message of the {role} role")


def _check_keys_are_used(
    tokenizer: Any, messages: list[Message], text: str, place: str, caveats: Caveats
) -> None:
    """A key such as "name" or "tool_calls" is unused if the text is the same without it."""
    keys = {key for message in messages for key, value in message.items() if value is not None}
    for key in sorted(keys - {"role", "content"}):
        without = [{k: v for k, v in message.items() if k != key} for message in messages]
        with suppress(ValueError):  # The template needs the key.
            if _render(tokenizer, without, place) == text:
                caveats.add(place, f"{quote(key)} in a message is not used by the chat template")
