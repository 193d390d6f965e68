"""The contenders for attention."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import octavo
from octavo._bench.contenders import Call, Offer, WrongResultError, bind, check_close, seeded
from octavo._bench.pool import Pool
from octavo._bench.probes import Footprint
from octavo._bench.shapes import BindShape, Shape

_MAX_LAYERS = 4096
_GPU_BACK_ENDS = ("flash_attention", "cudnn_attention", "efficient_attention", "math")
# The math back end stores every score, so with more queries it is slow and needs gigabytes.
_MOST_MATH_QUERIES = 16

_Attend = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@lru_cache(maxsize=1)  # Every contender of a case needs them, and a long prompt's are slow to draw.
def queries(shape: Shape) -> torch.Tensor:
    size = (sum(shape.query_lens), shape.q_heads, shape.head_dim)
    return torch.randn(size, generator=seeded(1)).bfloat16()


def check(name: str, shape: Shape, out: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """Compare some queries of the last sequence, whose needed keys are [heads, keys, dim]."""
    seq, count = len(shape.query_lens) - 1, shape.query_lens[-1]
    q, first = queries(shape), shape.needed(seq).start
    for query in {0, count // 2, count - 1}:
        visible = shape.visible(seq, query)
        keys = slice(visible.start - first, visible.stop - first)
        rows = q[query - count].to(k.device, torch.float64).view(shape.kv_heads, -1, shape.head_dim)
        scores = rows @ k[:, keys].double().mT * shape.head_dim**-0.5
        if shape.softcap:
            scores = shape.softcap * (scores / shape.softcap).tanh()
        scores[..., [key - visible.start for key in shape.hidden(seq, query)]] = -torch.inf
        expected = (scores.softmax(-1) @ v[:, keys].double()).flatten(0, 1)
        check_close(name, shape, out[query - count], expected)


def _layers(shape: Shape, pool: Pool, blocks: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    dtype = torch.float8_e4m3fn if shape.fp8 else torch.bfloat16
    cut = partial(pool.layers, at_most=_MAX_LAYERS if shape.from_dram else 1, dtype=dtype)
    if shape.token_major:
        return cut(blocks, shape.block_size, shape.kv_heads, shape.head_dim)
    layers = cut(blocks, shape.kv_heads, shape.block_size, shape.head_dim)
    return [(k.transpose(1, 2), v.transpose(1, 2)) for k, v in layers]


def _table(shape: Shape) -> torch.Tensor:
    """Only the needed keys have pages, which are shuffled. The rest of the table is padding."""
    live, size = len(shape.kv_lens), shape.block_size
    seqs, keys = max(shape.padded_to[0], live), max(shape.padded_to[2], *shape.kv_lens)
    is_own = torch.zeros(seqs, -(-keys // size), dtype=torch.bool)
    for seq in range(live):
        is_own[seq, shape.needed(seq).start // size : -(-shape.kv_lens[seq] // size)] = True
    shared = slice(shape.shared // size)
    is_own[1:, shared] = False
    table = torch.full(is_own.shape, -1, dtype=torch.int32)
    table[is_own] = torch.randperm(int(is_own.sum()), generator=seeded(2)).int()
    table[:live, shared] = table[0, shared].clone()
    return table


def _step(
    shape: Shape, table: torch.Tensor, device: torch.device
) -> "tuple[octavo.Plan[Any, Any], octavo.Batch]":
    spec = octavo.AttentionSpec(
        shape.q_heads,
        shape.kv_heads,
        shape.head_dim,
        shape.block_size,
        torch.bfloat16,
        kv_format="fp8_e4m3" if shape.fp8 else None,
        window=shape.window,
        softcap=shape.softcap,
    )
    plan = octavo.Plan(
        spec,
        num_blocks=int(table.max()) + 1,
        max_tokens=max(shape.padded_to[1], sum(shape.query_lens)),
        max_seqs=len(table),
        max_kv_len=max(shape.padded_to[2], *shape.kv_lens),
        max_threads=shape.threads,
        device=device,
    )
    padding = (0,) * (len(table) - len(shape.kv_lens))
    lens = shape.query_lens + padding, shape.kv_lens + padding
    batch = octavo.Batch(*lens, table, causal=shape.causal, parents=shape.parents)
    return plan if shape.split else plan._unsplit(), batch


def octavo_attention(shape: Shape, pool: Pool) -> Call:
    """`Binding.run` on shuffled pages, for one layer after another."""
    table, live = _table(shape), sum(shape.query_lens)
    size = (max(shape.padded_to[1], live), shape.q_heads, shape.head_dim)
    q = torch.full(size, torch.nan, dtype=torch.bfloat16)
    q[:live] = queries(shape)
    q = q.to(pool.device)
    out = torch.empty_like(q)
    binding = bind(*_step(shape, table, pool.device), pool.device)

    layers = _layers(shape, pool, int(table.max()) + 1)
    binding.run(q, *layers[0], out=out)
    last = len(shape.kv_lens) - 1
    pages, first = table[last][table[last] >= 0], shape.needed(last).start % shape.block_size
    k, v = (cache[pages.long()].flatten(0, 1)[first:].transpose(0, 1) for cache in layers[0])
    check("octavo", shape, out[:live], k, v)
    cycle = itertools.cycle(layers)
    return lambda: binding.run(q, *next(cycle), out=out)


def footprint(shape: Shape) -> Footprint:
    """Each page of K and of V, with all its heads. A shared page is read once."""
    table = _table(shape)
    pages = torch.tensor(list(dict.fromkeys(table[table >= 0].tolist())))
    page_bytes = shape.block_size * shape.bytes // shape.keys // 2
    both = torch.stack([pages, pages + len(pages)], 1)
    return Footprint(both.numel() * page_bytes, page_bytes, [both], shape.from_dram)


def octavo_bind(shape: BindShape, pool: Pool) -> Call:
    """The same step again and again. No cache is needed, and none is made."""
    plan, batch = _step(shape.step, _table(shape.step), pool.device)
    scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8, device=pool.device)
    bound = len(plan.bind(scratch, batch).describe()["sequences"])
    if bound != len(shape.step.kv_lens):
        raise WrongResultError(f"bind has scheduled {bound} sequences of {shape}")
    return lambda: plan.bind(scratch, batch)


class _Sdpa:
    """SDPA is given the needed keys, contiguous; queries and masks are ready made.

    Sequences that share a prefix go as one, whose keys are the prefix and then each one's own.
    """

    def __init__(self, shape: Shape, pool: Pool) -> None:
        self._shape = shape = replace(shape, softcap=None)  # SDPA has no softcap.
        batch = 1 if shape.shared else len(shape.kv_lens)
        at_most = _MAX_LAYERS if shape.from_dram else 1
        self._keys = shape.keys // batch
        layers = pool.layers(batch, shape.kv_heads, self._keys, shape.head_dim, at_most=at_most)
        self._first, self._layers = layers[0], itertools.cycle(layers)
        q = queries(shape).view(batch, -1, shape.q_heads, shape.head_dim).transpose(1, 2)
        self._q = q.contiguous().to(pool.device)

    def _places(self, seq: int) -> torch.Tensor:
        """Where a sequence's needed keys lie among those that SDPA is given."""
        shared, places = self._shape.shared, torch.arange(len(self._shape.needed(seq)))
        if shared:
            places[shared:] += seq * (len(places) - shared)
        return places

    def _mask(self, dtype: torch.dtype) -> torch.Tensor:
        shape, first = self._shape, self._shape.needed(0).start
        own = torch.full((shape.query_lens[0], len(shape.needed(0))), -torch.inf, dtype=dtype)
        for query, row in enumerate(own):
            visible = shape.visible(0, query)
            row[visible.start - first : visible.stop - first] = 0
            for key in shape.hidden(0, query):
                row[key - first] = -torch.inf
        if not shape.shared:
            return own
        mask = own.new_full((len(shape.kv_lens), len(own), self._keys), -torch.inf)
        for seq, rows in enumerate(mask):
            rows[:, self._places(seq)] = own
        return mask.flatten(0, 1)

    def way(self, folded: bool, dtype: torch.dtype = torch.bfloat16) -> "partial[torch.Tensor]":
        """Folding puts a group's heads into the query length, so they share each load of KV."""
        shape, q = self._shape, self._q
        count, needed = shape.query_lens[0], shape.needed(0)
        rows = q.view(len(q), shape.kv_heads, -1, shape.head_dim) if folded else q
        is_plain = not (shape.shared or shape.tree)
        is_causal = is_plain and shape.causal and count == len(needed)
        is_causal = is_causal and not (folded or shape.window)
        sees_all = is_plain and all(shape.visible(0, query) == needed for query in range(count))
        bias = None
        if not (is_causal or sees_all):
            bias = self._mask(dtype).to(q.device).repeat(rows.shape[2] // q.shape[2], 1)
        return partial(
            scaled_dot_product_attention,
            rows.to(dtype),
            attn_mask=bias,
            is_causal=is_causal,
            enable_gqa=not folded,
        )

    def checked(self, name: str, attend: _Attend) -> Call:
        k, v = self._first
        out = attend(k, v).reshape(self._q.shape).transpose(1, 2).flatten(0, 1)
        last = self._places(len(self._shape.kv_lens) - 1)
        check(f"torch ({name})", self._shape, out, k[-1][:, last], v[-1][:, last])
        return lambda: attend(*next(self._layers))


def torch_attention(shape: Shape, pool: Pool) -> dict[str, Call]:
    """Each way of calling SDPA on the CPU."""
    sdpa, ways = _Sdpa(shape, pool), dict[str, _Attend]()
    for name, folded in (("folded", True), ("enable_gqa", False)):
        ways[name] = sdpa.way(folded)
        ways[f"{name}, fp32"] = partial(_widened, sdpa.way(folded, torch.float32))
    return {name: sdpa.checked(name, attend) for name, attend in ways.items()}


def _widened(attend: _Attend, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return attend(k.float(), v.float())


def torch_back_ends(shape: Shape, pool: Pool) -> Iterator[Offer]:
    """Each way of calling SDPA on a GPU, with each of its back ends."""
    sdpa = _Sdpa(shape, pool)
    folded, grouped = sdpa.way(folded=True), sdpa.way(folded=False)
    for back_end in _GPU_BACK_ENDS:
        if back_end == "math" and shape.query_lens[0] > _MOST_MATH_QUERIES:
            continue
        ways = {"folded": folded}
        if back_end != "math":  # With enable_gqa, it would copy the keys for each head.
            ways["enable_gqa"] = grouped
        if back_end == "flash_attention" and grouped.keywords["attn_mask"] is not None:
            # This is the only mask that the flash back end takes on a GPU.
            mask = causal_lower_right(shape.query_lens[0], len(shape.needed(0)))
            ways["enable_gqa, lower right"] = partial(grouped, attn_mask=mask)
        for way, attend in ways.items():
            name, only = f"{back_end}, {way}", getattr(SDPBackend, back_end.upper())
            yield name, partial(sdpa.checked, name, partial(_confined, only, attend))


def _confined(only: SDPBackend, attend: _Attend, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(only):
        return attend(k, v)
