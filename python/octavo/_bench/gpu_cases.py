"""What is measured on a GPU. The targets are an H100's."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from octavo._bench.cases import Case, Comparison, even
from octavo._bench.shapes import AnyShape, MlaShape, RecurrentShape, Shape


def _attention() -> Iterator[Case]:
    for (name, queries), context in product((("decode", 1), ("verify", 5)), (8192, 27000)):
        yield Case(f"{name} b8 {context}", even(8, queries, context), 1, 0.85)
    yield Case("prefill 8192", even(1, 8192, 8192), 1)
    yield Case("prefill 2048", even(1, 2048, 2048), 1)
    yield Case("decode b1 2048", even(1, 1, 2048), 1)
    verify = even(1, 5, 27000)
    other = Comparison("verify", verify, at_most=1.2)
    yield Case("decode b1 27000", even(1, 1, 27000), comparisons=(other,))
    other = Comparison("unsplit", replace(verify, split=False), at_least=4.3)
    yield Case("verify b1 27000", verify, comparisons=(other,))
    # 256 queries are the most whose keys are split among blocks.
    for queries in (256, 257):
        yield Case(f"chunk {queries} over 27000", even(1, queries, 27000), 1)
    mixed = Shape((1,) * 24 + (5,) * 4 + (512,), (4096,) * 24 + (16384,) * 4 + (8192,))
    yield Case("mixed: 24 decode, 4 verify, a chunk of 512", mixed, 1)
    gemma = replace(even(8, 1, 27000), q_heads=16, kv_heads=2, head_dim=512)
    yield Case("decode b8 27000, head size 512", gemma, 1)
    yield Case("FP8 decode b8 27000", replace(even(8, 1, 27000), fp8=True), 1, 0.85)
    yield Case("FP8 prefill 2048", replace(even(1, 2048, 2048), fp8=True))


def _latent() -> Iterator[Case]:
    for heads in (4, 16):
        yield Case(f"MLA {heads} heads b32 8192", MlaShape(heads, 8192, batch=32), of_roofline=0.8)
    yield Case("MLA 128 heads b32 8192", MlaShape(128, 8192, batch=32), 1)
    for heads in (16, 128):
        yield Case(f"MLA {heads} heads b1 8192", MlaShape(heads, 8192), 1)
    for heads in (4, 16):
        sparse = MlaShape(heads, 32768, topk=2048, batch=32)
        yield Case(f"sparse MLA {heads} heads b32, 2048 of 32768", sparse, of_roofline=0.6)


def _recurrent() -> Iterator[Case]:
    yield Case("gated delta decode b64", RecurrentShape(False, 64, 1), of_roofline=0.6)
    yield Case("gated delta prefill 8192", RecurrentShape(False, 1, 8192), 1)
    yield Case("KDA decode b64", RecurrentShape(False, 64, 1, kda=True), of_roofline=0.6)
    yield Case("Mamba2 decode b64", RecurrentShape(True, 64, 1), of_roofline=0.6)


# On a GPU, `of_roofline` is the share of a copy's bandwidth.
GPU_CASES = (*_attention(), *_latent(), *_recurrent())


def shrunk(case: Case) -> Case:
    """The same case at a tiny size, which shows that it runs and says nothing of its speed."""
    others = tuple(replace(other, shape=_shrunk(other.shape)) for other in case.comparisons)
    return replace(case, shape=_shrunk(case.shape), comparisons=others)


def _shrunk(shape: AnyShape) -> AnyShape:
    if isinstance(shape, RecurrentShape):
        return replace(shape, batch=min(shape.batch, 2), queries=min(shape.queries, 3))
    if isinstance(shape, MlaShape):
        heads, batch = min(shape.heads, 32), min(shape.batch, 2)
        return replace(shape, heads=heads, context=64, topk=shape.topk and 8, batch=batch)
    assert isinstance(shape, Shape)
    query_lens = tuple(min(count, 40) for count in shape.query_lens[:1] + shape.query_lens[1:][-1:])
    kv_lens = tuple(
        40 if keys in shape.query_lens else 72 for keys in shape.kv_lens[: len(query_lens)]
    )
    return replace(shape, query_lens=query_lens, kv_lens=kv_lens, q_heads=8, kv_heads=2)
