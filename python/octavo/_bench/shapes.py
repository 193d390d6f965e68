"""The calls that are timed, and the least memory traffic and arithmetic that each needs."""

import math
from dataclasses import dataclass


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
    # The keys at the start of every sequence that lie in the same pages. They fill whole pages.
    shared: int = 0
    # The deepest draft tree that is no chain: the root's first child is a leaf.
    tree: bool = False

    written_bytes = 0

    def visible(self, seq: int, query: int) -> range:
        """The keys that one query sees, but for those that are `hidden`."""
        kv_len = self.kv_lens[seq]
        position = kv_len - self.query_lens[seq] + query
        first = 0 if self.window is None else max(position - self.window + 1, 0)
        return range(first, position + 1 if self.causal else kv_len)

    def hidden(self, seq: int, query: int) -> range:
        """The keys before a query that are on another branch of its tree."""
        leaf = self.kv_lens[seq] - self.query_lens[seq] + 1
        return range(leaf, leaf + 1) if self.tree and query > 1 else range(0)

    @property
    def parents(self) -> list[int] | None:
        if not self.tree:
            return None
        return [0 if i == 2 else i - 1 for count in self.query_lens for i in range(count)]

    def needed(self, seq: int) -> range:
        """The keys that any query of a sequence sees."""
        return range(self.visible(seq, 0).start, self.kv_lens[seq])

    @property
    def keys(self) -> int:
        """The needed keys of all sequences. Shared ones count once."""
        seqs = len(self.kv_lens)
        return sum(len(self.needed(seq)) for seq in range(seqs)) - (seqs - 1) * self.shared

    @property
    def bytes(self) -> int:
        return self.keys * self.kv_heads * self.head_dim * 2 * (1 if self.fp8 else 2)

    @property
    def flops(self) -> int:
        pairs = sum(
            len(self.visible(seq, query)) - len(self.hidden(seq, query))
            for seq, query_len in enumerate(self.query_lens)
            for query in range(query_len)
        )
        return pairs * self.q_heads * self.head_dim * 4


@dataclass(frozen=True)
class MlaShape:
    """One token of MLA for each of `batch` sequences, in bfloat16 on shuffled pages."""

    heads: int
    context: int
    topk: int | None = None
    batch: int = 1

    head_dim = 576
    v_dim = 512
    written_bytes = 0

    @property
    def keys(self) -> int:
        return self.topk or self.context

    @property
    def bytes(self) -> int:
        return self.batch * self.keys * self.head_dim * 2

    @property
    def flops(self) -> int:
        return self.batch * self.keys * self.heads * (self.head_dim + self.v_dim) * 2


@dataclass(frozen=True)
class SparseShape:
    """One token of sparse GQA, in bfloat16 on shuffled pages."""

    q_heads: int
    kv_heads: int
    head_dim: int
    context: int
    topk: int
    block: int | None = None
    per_head: bool = False

    written_bytes = 0

    @property
    def span(self) -> int:
        """The positions of one entry."""
        return self.block or 1

    @property
    def bytes(self) -> int:
        return self.topk * self.span * self.kv_heads * self.head_dim * 2 * 2

    @property
    def flops(self) -> int:
        return self.topk * self.span * self.q_heads * self.head_dim * 4


@dataclass(frozen=True)
class ExtraKeysShape:
    """One token of DeepSeek V4: its window, and `topk` or all of its compressed keys."""

    context: int
    compress_ratio: int
    topk: int | None = None
    heads: int = 64

    window = 128
    head_dim = 512
    written_bytes = 0

    @property
    def compressed(self) -> int:
        return self.context // self.compress_ratio

    @property
    def keys(self) -> int:
        return self.window + (self.topk or self.compressed)

    @property
    def bytes(self) -> int:
        return self.keys * self.head_dim * 2

    @property
    def flops(self) -> int:
        return self.keys * self.heads * self.head_dim * 4


@dataclass(frozen=True)
class IndexerShape:
    """The choice of one token's keys. With `block`, each head also keeps its local block."""

    heads: int
    context: int
    topk: int
    head_dim: int = 128
    weighted: bool = True
    compress_ratio: int = 1
    tail: bool = False
    block: int | None = None

    written_bytes = 0

    @property
    def keys(self) -> int:
        return self.context // self.compress_ratio

    @property
    def bytes(self) -> int:
        return self.keys * self.head_dim * 2

    @property
    def flops(self) -> int:
        return self.keys * self.heads * self.head_dim * 2


@dataclass(frozen=True)
class RecurrentShape:
    """Qwen3-Next's gated delta rule or Bamba's Mamba2 scan, in bfloat16 on float32 states."""

    mamba2: bool
    batch: int
    queries: int
    # Kimi Linear's gated delta rule instead, which has a decay for each key channel.
    kda: bool = False

    float32 = True  # What the kernels multiply in.

    @property
    def state(self) -> tuple[int, int, int]:
        return (128, 64, 128) if self.mamba2 else (32, 128, 128)

    @property
    def groups(self) -> int:
        """The heads of q and k, or of B and C."""
        return 1 if self.mamba2 else 32 if self.kda else 16

    @property
    def tokens(self) -> int:
        return self.batch * self.queries

    @property
    def bytes(self) -> int:
        """The states count once, as they do for the probe that updates them in place."""
        return self.batch * math.prod(self.state) * 4

    @property
    def written_bytes(self) -> int:
        """Written bytes count on a GPU, where the limit is a copy's reads plus its writes."""
        return self.bytes

    @property
    def flops(self) -> int:
        """A token updates the state and reads it out; the delta rule also predicts from it."""
        return self.tokens * math.prod(self.state) * (4 if self.mamba2 else 6)


@dataclass(frozen=True)
class LinearShape:
    """`linear` in bfloat16 or float32, by default into the MLP of SmolLM2-360M."""

    rows: int
    float32: bool = False
    inputs: int = 960
    outputs: int = 2560

    written_bytes = 0

    @property
    def bytes(self) -> int:
        return self.inputs * self.outputs * (4 if self.float32 else 2)

    @property
    def flops(self) -> int:
        return self.rows * self.inputs * self.outputs * 2


@dataclass(frozen=True)
class PoolShape:
    """Two requests through a `BlockPool`. This has no limit and no peer."""

    blocks: int

    request_blocks = 64
    bytes = written_bytes = 0
    flops = 0


@dataclass(frozen=True)
class FormatShape:
    """One sequence of attention or MLA, over any format of the cache. This has no limit."""

    queries: int
    context: int
    mla_heads: int | None = None
    kv_format: str | None = None

    bytes = written_bytes = 0
    flops = 0


@dataclass(frozen=True)
class BindShape:
    """`Plan.bind` for a step of attention. This has no limit and no peer."""

    step: Shape

    bytes = written_bytes = 0
    flops = 0


AnyShape = (
    Shape
    | MlaShape
    | SparseShape
    | ExtraKeysShape
    | IndexerShape
    | RecurrentShape
    | LinearShape
    | PoolShape
    | FormatShape
    | BindShape
)
