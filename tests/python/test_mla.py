"""MLA, dense and sparse, against the reference."""

import math

import numpy as np
import pytest
import torch

import octavo
from support import (
    DTYPE,
    DTYPE_NAME,
    DTYPES,
    WILD_PAGE,
    Memory,
    MlaStep,
    cheaper,
    cpu_only,
    pick,
    random_lists,
    raw,
)

pytestmark = pytest.mark.any_device

HEADS = [1, 2, 3, 4, 5, 8, 12, 16, 20, 64, 128]
MIXED = [(1, 70), (0, 9), (4, 130), (19, 19), (1, 1100), (2, 0)]
SMALL = (48, 32)


def one_call(step, **options):
    arguments = {"scale": 0.07, "v_dim": step.spec.v_dim, "indices": step.indices}
    arguments |= {"kv_format": step.kv_format, "return_lse": True}
    batch = {"query_lens": step.query_lens, "kv_lens": step.kv_lens, "block_table": step.table}
    return octavo.mla_attention(
        **{"q": step.q, "kv_cache": step.kv_cache} | batch | arguments | options
    )


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("heads", HEADS)
def test_any_head_count(heads, sparse):
    lists = random_lists(MIXED, 100) if sparse else None
    MlaStep(MIXED, heads=heads, dtype=torch.bfloat16, lists=lists).run().check()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "dims",
    [
        (8, 8),
        (64, 64),
        (288, 256),
        *pick([(2, 1), (20, 16), (30, 27), (386, 384), (640, 512), (2048, 1984)], []),
    ],
)
def test_any_latent_and_rope_width(dims, dtype):
    MlaStep([(1, 70), (3, 40), (17, 90)], heads=3, dims=dims, dtype=dtype).run().check()


@pytest.mark.parametrize("block_size", [1, 2, 53, 640])
def test_any_block_size(block_size):
    for lists in (None, random_lists(MIXED, 37)):
        MlaStep(MIXED, heads=5, dims=SMALL, block_size=block_size, lists=lists).run().check()


def test_canvases_trees_and_float32_output():
    options = {"causal": [False, True], "trees": {1: [-1, 0, 0, 1, 2]}, "out_dtype": torch.float32}
    MlaStep([(9, 100), (5, 66)], heads=4, dtype=torch.float16, **options).run().check()


@pytest.mark.parametrize("sparse", [False, True])
def test_sixteen_shards_of_four_heads_agree_with_the_uncut_call(sparse):
    seqs = [(1, 1500), (3, 70)]
    step = MlaStep(seqs, heads=64, lists=random_lists(seqs, 1024) if sparse else None)
    whole = one_call(step)
    parts = [one_call(step, q=q) for q in step.q.split(4, dim=1)]
    assert all(x.is_contiguous() and x.shape[1] == 4 for part in parts for x in part)
    joined = [torch.cat(cut, dim=1) for cut in zip(*parts, strict=True)]
    for result in (whole, joined):
        step.out, step.lse = result
        step.check()
    if step.q.itemsize == 4:  # In 16 bits, tiles of two shapes may round a last place apart.
        torch.testing.assert_close(joined, list(whole), rtol=0, atol=1e-5)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("heads", cheaper([4, 20, 64], [4, 20]))
def test_bits_do_not_depend_on_the_batch(heads, sparse):
    def run(seqs, threads, **options):
        octavo.set_num_threads(threads)
        lists = random_lists(seqs, 2048, gaps=0.1) if sparse else None
        return MlaStep(seqs, heads=heads, dims=SMALL, lists=lists, **options)

    own = (2, 3000)
    alone = run([own], 1).run().check()
    crowded = run([(7, 100), (0, 5), own, (1, 4000)], 5, padding=11, page_seed=4).run()
    assert crowded.bits(2) == alone.bits(0)
    assert [raw(x[:2]) for x in one_call(run([own], 3))] == list(alone.bits(0))


