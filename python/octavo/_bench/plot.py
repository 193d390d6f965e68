"""Draws a report: each case under the roofline, and its lead over torch."""

from pathlib import Path

from matplotlib.figure import Figure

from octavo._bench.report import Report


def plot(report: Report, title: str, path: Path) -> None:
    figure = Figure(figsize=(12, max(4.5, 0.19 * len(report.results))), layout="constrained")
    figure.suptitle(title)
    roof, lead = figure.subplots(1, 2)

    shown = [result for result in report.results if result.from_dram]
    intensities = [result.flops_per_byte for result in shown]
    bandwidth, peak = report.gigabytes_per_second, report.gigaflops_per_second
    edges = [
        min([*intensities, 1]) / 2,
        peak / bandwidth,
        max([*intensities, peak / bandwidth]) * 2,
    ]
    limit = f"limit: {bandwidth:.0f} GB/s, {peak:.0f} GFLOP/s"
    roof.plot(edges, [min(x * bandwidth, peak) for x in edges], color="black", label=limit)
    own = [r.gigaflops / r.milliseconds * 1e3 for r in shown]
    roof.scatter(intensities, own, label="Octavo", zorder=3)
    peers = [r.gigaflops / r.torch_milliseconds * 1e3 for r in shown if r.torch_milliseconds]
    roof.scatter(intensities, peers, marker="x", color="gray", label="torch at its best")
    roof.set(xscale="log", yscale="log", xlabel="flops per byte of KV or state", ylabel="GFLOP/s")
    roof.legend(loc="lower right")

    leads = {r.case: r.vs_torch.value for r in report.results[::-1] if r.vs_torch}
    bars = lead.barh(list(leads), list(leads.values()))
    lead.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    lead.axvline(1, color="black", linewidth=0.8)
    lead.set(xscale="log", xlabel="times as fast as torch at its best")
    lead.margins(x=0.08, y=0.01)
    lead.tick_params(axis="y", labelsize=8)
    figure.savefig(path, dpi=100)
