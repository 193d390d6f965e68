"""Faults that other attention libraries shipped, each as a small input with the right answer."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

import octavo
from support import (
    DTYPE,
    DTYPES,
    FP8,
    LARGEST_HEAD,
    Memory,
    MlaStep,
    Step,
    cheaper,
    pick,
    raw,
    unbacked,
)

pytestmark = pytest.mark.any_device

WIDE = pick((576, 512), (256, 256))


def first_channel(step):
    assert (step.out == step.out[:, :1, :1]).all()
    return step.out[:, 0, 0].tolist()


def test_slot_minus_one_does_not_wrap_round():
    memory = Memory()
    k_cache, v_cache = (memory.array(2, 16, 2, 64, dtype=DTYPE).fill_(7) for _ in range(2))
    ones = torch.ones(4, 2, 64, dtype=DTYPE)
    octavo.append_kv(ones, ones, k_cache, v_cache, [3, -1, -1, -1])
    expected = torch.full_like(k_cache, 7)
    expected[0, 3] = 1
    assert raw(k_cache) == raw(v_cache) == raw(expected)
    memory.check_guards()


def test_nan_in_padded_tokens():
    step = Step([(5, 5)], ramp=True)
    step.erase_own_keys()
    binding = step.bind()
    binding.append(step.k, step.v, step.k_cache, step.v_cache)
    assert first_channel(step.run(binding)) == [0, 0.5, 1, 1.5, 2, 0, 0, 0]
    assert (~step.v_cache.isnan()).any(-1).any(-1).sum() == 5


@pytest.mark.parametrize("heads", [1, 4, 12])
def test_head_counts_that_do_not_fill_a_tile(heads):
    Step([(1, 70)], heads=(heads, 1), dims=WIDE).run().check()


@pytest.mark.parametrize("heads", [1, 4, 12])
def test_a_few_mla_heads_agree_with_the_same_heads_of_sixteen(heads):
    sixteen, few = MlaStep([(1, 70)]).run(), MlaStep([(1, 70)], heads=heads)
    few.q[0], few.kv_cache[:] = sixteen.q[0, :heads], sixteen.kv_cache
    few.data = [(few.q[:1], *sixteen.data[0][1:])]
    few.run().check()
    torch.testing.assert_close(few.out, sixteen.out[:, :heads])
    torch.testing.assert_close(few.lse, sixteen.lse[:, :heads])


def test_a_padding_row_whose_table_names_a_live_page_writes_nothing():
    step = Step([(1, 40), (1, 3), (1, 20), (0, 1)], padding=1)
    step.table[3] = step.table[0, 0]
    before = raw(step.k_cache), raw(step.v_cache)
    step.bind().append(step.k, step.v, step.k_cache, step.v_cache)
    assert (raw(step.k_cache), raw(step.v_cache)) == before


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [(4, 2), (64, 1)])
def test_stale_cache_past_the_end(dtype, heads):
    bits = set()
    for stale in (math.nan, math.inf, 0):
        step = Step([(1, 13)], ramp=True, dtype=dtype, heads=heads, padding=1)
        step.k_cache.nan_to_num_(stale)
        step.v_cache.nan_to_num_(stale)
        assert first_channel(step.run()) == [6, 0]
        assert step.lse[0].tolist() == pytest.approx([math.log(13)] * heads[0])
        bits.add(step.bits(0))
    assert len(bits) == 1


def test_an_empty_row_is_written():
    step = Step([(1, 5), (1, 9), (1, 3), (1, 0)], ramp=True, heads=(16, 1), dims=WIDE, padding=0)
    assert first_channel(step.run()) == [2, 4, 1, 0]
    assert step.lse[3].isneginf().all()


@pytest.mark.large
def test_offsets_past_32_bits():
    pages, block_size, dim = 7770, pick(480, 1080), LARGEST_HEAD
    k_cache, v_cache = (unbacked(pages, block_size, 1, dim, dtype=torch.bfloat16) for _ in "kv")
    step = Step(
        [(8, 8)],
        ramp=True,
        heads=(16, 1),
        dims=(dim, dim),
        block_size=block_size,
        dtype=torch.bfloat16,
    )
    step.table[0, 0] = 7768
    step.k_cache, step.v_cache = k_cache, v_cache
    binding = step.bind(step.plan(num_blocks=pages))
    binding.append(step.k, step.v, k_cache, v_cache)
    assert v_cache[7768, :8, 0, 0].tolist() == list(range(8))
    assert first_channel(step.run(binding))[7] == 3.5
    octavo.append_kv(step.k[7:8], step.v[7:8], k_cache, v_cache, np.int32([7769 * block_size]))
    assert (
        octavo.attention(step.q[:1], k_cache, v_cache, [1], [1], np.int32([[7769]]))[0, 0, 0] == 7
    )


@pytest.mark.cpu_only
def test_slots_and_heads_past_32_bits():
    pages, options = 2**27 + 1, {"dims": (8, 8), "kv_scales": (1.0, 1.0)}
    step = Step([(8, 8)], **options)
    step.table[0, 0] = pages - 1
    step.k_cache, step.v_cache = (
        unbacked(2, pages, 16, 8, dtype=FP8).permute(1, 2, 0, 3) for _ in "kv"
    )
    binding = step.bind(step.plan(num_blocks=pages))
    binding.append(**step.append_arguments())
    step.run(binding).check()


@pytest.mark.parametrize("dim", [72, 80, 96])
def test_odd_head_sizes(dim):
    Step([(17, 17)], dims=(dim, dim)).run().check()


@pytest.mark.parametrize("q_heads", [10, 14])
def test_odd_group_sizes(q_heads):
    step = Step([(1, 20)], heads=(q_heads, 2))
    step.v_cache[:] = torch.tensor([[1.0], [2.0]])
    expected = [1] * (q_heads // 2) + [2] * (q_heads // 2)
    assert step.run().out[0, :, 0].tolist() == pytest.approx(expected)


def test_k_and_v_as_views_of_one_buffer():
    step = Step([(40, 40)], ramp=True, padding=0)
    step.k_cache, step.v_cache = step.memory.array(3, 2, 16, 2, 64, dtype=DTYPE).unbind(1)
    binding = step.bind()
    binding.append(step.k.fill_(1000), step.v, step.k_cache, step.v_cache)
    assert first_channel(step.run(binding))[-1] == 19.5
    out = octavo.attention(step.q[:1], step.k_cache, step.v_cache, [1], [40], step.table)
    assert (out == 19.5).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_merging_parts_that_saw_no_key(dtype):
    def state(out, lse):
        return torch.full((1, 1, 64), out, dtype=dtype), torch.full((1, 1), lse)

    def merge(*states):
        return octavo.merge_states(*zip(*states, strict=True))

    empty, stale, full = state(0.0, -math.inf), state(math.nan, -math.inf), state(3.0, 0.5)
    assert list(map(raw, merge(empty, stale))) == list(map(raw, empty))
    for a, b, c in itertools.permutations([empty, stale, full]):
        for merged in (merge(a, b, c), merge(merge(a, b), c)):
            assert list(map(raw, merged)) == list(map(raw, full))
    assert all(x.isnan().all() for x in merge(full, state(math.nan, math.nan), empty))


@pytest.mark.parametrize("heads", [(4, 2), (64, 1)])
def test_lse_is_a_natural_log(heads):
    step = Step([(1, 10)], ramp=True, block_size=2, heads=heads, padding=0)
    parts = [
        octavo.attention(step.q, step.k_cache, step.v_cache, [1], [count], table, return_lse=True)
        for count, table in ((2, step.table), (8, step.table[:, 1:]))
    ]
    states = [*parts, octavo.merge_states(*zip(*parts, strict=True))]
    assert [float(out[0, 0, 0]) for out, _ in states] == pytest.approx([0.5, 5.5, 4.5])
    assert [math.exp(lse[0, 0]) for _, lse in states] == pytest.approx([2, 8, 10])


def test_the_causal_mask_ends_at_the_last_key():
    step = Step([(2, 18), (2, 18)], ramp=True, padding=0)
    shared = int(step.table[0, 0])
    step.table[1, 0] = shared
    before = raw(step.v_cache[shared])
    step.erase_own_keys()
    binding = step.bind()
    binding.append(step.k, step.v, step.k_cache, step.v_cache)
    assert first_channel(step.run(binding)) == [8, 8.5, 8, 8.5]
    assert raw(step.v_cache[shared]) == before


def test_replay_with_stale_rows():
    seqs = [(1, 30), (1, 700), (1, 9), (1, 50)]
    step, fresh = Step(seqs), Step(seqs[:2]).run()
    plan = step.plan()
    captured = step.bind(plan)
    step.run(captured)

    before = raw(step.v_cache)
    step.v[2:] = 99
    plan.bind(step.scratch, step.batch(num_seqs=2))
    captured.append(step.k, step.v, step.k_cache, step.v_cache)
    step.run(captured)
    assert [step.bits(0), step.bits(1)] == [fresh.bits(0), fresh.bits(1)]
    assert not any(raw(step.out[2:]))
    assert raw(step.v_cache) == before


def test_the_split_does_not_follow_the_batch():
    others = [(1, n) for n in (1, 8000, *random.Random(0).sample(range(2, cheaper(8000, 800)), 30))]
    options = {"dtype": torch.bfloat16, "out_dtype": torch.float32, "dims": (16, 16)}
    alone = Step([(1, 3000)], **options).run().bits(0)
    assert Step([(1, 3000), *others], **options).run().bits(0) == alone
    assert Step([*others, (1, 3000)], **options).run().bits(32) == alone


@pytest.mark.parametrize("heads", [(4, 2), (64, 1)])
@pytest.mark.parametrize(("window", "expected"), [(4, 7.5), ((3, 0), 7.5), (1, 9)])
def test_a_window_counts_the_query_itself(heads, window, expected):
    assert (
        first_channel(Step([(1, 10)], ramp=True, heads=heads, window=window).run())[0] == expected
    )


@pytest.mark.parametrize("softcap", [None, 1.0])
@pytest.mark.parametrize("window", [3, 1100, 4096])
@pytest.mark.parametrize("threads", [1, 4])
def test_a_sink_counts_once_and_is_not_capped(softcap, window, threads):
    octavo.set_num_threads(threads)
    step = Step(
        [(1, 4096)], ramp=True, window=window, softcap=softcap, sinks=[math.log(window)] * 4
    )
    step.v_cache[~step.v_cache.isnan()] = 1
    assert first_channel(step.run()) == pytest.approx([0.5, 0, 0, 0])


@pytest.mark.parametrize("heads", [(4, 2), (64, 1)])
@pytest.mark.parametrize("score", [-(2**17), 2**17])
def test_no_finite_score_stands_for_a_mask(heads, score):
    step = Step([(2, 10)], ramp=True, heads=heads, scale=score, padding=0)
    step.q[..., 0] = step.k_cache[..., 0] = 1
    assert first_channel(step.run()) == pytest.approx([4, 4.5], rel=pick(0, 0.01))


def test_a_sink_far_from_the_scores_does_not_overflow():
    step = Step([(1, 10), (1, 0)], ramp=True, heads=(2, 1), sinks=[200.0, -200.0]).run()
    assert step.out[:2, :, 0].tolist() == [[0, 4.5], [0, 0]]
    assert step.lse[:2].flatten().tolist() == pytest.approx([200, math.log(10), 200, -200])


@pytest.mark.parametrize("heads", [(4, 2), (64, 1)])
def test_fp8_scales_reach_every_entry_point(heads):
    step = Step([(1, 2)], heads=heads, kv_scales=(0.25, 0.5), scale=1.0)
    step.q[0] = torch.eye(64)[0]
    page = step.table[0, 0]
    step.k_cache[page, 0], step.k_cache[page, 1] = 0, 4
    step.v_cache[page, 0], step.v_cache[page, 1] = 0, 8
    out = octavo.attention(
        step.q, step.k_cache, step.v_cache, **step.batch_arguments(), **step.options
    )
    expected = pytest.approx(4 * math.e / (1 + math.e), rel=pick(1e-6, torch.finfo(DTYPE).eps))
    assert first_channel(step.run())[0] == expected
    assert raw(out) == raw(step.out)
