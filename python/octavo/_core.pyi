from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Generic, TypeVar, overload

import numpy
from numpy.typing import NDArray

import octavo._types


__version__: str

class AttentionSpec:
    """
    What stays the same for every step of a model.

    ``q_heads`` is any multiple of ``kv_heads``. ``head_dim`` and ``v_head_dim`` (by default the
    same) are multiples of 8 up to 576. ``block_size`` is the tokens per page, from 1. ``dtype``
    is that of queries, keys and values: float32, bfloat16 or float16. With
    ``shard=(rank, world, interleave)``, runs of ``interleave`` positions go to the ranks in turn, and
    the cache and table hold only this rank's. With ``topk`` the attention is sparse, and ``run`` takes
    ``indices`` up to that wide. The other arguments are as in ``attention``.
    """

    def __init__(self, q_heads: int, kv_heads: int, head_dim: int, block_size: int, dtype: octavo._types.DType = 'float32', *, v_head_dim: int | None = None, kv_format: str | None = None, window: octavo._types.Window | None = None, chunk: int | None = None, chunk_lookback: int = 0, clamp_ranges: bool = False, softcap: float | None = None, shard: tuple[int, int, int] | None = None, topk: int | None = None, index_block_size: int | None = None) -> None: ...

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

    @property
    def shard(self) -> tuple[int, int, int]: ...

    @property
    def topk(self) -> int | None: ...

    @property
    def index_block_size(self) -> int | None: ...

    @property
    def row_size(self) -> int:
        """The last size of ``k_cache``."""

    @property
    def v_row_size(self) -> int:
        """The last size of ``v_cache``."""

    def __eq__(self, other: object, /) -> bool: ...

    def __hash__(self) -> int: ...

    def __reduce__(self) -> tuple[Any, ...]: ...

    @property
    def dtype(self) -> str: ...

    def __repr__(self) -> str: ...

class Batch:
    """
    The sequences of one step.

    ``query_lens`` is ``[seqs]``. Attention needs ``kv_lens``, ``[seqs]`` with the step's own tokens
    counted, and ``block_table``, ``[seqs, max_blocks]``. The recurrent layers need ``state_slots``,
    ``[seqs]``. One batch may serve both. Each is an int32 or int64 array, which is read by
    ``Plan.bind`` and not before, or a list, which is copied. ``causal``, ``ranges``, ``parents``,
    ``q_starts`` and ``kv_starts`` are as in ``attention``; ``has_state`` and ``save_slots`` as in
    ``gated_delta_rule``.

    A sequence whose ``query_len`` is 0, or that stands past ``num_seqs``, is padding. Its
    ``kv_len``, slot and table row may hold anything, and so may each table entry that no query sees.
    """

    def __init__(self, query_lens: octavo._types.Integers, kv_lens: octavo._types.Integers | None = None, block_table: octavo._types.Integers | None = None, *, num_seqs: int | None = None, causal: bool | octavo._types.Integers = True, ranges: octavo._types.Integers | None = None, parents: octavo._types.Integers | None = None, state_slots: octavo._types.Integers | None = None, has_state: bool | octavo._types.Integers | None = None, save_slots: octavo._types.Integers | None = None, q_starts: octavo._types.Integers | None = None, kv_starts: octavo._types.Integers | None = None) -> None: ...

_Spec = TypeVar("_Spec")

_Binding = TypeVar("_Binding")

class Plan(Generic[_Spec, _Binding]):
    """
    A spec, and the largest step that it will run.

    Page ids are below ``num_blocks``. ``device`` is where the scratch and the data lie: ``"cpu"``,
    ``"cuda"``, ``"cuda:1"`` or a torch device. ``max_threads`` is by default the current number of
    threads; on a GPU it counts thread blocks, and is best left out. The limits fix ``scratch_bytes``,
    and never change a result's bits. Threads may share a plan, each with its own scratch.
    """

    @overload
    def __init__(self: Plan[AttentionSpec, Binding], spec: AttentionSpec, *, num_blocks: int, max_tokens: int, max_seqs: int, max_kv_len: int, max_threads: int | None = None, device: octavo._types.Device = 'cpu') -> None: ...

    @overload
    def __init__(self: Plan[MlaSpec, MlaBinding], spec: MlaSpec, *, num_blocks: int, max_tokens: int, max_seqs: int, max_kv_len: int, max_threads: int | None = None, device: octavo._types.Device = 'cpu') -> None: ...

    @overload
    def __init__(self: Plan[IndexerSpec, IndexerBinding], spec: IndexerSpec, *, num_blocks: int, max_tokens: int, max_seqs: int, max_kv_len: int, max_threads: int | None = None, device: octavo._types.Device = 'cpu') -> None: ...

    @overload
    def __init__(self: Plan[GatedDeltaSpec, GatedDeltaBinding], spec: GatedDeltaSpec, *, num_slots: int, max_tokens: int, max_seqs: int, max_threads: int | None = None, device: octavo._types.Device = 'cpu') -> None: ...

    @overload
    def __init__(self: Plan[Mamba2Spec, Mamba2Binding], spec: Mamba2Spec, *, num_slots: int, max_tokens: int, max_seqs: int, max_threads: int | None = None, device: octavo._types.Device = 'cpu') -> None: ...

    @overload
    def __init__(self: Plan[Conv1dSpec, Conv1dBinding], spec: Conv1dSpec, *, num_slots: int, max_tokens: int, max_seqs: int, max_threads: int | None = None, device: octavo._types.Device = 'cpu') -> None: ...

    @property
    def spec(self) -> _Spec: ...

    @property
    def device(self) -> str: ...

    @property
    def scratch_bytes(self) -> int:
        """The size of scratch that ``bind`` needs."""

    def bind(self, scratch: octavo._types.Array, batch: Batch) -> _Binding:
        """
        Check a step, and write its schedule into ``scratch``.

        ``scratch`` is a uint8 array with any content. The lengths are copied; the table is borrowed.
        """

    def _unsplit(self) -> Plan[_Spec, _Binding]: ...

