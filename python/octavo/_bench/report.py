"""Turns timings into figures, and sets each beside its target."""

from dataclasses import dataclass, replace
from statistics import median

from octavo._bench.measure import Measurement, Timing
from octavo._bench.turns import ratio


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
    # On the CPU, what the case's own probes reached.
    gigabytes_per_second: float | None = None
    gigaflops_per_second: float | None = None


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
        tuple(_result(timing) for timing in measurement.timings),
    )


def compared(timing: Timing) -> Result:
    """The ratios of a case's times. `met` covers only its comparisons so far."""
    case, own = timing.case, timing.seconds
    comparisons = tuple(
        Figure(other.label, ratio(seconds, own), other.at_least, other.at_most)
        for other, seconds in zip(case.comparisons, timing.comparison_seconds, strict=True)
    )
    result = Result(case.name, median(own) * 1e3, comparisons, all(x.met for x in comparisons))
    if timing.torch_seconds is None:
        return result
    return replace(
        result,
        torch_milliseconds=median(timing.torch_seconds) * 1e3,
        torch_variant=timing.torch_variant,
        vs_torch=Figure("vs torch", ratio(timing.torch_seconds, own), case.vs_torch),
    )


def _result(timing: Timing) -> Result:
    case, shape, limits, result = timing.case, timing.case.shape, timing.limits, compared(timing)
    if limits is None or result.vs_torch is None:
        return result
    share = ratio(limits.least(shape.bytes, shape.flops), timing.seconds)
    of_roofline = Figure("of roofline", share, case.of_roofline)
    waits_for_memory = ratio(limits.memory(shape.bytes), limits.compute(shape.flops)) > 1
    return replace(
        result,
        met=result.met and result.vs_torch.met and of_roofline.met,
        gigaflops=shape.flops / 1e9,
        flops_per_byte=shape.flops / shape.bytes,
        from_dram=getattr(shape, "from_dram", True),
        bound_by="memory" if waits_for_memory else "compute",
        of_roofline=of_roofline,
        gigabytes_per_second=median(limits.bytes_per_second) / 1e9,
        gigaflops_per_second=median(limits.flops_per_second) / 1e9,
    )
