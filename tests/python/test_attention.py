"""Attention against the reference, through each way in."""

import math

import numpy as np
import pytest
import torch

import octavo
from support import DTYPE, DTYPES, LARGEST_HEAD, Step, cpu_only, pick, raw

pytestmark = pytest.mark.any_device

MIXED = [(1, 700), (0, -5), (5, 18), (70, 90), (3, 1), (2, 0)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [True, False, [True, False, False, True, False, True]])
def test_mixed_batch(dtype, causal):
    Step(MIXED, dtype=dtype, causal=causal).run().check()


@pytest.mark.parametrize("dim", range(8, LARGEST_HEAD + 1, 8))
def test_every_head_size(dim):
    seqs = [(1, 21), (17, 17)]
    Step(
        seqs, dims=(dim, LARGEST_HEAD + 8 - dim), dtype=torch.bfloat16, out_dtype=torch.float32
    ).run().check()


@pytest.mark.parametrize("scale", [0.0, -0.3, 30.0])
def test_scales_from_flat_to_one_hot(scale):
    # Tensor cores truncate a score once for each 8 channels, which a large scale magnifies.
    truncation = pick(0, 64 / 8 * torch.finfo(torch.float32).eps) if scale > 1 else 0
    Step([(1, 900), (40, 50)], scale=scale).run().check(lse_rtol=truncation)


@pytest.mark.large
def test_long_prefill_over_a_context():
    Step([(600, 1100)], heads=(8, 2), dims=(128, 128), dtype=torch.bfloat16).run().check()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("library", ["torch", cpu_only("numpy")])
def test_one_call_has_the_bits_of_the_planned_form(dtype, library):
    step = Step(MIXED, dtype=dtype, head_major=True).run()
    arrays, options = [step.q, step.k_cache, step.v_cache], {}
    if library == "numpy":
        if dtype == torch.bfloat16:
            arrays, options = [x.view(torch.uint16) for x in arrays], {"dtype": "bfloat16"}
        arrays = [x.numpy() for x in arrays]
    out, lse = octavo.attention(
        *arrays, step.query_lens, step.kv_lens, step.table, return_lse=True, **options
    )
    assert type(out) is type(lse) is type(arrays[0])
    assert out.dtype == arrays[0].dtype
    assert raw(torch.as_tensor(out)) == raw(step.out)
    assert raw(torch.as_tensor(lse)) == raw(step.lse)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: np.array(x, np.int32),
        lambda x: np.asfortranarray(x, np.int64),
        lambda x: torch.tensor(x).repeat_interleave(2, dim=-1)[..., ::2],
    ],
)
def test_lengths_and_tables_of_every_kind(convert):
    step = Step(MIXED).run()
    metadata = map(convert, (step.query_lens, step.kv_lens, step.table.tolist()))
    assert raw(octavo.attention(step.q, step.k_cache, step.v_cache, *metadata)) == raw(step.out)


def test_a_table_of_lists_may_be_ragged():
    step = Step([(1, 40), (1, 3)]).run()
    table = [step.table[0, :3].tolist(), step.table[1, :1].tolist()]
    out = octavo.attention(step.q, step.k_cache, step.v_cache, [1, 1], [40, 3], table)
    assert raw(out) == raw(step.out)


def test_queries_and_outputs_may_be_slices_of_one_buffer():
    step = Step([(1, 300), (30, 30)]).run()
    fused = step.memory.array(len(step.q), 4, 3, 64, dtype=DTYPE)
    fused[:, :, 0] = step.q
    out = fused[:, :, 1]
    assert step.bind().run(fused[:, :, 0], step.k_cache, step.v_cache, out=out) is out
    assert raw(out) == raw(step.out)
    assert fused[:, :, 2].isnan().all()


@pytest.mark.cpu_only
def test_read_only_and_reversed_inputs():
    step = Step([(2, 50)]).run()
    q, k_cache, v_cache = (x.numpy()[:, ...] for x in (step.q, step.k_cache, step.v_cache))
    for array in (q, k_cache, v_cache):
        array.flags.writeable = False
    table = step.blocks - 1 - step.table
    out = octavo.attention(q, k_cache[::-1], v_cache[::-1], [2], [50], table)
    assert out.tobytes() == raw(step.out)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize("planned", [False, True])
def test_append_writes_the_live_slots_and_no_other_byte(dtype, head_major, planned):
    step = Step(
        [(1, 17), (0, 99), (700, 705), (4, 4)], dtype=dtype, dims=(64, 40), head_major=head_major
    )
    expected = raw(step.k_cache), raw(step.v_cache)
    step.erase_own_keys()
    arrays = step.k, step.v, step.k_cache, step.v_cache
    if planned:
        step.bind().append(*arrays)
    else:
        octavo.append_kv(*arrays, [*step.slots, -1, -7, -(2**40)])
    assert (raw(step.k_cache), raw(step.v_cache)) == expected
    step.memory.check_guards()


