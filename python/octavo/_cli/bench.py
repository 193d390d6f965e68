"""`octavo bench`."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from octavo._bench.cases import CASES, Case
from octavo._bench.gpu_cases import GPU_CASES
from octavo._cli.devices import Device, Threads, describe_device, find_device, use_threads
from octavo._cli.info import facts
from octavo._cli.terminal import JsonFlag, print_json
from octavo._core import MAX_KV_LEN

if TYPE_CHECKING:
    import torch

    from octavo._bench.report import Figure, Result

_PICTURE = Path("octavo-bench.png")


def bench(
    names: Annotated[
        list[str] | None, typer.Argument(help="Run only the cases whose name holds one of these.")
    ] = None,
    rounds: Annotated[
        int, typer.Option(min=1, max=10_000, help="Rounds of each case; a figure is their median.")
    ] = 7,
    device: Device = "cpu",
    pool_mib: Annotated[
        int | None,
        typer.Option(
            min=16,
            max=2**20,
            help="MiB of keys and values; far more than the caches hold. "
            "[default: 1024; 4096 on a GPU]",
        ),
    ] = None,
    plot: Annotated[bool, typer.Option("--plot", help="Draw the shares and the leads.")] = False,
    picture: Annotated[
        Path | None, typer.Option(help=f"Where --plot draws. [default: {_PICTURE}]")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="Measure this model instead, in needles, paged, quality, sdpa, speculation, "
            "steps and throughput."
        ),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            min=128, max=MAX_KV_LEN, help="The longest context for --model. [default: the model's]"
        ),
    ] = None,
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Time Octavo against torch and against this machine's limits. All cases take minutes."""
    if picture and not plot:
        raise ValueError(f"--picture is {picture}, but needs --plot too")
    if context and model is None:
        raise ValueError(f"--context is {context}, but needs --model too")
    picture = picture or _PICTURE
    use_threads(threads)
    if device != "cpu":
        if plot or model is not None:
            raise ValueError(f"--device is {device}, but --plot and --model are for the CPU")
        cases = _choose_cases(GPU_CASES, names)
        _bench_gpu(cases, rounds, (pool_mib or 4096) << 20, find_device(device), as_json)
        return
    if model is not None:
        if plot:
            raise ValueError("--plot draws the kernels' cases, so it does not go with --model")
        _bench_model(model, names, context, as_json)
        return
    cases = _choose_cases(CASES, names)
    if plot:
        # Report a missing matplotlib or a bad path now, and not after minutes of measuring.
        from octavo._bench.plot import plot as draw

        if not picture.parent.is_dir() or picture.suffix not in (".png", ".svg", ".pdf"):
            raise ValueError(
                f"--picture is {picture}, but must be a .png, .svg or .pdf in a folder that exists"
            )

    from octavo._bench.measure import measure
    from octavo._bench.report import report

    machine = facts()
    result = report(measure(cases, rounds, (pool_mib or 1024) << 20, _progress()))
    setting = f"{machine['isa']}, {machine['threads']} threads, torch {machine['torch']}"
    if as_json:
        print_json({**machine, **asdict(result)})
    else:
        _print_table(result.results, "of limit")
        print(
            f"{setting}; this machine makes {result.gigabytes_per_second:.1f} GB/s and "
            f"{result.gigaflops_per_second:.0f} GFLOP/s "
            f"({result.float32_gigaflops_per_second:.0f} in float32). "
            "Each case's limit is from probes of its own. Targets are in brackets."
        )
    if plot:  # Last, so that a picture that cannot be saved costs no figure.
        draw(result, f"Octavo in bfloat16 ({setting})", picture)
        print(f"the picture is in {picture}", file=sys.stderr)


def _bench_gpu(
    cases: list[Case], rounds: int, pool_bytes: int, device: "torch.device", as_json: bool
) -> None:
    from octavo._bench.gpu import measure_gpu

    result = measure_gpu(cases, rounds, pool_bytes, device, _progress())
    gpu = describe_device(device)
    if as_json:
        print_json({**facts(), "gpu": gpu, **asdict(result)})
    # With --json, the table goes to stderr, so that stdout holds the JSON alone.
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        _print_table(result.results, "of copy")
        print(
            f"{gpu}, torch {facts()['torch']}; a copy reads and writes "
            f"{result.gigabytes_per_second:.0f} GB/s. Targets are in brackets, and are an H100's."
        )
        for call, microseconds in result.host_microseconds.items():
            print(f"The host's time for {call}: {microseconds:.1f} µs")
    if result.failures:
        raise ValueError("; ".join(f"{name}: {why}" for name, why in result.failures.items()))


def _progress() -> Callable[[range], Iterable[int]]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    # No refresh thread: it would take a core from the kernels.
    return partial(
        track,
        description="Measuring",
        auto_refresh=False,
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )


def _choose_cases(known: tuple[Case, ...], names: list[str] | None) -> list[Case]:
    chosen = _choose([case.name for case in known], names)
    return [case for case in known if case.name in chosen]


def _choose(known: list[str], names: list[str] | None) -> list[str]:
    for name in names or ():
        if not any(name in case for case in known):
            raise ValueError(f"no case is named {name!r}; there are: {'; '.join(known)}")
    return [case for case in known if not names or any(name in case for name in names)]


def _bench_model(name: str, names: list[str] | None, context: int | None, as_json: bool) -> None:
    from rich.console import Console
    from rich.table import Table

    from octavo._bench.end_to_end import PARTS, corpus
    from octavo._cli.loading import load

    parts = _choose(list(PARTS), names)
    model, tokenizer = load(name, "float32")
    longest = model.config.get_text_config().max_position_embeddings
    if context is not None and context > longest:
        raise ValueError(f"--context is {context}, but the model's context holds {longest}")
    text, results = corpus(tokenizer), {}
    for part in parts:
        rows = results[part] = list(PARTS[part](model, text, context or longest))
        table = Table(*rows[0], title=part, box=None)
        for row in rows:
            table.add_row(*(f"{x:.4g}" if isinstance(x, float) else str(x) for x in row.values()))
        Console(quiet=as_json).print(table)
    if as_json:
        print_json({**facts(), "model": name, "context": context or longest, **results})


def _cell(figure: "Figure | None", style: str = "{:.2f}x") -> str:
    if figure is None:
        return ""
    bounds = ((">=", figure.at_least), ("<=", figure.at_most))
    targets = [f" ({sign} {style.format(bound)})" for sign, bound in bounds if bound is not None]
    return style.format(figure.value) + "".join(targets)


def _print_table(results: Sequence["Result"], limit: str) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table("case", "ms", "vs torch", limit, "time of", "targets", box=None)
    if any(result.vs_best_peer for result in results):
        table.add_column("vs the best peer")
    for result in results:
        best = result.vs_best_peer
        table.add_row(
            result.case,
            f"{result.milliseconds:.3f}",
            _cell(result.vs_torch),
            f"{_cell(result.of_roofline, '{:.0%}')} {result.bound_by or ''}",
            "\n".join(f"{figure.label} {_cell(figure)}" for figure in result.comparisons),
            "met" if result.met else "MISSED",
            *([f"{_cell(best)} {best.label}"] if best else []),
        )
    console = Console()
    Console(width=None if console.is_terminal else 160).print(table)
