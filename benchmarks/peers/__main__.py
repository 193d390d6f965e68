"""Races Octavo against AMD PACE and OpenVINO, on Linux. docs/benchmarks.md has the method."""

import argparse
import json
import os
import subprocess
import sys
import venv
from dataclasses import asdict, dataclass
from pathlib import Path

from problems import POOL_BYTES, PROBLEMS

_ENVIRONMENT = Path(__file__).parents[2] / "build" / "peers"


@dataclass(frozen=True)
class Library:
    module: str
    packages: tuple[str, ...]
    flags: tuple[str, ...] = ()  # What it needs of the processor.


# PACE is built against one version of torch, so the peers have an environment of their own.
_LIBRARIES = {
    "PACE": Library("with_pace", ("amd-pace==1.3.0", "torch==2.13.0"), ("avx512f", "avx512_bf16")),
    "OpenVINO": Library("with_openvino", ("openvino==2026.5.1",)),
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python benchmarks/peers", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases whose name holds one of these")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--python", type=Path, help="a Python that has the peers; by default, build/peers gets them"
    )
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.names:
        if not any(name in case for case in PROBLEMS):
            parser.error(f"no case is named {name!r}; there are: {'; '.join(PROBLEMS)}")
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}, but must be at least 1")
    if arguments.python and not (
        arguments.python.is_file() and os.access(arguments.python, os.X_OK)
    ):
        parser.error(f"--python is {arguments.python}, but must be the path of a Python")
    return arguments


def _install(libraries: list[Library]) -> Path:
    """A peer that cannot be installed says so in the race, when it fails to import."""
    python = _ENVIRONMENT / "bin" / "python"
    if not python.exists():
        venv.create(_ENVIRONMENT, symlinks=True, with_pip=True)
    for library in libraries:
        subprocess.run([python, "-m", "pip", "install", "-q", *library.packages], stdout=sys.stderr)
    return python


def main() -> None:
    arguments = _arguments()
    flags, absent = set(Path("/proc/cpuinfo").read_text().split()), {}
    for name, library in _LIBRARIES.items():
        if missing := [flag for flag in library.flags if flag not in flags]:
            absent[name] = f"it needs {' and '.join(missing)}, which this processor lacks"
    libraries = {name: library for name, library in _LIBRARIES.items() if name not in absent}
    python = arguments.python or _install(list(libraries.values()))

    # OpenMP pins this thread as it is loaded, so these two lines must precede the imports.
    cores = os.sched_getaffinity(0)
    os.environ.setdefault("OMP_PROC_BIND", "true")
    import octavo
    from octavo._bench.pool import Pool
    from octavo._cli.info import facts
    from peer import Peer
    from race import print_table, race

    threads, pool = octavo.num_threads(), Pool(POOL_BYTES)
    peers = {name: Peer(python, x.module, threads, cores) for name, x in libraries.items()}
    outcomes = [
        race(case, problem, peers, pool, arguments.rounds)
        for case, problem in PROBLEMS.items()
        if any(name in case for name in arguments.names or [""])
    ]
    for peer in peers.values():
        peer.close()

    versions = {name: peer.version for name, peer in peers.items() if peer.version}
    if arguments.json:
        results = [asdict(outcome) for outcome in outcomes]
        report = {**facts(), "peers": versions, "absent": absent, "results": results}
        print(json.dumps(report, indent=2))
        return
    print_table(outcomes)
    print(f"{octavo.cpu_isa()}, {threads} threads", *map(" ".join, versions.items()), sep=", ")
    for name, why in absent.items():
        print(f"{name} did not run: {why}")


if __name__ == "__main__":
    main()
