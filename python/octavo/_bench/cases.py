"""What is measured, and the target for each figure."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import octavo
from octavo._bench.shapes import (
    AnyShape,
    BindShape,
    ExtraKeysShape,
    FormatShape,
    IndexerShape,
    LinearShape,
    MlaShape,
    PoolShape,
    RecurrentShape,
    Shape,
    SparseShape,
)

_CONTEXTS = (2048, 8192, 27000)

# The shares of its limit that a case aims for: where memory is the limit, where the multipliers
# are, and where a kernel needs both at once or reads scattered rows.
_STREAMING, _MULTIPLYING, _MIXED = 0.9, 0.85, 0.7
# For a prefill whose softmax weighs more: small heads, or a softcap.
_SOFTMAX_HEAVY = 0.45


@dataclass(frozen=True)
class Comparison:
    """The time of `shape` as a multiple of the time of the case's own shape."""

    label: str
    shape: AnyShape
    at_least: float | None = None
    at_most: float | None = None


@dataclass(frozen=True)
class Case:
    name: str
    shape: AnyShape
    vs_torch: float | None = None
    of_roofline: float | None = None
    comparisons: tuple[Comparison, ...] = ()


def even(batch: int, queries: int, context: int) -> Shape:
    """A batch whose sequences all have the same lengths."""
    return Shape((queries,) * batch, (context,) * batch)


def _decode() -> Iterator[Case]:
    for batch, context in product((1, 8), _CONTEXTS):
        shape = even(batch, 1, context)
        other = Comparison("token-major", replace(shape, token_major=True), at_most=1.15)
        yield Case(f"decode b{batch} {context}", shape, 3, _STREAMING, (other,))

    shape = replace(even(1, 1, 27000), q_heads=4, kv_heads=1, threads=2)
    other = Comparison("1 thread of 2", replace(shape, threads=1), at_least=1.7)
    yield Case("decode 1 KV head 27000", shape, None, _STREAMING, (other,))

    other = Comparison("27000 among 256s", Shape((1,) * 32, (27000, *[256] * 31)), at_most=1.15)
    yield Case("decode b32 1092", even(32, 1, 1092), None, _STREAMING, (other,))

    shape = even(3, 1, 2048)
    other = Comparison("padded to 64", replace(shape, padded_to=(64, 64, 0)), at_most=1.05)
    yield Case("decode b3 2048", shape, None, _STREAMING, (other,))


def _shared_prefixes() -> Iterator[Case]:
    """Each request has one page of its own, as it must for the token that it writes."""
    page = Shape.block_size
    for batch in (16, 64):
        shape = replace(even(batch, 1, 8192 + page), shared=8192)
        one = even(1, batch, 8192)
        other = Comparison(f"{batch} queries of one request", one, at_least=1 / 1.25)
        yield Case(f"decode b{batch} shared 8192", shape, comparisons=(other,))
    for name, shared in (("none", 0), ("all", 8192 - page)):
        step = replace(even(256, 1, 8192), shared=shared)
        yield Case(f"bind b256 8192, {name} shared", BindShape(step))


def _verify() -> Iterator[Case]:
    for batch, context in product((1, 8), _CONTEXTS):
        yield Case(f"verify b{batch} {context}", even(batch, 5, context), 1.5, _MIXED)
    for batch in (1, 8):
        short, *longer = (replace(even(batch, 5, context), window=1024) for context in _CONTEXTS)
        others = tuple(Comparison(f"context {s.kv_lens[0]}", s, at_most=1.1) for s in longer)
        yield Case(f"verify b{batch} 2048 window 1024", short, 1.5, _MIXED, others)

    shape = replace(even(1, 5, 27000), q_heads=4, kv_heads=1, threads=2)
    other = Comparison("unsplit", replace(shape, split=False), at_least=1.7)
    yield Case("verify 1 KV head 27000", shape, None, _MIXED, (other,))

    chain = even(1, 1024, 1024)
    other = Comparison("a chain", chain, at_least=1 / 1.3)
    yield Case("tree of 1024, 1023 deep", replace(chain, tree=True), comparisons=(other,))


def _long_steps() -> Iterator[Case]:
    for queries in (24, 64, 256):
        canvas = replace(even(1, queries, 8192), causal=False)
        yield Case(f"canvas {queries} over 8192", canvas, 1.25, _MULTIPLYING)
    yield Case("prefill 2048", even(1, 2048, 2048), 1.25, _MULTIPLYING)
    shape = even(1, 1024, 16384)
    other = Comparison("padded twofold", replace(shape, padded_to=(0, 2048, 32768)), at_most=1.05)
    yield Case("prefill 1024 over 16384", shape, 1.15, _MULTIPLYING, (other,))


def _share_of_layer(shape: Shape) -> float:
    if shape.query_lens == (1,):
        return _STREAMING if shape.q_heads <= 8 * shape.kv_heads else _MIXED
    return _SOFTMAX_HEAVY if shape.softcap or shape.head_dim < 128 else _MULTIPLYING


def _other_layers() -> Iterator[Case]:
    def case(name: str, shape: Shape, *comparisons: Comparison) -> Case:
        return Case(name, shape, 1, _share_of_layer(shape), comparisons)

    for name, shape in (("decode 8192", even(1, 1, 8192)), ("prefill 1024", even(1, 1024, 1024))):
        yield case(f"{name}, softcap", replace(shape, softcap=50))
        for head_dim in (64, 80, 256):
            yield case(f"{name}, head size {head_dim}", replace(shape, head_dim=head_dim))
        # Gemma 4's full layers. At the same share of the limit, size 256 takes half the time.
        gemma = replace(shape, q_heads=16, kv_heads=2, head_dim=512)
        other = Comparison("head size 256", replace(gemma, head_dim=256), at_least=0.85 / 2)
        yield case(f"{name}, head size 512", gemma, other)
        for group, kv_heads in ((1, 32), (2, 16), (7, 4), (8, 4), (16, 2)):
            heads = replace(shape, q_heads=group * kv_heads, kv_heads=kv_heads)
            yield case(f"{name}, group {group}", heads)


