"""What is measured, and the target for each figure."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

_CONTEXTS = (2048, 8192, 27000)


@dataclass(frozen=True)
class Shape:
    """One call of attention, in bfloat16 on shuffled pages."""

    query_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    q_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    block_size: int = 16
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    fp8: bool = False
    token_major: bool = False
    threads: int | None = None
    split: bool = True
    from_dram: bool = True
    # Sequences, tokens and keys that the arrays are padded to.
    padded_to: tuple[int, int, int] = (0, 0, 0)

    def visible(self, seq: int, query: int) -> range:
        """The keys that one query sees."""
        kv_len = self.kv_lens[seq]
        position = kv_len - self.query_lens[seq] + query
        first = 0 if self.window is None else max(position - self.window + 1, 0)
        return range(first, position + 1 if self.causal else kv_len)

    def needed(self, seq: int) -> range:
        """The keys that any query of a sequence sees."""
        return range(self.visible(seq, 0).start, self.kv_lens[seq])

    @property
    def kv_bytes(self) -> int:
        keys = sum(len(self.needed(seq)) for seq in range(len(self.kv_lens)))
        return keys * self.kv_heads * self.head_dim * 2 * (1 if self.fp8 else 2)

    @property
    def flops(self) -> int:
        pairs = sum(
            len(self.visible(seq, query))
            for seq, query_len in enumerate(self.query_lens)
            for query in range(query_len)
        )
        return pairs * self.q_heads * self.head_dim * 4


@dataclass(frozen=True)
class Comparison:
    """The time of `shape` as a multiple of the time of the case's own shape."""

    label: str
    shape: Shape
    at_least: float | None = None
    at_most: float | None = None


@dataclass(frozen=True)
class Case:
    name: str
    shape: Shape
    vs_torch: float | None = None
    of_roofline: float | None = None
    comparisons: tuple[Comparison, ...] = ()


def _even(batch: int, queries: int, context: int) -> Shape:
    return Shape((queries,) * batch, (context,) * batch)


def _decode() -> Iterator[Case]:
    for batch, context in product((1, 8), _CONTEXTS):
        shape = _even(batch, 1, context)
        others = [Comparison("token-major", replace(shape, token_major=True), at_most=1.15)]
        if context == 27000:
            others.append(Comparison("FP8", replace(shape, fp8=True), at_most=1))
        yield Case(f"decode b{batch} {context}", shape, 3, 0.55, tuple(others))

    shape = replace(_even(1, 1, 27000), q_heads=4, kv_heads=1, threads=2)
    other = Comparison("1 thread of 2", replace(shape, threads=1), at_least=1.7)
    yield Case("decode 1 KV head 27000", shape, comparisons=(other,))

    other = Comparison("27000 among 256s", Shape((1,) * 32, (27000, *[256] * 31)), at_most=1.15)
    yield Case("decode b32 1092", _even(32, 1, 1092), comparisons=(other,))

    shape = _even(3, 1, 2048)
    other = Comparison("padded to 64", replace(shape, padded_to=(64, 64, 0)), at_most=1.05)
    yield Case("decode b3 2048", shape, comparisons=(other,))


def _verify() -> Iterator[Case]:
    for batch, context in product((1, 8), _CONTEXTS):
        yield Case(f"verify b{batch} {context}", _even(batch, 5, context), 1.5, 0.7)
    for batch in (1, 8):
        short, *longer = (replace(_even(batch, 5, context), window=1024) for context in _CONTEXTS)
        others = tuple(Comparison(f"context {s.kv_lens[0]}", s, at_most=1.1) for s in longer)
        yield Case(f"verify b{batch} 2048 window 1024", short, 1.5, comparisons=others)

    shape = replace(_even(1, 5, 27000), q_heads=4, kv_heads=1, threads=2)
    other = Comparison("unsplit", replace(shape, split=False), at_least=1.7)
    yield Case("verify 1 KV head 27000", shape, comparisons=(other,))


def _long_steps() -> Iterator[Case]:
    for queries in (24, 64, 256):
        yield Case(
            f"canvas {queries} over 8192",
            replace(_even(1, queries, 8192), causal=False),
            1.25,
            0.75,
        )
    yield Case("prefill 2048", _even(1, 2048, 2048), 1.25, 0.75)
    shape = _even(1, 1024, 16384)
    other = Comparison("padded twofold", replace(shape, padded_to=(0, 2048, 32768)), at_most=1.05)
    yield Case("prefill 1024 over 16384", shape, 1.15, 0.75, (other,))


def _other_layers() -> Iterator[Case]:
    for name, shape in (("decode 8192", _even(1, 1, 8192)), ("prefill 1024", _even(1, 1024, 1024))):
        yield Case(f"{name}, softcap", replace(shape, softcap=50), 1, 0.45)
        for head_dim in (64, 80, 256):
            yield Case(f"{name}, head size {head_dim}", replace(shape, head_dim=head_dim), 1, 0.45)
        for group, kv_heads in ((1, 32), (7, 4), (16, 2)):
            heads = replace(shape, q_heads=group * kv_heads, kv_heads=kv_heads)
            yield Case(f"{name}, group {group}", heads, 1, 0.45)


CASES = (
    *_decode(),
    *_verify(),
    *_long_steps(),
    *_other_layers(),
    Case("call at context 16", replace(_even(1, 1, 16), from_dram=False), vs_torch=1),
)
