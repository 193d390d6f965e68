"""`octavo info`."""

import platform
from importlib import metadata

import octavo
from octavo import _core
from octavo.cli.terminal import JsonFlag, print_json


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


def info(as_json: JsonFlag = False) -> None:
    """Print the build, the instruction set and the threads."""
    if as_json:
        print_json(facts())
        return
    for name, value in facts().items():
        print(f"{name:14}{value or 'not installed'}")