def _latent() -> Iterator[Case]:
    other = Comparison("8 heads", MlaShape(8, 8192), at_least=1 / 0.75)
    yield Case("MLA 4 heads 8192", MlaShape(4, 8192), 3, _STREAMING, (other,))
    yield Case("MLA 16 heads 8192", MlaShape(16, 8192), 2, _MIXED)
    yield Case("MLA 128 heads 8192", MlaShape(128, 8192), 1.25, _MULTIPLYING)
    for heads in (4, 16):
        other = Comparison("dense over 2048", MlaShape(heads, 2048), at_least=1 / 1.4)
        sparse = MlaShape(heads, 65536, topk=2048)
        yield Case(f"sparse MLA {heads} heads, 2048 of 65536", sparse, 2.5, _MIXED, (other,))
    yield Case("indexer 32 heads, 2048 of 65536", IndexerShape(32, 65536, 2048), 1.5)


def _sparse() -> Iterator[Case]:
    context = 65536
    for name, shape in (
        ("Qwen4, 512 groups", SparseShape(16, 2, 256, context, 512, block=4)),
        ("Qwen4, 2048 scattered", SparseShape(16, 2, 256, context, 2048)),
        ("MiniMax-M3, 16 blocks", SparseShape(64, 4, 128, context, 16, block=128, per_head=True)),
    ):
        dense = Shape((1,), (2048,), shape.q_heads, shape.kv_heads, shape.head_dim)
        other = Comparison("dense over 2048", dense, at_least=1 / 1.4)
        yield Case(f"sparse GQA of {name}", shape, 2.5, _MIXED, (other,))
    yield Case("sparse V4, 512 of 16384 compressed", ExtraKeysShape(context, 4, 512), 2.5, _MIXED)
    yield Case("sparse V4, all 512 compressed", ExtraKeysShape(context, 128), 2.5, _MIXED)

    qwen4 = IndexerShape(16, context, 512, 256, weighted=False, compress_ratio=4, tail=True)
    for name, indexer in (
        ("Qwen4", qwen4),
        ("Qwen4 MoE", replace(qwen4, heads=4)),
        ("MiniMax-M3", IndexerShape(4, context, 16, weighted=False, block=128)),
        ("V4", IndexerShape(64, context, 512, compress_ratio=4)),
    ):
        yield Case(f"indexer of {name}", indexer, 1.5)


def _formats() -> Iterator[Case]:
    """Without AVX-512, arithmetic limits decode, and only the integer formats have a target."""
    decode: dict[str, float] = {"int8": 0.85, "k8v4": 0.85}
    longer: dict[str, float] = {}
    if octavo.cpu_isa().startswith("avx512"):
        decode = {"int8": 0.6, "k8v4": 0.55, "fp8_e4m3": 0.6, "nvfp4": 1, "fp8_ds_mla": 1}
        longer = {"int8": 1.1, "k8v4": 1.1, "fp8_e4m3": 1.1, "nvfp4": 1.15, "fp8_ds_mla": 1.15}
    steps = {
        "decode 8192": (1, 8192),
        "decode 27000": (1, 27000),
        "verify 8192": (5, 8192),
        "prefill 1024": (1024, 1024),
    }
    for heads, (step, lengths) in product((None, 4, 16), steps.items()):
        shape, targets = FormatShape(*lengths, heads), decode if lengths[0] == 1 else longer
        names = ["fp8_ds_mla"] if heads else ["int8", "k8v4", "fp8_e4m3", "nvfp4"]
        others = (Comparison(x, replace(shape, kv_format=x), at_most=targets.get(x)) for x in names)
        layer = f"MLA {heads} heads " if heads else ""
        yield Case(f"formats, {layer}{step}", shape, comparisons=tuple(others))


def _hybrid() -> Iterator[Case]:
    for name, mamba2 in (("gated delta", False), ("Mamba2", True)):
        for batch in (1, 8):
            yield Case(f"{name} decode b{batch}", RecurrentShape(mamba2, batch, 1), 4, 0.85)
        yield Case(f"{name} prefill 2048", RecurrentShape(mamba2, 1, 2048), 2.5, 0.6)
    for name, batch, queries, share in (
        ("decode b1", 1, 1, 0.85),
        ("decode b8", 8, 1, 0.85),
        ("prefill 2048", 1, 2048, 0.6),
    ):
        plain = RecurrentShape(False, batch, queries)
        other = Comparison("gated delta", plain, at_least=1 / 1.25)
        yield Case(f"KDA {name}", replace(plain, kda=True), None, share, (other,))
    other = Comparison("1,000,000 blocks", PoolShape(10**6), at_most=3)
    yield Case("pool of 10,000 blocks", PoolShape(10**4), comparisons=(other,))


def _linear() -> Iterator[Case]:
    for float32, (rows, target) in product((False, True), ((1, 1), (8, 1), (64, 0.9), (512, 0.9))):
        name = f"linear b{rows}" + (", float32" if float32 else "")
        yield Case(name, LinearShape(rows, float32), target)


CASES = (
    *_decode(),
    *_shared_prefixes(),
    *_verify(),
    *_long_steps(),
    *_other_layers(),
    *_latent(),
    *_sparse(),
    *_formats(),
    *_hybrid(),
    *_linear(),
    Case("call at context 16", replace(even(1, 1, 16), from_dram=False), vs_torch=1),
)
