"""The benchmark's contenders, at small sizes. No time is asserted."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import octavo
from octavo._bench import attention, indexer, latent, sparse, turns
from octavo._bench.cases import CASES, Case
from octavo._bench.contenders import WrongResultError
from octavo._bench.measure import _KINDS, Measurement, Timing, measure
from octavo._bench.pool import Pool
from octavo._bench.probes import Footprint, Limits
from octavo._bench.report import report
from octavo._bench.shapes import (
    BindShape,
    ExtraKeysShape,
    IndexerShape,
    LinearShape,
    MlaShape,
    PoolShape,
    RecurrentShape,
    Shape,
    SparseShape,
)


@pytest.mark.parametrize(
    ("module", "calls", "shape"),
    [
        (attention, attention.torch_attention, Shape((3, 3), (40, 40))),
        (attention, attention.torch_attention, Shape((2, 2, 2), (40, 40, 40), shared=32)),
        (attention, attention.torch_attention, Shape((6,), (6,), tree=True)),
        (latent, latent.torch_mla, MlaShape(4, 64, topk=8)),
        (sparse, sparse.torch_sparse, SparseShape(4, 2, 16, 64, 3, block=4, per_head=True)),
        (sparse, sparse.torch_extra_keys, ExtraKeysShape(1024, 4, 8, heads=2)),
    ],
)
def test_a_wrong_result_is_not_timed(module, calls, shape, monkeypatch):
    pool = Pool(16 << 20)
    assert len(calls(shape, pool)) == 4
    monkeypatch.setattr(
        module, "scaled_dot_product_attention", lambda q, *_, **__: torch.zeros_like(q)
    )
    with pytest.raises(WrongResultError):
        calls(shape, pool)


def test_every_kind_of_case_is_measured():
    shapes = [
        MlaShape(4, 1024),
        IndexerShape(4, 4096, 64),
        RecurrentShape(mamba2=False, batch=1, queries=3),
        RecurrentShape(mamba2=False, batch=1, queries=2, kda=True),
        RecurrentShape(mamba2=True, batch=2, queries=1),
        LinearShape(3, inputs=40, outputs=50),
        LinearShape(1, float32=True, inputs=40, outputs=50),
        PoolShape(1000),
        BindShape(Shape((1, 1), (40, 40), shared=32)),
    ]
    cases = [Case("", shape) for shape in shapes]
    *kernels, pool, bind = report(measure(cases, 1, 16 << 20, iter)).results
    # MLA and the indexer: keys x heads x channels. A recurrent layer: tokens x state x products.
    multiply_adds = [1024 * 4 * (576 + 512), 4096 * 4 * 128, 3 * 524288 * 3, 2 * 524288 * 3]
    multiply_adds += [2 * 1048576 * 2, 3 * 40 * 50, 40 * 50]
    assert [result.gigaflops for result in kernels] == [2 * count / 1e9 for count in multiply_adds]
    assert all(result.torch_variant for result in kernels)
    for result in (pool, bind):
        assert (result.vs_torch, result.of_roofline, result.met) == (None, None, True)


@pytest.mark.parametrize(
    ("call", "shape", "multiply_adds"),
    [
        (sparse.octavo_sparse, SparseShape(4, 2, 16, 64, 8), 8 * 4 * 32),
        (sparse.octavo_sparse, SparseShape(4, 2, 16, 64, 3, 4, per_head=True), 12 * 4 * 32),
        (sparse.octavo_extra_keys, ExtraKeysShape(1024, 4, 8, heads=2), 136 * 2 * 1024),
        (sparse.octavo_extra_keys, ExtraKeysShape(2048, 128, heads=2), 144 * 2 * 1024),
        (indexer.octavo_indexer, IndexerShape(2, 256, 4, 8, False, 4, tail=True), 64 * 2 * 8),
        (indexer.octavo_indexer, IndexerShape(2, 256, 4, 8, False, block=8), 256 * 2 * 8),
    ],
)
def test_the_sparse_cases_pass_their_checks_and_count_their_flops(call, shape, multiply_adds):
    call(shape, Pool(16 << 20))()
    assert shape.flops == 2 * multiply_adds


@pytest.mark.parametrize("walk", [(4, 0), (4, 5), (8, 4), (8, 40)])
@pytest.mark.parametrize(("piece_bytes", "count"), [(64, 3), (1152, 1203), (4000, 77)])
def test_a_probe_touches_each_line_of_its_pieces_layer_after_layer(walk, piece_bytes, count):
    generator = torch.Generator().manual_seed(0)
    memory = torch.randint(256, (2, 2 * count, piece_bytes), dtype=torch.uint8, generator=generator)
    lists = [torch.randperm(2 * count, generator=generator)[:count] for _ in range(3)]
    footprint = Footprint(2 * count * piece_bytes, piece_bytes, lists)
    probe = footprint.probe(SimpleNamespace(bytes=memory.view(-1)))
    for call in range(4):
        assert probe.read(*walk) == memory[call % 2, lists[call % 3], ::64].sum()
    expected = memory.clone()
    expected[0, lists[1], ::64] ^= 1
    probe.update(*walk)
    assert torch.equal(memory, expected)


def test_a_probe_refuses_a_piece_outside_its_layer():
    with pytest.raises(ValueError, match="a piece is 4"):
        Footprint(256, 64, [torch.tensor([0, 4])]).probe(Pool(1 << 20))


@pytest.mark.parametrize(
    "shape",
    [
        Shape((1, 1), (48, 64), shared=32),
        Shape((1,), (96,), window=32),
        Shape((1,), (48,), token_major=True),
        MlaShape(4, 64, batch=2),
        MlaShape(4, 64, topk=8),
        SparseShape(4, 2, 16, 64, 8),
        SparseShape(4, 2, 16, 64, 3, block=4),
        SparseShape(4, 2, 16, 256, 3, block=32, per_head=True),
        ExtraKeysShape(1024, 4, 8, heads=2),
        ExtraKeysShape(4096, 128, heads=2),
        LinearShape(3, inputs=40, outputs=50),
    ],
    ids=str,
)
def test_a_footprint_holds_what_the_kernel_reads_and_no_more(shape):
    kind, pool = _KINDS[type(shape)], Pool(2 << 20)
    call, footprint = kind.octavo(shape, pool), kind.footprint(shape)
    assert footprint.bytes == shape.bytes
    layers = pool.arrays(footprint.layer_bytes // footprint.piece_bytes, footprint.piece_bytes // 2)
    for layer, pieces in zip(layers[:2], 2 * list(footprint.lists), strict=False):
        kept = layer[pieces]
        layer.fill_(torch.nan)[pieces] = kept
        assert call().isfinite().all()


def test_a_round_judges_a_case_by_the_probes_of_that_round():
    # The machine runs at full, half and a quarter of its speed; in the first round, Octavo stalls.
    shape, speeds = Shape((1,), (16,)), (1, 0.5, 0.25)
    limits = Limits(*(tuple(x * work for x in speeds) for work in (shape.bytes, 9 * shape.flops)))
    timing = Timing(Case("", shape, 2, 0.9), (50, 2.5, 5), (3, 6, 12), "way", (), limits)
    [result] = report(Measurement((timing,), 1, 1, 1)).results
    assert (result.of_roofline.value, result.vs_torch.value) == (0.8, 2.4)
    assert (result.bound_by, result.milliseconds, result.met) == ("memory", 5000, False)


def test_calls_take_turns_within_a_round_and_the_fastest_is_chosen(monkeypatch):
    clock, order = SimpleNamespace(now=0, perf_counter=lambda: clock.now), []

    def taking(seconds):
        def call():
            clock.now += seconds
            order.append(seconds)

        return call

    monkeypatch.setattr(turns, "time", clock)
    timers = [turns.Timer(taking(seconds)) for seconds in (1, 2, 8)]
    turns.play_round(timers, seconds=4)
    assert order == [1, 2, 8, 1, 2, 1, 1]
    assert [timer.rounds for timer in timers] == [(1,), (2,), (8,)]
    ways = [taking(seconds) for seconds in (3, 1, 2)]
    assert turns.fastest(ways) is ways[1]


def test_shared_pages_are_the_same_in_every_row_and_count_once():
    shape = Shape((1, 1, 1), (48, 48, 64), shared=32)
    table = attention._table(shape)
    assert (table[:, :2] == table[0, :2]).all()
    assert table.unique().tolist() == [-1, *range(6)]
    assert shape.bytes == 6 * 16 * 8 * 128 * 2 * 2
    assert shape.flops == Shape(shape.query_lens, shape.kv_lens).flops
    attention.octavo_attention(shape, Pool(16 << 20))


def test_the_tree_is_as_deep_as_its_name_says():
    [case] = (case for case in CASES if case.name == "tree of 1024, 1023 deep")
    depths = {-1: 0}
    for token, parent in enumerate(case.shape.parents):
        depths[token] = depths[parent] + 1
    assert (len(case.shape.parents), max(depths.values())) == (1024, 1023)
    assert case.shape.flops == sum(depths.values()) * 32 * 128 * 4


def test_a_chain_is_not_timed_in_place_of_a_tree(monkeypatch):
    shape, pool, batch = Shape((6, 6), (9, 20), tree=True), Pool(16 << 20), octavo.Batch
    attention.octavo_attention(shape, pool)
    monkeypatch.setattr(octavo, "Batch", lambda *arguments, **_: batch(*arguments))
    with pytest.raises(WrongResultError):
        attention.octavo_attention(shape, pool)


def counted(work, *sizes):
    """The flops that torch's own counter finds in `work` on arrays of these sizes."""
    with FlopCounterMode(display=False) as counter:
        work(*(torch.empty(size) for size in sizes))
    return counter.get_total_flops()


