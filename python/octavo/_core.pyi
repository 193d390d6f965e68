from collections.abc import Sequence
from typing import Annotated, Any, Generic, TypeVar

import numpy
from numpy.typing import NDArray

import octavo._types


__version__: str

class AttentionSpec:
    """
    What stays the same for every step of a model.

    ``q_heads`` is any multiple of ``kv_heads``. ``head_dim`` and ``v_head_dim`` (by default the
    same) are multiples of 8 up to 576. ``block_size`` is the tokens per page, from 1. ``dtype``
    is that of queries, keys and values: float32, bfloat16 or float16. The other arguments are as
    in ``attention``.
    """

    def __init__(self, q_heads: int, kv_heads: int, head_dim: int, block_size: int, dtype: octavo._types.DType = 'float32', *, v_head_dim: int | None = None, kv_format: str | None = None, window: octavo._types.Window | None = None, chunk: int | None = None, chunk_lookback: int = 0, clamp_ranges: bool = False, softcap: float | None = None) -> None: ...

    @property
    def q_heads(self) -> int: ...

    @property
    def kv_heads(self) -> int: ...

    @property
    def head_dim(self) -> int: ...

    @property
    def v_head_dim(self) -> int: ...

    @property
    def block_size(self) -> int: ...

    @property
    def dtype(self) -> str: ...

    @property
    def kv_format(self) -> str | None: ...

    @property
    def window(self) -> tuple[int | None, int | None]:
        """As ``(left, right)``."""

    @property
    def chunk(self) -> int | None: ...

    @property
    def chunk_lookback(self) -> int: ...

    @property
    def clamp_ranges(self) -> bool: ...

    @property
    def softcap(self) -> float | None: ...

    def __repr__(self) -> str: ...

class Batch:
    """
    The sequences of one step.

    ``query_lens`` and ``kv_lens`` are ``[seqs]``; a ``kv_len`` counts the step's own tokens.
    ``block_table`` is ``[seqs, max_blocks]``. Each is an int32 or int64 array, which is read by
    ``Plan.bind`` and not before, or a list, which is copied. ``causal`` is one flag or ``[seqs]``.
    ``ranges`` and ``parents`` are as in ``attention``.

    A sequence whose ``query_len`` is 0, or that stands past ``num_seqs``, is padding. Its
    ``kv_len`` and table row may hold anything, and so may each table entry that no query sees.
    """

    def __init__(self, query_lens: octavo._types.Integers, kv_lens: octavo._types.Integers, block_table: octavo._types.Integers, *, num_seqs: int | None = None, causal: bool | octavo._types.Integers = True, ranges: octavo._types.Integers | None = None, parents: octavo._types.Integers | None = None) -> None: ...

_Spec = TypeVar("_Spec")

_Binding = TypeVar("_Binding")

class Binding:
    """
    One step, ready to run for each layer.

    It is a view of its scratch. After another ``bind`` there with the same plan and table array it
    runs the new step; if its schedule is overwritten it raises. Both calls release the GIL.
    """

    def append(self, k: octavo._types.Array, v: octavo._types.Array, k_cache: octavo._types.Array, v_cache: octavo._types.Array, *, k_scale: octavo._types.Floats | None = None, v_scale: octavo._types.Floats | None = None) -> None:
        """
        Store the step's keys and values at the end of each sequence.

        ``k`` and ``v`` are ``[tokens, kv_heads, dim]``; rows past ``sum(query_lens)`` are not read.
        Two tokens that the table sends to one slot are refused. The scales are as in ``attention``.
        """

    def run(self, q: octavo._types.Array, k_cache: octavo._types.Array, v_cache: octavo._types.Array, *, out: octavo._types.Array | None = None, lse: octavo._types.Array | None = None, scale: float | None = None, sinks: octavo._types.Floats | None = None, alibi_slopes: octavo._types.Floats | None = None, k_scale: octavo._types.Floats | None = None, v_scale: octavo._types.Floats | None = None) -> octavo._types.Array:
        """
        Attend, and return ``out``. The arguments are those of ``attention``.

        ``lse``, if given, is a ``[tokens, q_heads]`` float32 array to fill. With ``out`` given, no
        array is allocated.
        """

    def describe(self) -> dict[str, Any]:
        """Report each live sequence's segments, tiles, padded heads and tasks."""

