"""What is measured, and the target for each figure."""

from dataclasses import dataclass, replace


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
    token_major: bool = False
    threads: int | None = None
    from_dram: bool = True

    def visible(self, seq: int, query: int) -> range:
        """The keys that one query sees."""
        kv_len = self.kv_lens[seq]
        position = kv_len - self.query_lens[seq] + query
        return range(position + 1 if self.causal else kv_len)

    @property
    def kv_bytes(self) -> int:
        return sum(self.kv_lens) * self.kv_heads * self.head_dim * 2 * 2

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


def _decode(batch: int, context: int) -> Case:
    shape = Shape((1,) * batch, (context,) * batch)
    token_major = Comparison("token-major", replace(shape, token_major=True), at_most=1.15)
    return Case(f"decode b{batch} {context}", shape, 3, 0.55, (token_major,))


def _one_kv_head() -> Case:
    shape = Shape((1,), (27000,), q_heads=4, kv_heads=1, threads=2)
    one_thread = Comparison("1 thread of 2", replace(shape, threads=1), at_least=1.7)
    return Case("decode 1 KV head 27000", shape, comparisons=(one_thread,))


CASES = (
    *(_decode(batch, context) for batch in (1, 8) for context in (2048, 8192, 27000)),
    _one_kv_head(),
    Case("prefill 2048", Shape((2048,), (2048,)), vs_torch=1),
    Case("call at context 16", Shape((1,), (16,), from_dram=False), vs_torch=1),
)