class Binding:
    """
    One step, ready to run for each layer.

    It is a view of its scratch. After another ``bind`` there with the same plan and table array it
    runs the new step; if its schedule is overwritten it raises. Its calls release the GIL, and
    threads that share a scratch take turns.
    """

    @property
    def spec(self) -> AttentionSpec: ...

    def append(self, k: octavo._types.Array, v: octavo._types.Array, k_cache: octavo._types.Array, v_cache: octavo._types.Array, *, k_scale: octavo._types.Floats | None = None, v_scale: octavo._types.Floats | None = None) -> None:
        """
        Store the step's keys and values at the end of each sequence.

        ``k`` and ``v`` are ``[tokens, kv_heads, dim]``; rows past ``sum(query_lens)`` are not read.
        Two tokens that the table sends to one slot are refused. The scales are as in ``attention``.
        """

    def run(self, q: octavo._types.Array, k_cache: octavo._types.Array, v_cache: octavo._types.Array, *, out: octavo._types.Array | None = None, lse: octavo._types.Array | None = None, scale: float | None = None, sinks: octavo._types.Floats | None = None, alibi_slopes: octavo._types.Floats | None = None, k_scale: octavo._types.Floats | None = None, v_scale: octavo._types.Floats | None = None, indices: octavo._types.Integers | None = None) -> octavo._types.Array:
        """
        Attend, and return ``out``. The arguments are those of ``attention``.

        ``lse``, if given, is a ``[tokens, q_heads]`` float32 array to fill. With ``out`` given, no
        array is allocated.
        """

    def check(self) -> None:
        """
        Raise ``ValueError`` if a kernel has met bad metadata on the GPU since ``bind``.

        Such a sequence is treated as padding. This call waits for the stream. On the CPU there is
        nothing to wait for: ``bind`` itself raises.
        """

    def describe(self) -> dict[str, Any]:
        """
        Report each live sequence's segments, tiles, padded heads, tasks and shared keys.
        """

