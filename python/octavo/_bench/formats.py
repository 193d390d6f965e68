"""The same call over each format of the cache. Its peer is the call over bfloat16."""

import itertools
from typing import Any

import torch

import octavo
from octavo._bench.contenders import BLOCK_SIZE, Call, bind, check_close, seeded
from octavo._bench.pool import Pool
from octavo._bench.shapes import FormatShape

# About twice what each format's rounding costs.
_ERRORS = {None: 0.01, "int8": 0.02, "k8v4": 0.2, "fp8_e4m3": 0.1, "nvfp4": 0.3, "fp8_ds_mla": 0.1}
# Read as codes, the pool's noise gives large keys. This scale keeps the softmax from being one-hot.
_NOISE_SCALE = 2.0**-14


def layers_of(spec: Any, blocks: int, pool: Pool) -> list[list[torch.Tensor]]:
    """The pool as one layer's caches after another. Attention's pages are head-major."""
    dtype = torch.uint8 if spec.kv_format else torch.bfloat16
    if isinstance(spec, octavo.MlaSpec):
        return [[cache] for cache in pool.arrays(blocks, BLOCK_SIZE, spec.row_size, dtype=dtype)]
    pages = (blocks, spec.kv_heads, BLOCK_SIZE)
    sizes = [torch.Size(pages).numel() * size for size in (spec.row_size, spec.v_row_size)]
    layers = pool.arrays(sum(sizes), dtype=dtype)
    return [[part.view(*pages, -1).transpose(1, 2) for part in x.split(sizes)] for x in layers]


def octavo_format(shape: FormatShape, pool: Pool) -> Call:
    """It is checked on rows that Octavo has written, and then timed on the pool's noise."""
    heads, kv_format, blocks = shape.mla_heads, shape.kv_format, -(-shape.context // BLOCK_SIZE)
    spec: Any = (
        octavo.MlaSpec(heads, BLOCK_SIZE, "bfloat16", kv_format=kv_format)
        if heads
        else octavo.AttentionSpec(32, 8, 128, BLOCK_SIZE, "bfloat16", kv_format=kv_format)
    )
    table = torch.randperm(blocks, generator=seeded(2), dtype=torch.int32)[None]

    def bound(queries: int) -> Any:
        limits = {"max_tokens": queries, "max_seqs": 1, "max_kv_len": shape.context}
        batch = octavo.Batch([queries], [shape.context], table)
        return bind(octavo.Plan(spec, num_blocks=blocks, **limits), batch, pool.device)

    layers, binding = layers_of(spec, blocks, pool), bound(shape.queries)
    q = torch.randn(shape.queries, heads or 32, spec.head_dim, generator=seeded(1)).bfloat16()
    size = (shape.context, *(() if heads else (spec.kv_heads,)), spec.head_dim)
    rows = pool.arrays(*size, at_most=len(layers[0]))
    caches = [torch.empty_like(cache) for cache in layers[0]]
    bound(shape.context).append(*rows, *caches)
    out = binding.run(q, *caches, scale=spec.head_dim**-0.5)

    k, v = (x.view(shape.context, -1, spec.head_dim)[:, 0].double() for x in (rows[0], rows[-1]))
    weights = (q[-1, :4].double() @ k.T * spec.head_dim**-0.5).softmax(-1)
    expected = weights @ v[:, : out.shape[2]]
    check_close("octavo", shape, out[-1, :4], expected, _ERRORS[kv_format])
    cycle = itertools.cycle(layers)
    return lambda: binding.run(q, *next(cycle), scale=_NOISE_SCALE, out=out)