def test_bits_do_not_depend_on_the_padding_of_a_list():
    (full,) = random_lists([(2, 5000)], 1500, gaps=0)
    spread = torch.full((2, 4096), -1)
    spread[:, torch.randperm(4096, generator=torch.Generator().manual_seed(0))[:1500].sort()[0]] = (
        full
    )
    steps = [MlaStep([(2, 5000)], heads=4, dims=SMALL, lists=[x]).run() for x in (full, spread)]
    assert steps[0].bits(0) == steps[1].check().bits(0)


@pytest.mark.large
def test_a_long_sparse_prefill():
    seqs = [(300, 1300)]
    MlaStep(seqs, heads=2, dims=SMALL, lists=random_lists(seqs, 1100)).run().check()


def test_minus_one_is_no_key_and_a_repeat_counts_twice():
    lists = [[[3, 5, -1, -1], [-1, -1, -1, -1], [-1, 7, 1, 1]]]
    step = MlaStep([(3, 8)], ramp=True, lists=lists).run()
    assert step.out[:3, 0, 0].tolist() == [4, 0, 3]
    torch.testing.assert_close(step.lse[:3, 0], torch.tensor([2.0, 0, 3]).log())


def test_a_row_without_keys_is_written():
    step = MlaStep([(1, 5), (1, 9), (1, 3), (1, 0)], ramp=True).run()
    assert step.out[:4, 0, 0].tolist() == [2, 4, 1, 0]
    assert step.lse[3].isneginf().all()


def test_lists_of_any_kind_and_width():
    step = MlaStep([(2, 50)], heads=4, dims=SMALL, lists=[[[9, 4, -1], [30, -1, -1]]]).run()
    columns = step.indices.long().where(step.indices >= 0, 9 - 2**32).T.contiguous().T
    for indices in ([[9, 4], [30]], columns, step.indices.numpy()[:, :2]):
        assert raw(one_call(step, indices=indices)[0]) == raw(step.out)
    assert one_call(step, indices=step.indices[:, :0])[1].isneginf().all()


@pytest.mark.parametrize("width", [0, 1])
@pytest.mark.cpu_only
def test_strides_that_no_address_space_holds_are_refused(width):
    step = MlaStep([(2, 50)], heads=4, dims=SMALL, lists=[[[9], [30]]])
    size = (len(step.indices), width)
    indices = np.lib.stride_tricks.as_strided(np.zeros(1, np.int32), size, (2**61, 4))
    with pytest.raises(ValueError, match=r"indices has shape .* which no address space holds"):
        octavo.mla_attention(step.q, step.kv_cache, [2], [50], step.table, scale=1, indices=indices)


@pytest.mark.large
def test_a_page_past_two_to_the_31_elements():
    cache = torch.empty(7770, 480, 576, dtype=torch.bfloat16)
    kv = torch.arange(8, dtype=cache.dtype)[:, None].repeat(1, 576)
    octavo.append_mla(kv, cache, [7768 * 480 + i for i in range(8)])
    assert torch.equal(cache[7768, :8], kv)
    q = torch.zeros(1, 16, 576, dtype=cache.dtype)
    for indices in (None, [list(range(8))]):
        assert (
            octavo.mla_attention(q, cache, [1], [8], [[7768]], scale=1, indices=indices) == 3.5
        ).all()


@pytest.mark.parametrize("kv_format", [None, "fp8_ds_mla"])
def test_append_writes_the_live_rows_and_nothing_else(kv_format):
    step = MlaStep([(1, 70), (0, 9), (20, 33)], heads=4, kv_format=kv_format)
    expected = raw(step.kv_cache)
    step.erase_own_keys()
    assert raw(step.kv_cache) != expected
    step.bind().append(step.kv, step.kv_cache)
    assert raw(step.kv_cache) == expected
    step.erase_own_keys()
    octavo.append_mla(step.kv, step.kv_cache, [*step.slots, -1, -1, -1], kv_format=kv_format)
    assert raw(step.kv_cache) == expected
    step.memory.check_guards()


def test_one_call_fills_out():
    step = MlaStep([(2, 50)], heads=3, dims=SMALL).run()
    out = step.memory.array(*step.out.shape, dtype=DTYPE)
    assert one_call(step, out=out)[0] is out
    assert raw(out) == raw(step.out)