@pytest.mark.parametrize(("causal", "window"), [(True, None), (False, None), (True, 4)])
def test_attention_counts_the_flops_of_its_visible_keys(causal, window):
    lengths, total = [(1, 9), (6, 6), (3, 11)], 0
    for queries, keys in lengths:
        sees = torch.ones(queries, keys).tril(keys - queries if causal else keys)
        for row in sees.triu(keys - queries - window + 1) if window else sees:
            kv = (2, int(row.sum()), 16)
            total += counted(lambda q, k, v: q @ k.mT @ v, (2, 3, 16), kv, kv)
    shape = Shape(*zip(*lengths, strict=True), 6, 2, 16, causal=causal, window=window)
    assert shape.flops == total


@pytest.mark.parametrize(("topk", "keys"), [(None, 64), (8, 8)])
def test_mla_counts_the_flops_of_its_two_products(topk, keys):
    flops = counted(lambda q, kv: q @ kv.mT @ kv[..., :512], (3, 4, 576), (3, keys, 576))
    assert MlaShape(4, 64, topk, batch=3).flops == flops


def test_the_indexer_counts_the_flops_of_its_scores():
    assert IndexerShape(4, 64, 8).flops == counted(lambda q, k: q @ k.T, (4, 128), (64, 128))


def test_the_recurrent_layers_count_the_flops_of_their_products_with_the_state():
    def delta_rule(state, q, k, v):
        return q @ (state + k.mT @ (v - k @ state))

    def mamba2(state, x, b, c):
        return (state + x @ b.mT) @ c

    delta_token = counted(delta_rule, (32, 128, 128), *[(32, 1, 128)] * 3)
    mamba2_token = counted(mamba2, (128, 64, 128), (128, 64, 1), *[(128, 128, 1)] * 2)
    assert RecurrentShape(False, batch=2, queries=3).flops == 6 * delta_token
    assert RecurrentShape(True, batch=2, queries=3).flops == 6 * mamba2_token


def test_needles_lie_at_even_depths_or_the_context_is_refused():
    from octavo._bench.long_context import _haystack  # It imports transformers.

    tokenizer = SimpleNamespace(encode=lambda _words, **_: [1])
    hay, _, _ = _haystack(tokenizer, [0] * 5000, 4096)
    depths = [i / 4096 for i, token in enumerate(hay) if token]
    assert depths == pytest.approx([1 / 8, 3 / 8, 5 / 8, 7 / 8], abs=0.01)
    with pytest.raises(ValueError, match="the context is 4096, but the text has 2000 tokens"):
        _haystack(tokenizer, [0] * 2000, 4096)
