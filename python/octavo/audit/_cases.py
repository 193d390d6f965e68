"""A step described by its sizes, whatever the operation, and the smaller steps next to it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self


@dataclass(frozen=True)
class Request:
    """Its data follow from these fields alone, so it is the same request in any batch."""

    query_len: int
    kv_len: int
    # Both a padding row and a request that has gone bad hold NaN.
    role: Literal["live", "padding", "nan"] = "live"
    seed: int = 0


@dataclass(frozen=True)
class Case:
    requests: tuple[Request, ...]
    heads: tuple[int, int] | None = None  # All of them, and the groups that share keys.
    pad_tokens: int = 0
    stale: float = 1.0  # What unused memory holds.
    feature: str | None = None  # An optional argument that the step uses.
    window: int | None = None
    frees_pages: bool = False  # Whether the pages behind the window have given way to one of NaN.

    @classmethod
    def of(cls, *requests: tuple[Any, ...], **options: Any) -> Self:
        numbered = (replace(Request(*sizes), seed=seed) for seed, sizes in enumerate(requests))
        return cls(tuple(numbered), **options)

    def plain(self) -> "Case":
        """The same live requests, with nothing around them that could go wrong."""
        live = (r for r in self.requests if r.role == "live" and r.kv_len)
        return Case(tuple(live))

    def smaller(self) -> Iterator["Case"]:
        """Cases with one size lowered, the boldest cuts first."""

        def lower(value: int, least: int) -> Iterator[int]:
            cut = value - least
            while cut > 0:
                yield value - cut
                cut //= 2

        def swap(index: int, *requests: Request) -> Case:
            before, after = self.requests[:index], self.requests[index + 1 :]
            return replace(self, requests=(*before, *requests, *after))

        if len(self.requests) > 1:
            yield from map(swap, range(len(self.requests)))
        for count in lower(self.pad_tokens, 0):
            yield replace(self, pad_tokens=count)
        for index, request in enumerate(self.requests):
            for length in lower(request.query_len, 1):
                yield swap(index, replace(request, query_len=length))
            for length in lower(request.kv_len, max(request.query_len, 1)):
                yield swap(index, replace(request, kv_len=length))
