"""`octavo score`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import octavo
from octavo._cli.caveats import Caveats
from octavo._cli.devices import Device, Threads, find_device, use_threads
from octavo._cli.options import DType, Files, Format, KvDType, Model
from octavo._cli.prompt_files import gather_prompts, read_json
from octavo._cli.prompts import Prompt, naming_places
from octavo._cli.terminal import JsonFlag, print_json, printable_line, quote


@dataclass(frozen=True)
class _Sequence:
    place: str
    id: object
    prompt_ids: list[int]  # These only give the context.
    tokens: list[int]
    model: object = None  # That which the input names.


def score(
    texts: Annotated[list[str] | None, typer.Argument(help="Texts to score.")] = None,
    model: Model = None,
    files: Files = None,
    file_format: Format = None,
    results: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Score the responses that generate --logprobs --json wrote; - is stdin.",
        ),
    ] = None,
    device: Device = "cpu",
    dtype: DType = None,
    kv_dtype: KvDType = None,
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Give the log-prob of each token of texts, or of generated responses."""
    octavo.cpu_isa()  # Raises if OCTAVO_ISA is invalid.
    if not (texts or files) and results is None:
        raise ValueError("there is nothing to score: give a text, --file or --results")
    caveats = Caveats()
    prompts = []
    if texts or files or file_format:
        prompts = gather_prompts(texts or [], files or [], file_format, caveats)
    responses = [] if results is None else _read_results(results, caveats)
    use_threads(threads)
    place = find_device(device)

    from octavo._cli.loading import load, make_runner

    network, tokenizer = load(model, dtype, place)
    sequences = [_encode(tokenizer, prompt, caveats) for prompt in prompts] + responses
    name = str(network.name_or_path)
    for each in sequences:
        if each.model not in (None, name, Path(name).name):
            caveats.add(each.place, f'"model" is {quote(each.model)}, but {name} scores')
    runner = make_runner(network, kv_dtype=kv_dtype)
    caveats.warn()
    with naming_places("sequences", [sequence.place for sequence in sequences]):
        scores = runner.score([sequence.prompt_ids + sequence.tokens for sequence in sequences])
    scores = [own[len(s.prompt_ids) - 1 :] for s, own in zip(sequences, scores, strict=True)]
    if as_json:
        finite = ([x if math.isfinite(x) else None for x in own] for own in scores)
        rows = [
            {"id": s.id, "prompt_ids": s.prompt_ids, "tokens": s.tokens, "logprobs": own}
            for s, own in zip(sequences, finite, strict=True)
        ]
        print_json({"model": network.name_or_path, "results": rows} | runner.stats)
    else:
        print(*map(_summary, sequences, scores), sep="\n")


def _encode(tokenizer: Any, prompt: Prompt, caveats: Caveats) -> _Sequence:
    """A text is scored as it is, and a chat as its template writes it."""
    from octavo._cli.encoding import encode

    is_chat = not isinstance(prompt.content, str)
    ids = encode(tokenizer, prompt, is_chat, caveats, open_answer=False)[1]
    return _Sequence(prompt.place, prompt.id, ids[:1], ids[1:], prompt.model)


def _read_results(file: str, caveats: Caveats) -> list[_Sequence]:
    remedy = "what octavo generate --logprobs --json prints"
    name, document = read_json(file, caveats)
    fields = document if isinstance(document, dict) else {}
    results, model = fields.get("results"), fields.get("model")
    if not isinstance(results, list) or not results:
        raise ValueError(f'{name} has no list of "results", but must be {remedy}')
    sequences = []
    for number, result in enumerate(results, 1):
        place = f"{name}, result {number}"
        match result:
            case {"prompt_ids": [_, *_] as prompt_ids, "tokens": [*tokens]}:
                for token in (*prompt_ids, *tokens):
                    if type(token) is not int:
                        raise ValueError(f"{place} has {quote(token)}, which is no token id")
                sequences.append(_Sequence(place, result.get("id"), prompt_ids, tokens, model))
            case _:
                raise ValueError(f'{place} must have "prompt_ids" and "tokens", as in {remedy}')
    return sequences


def _summary(sequence: _Sequence, logprobs: list[float]) -> str:
    label = sequence.place if sequence.id is None else f"[{sequence.id}]"
    total = math.fsum(logprobs)
    mean = f", {total / len(logprobs):.4f} a token" if logprobs else ""
    return printable_line(f"{label}: {len(logprobs)} tokens, log-prob {total:.4f}{mean}")
