"""The calls that are timed. Each is checked against float64 attention before it is returned."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

import octavo
from octavo.bench.cases import Shape
from octavo.bench.pool import Pool

Call = Callable[[], object]

# Rounding a result to bfloat16 alone costs 2e-3, and torch rounds its weights too.
_MAX_RELATIVE_ERROR = 1e-2
_MAX_LAYERS = 4096


class WrongResultError(RuntimeError):
    """A contender computed something else, so its time would mean nothing."""


def _queries(shape: Shape) -> torch.Tensor:
    size = (sum(shape.query_lens), shape.q_heads, shape.head_dim)
    return torch.randn(size, generator=torch.Generator().manual_seed(1)).bfloat16()


def _check(name: str, shape: Shape, out: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """Compare some queries of the last sequence, whose `k` and `v` are [heads, keys, dim]."""
    seq, count = len(shape.query_lens) - 1, shape.query_lens[-1]
    q = _queries(shape)
    for query in {0, count // 2, count - 1}:
        keys = shape.visible(seq, query)
        rows = q[query - count].double().view(shape.kv_heads, -1, shape.head_dim)
        scores = rows @ k[:, keys.start : keys.stop].double().mT * shape.head_dim**-0.5
        expected = (scores.softmax(-1) @ v[:, keys.start : keys.stop].double()).flatten(0, 1)
        error = float((out[query - count] - expected).norm() / expected.norm())
        if not error <= _MAX_RELATIVE_ERROR:
            raise WrongResultError(f"{name} is off by {error:.1e} on {shape}")


def octavo_call(shape: Shape, pool: Pool) -> Call:
    """`Binding.run` on shuffled pages, for one layer after another."""
    page_counts = [-(-kv_len // shape.block_size) for kv_len in shape.kv_lens]
    blocks = sum(page_counts)
    pages = torch.randperm(blocks, generator=torch.Generator().manual_seed(2)).split(page_counts)
    at_most = _MAX_LAYERS if shape.from_dram else 1
    if shape.token_major:
        size = (blocks, shape.block_size, shape.kv_heads, shape.head_dim)
        layers = pool.layers(*size, at_most=at_most)
    else:
        size = (blocks, shape.kv_heads, shape.block_size, shape.head_dim)
        layers = [
            (k.transpose(1, 2), v.transpose(1, 2)) for k, v in pool.layers(*size, at_most=at_most)
        ]

    q = _queries(shape)
    out = torch.empty_like(q)
    plan = octavo.Plan(
        octavo.AttentionSpec(
            shape.q_heads, shape.kv_heads, shape.head_dim, shape.block_size, q.dtype
        ),
        num_blocks=blocks,
        max_tokens=len(q),
        max_seqs=len(pages),
        max_kv_len=max(shape.kv_lens),
        max_threads=shape.threads,
    )
    table = [row.tolist() for row in pages]
    batch = octavo.Batch(shape.query_lens, shape.kv_lens, table, causal=shape.causal)
    binding = plan.bind(torch.empty(plan.scratch_bytes, dtype=torch.uint8), batch)

    binding.run(q, *layers[0], out=out)
    k, v = (cache[pages[-1]].flatten(0, 1).transpose(0, 1) for cache in layers[0])
    _check("octavo", shape, out, k, v)
    cycle = itertools.cycle(layers)
    return lambda: binding.run(q, *next(cycle), out=out)


def torch_calls(shape: Shape, pool: Pool) -> dict[str, Call]:
    """Each way of giving SDPA the case on contiguous KV, with queries and masks made beforehand."""
    batch, count, context = len(shape.kv_lens), shape.query_lens[0], shape.kv_lens[0]
    at_most = _MAX_LAYERS if shape.from_dram else 1
    layers = pool.layers(batch, shape.kv_heads, context, shape.head_dim, at_most=at_most)
    cycle = itertools.cycle(layers)
    q = _queries(shape).view(batch, count, shape.q_heads, -1).transpose(1, 2).contiguous()

    mask = torch.full((count, context), -torch.inf)
    for query in range(count):
        keys = shape.visible(0, query)
        mask[query, keys.start : keys.stop] = 0

    calls: dict[str, Call] = {}
    for folded, dtype in itertools.product((True, False), (torch.bfloat16, torch.float32)):
        # Folding puts a group's heads into the query length, so that they share each load of KV.
        rows = q.view(batch, shape.kv_heads, -1, shape.head_dim) if folded else q
        is_causal = shape.causal and count == context and not folded
        bias = None
        if mask.any() and not is_causal:
            bias = mask.repeat(rows.shape[2] // count, 1).to(dtype)
        attend = partial(
            scaled_dot_product_attention,
            rows.to(dtype),
            attn_mask=bias,
            is_causal=is_causal,
            enable_gqa=not folded,
        )
        if dtype == torch.float32:
            attend = partial(_widened, attend)
        name = ("folded" if folded else "enable_gqa") + (", fp32" if dtype == torch.float32 else "")
        k, v = layers[0]
        out = attend(k, v).reshape(q.shape).transpose(1, 2).flatten(0, 1)
        _check(f"torch ({name})", shape, out, k[-1], v[-1])
        calls[name] = partial(lambda attend: attend(*next(cycle)), attend)
    return calls


def _widened(attend: Callable[..., torch.Tensor], k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return attend(k.float(), v.float())