def attention(q: octavo._types.Array, k_cache: octavo._types.Array, v_cache: octavo._types.Array, query_lens: octavo._types.Integers, kv_lens: octavo._types.Integers, block_table: octavo._types.Integers, *, scale: float | None = None, causal: bool | octavo._types.Integers = True, window: octavo._types.Window | None = None, chunk: int | None = None, chunk_lookback: int = 0, clamp_ranges: bool = False, softcap: float | None = None, ranges: octavo._types.Integers | None = None, parents: octavo._types.Integers | None = None, q_starts: octavo._types.Integers | None = None, kv_starts: octavo._types.Integers | None = None, sinks: octavo._types.Floats | None = None, alibi_slopes: octavo._types.Floats | None = None, k_scale: octavo._types.Floats | None = None, v_scale: octavo._types.Floats | None = None, dtype: octavo._types.DType | None = None, kv_format: str | None = None, indices: octavo._types.Integers | None = None, index_block_size: int | None = None, out: octavo._types.Array | None = None, return_lse: bool = False) -> octavo._types.Array:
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
        q_starts: ``[seqs]``: the position of the first query, if not ``kv_len - query_len``.
        kv_starts: ``[seqs]``: the first key that any query sees. Those before it are padding.
        sinks: ``[q_heads]`` float32: one more logit with no value. It counts in ``lse``.
        alibi_slopes: ``[q_heads]`` float32: ``slope * abs(p - j)`` is taken off each score.
        k_scale: For a quantized cache, a number or ``[kv_heads]``: a key is the stored one times this.
        v_scale: The same for values.
        dtype: ``"bfloat16"`` to take uint16 arrays as its bits, since NumPy has no such type.
        kv_format: The name of what uint8 caches hold, such as ``"fp8_e4m3"``. docs/formats.md has
            them all, and ``AttentionSpec.row_size`` the bytes of a row.
        indices: ``[tokens, topk]`` or ``[tokens, kv_heads, topk]``: the positions in its own sequence
            that each token sees, in place of the causal rule. -1 may stand anywhere for none.
        index_block_size: With it, ``indices`` numbers blocks of this many positions, and inside a
            listed block the causal rule still holds.
        out: ``[tokens, q_heads, v_head_dim]`` to fill, in the dtype of ``q`` or float32.
        return_lse: Whether to return ``lse`` too: ``[tokens, q_heads]`` float32, base e.

    Returns:
        ``out``, or ``(out, lse)``. A row that is padding or sees no key has out 0 and lse -inf,
        or its sink if it is live and has one.
    """

def _batch_slots(query_lens: octavo._types.Integers, kv_lens: octavo._types.Integers, block_table: octavo._types.Integers, block_size: int, out: octavo._types.Array) -> None: ...

def append_kv(k: octavo._types.Array, v: octavo._types.Array, k_cache: octavo._types.Array, v_cache: octavo._types.Array, slots: octavo._types.Integers, *, k_scale: octavo._types.Floats | None = None, v_scale: octavo._types.Floats | None = None, dtype: octavo._types.DType | None = None, kv_format: str | None = None) -> None:
    """
    Store token ``t`` in page ``slots[t] // block_size``, row ``slots[t] % block_size``.

    ``k`` and ``v`` are ``[tokens, kv_heads, dim]``. A token with a negative slot is neither read
    nor stored. Of several tokens with one slot, the last wins. A quantized cache gets
    ``x / scale``, saturated. The keywords are as in ``attention``.
    """

class _DenseStep:
    def __init__(self, query_lens: octavo._types.Integers, kv_lens: octavo._types.Integers, block_table: octavo._types.Integers, causal: bool | octavo._types.Integers, q_starts: octavo._types.Integers, kv_starts: octavo._types.Integers, window: octavo._types.Window) -> None: ...

    def attend(self, query: octavo._types.Array, key: octavo._types.Array, value: octavo._types.Array, scale: float, softcap: float | None, sinks: octavo._types.Floats | None) -> octavo._types.Array:
        """
        From ``[batch, heads, tokens, dim]`` to ``[batch, tokens, heads, dim]``.
        """

def merge_states(outs: Sequence[octavo._types.Array], lses: Sequence[octavo._types.Array], *, dtype: octavo._types.DType | None = None) -> tuple[octavo._types.Array, octavo._types.Array]:
    """
    Join results over disjoint sets of keys, and return ``(out, lse)`` over their union.

    Each of ``outs`` is ``[tokens, heads, dim]``, and each of ``lses`` ``[tokens, heads]`` float32.
    A row whose lse is -inf is not read. ``dtype`` is as in ``attention``.
    """

class MlaSpec:
    """
    What stays the same for every step of an MLA model.

    ``head_dim`` counts the latent's ``v_dim`` channels and the rope's; it is even, up to 2048. With
    ``topk`` the attention is sparse, and ``run`` takes ``indices`` up to that wide. ``kv_format`` is
    None or one of ``mla_attention``'s. ``extra_topk`` bounds ``extra_indices`` likewise. The rest is
    as in ``AttentionSpec`` and ``mla_attention``.
    """

    def __init__(self, heads: int, block_size: int, dtype: octavo._types.DType = 'float32', *, head_dim: int = 576, v_dim: int = 512, kv_format: str | None = None, topk: int | None = None, shard: tuple[int, int, int] | None = None, window: int | None = None, compress_ratio: int | None = None, extra_topk: int | None = None) -> None: ...

    @property
    def heads(self) -> int: ...

    @property
    def block_size(self) -> int: ...

    @property
    def head_dim(self) -> int: ...

    @property
    def v_dim(self) -> int: ...

    @property
    def kv_format(self) -> str | None: ...

    @property
    def topk(self) -> int | None: ...

    @property
    def shard(self) -> tuple[int, int, int]: ...

    @property
    def window(self) -> int | None: ...

    @property
    def compress_ratio(self) -> int | None: ...

    @property
    def extra_topk(self) -> int | None: ...

    @property
    def row_size(self) -> int:
        """The last size of the cache."""

    def __eq__(self, other: object, /) -> bool: ...

    def __hash__(self) -> int: ...

    def __reduce__(self) -> tuple[Any, ...]: ...

    @property
    def dtype(self) -> str: ...

    def __repr__(self) -> str: ...

class MlaBinding:
    """One step of MLA. It lives and behaves as a ``Binding``."""

    @property
    def spec(self) -> MlaSpec: ...

    def append(self, kv: octavo._types.Array, kv_cache: octavo._types.Array) -> None:
        """
        Store the step's ``[tokens, head_dim]`` rows at the end of each sequence.
        """

    def run(self, q: octavo._types.Array, kv_cache: octavo._types.Array, *, scale: float, indices: octavo._types.Integers | None = None, sinks: octavo._types.Floats | None = None, extra_kv_cache: octavo._types.Array | None = None, extra_block_table: octavo._types.Integers | None = None, extra_indices: octavo._types.Integers | None = None, out: octavo._types.Array | None = None, lse: octavo._types.Array | None = None) -> octavo._types.Array:
        """
        Attend, and return ``out``. The arguments are those of ``mla_attention``.
        """

    def check(self) -> None:
        """
        Raise ``ValueError`` if a kernel has met bad metadata on the GPU since ``bind``.

        Such a sequence is treated as padding. This call waits for the stream. On the CPU there is
        nothing to wait for: ``bind`` itself raises.
        """

    def describe(self) -> dict[str, Any]:
        """
        As ``Binding.describe``. If the spec has a ``topk``, keys are counted along a full list.
        """

def mla_attention(q: octavo._types.Array, kv_cache: octavo._types.Array, query_lens: octavo._types.Integers, kv_lens: octavo._types.Integers, block_table: octavo._types.Integers, *, scale: float, v_dim: int = 512, causal: bool | octavo._types.Integers = True, parents: octavo._types.Integers | None = None, indices: octavo._types.Integers | None = None, window: int | None = None, sinks: octavo._types.Floats | None = None, compress_ratio: int | None = None, extra_kv_cache: octavo._types.Array | None = None, extra_block_table: octavo._types.Integers | None = None, extra_indices: octavo._types.Integers | None = None, dtype: octavo._types.DType | None = None, kv_format: str | None = None, out: octavo._types.Array | None = None, return_lse: bool = False) -> octavo._types.Array:
    """
    Latent attention, dense or sparse, at any number of heads, in one call.

    Args:
        q: ``[tokens, heads, head_dim]``, with the keys' weights absorbed.
        kv_cache: ``[blocks, block_size, head_dim]``. A row is the key of all heads, and its first
            ``v_dim`` channels are the value.
        scale: Multiplies ``q . k``. It comes from the head before absorption, so it has no default.
        indices: ``[tokens, topk]``: the positions in its own sequence that each token sees, in
            place of the causal rule. -1 may stand anywhere for none.
        window: In place of ``indices``: a token sees the last this many positions, up to its own.
        compress_ratio: The extra cache has one key for each group of this many positions. Without
            ``extra_indices``, a token sees those of all groups that end at or before its position.
        extra_kv_cache: A second cache in the same format, with any block size. Its keys join the
            softmax over ``window`` or ``indices``.
        extra_block_table: ``[seqs, max_blocks]`` page ids of the extra cache.
        extra_indices: ``[tokens, extra_topk]``: the extra keys that each token sees, or -1.
        kv_format: For a uint8 cache of FlashMLA's records: ``"fp8_ds_mla"`` (656 bytes),
            ``"fp8_ds_v4_mla"`` (584) or ``"fp8_ds_v41_mla"`` (528).
        out: ``[tokens, heads, v_dim]`` to fill, in the dtype of ``q`` or float32.

    The other arguments and the result are as in ``attention``.
    """

def append_mla(kv: octavo._types.Array, kv_cache: octavo._types.Array, slots: octavo._types.Integers, *, v_dim: int = 512, dtype: octavo._types.DType | None = None, kv_format: str | None = None) -> None:
    """
    As ``append_kv``, for ``[tokens, head_dim]`` rows that all heads share.

    They are MLA's, or the indexer's keys. ``v_dim`` counts only with a ``kv_format``.
    """

class IndexerSpec:
    """
    What stays the same for every step of an indexer. See ``indexer_topk``.
    """

    def __init__(self, heads: int, head_dim: int, block_size: int, dtype: octavo._types.DType = 'float32', *, topk: int, compress_ratio: int = 1, tail: bool = False, index_block_size: int | None = None, local_blocks: int = 0) -> None: ...

    @property
    def heads(self) -> int: ...

    @property
    def head_dim(self) -> int: ...

    @property
    def block_size(self) -> int: ...

    @property
    def topk(self) -> int: ...

    @property
    def compress_ratio(self) -> int: ...

    @property
    def tail(self) -> bool: ...

    @property
    def index_block_size(self) -> int | None: ...

    @property
    def local_blocks(self) -> int: ...

    def __eq__(self, other: object, /) -> bool: ...

    def __hash__(self) -> int: ...

    def __reduce__(self) -> tuple[Any, ...]: ...

    @property
    def dtype(self) -> str: ...

    def __repr__(self) -> str: ...

class IndexerBinding:
    """One step of an indexer. It lives as a ``Binding`` does."""

    @property
    def spec(self) -> IndexerSpec: ...

    def append(self, k: octavo._types.Array, k_cache: octavo._types.Array) -> None:
        """
        Store the step's ``[tokens, head_dim]`` keys at the end of each sequence. With a ``compress_ratio``, only the rows of tokens that end a group are read.
        """

    def run(self, q: octavo._types.Array, weights: octavo._types.Array | None, k_cache: octavo._types.Array, *, out: octavo._types.Array | None = None) -> octavo._types.Array:
        """
        Choose the keys, and return ``out``. The arguments are those of ``indexer_topk``.
        """

    def check(self) -> None:
        """
        Raise ``ValueError`` if a kernel has met bad metadata on the GPU since ``bind``.

        Such a sequence is treated as padding. This call waits for the stream. On the CPU there is
        nothing to wait for: ``bind`` itself raises.
        """

def indexer_topk(q: octavo._types.Array, weights: octavo._types.Array | None, k_cache: octavo._types.Array, query_lens: octavo._types.Integers, kv_lens: octavo._types.Integers, block_table: octavo._types.Integers, *, topk: int, compress_ratio: int = 1, tail: bool = False, index_block_size: int | None = None, local_blocks: int = 0, causal: bool | octavo._types.Integers = True, parents: octavo._types.Integers | None = None, dtype: octavo._types.DType | None = None, out: octavo._types.Array | None = None) -> octavo._types.Array:
    """
    Choose each token's ``topk`` keys for sparse attention, in one call.

    A key's score is the sum over heads of ``weights * relu(q . key)``. Of equal scores the lower
    position wins, and NaN is the highest.

    Args:
        q: ``[tokens, heads, head_dim]``.
        weights: ``[tokens, heads]``, in float32 or the dtype of ``q``; or None for 1.
        k_cache: ``[blocks, block_size, head_dim]``. ``append_mla`` writes it.
        compress_ratio: The cache has one key for each group of this many positions, and lists number
            the groups. A token sees a group's key if it sees the group's last position.
        tail: Whether a list has one more entry: the token's unfinished group, if there is one.
        index_block_size: Each head chooses its own blocks of this many positions, by the highest
            ``q . key`` in each. ``weights`` must be None.
        local_blocks: Of the ``topk`` blocks, this many are the last that the token sees.

    The other arguments are as in ``attention``.

    Returns:
        ``[tokens, topk]`` int32, one wider with a ``tail``, or ``[tokens, heads, topk]`` with an
        ``index_block_size``: the entries in ascending order, and then -1.
    """

class GatedDeltaSpec:
    """The sizes of a ``gated_delta_rule`` layer, for ``Plan``."""

    def __init__(self, k_heads: int, v_heads: int, k_dim: int, v_dim: int, dtype: octavo._types.DType = 'float32', *, normalize_qk: bool = False) -> None: ...

    def __eq__(self, other: object, /) -> bool: ...

    def __hash__(self) -> int: ...

    def __reduce__(self) -> tuple[Any, ...]: ...

    @property
    def dtype(self) -> str: ...

    def __repr__(self) -> str: ...

    @property
    def k_heads(self) -> int: ...

    @property
    def v_heads(self) -> int: ...

    @property
    def k_dim(self) -> int: ...

    @property
    def v_dim(self) -> int: ...

    @property
    def normalize_qk(self) -> bool: ...

class GatedDeltaBinding:
    """
    One step of a recurrent layer, ready to run for each layer.

    It is a view of its scratch. After another ``bind`` there with the same plan it runs the new step;
    if its schedule is overwritten it raises. ``run`` releases the GIL.
    """

    @property
    def spec(self) -> GatedDeltaSpec: ...

    def check(self) -> None:
        """
        Raise ``ValueError`` if a kernel has met bad metadata on the GPU since ``bind``.

        Such a sequence is treated as padding. This call waits for the stream. On the CPU there is
        nothing to wait for: ``bind`` itself raises.
        """

    def run(self, q: octavo._types.Array, k: octavo._types.Array, v: octavo._types.Array, g: octavo._types.Array, beta: octavo._types.Array, state: octavo._types.Array, *, scale: float | None = None, out: octavo._types.Array | None = None) -> octavo._types.Array:
        """Return ``out``. The arguments are those of ``gated_delta_rule``."""

def gated_delta_rule(q: octavo._types.Array, k: octavo._types.Array, v: octavo._types.Array, g: octavo._types.Array, beta: octavo._types.Array, state: octavo._types.Array, query_lens: octavo._types.Integers, state_slots: octavo._types.Integers, *, scale: float | None = None, normalize_qk: bool = False, has_state: bool | octavo._types.Integers | None = None, save_slots: octavo._types.Integers | None = None, dtype: octavo._types.DType | None = None, out: octavo._types.Array | None = None) -> octavo._types.Array:
    """
    Step Gated DeltaNet states through a mixed batch, in place.

    For each token, ``S = exp(g) S``, ``S += k (beta (v - S.T k)).T`` and ``out = scale S.T q``.

    Args:
        q: ``[tokens, k_heads, k_dim]``.
        k: The same.
        v: ``[tokens, v_heads, v_dim]``, with any multiple of ``k_heads``. ``out`` is like it.
        g: ``[tokens, v_heads]``, the log of the decay, or ``[tokens, v_heads, k_dim]`` for a decay of
            each key channel (KDA). Like ``beta``, it may be float32.
        beta: ``[tokens, v_heads]``.
        state: ``[slots, v_heads, k_dim, v_dim]`` float32.
        scale: By default ``k_dim ** -0.5``.
        normalize_qk: Whether ``q`` and ``k`` are first divided by ``sqrt(|x|^2 + 1e-6)``.
        query_lens: ``[seqs]``. The sequences lie back to back, and further rows are padding.
        state_slots: ``[seqs]``: the slot that each starts from. A negative one marks padding.
        has_state: One flag, or ``[seqs]``. Where it is false, the sequence starts from zeros.
        save_slots: ``[tokens]``: where the state after each token goes, or -1. Without it, each
            final state goes back to its slot. A slot that is written must be one sequence's alone.
        dtype: ``"bfloat16"`` to take uint16 arrays as its bits, since NumPy has no such type.
        out: An array to fill, in the activations' dtype or float32.

    Returns:
        ``out``. Its rows of padding are 0.
    """

class Mamba2Spec:
    """The sizes of a ``mamba2_scan`` layer, for ``Plan``."""

    def __init__(self, heads: int, groups: int, head_dim: int, state_dim: int, dtype: octavo._types.DType = 'float32') -> None: ...

    def __eq__(self, other: object, /) -> bool: ...

    def __hash__(self) -> int: ...

    def __reduce__(self) -> tuple[Any, ...]: ...

    @property
    def dtype(self) -> str: ...

    def __repr__(self) -> str: ...

    @property
    def heads(self) -> int: ...

    @property
    def groups(self) -> int: ...

    @property
    def head_dim(self) -> int: ...

    @property
    def state_dim(self) -> int: ...

class Mamba2Binding:
    """
    One step of a recurrent layer, ready to run for each layer.

    It is a view of its scratch. After another ``bind`` there with the same plan it runs the new step;
    if its schedule is overwritten it raises. ``run`` releases the GIL.
    """

    @property
    def spec(self) -> Mamba2Spec: ...

    def check(self) -> None:
        """
        Raise ``ValueError`` if a kernel has met bad metadata on the GPU since ``bind``.

        Such a sequence is treated as padding. This call waits for the stream. On the CPU there is
        nothing to wait for: ``bind`` itself raises.
        """

    def run(self, x: octavo._types.Array, dt: octavo._types.Array, A: octavo._types.Array, B: octavo._types.Array, C: octavo._types.Array, state: octavo._types.Array, *, D: octavo._types.Array | None = None, out: octavo._types.Array | None = None) -> octavo._types.Array:
        """Return ``out``. The arguments are those of ``mamba2_scan``."""

def mamba2_scan(x: octavo._types.Array, dt: octavo._types.Array, A: octavo._types.Array, B: octavo._types.Array, C: octavo._types.Array, state: octavo._types.Array, query_lens: octavo._types.Integers, state_slots: octavo._types.Integers, *, D: octavo._types.Array | None = None, has_state: bool | octavo._types.Integers | None = None, save_slots: octavo._types.Integers | None = None, dtype: octavo._types.DType | None = None, out: octavo._types.Array | None = None) -> octavo._types.Array:
    """
    Step Mamba2 states through a mixed batch, in place.

    For each token, ``H = exp(dt A) H + dt x B.T`` and ``out = H C + D x``.

    Args:
        x: ``[tokens, heads, head_dim]``. ``out`` is like it.
        dt: ``[tokens, heads]``, after the softplus. Like ``A`` and ``D``, it may be float32.
        A: ``[heads]``, negative.
        B: ``[tokens, groups, state_dim]``, where ``groups`` divides ``heads``.
        C: The same.
        state: ``[slots, heads, head_dim, state_dim]`` float32.
        D: ``[heads]``.
        query_lens: ``[seqs]``. The sequences lie back to back, and further rows are padding.
        state_slots: ``[seqs]``: the slot that each starts from. A negative one marks padding.
        has_state: One flag, or ``[seqs]``. Where it is false, the sequence starts from zeros.
        save_slots: ``[tokens]``: where the state after each token goes, or -1. Without it, each
            final state goes back to its slot. A slot that is written must be one sequence's alone.
        dtype: ``"bfloat16"`` to take uint16 arrays as its bits, since NumPy has no such type.
        out: An array to fill, in the activations' dtype or float32.

    Returns:
        ``out``. Its rows of padding are 0.
    """

class Conv1dSpec:
    """The sizes of a ``causal_conv1d`` layer, for ``Plan``."""

    def __init__(self, channels: int, width: int, dtype: octavo._types.DType = 'float32', *, activation: str | None = None) -> None: ...

    def __eq__(self, other: object, /) -> bool: ...

    def __hash__(self) -> int: ...

    def __reduce__(self) -> tuple[Any, ...]: ...

    @property
    def dtype(self) -> str: ...

    def __repr__(self) -> str: ...

    @property
    def channels(self) -> int: ...

    @property
    def width(self) -> int: ...

    @property
    def activation(self) -> str | None: ...

class Conv1dBinding:
    """
    One step of a recurrent layer, ready to run for each layer.

    It is a view of its scratch. After another ``bind`` there with the same plan it runs the new step;
    if its schedule is overwritten it raises. ``run`` releases the GIL.
    """

    @property
    def spec(self) -> Conv1dSpec: ...

    def check(self) -> None:
        """
        Raise ``ValueError`` if a kernel has met bad metadata on the GPU since ``bind``.

        Such a sequence is treated as padding. This call waits for the stream. On the CPU there is
        nothing to wait for: ``bind`` itself raises.
        """

    def run(self, x: octavo._types.Array, weight: octavo._types.Array, state: octavo._types.Array, *, bias: octavo._types.Array | None = None, out: octavo._types.Array | None = None) -> octavo._types.Array:
        """Return ``out``. The arguments are those of ``causal_conv1d``."""

def causal_conv1d(x: octavo._types.Array, weight: octavo._types.Array, state: octavo._types.Array, query_lens: octavo._types.Integers, state_slots: octavo._types.Integers, *, bias: octavo._types.Array | None = None, activation: str | None = None, has_state: bool | octavo._types.Integers | None = None, save_slots: octavo._types.Integers | None = None, dtype: octavo._types.DType | None = None, out: octavo._types.Array | None = None) -> octavo._types.Array:
    """
    Convolve each channel of a mixed batch with its own past.

    ``out[t] = activation(bias + sum(weight[:, i] * x[t - width + 1 + i] for i in range(width)))``.

    Args:
        x: ``[tokens, channels]``. ``out`` is like it.
        weight: ``[channels, width]``. Like ``bias`` and ``state``, it may be float32.
        state: ``[slots, width - 1, channels]`` with any strides: the last inputs, oldest first.
        bias: ``[channels]``.
        activation: None, or ``"silu"``, also called ``"swish"``.
        query_lens: ``[seqs]``. The sequences lie back to back, and further rows are padding.
        state_slots: ``[seqs]``: the slot that each starts from. A negative one marks padding.
        has_state: One flag, or ``[seqs]``. Where it is false, the sequence starts from zeros.
        save_slots: ``[tokens]``: where the state after each token goes, or -1. Without it, each
            final state goes back to its slot. A slot that is written must be one sequence's alone.
        dtype: ``"bfloat16"`` to take uint16 arrays as its bits, since NumPy has no such type.
        out: An array to fill, in the activations' dtype or float32.

    Returns:
        ``out``. Its rows of padding are 0.
    """

def linear(x: octavo._types.Array, weight: octavo._types.Array, bias: octavo._types.Array | None = None, *, out: octavo._types.Array | None = None) -> octavo._types.Array:
    """
    Return ``x @ weight.T + bias`` on the CPU, summed in float32 and rounded once.

    A row's bits ignore the other rows, their number and the threads.

    ``weight`` is ``[out, in]`` in float32, bfloat16 or float16. It is read in place, and either
    of its strides may be 1. ``x`` is ``[rows, in]`` in the weight's dtype or float32, and ``bias``
    is ``[out]`` in the weight's dtype. The result has x's dtype; ``out`` may also be float32.
    """

def _rms_norm(x: octavo._types.Array, weight: octavo._types.Array, eps: float, *, unit_offset: bool = False) -> octavo._types.Array:
    """
    RMSNorm of each row, rounded as Llama's, or with ``unit_offset`` as Gemma's.
    """

def _activate(x: octavo._types.Array, kind: str) -> octavo._types.Array:
    """
    The activation ``kind`` of ``[rows, channels]``. An element's bits ignore its place.
    """

def _log_softmax(x: octavo._types.Array) -> octavo._types.Array:
    """The log-softmax of each row, in float32."""

class _Decoder:
    """
    A Llama-like model over weights that it borrows.

    A projection is ``(weight, bias)`` and a norm ``(weight, eps)``. Add all layers before ``run``.
    """

    def __init__(self, norm: tuple[octavo._types.Array, float], head: tuple[octavo._types.Array, octavo._types.Array | None], unit_offset: bool) -> None: ...

    def add_layer(self, *, attention_in: tuple[octavo._types.Array, float], q: tuple[octavo._types.Array, octavo._types.Array | None], k: tuple[octavo._types.Array, octavo._types.Array | None], v: tuple[octavo._types.Array, octavo._types.Array | None], q_norm: tuple[octavo._types.Array, float] | None, k_norm: tuple[octavo._types.Array, float] | None, scale: float, o: tuple[octavo._types.Array, octavo._types.Array | None], attention_out: tuple[octavo._types.Array, float] | None, mlp_in: tuple[octavo._types.Array, float], gate: tuple[octavo._types.Array, octavo._types.Array | None], up: tuple[octavo._types.Array, octavo._types.Array | None], activation: str, down: tuple[octavo._types.Array, octavo._types.Array | None], mlp_out: tuple[octavo._types.Array, float] | None) -> None: ...

    def run(self, x: octavo._types.Array, kept: octavo._types.Array, layers: Sequence[tuple[Binding, octavo._types.Array, octavo._types.Array, octavo._types.Array, octavo._types.Array]]) -> octavo._types.Array:
        """
        Take the embeddings ``x`` through the model, and return the logits of the rows ``kept``.

        Each of ``layers`` is ``(binding, k_cache, v_cache, cos, sin)``.
        """

class CacheLayout:
    """How a KV cache is cut into blocks, and which may hold live data."""

    def __init__(self, kv_blocks: int, kv_block_size: int, kernel_block_size: int | None = None, shared: bool = False) -> None: ...

    def __eq__(self, other: object, /) -> bool: ...

    def __hash__(self) -> int: ...

    def __reduce__(self) -> tuple[Any, ...]: ...

    @staticmethod
    def for_state(kv_blocks: int, state_bytes: int, token_bytes: int, kernel_block_size: int | None = None, shared: bool = False, align: int = 16) -> CacheLayout:
        """
        The layout with the smallest KV block that has the bytes of one recurrent state.

        Its size is a multiple of ``align`` and of ``kernel_block_size``.
        """

    @property
    def kv_blocks(self) -> int: ...

    @property
    def kv_block_size(self) -> int: ...

    @property
    def kernel_block_size(self) -> int: ...

    @property
    def shared(self) -> bool:
        """Whether the spare is a whole KV block."""

    @property
    def split(self) -> int:
        """Kernel blocks in each KV block."""

    @property
    def live_blocks(self) -> int:
        """Kernel blocks that requests may own: a plan's ``num_blocks``."""

    @property
    def kernel_blocks(self) -> int:
        """Kernel blocks to allocate, with the spare."""

    @property
    def pad_block(self) -> int:
        """The last kernel block, which no request owns."""

    @property
    def pad_state_slot(self) -> int:
        """The pad id of a pool with one recurrent state per KV block."""

    def pad_slots(self, n: int, speculate: int = 0) -> NDArray[numpy.int64]:
        """
        Write slots in the pad block, for ``n`` padding rows of ``1 + speculate`` tokens.
        """

    def expand(self, block_table: octavo._types.Integers) -> NDArray[numpy.int32]:
        """
        Turn a table of KV blocks into one of kernel blocks.

        An entry that is negative or ``kv_blocks`` becomes the pad block.
        """

    def check(self, k_cache: octavo._types.Array) -> None:
        """
        Raise ValueError if the cache has no spare block, or blocks of another size.
        """

    def __repr__(self) -> str: ...

