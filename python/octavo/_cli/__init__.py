"""The `octavo` command. Each subcommand imports torch only when it runs."""

import io
import signal
import sys
from typing import Annotated

import typer

import octavo
from octavo._cli.audit import audit
from octavo._cli.bench import bench
from octavo._cli.failures import user_error
from octavo._cli.generate import generate
from octavo._cli.info import info
from octavo._cli.same_bits import same_bits
from octavo._cli.score import score

app = typer.Typer(
    help="Paged attention for LLM serving.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(epilog='Example: octavo generate "Why is the sky blue?" --temperature 0.7')(generate)
app.command(epilog='Example: octavo score "The sky is blue." "The sky is glue."')(score)
app.command(epilog="Example: octavo same-bits --seed 1 --kv-dtype int8")(same_bits)
app.command(epilog="Example: octavo bench decode --rounds 15")(bench)
app.add_typer(audit, name="audit")
app.command(epilog="Example: OCTAVO_ISA=portable octavo info --json")(info)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"octavo {octavo.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command, and report what the user can mend in one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A closed pipe must show while the command runs, and a model may say what no locale spells.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        app(prog_name="octavo")
    except SystemExit as stop:
        # On a closed pipe, typer and rich exit with 1, which from an audit means a fault.
        if isinstance(stop.__context__, BrokenPipeError):
            sys.exit(128 + signal.SIGPIPE)
        raise
    except Exception as error:
        if (message := user_error(error)) is None:
            raise
        sys.exit(message)
