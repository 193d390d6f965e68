"""`octavo bench`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from octavo.bench.cases import CASES
from octavo.cli.info import facts
from octavo.cli.terminal import JsonFlag, Threads, print_json, use_threads

if TYPE_CHECKING:
    from octavo.bench.report import Figure, Report


def bench(
    names: Annotated[
        list[str] | None, typer.Argument(help="Run only the cases whose name holds one of these.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender gets.")] = 7,
    pool_mib: Annotated[
        int, typer.Option(min=16, help="MiB of keys and values; far more than the caches hold.")
    ] = 1024,
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Time Octavo against torch SDPA and against this machine's roofline."""
    for name in names or ():
        if not any(name in case.name for case in CASES):
            raise ValueError(
                f"no case is named {name!r}; there are: {', '.join(c.name for c in CASES)}"
            )
    cases = [case for case in CASES if not names or any(name in case.name for name in names)]

    from rich.console import Console
    from rich.progress import track

    from octavo.bench.measure import measure
    from octavo.bench.report import report

    use_threads(threads)
    machine = facts()
    console = Console(stderr=True)
    # No refresh thread: it would take a core from the kernels.
    timings = track(
        measure(cases, rounds, pool_mib << 20),
        "Measuring",
        total=len(cases),
        auto_refresh=False,
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    result = report(list(timings))
    if as_json:
        print_json({**machine, **asdict(result)})
        return
    _print_table(result)
    print(
        f"{machine['isa']}, {machine['threads']} threads, torch {machine['torch']}; roofline from "
        f"{result.gigabytes_per_second:.1f} GB/s and {result.gigaflops_per_second:.0f} GFLOP/s. "
        "Targets are in brackets; 80% of the roofline meets a case's first two."
    )


def _cell(figure: "Figure", style: str = "{:.2f}x") -> str:
    bounds = ((">=", figure.at_least), ("<=", figure.at_most))
    targets = [f" ({sign} {style.format(bound)})" for sign, bound in bounds if bound is not None]
    return style.format(figure.value) + "".join(targets)


def _print_table(report: "Report") -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table("case", "ms", "vs torch", "of roofline", "time of", "targets", box=None)
    for result in report.results:
        table.add_row(
            result.case,
            f"{result.milliseconds:.3f}",
            _cell(result.vs_torch),
            _cell(result.of_roofline, "{:.0%}"),
            "\n".join(f"{figure.label} {_cell(figure)}" for figure in result.comparisons),
            "met" if result.met else "MISSED",
        )
    console = Console()
    Console(width=None if console.is_terminal else 160).print(table)