class BlockPool:
    """
    Hands KV blocks and state slots out to requests, which are any 64-bit integers.
    """

    def __init__(self, layout: CacheLayout, prefix_cache: bool = False, *, window: int | None = None, state_slots: int = 0, speculate: int = 0) -> None: ...

    def lookup(self, tokens: octavo._types.Integers, limit: int | None = None, salt: str | bytes | int | None = None) -> int:
        """Return what ``admit`` would, and change nothing."""

    @staticmethod
    def lookup_all(pools: Sequence[BlockPool], tokens: octavo._types.Integers, limit: int | None = None, salt: str | bytes | int | None = None) -> int:
        """
        Return the longest hit that all of a model's pools have: each one's ``limit`` in ``admit``.
        """

    def admit(self, request: int, tokens: octavo._types.Integers, limit: int | None = None, salt: str | bytes | int | None = None) -> int:
        """
        Register a request with its prompt, and return how many of those tokens are cached.

        They are whole KV blocks, at most ``limit`` tokens, and never the last token.
        ``salt`` names a tenant, an adapter or an image: other salts share no block.
        """

    def fork(self, parent: int, child: int) -> tuple[list[tuple[int, int]], list[tuple[int, int]]] | None:
        """
        Register ``child`` with the parent's committed tokens, sharing their full blocks.

        Return ``(pages, states)``: the ``(source, destination)`` pairs to copy in every layer
        before either request steps again. If the pool has no room, take nothing and return None.
        """

    def reserve(self, request: int, n: int) -> bool:
        """
        Make room for ``n`` tokens after the committed ones, or take nothing and return False.
        """

    def state_step(self, requests: octavo._types.Integers, query_lens: octavo._types.Integers, drafts: octavo._types.Integers | None = None) -> tuple[NDArray[numpy.int32], NDArray[numpy.bool_], NDArray[numpy.int32]]:
        """
        Return a step's ``state_slots``, ``has_state`` and ``save_slots``.

        ``drafts`` says how many of each request's last tokens may be rejected.
        """

    def commit(self, request: int, tokens: octavo._types.Integers) -> None:
        """Record the accepted tokens, once every layer has stored them."""

    def truncate(self, request: int, n: int) -> int:
        """
        Keep at most the first ``n`` committed tokens, and return how many are kept.

        They are fewer if ``n`` would cut a shared block, or if no state is saved there.
        """

    def release_before(self, request: int, n: int) -> None:
        """
        Take back the blocks wholly before position ``n``, which a window has left behind.
        """

    def free(self, request: int) -> None:
        """Forget the request, and take back its blocks and slots."""

    def table(self, requests: octavo._types.Integers) -> NDArray[numpy.int32]:
        """One row of kernel blocks per request, filled up with the pad block."""

    @property
    def free_blocks(self) -> int:
        """KV blocks that no request holds, cached ones included."""

    @property
    def free_state_slots(self) -> int:
        """State slots that no request holds, snapshots included."""

    def _grow(self, kv_blocks: int, state_slots: int) -> None: ...

    def _touched(self) -> tuple[int, int]: ...

    def _collide_hashes(self) -> None: ...

