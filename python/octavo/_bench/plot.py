"""Draws a report: the share of each case's limit that Octavo and torch reach."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from octavo._bench.report import Report

_MOST_IN_ONE_COLUMN = 30
_COLORS = {"memory": "#2a78b8", "compute": "#e08a2c"}
_TORCH_COLOR = "#303030"


def plot(report: Report, title: str, path: Path) -> None:
    rows = [
        (x.case, x.of_roofline.value, x.vs_torch.value, _COLORS[x.bound_by])
        for x in report.results
        if x.of_roofline and x.vs_torch and x.bound_by
    ]
    columns = 1 if len(rows) <= _MOST_IN_ONE_COLUMN else 2
    height = max(-(-len(rows) // columns), 1)
    figure = Figure(figsize=(12, 1.5 + 0.19 * height), layout="constrained")
    figure.suptitle(title)
    widest = max([1, *(share for _, share, _, _ in rows)])
    for column, axes in enumerate(figure.subplots(1, columns, squeeze=False)[0]):
        own = rows[column * height : (column + 1) * height]
        names, shares, leads, colors = ([row[i] for row in own] for i in range(4))
        theirs = np.divide(shares, leads)
        axes.barh(names, shares, color=colors)
        axes.barh(names, theirs, height=0.3, color=_TORCH_COLOR)
        for row, (end, lead) in enumerate(zip(np.maximum(shares, theirs), leads, strict=True)):
            axes.text(end + 0.01, row, f"{lead:.2f}x", va="center", fontsize=8)
        axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
        axes.set(xlim=(0, widest + 0.15), ylim=(height - 0.4, -0.6))
        axes.set_xlabel("share of the limit, and lead over torch")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.tick_params(axis="y", labelsize=8)
    keys = [Patch(color=color, label=f"Octavo, limited by {x}") for x, color in _COLORS.items()]
    keys.append(Patch(color=_TORCH_COLOR, label="torch at its best"))
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)