class Plan(Generic[_Spec, _Binding]):
    """
    A spec, and the largest step that it will run.

    Page ids are below ``num_blocks``. ``max_threads`` is by default the current number of threads.
    The limits fix ``scratch_bytes``, and never change a result's bits. Threads may share a plan,
    each with its own scratch.
    """

    def __init__(self: Plan[AttentionSpec, Binding], spec: AttentionSpec, *, num_blocks: int, max_tokens: int, max_seqs: int, max_kv_len: int, max_threads: int | None = None) -> None: ...

    @property
    def spec(self) -> _Spec: ...

    @property
    def scratch_bytes(self) -> int:
        """The size of scratch that ``bind`` needs."""

    def bind(self, scratch: octavo._types.Array, batch: Batch) -> _Binding:
        """
        Check a step, and write its schedule into ``scratch``.

        ``scratch`` is a uint8 array with any content. The lengths are copied; the table is borrowed.
        """

    def _unsplit(self) -> Plan[_Spec, _Binding]: ...

def attention(q: octavo._types.Array, k_cache: octavo._types.Array, v_cache: octavo._types.Array, query_lens: octavo._types.Integers, kv_lens: octavo._types.Integers, block_table: octavo._types.Integers, *, scale: float | None = None, causal: bool | octavo._types.Integers = True, window: octavo._types.Window | None = None, chunk: int | None = None, chunk_lookback: int = 0, clamp_ranges: bool = False, softcap: float | None = None, ranges: octavo._types.Integers | None = None, parents: octavo._types.Integers | None = None, sinks: octavo._types.Floats | None = None, alibi_slopes: octavo._types.Floats | None = None, k_scale: octavo._types.Floats | None = None, v_scale: octavo._types.Floats | None = None, dtype: octavo._types.DType | None = None, kv_format: str | None = None, out: octavo._types.Array | None = None, return_lse: bool = False) -> octavo._types.Array:
    """
    Paged attention over a mixed batch, in one call.

    Arrays are NumPy or torch, with any strides whose last is 1, and are used in place.

    Args:
        q: ``[tokens, q_heads, head_dim]``: the sequences back to back, then any padding.
        k_cache: ``[blocks, block_size, kv_heads, head_dim]``.
        v_cache: The same, with a last size of its own.
        query_lens: ``[seqs]``. A sequence with 0 is padding.
        kv_lens: ``[seqs]``, with this step's tokens: query ``i`` stands at position
            ``kv_len - query_len + i``.
        block_table: ``[seqs, max_blocks]`` page ids.
        scale: Multiplies ``q . k``; by default ``head_dim ** -0.5``.
        causal: One flag, or ``[seqs]``.
        window: A query at ``p`` sees keys ``j`` with ``abs(p - j) < window``. A pair admits
            ``p - left <= j <= p + right``, with None for no bound.
        chunk: In place of a window: a query sees no key before its own chunk of this size.
        chunk_lookback: How many earlier chunks it sees too.
        clamp_ranges: Whether the window's left bound holds inside ``ranges`` too.
        softcap: Each scaled score ``s`` becomes ``softcap * tanh(s / softcap)``.
        ranges: ``[seqs, max_ranges, 2]``: the first and last position of spans whose queries also
            see the whole span. They lie in order and apart; two equal ends are a filler.
        parents: ``[tokens]``, for draft trees: each token's parent, counted from its sequence's
            first token, whose own is -1. A chain (-1, 0, 1, ...) changes nothing.
        sinks: ``[q_heads]`` float32: one more logit with no value. It counts in ``lse``.
        alibi_slopes: ``[q_heads]`` float32: ``slope * abs(p - j)`` is taken off each score.
        k_scale: For an FP8 cache, a number or ``[kv_heads]``: a key is the stored one times this.
        v_scale: The same for values.
        dtype: ``"bfloat16"`` to take uint16 arrays as its bits, since NumPy has no such type.
        kv_format: ``"fp8_e4m3"`` to take uint8 caches as its bits.
        out: ``[tokens, q_heads, v_head_dim]`` to fill, in the dtype of ``q`` or float32.
        return_lse: Whether to return ``lse`` too: ``[tokens, q_heads]`` float32, base e.

    Returns:
        ``out``, or ``(out, lse)``. A row that is padding or sees no key has out 0 and lse -inf,
        or its sink if it is live and has one.
    """