class Buckets:
    """The sizes that steps are padded to, in ascending order."""

    def __init__(self, sizes: octavo._types.Integers) -> None: ...

    def __eq__(self, other: object, /) -> bool: ...

    def __hash__(self) -> int: ...

    def __reduce__(self) -> tuple[Any, ...]: ...

    @staticmethod
    def linear(min: int, step: int, max: int, pad_max: int = 0, pad_percent: int = 25) -> Buckets:
        """
        Double from ``min`` past ``step``, then go up by ``step`` to ``max``.

        A size is left out if the next would then be padded by at most ``pad_max``
        (0 for no bound) and ``pad_percent`` of itself.
        """

    @staticmethod
    def exponential(min: int, step: int, max: int, count: int) -> Buckets:
        """``count`` sizes in equal ratios, rounded up to multiples of ``step``."""

    def cover(self, n: int) -> int:
        """
        Return the smallest bucket that is at least ``n``, or raise ValueError.
        """

    def worst_padding(self, relative: bool = False) -> dict[str, float]:
        """
        Report the size with the most padding, or with the largest share of it.
        """

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[int]: ...

    def __repr__(self) -> str: ...

class BucketGrid:
    """Buckets of several dimensions, in lexicographic order."""

    def __init__(self, shapes: Sequence[octavo._types.Integers]) -> None: ...

    @staticmethod
    def product(axes: Sequence[Buckets]) -> BucketGrid:
        """Every combination of the axes' sizes."""

    def __eq__(self, other: object, /) -> bool: ...

    def __hash__(self) -> int: ...

    def __reduce__(self) -> tuple[Any, ...]: ...

    @staticmethod
    def prefill(*, max_seqs: int, max_tokens: int, max_kv_len: int, block_size: int) -> BucketGrid:
        """
        Default (sequences, tokens of the longest query, blocks of the longest context).
        """

    @staticmethod
    def decode(*, max_seqs: int, max_kv_len: int, block_size: int, speculate: int = 0) -> BucketGrid:
        """Default (sequences, tokens of each query, blocks of the whole batch)."""

    def cover(self, shape: octavo._types.Integers) -> tuple[int, ...]:
        """
        Return the first bucket that is at least ``shape`` everywhere, or raise ValueError.
        """

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[tuple[int, ...]]: ...

    def __repr__(self) -> str: ...