@pytest.mark.cpu_only
def test_numpy_takes_bfloat16_as_bits():
    step = MlaStep([(2, 50)], heads=3, dims=SMALL, dtype=torch.bfloat16).run()
    step.q, step.kv_cache = (x.view(torch.uint16).numpy() for x in (step.q, step.kv_cache))
    assert one_call(step, dtype="bfloat16")[0].tobytes() == raw(step.out)


def test_describe_shows_the_padding_of_the_tile():
    def first(heads, **options):
        return (
            MlaStep([(1, 2000)], heads=heads, dims=SMALL, **options)
            .bind()
            .describe()["sequences"][0]
        )

    assert [first(heads)["padded_heads"] for heads in (3, 4, 127)] == pick(
        [1, 0, 1], [13, 12, 1], [61, 60, 1]
    )
    sparse = first(4, lists=random_lists([(1, 2000)], 1024))
    size = pick(512, 256)
    assert sparse["segments"] == [(at, at + size) for at in range(0, 1024, size)]


def sparse_step():
    return MlaStep([(1, 40), (2, 50)], heads=2, dims=SMALL, lists=[[[3, 20]], [[0, 1], [49, -1]]])


@pytest.mark.parametrize(
    ("where", "index", "value", "message"),
    [
        ("indices", (0, 1), 40, r"indices\[0\]\[1\] is 40, but must be below kv_lens\[0\], 40"),
        ("indices", (2, 1), WILD_PAGE, r"indices\[2\]\[1\] is 2147480000"),
        ("indices", (1, 0), 16, r"block_table\[1\]\[1\] is 2147480000"),
        ("table", (0, 1), -1, r"block_table\[0\]\[1\] is -1"),
    ],
)
@pytest.mark.cpu_only
def test_a_list_that_leads_nowhere_is_refused(where, index, value, message):
    step = sparse_step()
    binding = step.bind()
    getattr(step, where)[index] = value
    before = step.memory.snapshot()
    with pytest.raises(ValueError, match=message):
        step.run(binding)
    assert step.memory.snapshot() == before


@pytest.mark.parametrize("page", [-1, 2])
@pytest.mark.cpu_only
def test_a_tables_only_bad_page_is_refused(page):
    step = MlaStep([(1, 17)], heads=2, dims=SMALL, lists=[[[3, 16]]], padding=0)
    step.table[0, 1] = page
    for indices in (step.indices, None):
        with pytest.raises(ValueError, match=rf"block_table\[0\]\[1\] is {page}"):
            one_call(step, indices=indices)


def test_a_sparse_step_needs_its_own_page_only_to_append():
    step = sparse_step().run().check()
    message = pick(r"append: block_table\[0\]\[2\] is 2147480000", "token 0 was not appended")
    with pytest.raises(ValueError, match=message):
        step.bind().append(step.kv, step.kv_cache)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v_dim": 50}, ValueError, "v_dim is 50, but must be from 1 to 48"),
        ({"v_dim": 2**62}, ValueError, "v_dim is 4611686018427387904"),
        ({"scale": math.inf}, ValueError, "mla_attention: scale is inf"),
        ({"kv_format": "nvfp4"}, ValueError, "kv_format is 'nvfp4', but must be 'fp8_ds_mla'"),
        ({"kv_format": "fp8_ds_mla"}, TypeError, f"kv_cache is {DTYPE_NAME}, but must be uint8"),
        ({"indices": torch.zeros(6, 2)}, TypeError, "indices is float32"),
        cpu_only(
            {"indices": [[0]]}, ValueError, r"indices has shape \[1, 1\], but must be \[tokens>=3"
        ),
        ({"indices": [[0] * 4097] * 3}, ValueError, "size of indices is 4097, .* to 4096"),
        ({"out": torch.empty(6, 2, 48, dtype=DTYPE)}, ValueError, "out has shape .* v_dim=32"),
    ],
)
@pytest.mark.host_metadata
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        one_call(sparse_step(), **change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": 0}, "heads is 0"),
        ({"head_dim": 577}, "head_dim is 577, but must be a multiple of 2 from 2 to 2048"),
        ({"topk": 4097}, "topk is 4097, but must be from 1 to 4096"),
        ({"shard": (2, 2, 1)}, "the rank of shard is 2"),
        ({"shard": (0, 2, 3)}, "interleave of shard is 3, but must be a positive divisor"),
    ],
)
def test_bad_specs_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        octavo.MlaSpec(**{"heads": 4, "block_size": 16} | change)


