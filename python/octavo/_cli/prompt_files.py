"""Reads prompts from the command line, from files and from pipes."""

import csv
import io
import json
import os
import re
import stat
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from octavo._cli.caveats import Caveats
from octavo._cli.prompts import NUMERIC_KEYS, Prompt, parse_entry
from octavo._cli.terminal import quote

FileFormat = Literal["text", "jsonl", "json", "csv"]
Entries = Iterator[tuple[str, object]]  # Each entry of a file, after its place.

_BUILT_IN_PROMPTS = [
    "Why is the sky blue? Answer in two sentences.",
    "Write a Python function that reverses a string.",
    "What is the capital of France?",
]
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Formats that are text, but whose lines are not prompts.
_MARKUP_SUFFIXES = (".htm", ".html", ".ipynb", ".pdf", ".rtf", ".toml", ".xml", ".yaml", ".yml")
_AS_TEXT = "to take each line as a prompt, pass --file-format text"
# A line that is meant as a JSON object, even if it is cut short or has Python's quotes.
_JSON_OBJECT = re.compile(
    r"""\{\s*["'](?:(?:prompt|messages|body|id|custom_id)["']\s*:|[^"']*["']\s*:.*\},?$)"""
)
_JSON_LIST = re.compile(r'\[\s*(?:\{\s*"|\{$|".*"\s*\]$|".*",$)')
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')


def gather_prompts(
    texts: list[str], files: list[str], file_format: FileFormat | None, caveats: Caveats
) -> list[Prompt]:
    """The command line's prompts and then the files', or else a few built in."""
    if file_format and not files:
        raise ValueError(f"--file-format is {file_format}, but needs --file too")
    if not texts and not files:
        texts = _BUILT_IN_PROMPTS
        if _stdin_is_redirected():
            caveats.add("standard input", "prompts are read from here only with --file -")
    prompts = [Prompt(f"prompts[{index}]", text) for index, text in enumerate(texts)]
    for prompt, text in zip(prompts, texts, strict=True):
        if not text.strip():
            raise ValueError(f"{prompt.place} is empty, but must have some text")
    for file in files:
        prompts += read_prompts(file, file_format, caveats)

    seen = set()
    for prompt in prompts:
        if prompt.id is not None and prompt.id in seen:
            caveats.add(prompt.place, f"the id {quote(prompt.id)} is repeated", topic="repeated id")
        seen.add(prompt.id)
    return prompts


def _stdin_is_redirected() -> bool:
    with suppress(AttributeError, OSError):  # Standard input may be closed.
        mode = os.fstat(sys.stdin.fileno()).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
    return False


def read_prompts(file: str, file_format: FileFormat | None, caveats: Caveats) -> list[Prompt]:
    name, text = _read(file)
    read = {"text": _read_text, "jsonl": _read_jsonl, "json": _read_json, "csv": _read_csv}
    chosen = file_format or _find_format(text, name, caveats)
    try:
        entries = read[chosen](text, name, caveats)
        prompts = [parse_entry(entry, place, caveats) for place, entry in entries]
    except ValueError as error:
        if file_format or file == "-" or Path(name).suffix.lower() in _JSON_SUFFIXES:
            raise
        raise ValueError(f"{error}. It was read as {chosen}; {_AS_TEXT}") from None
    if not prompts:
        raise ValueError(f"{name} holds no prompt")
    return prompts


def read_json(file: str, caveats: Caveats) -> tuple[str, object]:
    """The file's name for messages, and the one JSON value that it holds."""
    name, text = _read(file)
    return name, _parse_json(text, name, caveats)


def _read(file: str) -> tuple[str, str]:
    """`file` is a path, or "-" for standard input. It is read once, so it may be a pipe."""
    name = "standard input" if file == "-" else file
    return name, _decode(sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes(), name)


def _decode(data: bytes, name: str) -> str:
    remedy = "save it as UTF-8 text, and unpack or export a binary file (.gz, .xlsx, .parquet)"
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 (see byte {error.start}); {remedy}") from None
    if "\0" in text:
        raise ValueError(f"{name} holds NUL bytes, so it is not UTF-8 text; {remedy}")
    return text