def test_the_last_token_of_a_slot_wins():
    k = torch.arange(4096.0).to(DTYPE)[:, None, None].expand(-1, 2, 64).contiguous()
    k_cache, v_cache = torch.zeros(2, 4, 16, 2, 64, dtype=DTYPE)
    octavo.append_kv(k, k, k_cache, v_cache, torch.arange(4096) % 64)
    assert torch.equal(v_cache.flatten(0, 1), k[-64:])


@pytest.mark.parametrize("dtype", DTYPES)
def test_merged_slices_equal_the_whole(dtype):
    step = Step([(3, 160)], causal=False, dtype=dtype)
    parts = [
        octavo.attention(
            step.q, step.k_cache, step.v_cache, [3], [count], step.table[:, page:],
            causal=False, return_lse=True,
        )
        for page, count in ((0, 16), (1, 0), (1, 96), (7, 48))
    ]  # fmt: skip
    step.out, step.lse = octavo.merge_states(*zip(*parts, strict=True))
    assert step.out.dtype == dtype
    step.check()


@pytest.mark.cpu_only
def test_merge_takes_any_width_and_extreme_weights():
    outs = [np.full((2, 1, 3), value, np.float32) for value in (1, 3)]
    lses = [np.float32([[1000], [-1000]]), np.float32([[1000], [900]])]
    out, lse = octavo.merge_states(outs, lses)
    assert out.tolist() == [[[2] * 3], [[3] * 3]]
    assert lse.ravel().tolist() == pytest.approx([1000 + math.log(2), 900])


def test_describe_shows_segments_tiles_and_padded_heads():
    step = Step([(0, 9), (1, 127000), (300, 2000), (1, 5)], heads=(3, 1), dims=(16, 16))
    description = step.bind(step.plan(max_threads=pick(None, 2))).describe()
    decode, prefill, short = description["sequences"]
    assert (description["tokens"], description["threads"]) == (302, 2)
    assert description["tasks"] == decode["tasks"] + prefill["tasks"] + short["tasks"]

    assert (decode["index"], decode["split"], decode["padded_heads"]) == (1, True, pick(1, 13, 61))
    begins, ends = zip(*decode["segments"], strict=True)
    assert len(begins) > 16
    assert (0, *ends) == (*begins, 127000)
    assert decode["full_tiles"] == math.ceil(127000 / decode["tile_keys"])
    assert decode["masked_tiles"] == decode["skipped_tiles"] == 0

    assert prefill["segments"] == [(0, 512), (512, 1024), (1024, 1536), (1536, 2000)]
    kinds = {"full_tiles": 0, "masked_tiles": 0, "skipped_tiles": 0}
    sees = torch.ones(300, 2000).tril(1700).bool().repeat_interleave(3, dim=0)
    for rows in sees.split(prefill["tile_rows"]):
        for tile in rows.split(prefill["tile_keys"], dim=1):
            tile = tile[:, tile.any(0)]
            kinds[
                "skipped_tiles"
                if tile.numel() == 0
                else "full_tiles"
                if tile.all()
                else "masked_tiles"
            ] += 1
    assert {kind: prefill[kind] for kind in kinds} == kinds
    assert min(kinds.values()) > 0


@pytest.mark.parametrize(("heads", "dims"), [((32, 8), (128, 128)), ((128, 1), (576, 512))])
@pytest.mark.parametrize("threads", [1, 16, 128])
@pytest.mark.cpu_only
def test_scratch_of_a_large_engine_stays_within_its_bound(heads, dims, threads):
    spec = octavo.AttentionSpec(*heads, dims[0], 16, "bfloat16", v_head_dim=dims[1])
    limits = {"max_tokens": 8192, "max_seqs": 256, "max_kv_len": 128 << 10}
    plan = octavo.Plan(spec, num_blocks=1 << 21, max_threads=threads, **limits)
    assert plan.scratch_bytes <= (24 + threads * (1.5 if dims[0] == 128 else 1.75)) * 2**20


@pytest.mark.parametrize("causal", [np.False_, [np.False_], np.array([False])])
def test_numpy_flags(causal):
    step = Step([(3, 9)], causal=False).run()
    out = octavo.attention(step.q, step.k_cache, step.v_cache, [3], [9], step.table, causal=causal)
    assert raw(out) == raw(step.out)