def test_the_spec_says_whether_there_are_indices():
    sparse, dense = sparse_step(), MlaStep([(3, 50)], heads=2, dims=SMALL)
    dense.indices, sparse.indices = sparse.indices, None
    with pytest.raises(ValueError, match="indices is given, but the spec has no topk"):
        dense.run()
    with pytest.raises(ValueError, match="indices is missing"):
        sparse.run()


@pytest.mark.slow
@pytest.mark.cpu_only
def test_soak_of_thirty_requests_at_four_heads():
    """Each of 4096 steps is checked for one request in turn, and every 256th for all of them."""
    seqs, steps, size, columns = 30, 4096, 16, 300
    random = torch.Generator().manual_seed(0)
    memory = Memory()
    layout = octavo.CacheLayout(seqs * columns, size)
    pool = octavo.BlockPool(layout)
    limits = {"max_tokens": 32, "max_seqs": 32, "max_kv_len": columns * size}
    plan = octavo.Plan(octavo.MlaSpec(4, size, "bfloat16"), num_blocks=layout.live_blocks, **limits)
    cache = memory.array(layout.kernel_blocks, size, 576, dtype=torch.bfloat16)
    scratch = memory.array(plan.scratch_bytes, dtype=torch.uint8)
    q, kv = (memory.array(32, *shape, dtype=torch.bfloat16) for shape in ((4, 576), (576,)))
    out, lse = memory.array(32, 4, 512), memory.array(32, 4)
    history = torch.empty(seqs, steps, 576, dtype=torch.bfloat16)
    requests, lengths, recycled = list(range(seqs)), [0] * seqs, 0
    for request in requests:
        pool.admit(request, [0])

    for step in range(steps):
        # A third of the requests keep ending and starting anew, so their pages go round.
        if step % 50 == 49:
            request = step // 50 % 10
            cache[pool.table([request])[0]] = math.nan
            pool.free(request)
            pool.admit(request, [0])
            lengths[request], recycled = 0, recycled + 1
        q[:seqs], kv[:seqs] = (torch.randn(x[:seqs].shape, generator=random) for x in (q, kv))
        history[requests, lengths] = kv[:seqs]
        lengths = [length + 1 for length in lengths]
        assert all(pool.reserve(request, 1) for request in requests)
        scratch.fill_(0xFF)
        binding = plan.bind(scratch, octavo.Batch([1] * seqs, lengths, pool.table(requests)))
        binding.append(kv, cache)
        binding.run(q, cache, scale=0.07, out=out, lse=lse)
        assert out.isfinite().all()
        for request in requests:
            pool.commit(request, [0])
        for request in requests if step % 256 == 255 else [step % seqs]:
            keys = history[request, : lengths[request]].double()
            scores = q[request].double() @ keys.T * 0.07
            assert (out[request] - scores.softmax(-1) @ keys[:, :512]).abs().max() < 1e-5
            assert (lse[request] - scores.logsumexp(-1)).abs().max() < 1e-5
    assert (max(lengths), recycled) == (steps, 81)
    memory.check_guards()


@pytest.mark.cpu_only
@pytest.mark.parametrize("heads", [3, 64])
@pytest.mark.parametrize("v_dim", [1, 31])
def test_short_values_keep_their_exact_weights(v_dim, heads):
    options = {"heads": heads, "dims": (48, v_dim), "dtype": torch.bfloat16}
    exact = MlaStep(MIXED, out_dtype=torch.float32, **options).run()
    assert raw(MlaStep(MIXED, **options).run().out) == raw(exact.out.bfloat16())