def append_kv(k: octavo._types.Array, v: octavo._types.Array, k_cache: octavo._types.Array, v_cache: octavo._types.Array, slots: octavo._types.Integers, *, k_scale: octavo._types.Floats | None = None, v_scale: octavo._types.Floats | None = None, dtype: octavo._types.DType | None = None, kv_format: str | None = None) -> None:
    """
    Store token ``t`` in page ``slots[t] // block_size``, row ``slots[t] % block_size``.

    ``k`` and ``v`` are ``[tokens, kv_heads, dim]``. A token with a negative slot is neither read
    nor stored. Of several tokens with one slot, the last wins. An FP8 cache gets ``x / scale``,
    saturated at 448. The keywords are as in ``attention``.
    """

def merge_states(outs: Sequence[octavo._types.Array], lses: Sequence[octavo._types.Array], *, dtype: octavo._types.DType | None = None) -> tuple[octavo._types.Array, octavo._types.Array]:
    """
    Join results over disjoint sets of keys, and return ``(out, lse)`` over their union.

    Each of ``outs`` is ``[tokens, heads, dim]``, and each of ``lses`` ``[tokens, heads]`` float32.
    A row whose lse is -inf is not read. ``dtype`` is as in ``attention``.
    """

class CacheLayout:
    """How many pages a KV cache has, and which of them may hold live data."""

    def __init__(self, kv_blocks: int, kv_block_size: int) -> None: ...

    @property
    def kv_blocks(self) -> int: ...

    @property
    def kv_block_size(self) -> int: ...

    @property
    def live_blocks(self) -> int:
        """Pages that requests may own: a plan's ``num_blocks``."""

    @property
    def kernel_blocks(self) -> int:
        """Pages to allocate, with the spare."""

    @property
    def pad_block(self) -> int:
        """The spare page, which no request owns."""

    def __repr__(self) -> str: ...

class BlockPool:
    """Hands a cache's pages out to requests, which are any integers."""

    def __init__(self, layout: CacheLayout) -> None: ...

    def admit(self, request: int, tokens: octavo._types.Integers) -> int:
        """
        Register a request with its prompt, and return how many of those tokens are cached.
        """

    def reserve(self, request: int, n: int) -> bool:
        """
        Make room for ``n`` tokens after the committed ones, or take no page and return False.
        """

    def commit(self, request: int, tokens: octavo._types.Integers) -> None:
        """Record that these tokens now fill room that was reserved."""

    def truncate(self, request: int, n: int) -> None:
        """
        Keep the first ``n`` committed tokens, and take back the pages after them.
        """

    def release_before(self, request: int, n: int) -> None:
        """
        Take back the pages wholly before position ``n``, which a window has left behind.
        """

    def free(self, request: int) -> None:
        """Forget the request, and take back its pages."""

    def table(self, requests: octavo._types.Integers) -> NDArray[numpy.int32]:
        """One row of page ids per request, filled up with the pad block."""

    @property
    def free_blocks(self) -> int: ...

def set_num_threads(n: int) -> None:
    """
    Set how many threads later calls use. torch's own setting is left alone.
    """

def num_threads() -> int:
    """
    Return the value last set, or else OpenMP's default, which torch shares.
    """

def cpu_isa() -> str:
    """
    Return the instruction set in use. The environment variable OCTAVO_ISA caps it.
    """

def _compiler() -> str: ...

def _read_memory(data: Annotated[NDArray[numpy.uint8], dict(order='C', device='cpu', writable=False)], streams: int) -> None: ...

def _multiply_registers(flops: int) -> None: ...