def _lines(text: str, name: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"{name}, line {number}", line.strip()


def _find_format(text: str, name: str, caveats: Caveats) -> FileFormat:
    """Go by the suffix and the content, since a pipe has no suffix and a .txt may hold JSON."""
    suffix = Path(name).suffix.lower()
    if suffix in _MARKUP_SUFFIXES:
        raise ValueError(
            f"{name} is a {suffix} file, but must be text, JSON Lines, JSON or CSV; {_AS_TEXT}"
        )
    if suffix in (".csv", ".tsv"):
        return "csv"
    lines = dict(_lines(text, name))
    if not lines:
        return "text"

    first = next(iter(lines.values()))
    if first in ("[", "{") or (_JSON_LIST.match(first) and text.rstrip().endswith("]")):
        return "json"
    if suffix in (".jsonl", ".ndjson"):
        return "jsonl"
    objects = [place for place, line in lines.items() if _JSON_OBJECT.match(line)]
    strings = sum(bool(_JSON_STRING.fullmatch(line)) for line in lines.values())
    # Quoted lines in a .txt file are quotations, unless JSON objects stand among them.
    all_strings = strings == len(lines) and suffix != ".txt"
    if all_strings or 2 * len(objects) > len(lines) - strings:
        return "jsonl"
    if suffix == ".json":
        return "json"
    if _find_delimiter(first) and (suffix != ".txt" or not first.isalpha()):
        return "csv"
    if re.fullmatch(r'"?\w+"?([,\t;]"?\w+"?)+', first) and len(lines) > 1:
        caveats.add(name, f'{quote(first)} has no "prompt" column, so all lines are read as text')
    for place in objects:
        caveats.add(place, "a line that looks like JSON is read as plain text, like the others")
    return "text"


def _read_text(text: str, name: str, caveats: Caveats) -> Entries:
    return _lines(text, name)


def _read_jsonl(text: str, name: str, caveats: Caveats) -> Entries:
    for place, line in _lines(text, name):
        yield place, _parse_json(line, place, caveats)


def _read_json(text: str, name: str, caveats: Caveats) -> Entries:
    document = _parse_json(text, name, caveats)
    for number, entry in enumerate(document if isinstance(document, list) else [document], 1):
        yield f"{name}, item {number}", entry


def _parse_json(text: str, place: str, caveats: Caveats) -> object:
    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            for key in _repeated([key for key, _ in pairs]):
                caveats.add(place, f"{quote(key)} is given twice, and only its last value is used")
        return result

    try:
        return json.loads(text, object_pairs_hook=build_object)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise ValueError(
            f"{place} is not JSON: {error.msg.removesuffix(' at')} at {line}column {error.colno}"
        ) from None
    except RecursionError:
        raise ValueError(f"{place} is nested too deeply to be a prompt") from None
    except ValueError:
        raise ValueError(f"{place} has a number with too many digits") from None


def _repeated(names: list[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _find_delimiter(header: str) -> str | None:
    """The delimiter that splits a line into column names, one of which is "prompt"."""
    for delimiter in ",\t;":
        names = [cell.strip(' "').lower() for cell in header.split(delimiter)]
        if "prompt" in names and all(len(name.split()) <= 3 for name in names):
            return delimiter
    return None


def _read_csv(text: str, name: str, caveats: Caveats) -> Entries:
    header = next((line for line in text.split("\n") if line.strip(" \t,;")), "")
    delimiter = _find_delimiter(header)
    if delimiter is None:
        yield from _read_csv_without_header(text, name, header, caveats)
        return
    rows = _rows(text, name, delimiter)
    place, cells = next(rows)
    columns = [cell.strip().lower() for cell in cells]
    if repeated := _repeated([column for column in columns if column]):
        raise ValueError(f"{place} names the column {quote(repeated[0])} twice")
    for place, cells in rows:
        if any(cells[len(columns) :]):
            raise ValueError(
                f"{place} has {len(cells)} cells, but the header has {len(columns)}; "
                f"put double quotes round a cell that holds {quote(delimiter)}"
            )
        pairs = zip(columns, cells, strict=False)
        yield place, {"prompt": ""} | {key: _cell(key, cell) for key, cell in pairs if cell}


def _read_csv_without_header(text: str, name: str, first: str, caveats: Caveats) -> Entries:
    """Only a single column is plainly a list of prompts."""
    rows = list(_rows(text, name, "\t" if "\t" in first else ","))
    if any(len(cells) > 1 or _find_delimiter(cells[0]) for _, cells in rows) or ";" in first:
        raise ValueError(
            f'{name} starts with {quote(first)}, but must start with a header that has a "prompt" '
            f"column"
        )
    for place, _ in rows[:1]:
        caveats.add(place, 'there is no "prompt" header, so the first row is a prompt too')
    return ((place, cells[0].strip()) for place, cells in rows)


def _rows(text: str, name: str, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"{name}, line 1"
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield place, cells
            place = f"{name}, line {reader.line_num + 1}"
    except csv.Error as error:
        raise ValueError(f"{place} has a misplaced double quote ({error})") from None


def _cell(column: str, cell: str) -> object:
    """A cell that should be a number but is not stays a string, which `parse_entry` reports."""
    # In some locales, a spreadsheet writes two thousand as 2.000.
    if column in NUMERIC_KEYS and not (column.startswith("max_") and cell.endswith(".000")):
        for number in (int, float):
            with suppress(ValueError):
                return number(cell)
    return cell if column == "stop" else cell.strip()