class _Memory:
    def __init__(self, arrays: list[Any]) -> None: ...

    def checksum(self, most_bytes: int | None = None) -> int:
        """
        Hash the arrays, or an evenly spread sample of ``most_bytes`` from each.
        """

def _hash_identities(containers: list[Any]) -> int:
    """
    Hash the addresses of the objects that these dicts, lists and sets hold.
    """

def _hash_layouts(tensors: list[Any]) -> int:
    """Hash the addresses and the strides of torch's tensors."""

def _sample(logits: octavo._types.Array, draws: Sequence[tuple[int, float, float, float]]) -> list[int]:
    """
    Return a token for each ``(row, temperature, top_p, uniform)``, or -1 if the row's largest logit is not finite.
    """

def set_num_threads(n: int) -> None:
    """
    Set how many threads later calls use. torch's own setting is left alone.
    """

def num_threads() -> int:
    """
    Return the value last set, or else OpenMP's default within the container's quota.
    """

def cpu_isa() -> str:
    """
    Return the instruction set in use. The environment variable OCTAVO_ISA caps it.
    """

HEAD_DIM_STEP: int = 8

MAX_BLOCKS: int = 2147483647

MAX_HEADS: int = 1024

MAX_KV_LEN: int = 1073741824

MAX_MLA_DIM: int = 2048

MAX_SEQS: int = 1048576

MAX_STATE_DIM: int = 1024

MAX_STATE_SLOTS: int = 2147483647

MAX_THREADS: int = 1024

MAX_TOKENS: int = 16777216

ATTENTION_FORMATS: tuple[str, ...]

def _cuda() -> tuple[str, list[str], str]: ...

def _override_tuning(fields: Mapping[str, int]) -> dict[str, int]: ...

def _memory_under_limit() -> int | None: ...

def _choose_stream(stream: int | None) -> int | None: ...

def _compiler() -> str: ...

class _MemoryProbe:
    def __init__(self, memory: Annotated[NDArray[numpy.uint8], dict(order='C', device='cpu')], layer_bytes: int, piece_bytes: int, lists: Sequence[Sequence[int]]) -> None: ...

    def read(self, streams: int, lines_ahead: int) -> int: ...

    def update(self, streams: int, lines_ahead: int) -> None: ...

def _multiply_registers(flops: int, bfloat16: bool) -> None: ...
