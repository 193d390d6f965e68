"""Turns timings into figures, and sets each beside its target."""

from dataclasses import dataclass, replace

from octavo._bench.measure import Measurement, Timing
from octavo._bench.shapes import LinearShape, RecurrentShape

# A kernel at this share of the roofline meets its targets, since it cannot get much faster.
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
    comparisons: tuple[Figure, ...]
    met: bool
    # The rest is for kernels. The cases of the block pool and of `bind` have none of it.
    torch_milliseconds: float | None = None
    torch_variant: str | None = None
    gigaflops: float = 0
    flops_per_byte: float = 0
    from_dram: bool = False
    bound_by: str | None = None
    vs_torch: Figure | None = None
    of_roofline: Figure | None = None
    vs_best_peer: Figure | None = None  # On a GPU. Its label names the peer.


@dataclass(frozen=True)
class Report:
    gigabytes_per_second: float
    gigaflops_per_second: float
    float32_gigaflops_per_second: float
    results: tuple[Result, ...]


def report(measurement: Measurement) -> Report:
    return Report(
        measurement.bytes_per_second / 1e9,
        measurement.flops_per_second / 1e9,
        measurement.float32_flops_per_second / 1e9,
        tuple(_result(timing, measurement) for timing in measurement.timings),
    )


def compared(timing: Timing) -> Result:
    """The ratios of a case's times. `met` covers only its comparisons so far."""
    case = timing.case
    comparisons = tuple(
        Figure(other.label, seconds / timing.seconds, other.at_least, other.at_most)
        for other, seconds in zip(case.comparisons, timing.comparison_seconds, strict=True)
    )
    result = Result(case.name, timing.seconds * 1e3, comparisons, all(x.met for x in comparisons))
    if timing.torch_seconds is None:
        return result
    return replace(
        result,
        torch_milliseconds=timing.torch_seconds * 1e3,
        torch_variant=timing.torch_variant,
        vs_torch=Figure("vs torch", timing.torch_seconds / timing.seconds, case.vs_torch),
    )


def _result(timing: Timing, limits: Measurement) -> Result:
    case, shape, result = timing.case, timing.case.shape, compared(timing)
    if result.vs_torch is None:
        return result
    bandwidth, peak = limits.bytes_per_second, limits.flops_per_second
    if isinstance(shape, RecurrentShape) or (isinstance(shape, LinearShape) and shape.float32):
        peak = limits.float32_flops_per_second
    floor, bound_by = max((shape.bytes / bandwidth, "memory"), (shape.flops / peak, "compute"))
    of_roofline = Figure("of roofline", floor / timing.seconds, case.of_roofline)
    fast = (result.vs_torch.met and of_roofline.met) or of_roofline.value >= _AT_THE_LIMIT
    return replace(
        result,
        met=fast and result.met,
        gigaflops=shape.flops / 1e9,
        flops_per_byte=shape.flops / shape.bytes,
        from_dram=getattr(shape, "from_dram", True),
        bound_by=bound_by,
        of_roofline=of_roofline,
    )
