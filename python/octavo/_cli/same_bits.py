"""`octavo same-bits`."""

import sys
import traceback
from typing import TYPE_CHECKING, Annotated

import typer

import octavo
from octavo._cli.caveats import Caveats
from octavo._cli.devices import Threads, use_threads
from octavo._cli.failures import user_error
from octavo._cli.options import DType, KvDType, Model
from octavo._cli.prompts import Prompt, naming_places
from octavo._cli.terminal import printable_line, quote, shorten
from octavo._core import MAX_KV_LEN
from octavo._errors import first_line

if TYPE_CHECKING:
    from octavo._cli.ways import Outcome

_PROMPT = (
    "A lighthouse keeper finds a sealed bottle on the rocks after a winter storm. "
    "Tell the story of what happens next."
)
_DIFFERENT, _UNKNOWN = 1, 2  # Exit statuses, as those of `octavo audit`.


def same_bits(
    prompt: Annotated[
        str | None, typer.Argument(help="The request's text. [default: one built in]")
    ] = None,
    model: Model = None,
    max_new_tokens: Annotated[
        int,
        typer.Option("--max-new-tokens", "-n", min=1, max=MAX_KV_LEN, help="Tokens to sample."),
    ] = 32,
    seed: Annotated[int, typer.Option(min=0, help="The request's seed.")] = 0,
    dtype: DType = None,
    kv_dtype: KvDType = None,
    threads: Threads = None,
) -> None:
    """Run one request in five ways, and compare the bits.

    It runs on the CPU: alone, batched, chunked, cached and speculated.
    Exit status 0 means equal bits, 1 a difference, and 2 that it could not judge.
    """
    try:
        octavo.cpu_isa()  # Raises if OCTAVO_ISA is invalid.
        if prompt is not None and not prompt.strip():
            raise ValueError("the prompt is empty, but must have some text")
        use_threads(threads)

        from octavo._cli.encoding import encode
        from octavo._cli.loading import load
        from octavo._cli.ways import WAYS, Request, stock_differences

        network, tokenizer = load(model, dtype)
        ids = encode(tokenizer, Prompt("the prompt", prompt or _PROMPT), True, Caveats())[1]
        request = Request(network, kv_dtype, ids, max_new_tokens, seed)
        outcomes: dict[str, Outcome] = {}
        for name, run in WAYS.items():
            with naming_places("prompts", ["the prompt"]):
                outcomes[name] = outcome = run(request)
            if len(outcomes) == 1:
                answer = " ".join(tokenizer.decode(outcome.tokens).split())
                print(printable_line(f"Answer, with seed {seed}: {quote(shorten(answer, 56))}"))
            print(f"  {name:<10}  {outcome.digest}  {outcome.evidence}")
    except BrokenPipeError:
        raise
    except Exception as error:  # Uncaught, it would give status 1, which means a difference.
        print(user_error(error) or traceback.format_exc().rstrip(), file=sys.stderr)
        raise typer.Exit(_UNKNOWN) from None

    if status := _judge(outcomes):
        raise typer.Exit(status)
    try:
        changed = stock_differences(request, outcomes["alone"].tokens)
    except Exception as error:  # The contrast does not count in the status.
        print(printable_line(f"Stock transformers could not score it: {first_line(error)}"))
        return
    print(f"In stock transformers, padding it into a batch changes {changed} of the log-probs.")


def _judge(outcomes: "dict[str, Outcome]") -> int:
    """Print the verdict, and return the exit status."""
    alone, status = outcomes["alone"], 0
    for name, outcome in outcomes.items():
        if difference := outcome.difference_from(alone):
            print(f"Different bits when {name}: {difference}.")
            status = _DIFFERENT
    if status:
        return status
    if missed := [name for name, outcome in outcomes.items() if not outcome.as_named]:
        print(
            "Could not judge: the bits are equal, but these runs did not do all that they should: "
            f"{', '.join(missed)}. Give a longer prompt, more new tokens or another seed."
        )
        return _UNKNOWN
    print(f"Same bits: all {len(alone.tokens)} tokens and their log-probs are equal in every run.")
    return 0
