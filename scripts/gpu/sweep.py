"""The sweep stage: tries other tile, segment and worker counts, and writes the best as a row."""

import re
import time
from typing import Any

from gpu.context import Context
from gpu.report import table
from gpu.supervisor import Job

# The fields of the struct Tuning, in its order.
CANDIDATES = {
    "narrow_limit": (0, 16, 32),
    "medium_percent": (25, 50, 100),
    "segment": (256, 512, 1024, 2048),
    "sparse_segment": (128, 256, 512),
    "worker_percent": (50, 100, 200),
    "tasks_per_worker": (2, 4, 8, 16),
    "rows_per_load": (32, 64, 128, 256, 512),
    "hopper": (0, 1),
}
# The table's row against itself, which shows the noise. So does each value that the row has.
CONTROL = "unchanged"
_LEAST_GAIN = 0.01
# No case may pay more than this for the others' gain.
_MOST_LOSS = 0.05

Trials = dict[str, dict[str, Any]]


def gains(trials: Trials) -> list[str]:
    """The trials that beat the table's row by more than the noise, best first."""
    unchanged = (x for x in trials.values() if x["row"] == trials[CONTROL]["row"])
    noise = max(abs(trial["mean"] - 1) for trial in unchanged)
    better = (
        name
        for name, trial in trials.items()
        if trial["mean"] < 1 - max(_LEAST_GAIN, 2 * noise)
        and max(trial["ratios"].values()) <= 1 + _MOST_LOSS
    )
    return sorted(better, key=lambda name: trials[name]["mean"])


def combination(trials: Trials) -> str:
    """The best value of each field, as one trial."""
    return " ".join({name.partition("=")[0]: name for name in reversed(gains(trials))}.values())


def best_row(trials: Trials) -> str:
    best = trials[next(iter(gains(trials)), CONTROL)]
    [architecture] = re.findall(r"\(sm_(\d+)\)", best["gpu"])
    fields = ", ".join(f".{name} = {best['row'][name]}" for name in CANDIDATES)
    return f"// Measured on {best['gpu']}.\n{{{architecture}, {{{fields}}}}},"


def run(context: Context, deadline: float) -> None:
    row = context.report.start("sweep")

    def save(job: Job) -> None:
        job.show(row)
        trials = job.results
        lines = [
            (
                name,
                f"{x['mean']:.3f}",
                f"{min(x['ratios'].values()):.3f}",
                f"{max(x['ratios'].values()):.3f}",
            )
            for name, x in trials.items()
        ]
        row.markdown = table(
            ("trial", "time against the table's row", "best case", "worst case"), lines
        )
        paste = best_row(trials) if CONTROL in trials else None
        if context.emulated:
            paste, row.markdown = None, f"{row.markdown}\nThe emulator's times give no row."
        elif paste:
            row.markdown += f"\nThe row for the table in tuning.h:\n\n```cpp\n{paste}\n```"
        context.report.write_json(
            "sweep.json", {"row": paste, "trials": trials, "failures": job.errors}
        )

    singles = [f"{name}={value}" for name, values in CANDIDATES.items() for value in values]
    job = Job(context, "sweep", [CONTROL, *singles], on_change=save)
    job.run(deadline - (deadline - time.monotonic()) / 8)
    if CONTROL in job.results and " " in (together := combination(job.results)):
        job.arguments = [together]
        job.run(deadline)
    save(job)
    row.end(job.verdict())
