"""Turns timings into figures, and sets each beside its target."""

from dataclasses import dataclass

from octavo.bench.measure import Measurement, Timing

# No kernel can be asked for more than the machine has left.
_AT_THE_LIMIT = 0.8


@dataclass(frozen=True)
class Figure:
    label: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.value <= (self.at_most or float("inf"))


@dataclass(frozen=True)
class Result:
    case: str
    milliseconds: float
    torch_milliseconds: float
    torch_variant: str
    gigaflops: float
    flops_per_byte: float
    from_dram: bool
    bound_by: str
    vs_torch: Figure
    of_roofline: Figure
    comparisons: tuple[Figure, ...]
    met: bool


@dataclass(frozen=True)
class Report:
    gigabytes_per_second: float
    gigaflops_per_second: float
    results: tuple[Result, ...]


def report(measurement: Measurement) -> Report:
    bandwidth, peak = measurement.bytes_per_second, measurement.flops_per_second
    results = tuple(_result(timing, bandwidth, peak) for timing in measurement.timings)
    return Report(bandwidth / 1e9, peak / 1e9, results)


def _result(timing: Timing, bandwidth: float, peak: float) -> Result:
    case = timing.case
    floor, bound_by = max(
        (case.shape.kv_bytes / bandwidth, "memory"), (case.shape.flops / peak, "compute")
    )
    vs_torch = Figure("vs torch", timing.torch_seconds / timing.seconds, case.vs_torch)
    of_roofline = Figure("of roofline", floor / timing.seconds, case.of_roofline)
    comparisons = tuple(
        Figure(other.label, seconds / timing.seconds, other.at_least, other.at_most)
        for other, seconds in zip(case.comparisons, timing.comparison_seconds, strict=True)
    )
    fast = (vs_torch.met and of_roofline.met) or of_roofline.value >= _AT_THE_LIMIT
    return Result(
        case=case.name,
        milliseconds=timing.seconds * 1e3,
        torch_milliseconds=timing.torch_seconds * 1e3,
        torch_variant=timing.torch_variant,
        gigaflops=case.shape.flops / 1e9,
        flops_per_byte=case.shape.flops / case.shape.kv_bytes,
        from_dram=case.shape.from_dram,
        bound_by=bound_by,
        vs_torch=vs_torch,
        of_roofline=of_roofline,
        comparisons=comparisons,
        met=fast and all(figure.met for figure in comparisons),
    )
