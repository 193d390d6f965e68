"""`octavo info`."""

import platform
from importlib import metadata
from typing import Annotated, Any

import typer

import octavo
from octavo import _core
from octavo._cli.terminal import JsonFlag, print_json
from octavo._integrations._local_kernels import local_kernels

_CUDA_NOTE = "The CUDA back end is compiled and emulated. An earlier commit of it ran on an H100."


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def facts() -> dict[str, str | int | None]:
    return {
        "octavo": octavo.__version__,
        "build": _core._compiler(),
        "platform": f"{platform.system()} {platform.machine()}",
        "isa": octavo.cpu_isa(),
        "threads": octavo.num_threads(),
        "python": platform.python_version(),
        **{package: _version(package) for package in ("numpy", "torch", "transformers")},
    }


def _cuda_facts() -> dict[str, Any]:
    architectures, gpus, problem = _core._cuda()
    return {
        "architectures": [f"sm_{number}" for number in architectures.split()],
        "gpus": gpus,
        "problem": problem or None,
        "note": _CUDA_NOTE,
    }


def info(
    as_json: JsonFlag = False,
    only_local_kernels: Annotated[
        bool,
        typer.Option(
            "--local-kernels",
            help="Print only the value of LOCAL_KERNELS with which transformers finds Octavo.",
        ),
    ] = False,
) -> None:
    """Print the build, the instruction set, the threads and the GPUs."""
    if only_local_kernels:
        (print_json if as_json else print)(local_kernels())
        return
    cuda = _cuda_facts()
    if as_json:
        print_json({**facts(), "cuda": cuda})
        return
    lines = facts() | {
        "cuda": ", ".join(cuda["architectures"]) or "not built",
        "gpus": "; ".join(cuda["gpus"]) or f"none: {cuda['problem']}",
    }
    for name, value in lines.items():
        print(f"{name:14}{value or 'not installed'}")
    print(cuda["note"])
