"""FlashMLA's records for DeepSeek V4 and V4.1, whose scales lie at the end of each page."""

import math

import pytest
import torch

import formats
import octavo
from support import DTYPE, DTYPES, Memory, MlaStep, pick, raw, thinned
from test_extra_keys import KINDS, one_call

pytestmark = [pytest.mark.any_device, pytest.mark.parametrize("kv_format", formats.SCALE_BYTES)]

DIMS = (512, 512)


def new_cache(memory, kv_format, blocks, block_size):
    """With FlashMLA's padding after each page."""
    size = octavo.MlaSpec(1, 1, head_dim=512, kv_format=kv_format).row_size
    pages = memory.array(blocks, (block_size * size // 576 + 1) * 576, dtype=torch.uint8)
    return pages[:, : block_size * size].unflatten(1, (block_size, size))


def read_back(cache, kv_format):
    """Each row of the cache's first page, as the only key of a query."""
    count = cache.shape[1]
    arguments = torch.zeros(count, 1, 512, dtype=DTYPE), cache, [count], [count], [[0]]
    return octavo.mla_attention(*arguments, scale=1, window=1, kv_format=kv_format)[:, 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_append_writes_the_documented_bytes_and_no_others(kv_format, dtype):
    noise = torch.randn(15, 512, generator=torch.Generator().manual_seed(0))
    sizes = torch.logspace(-7, 2, 15)[:, None] * torch.logspace(0, 2, 16).repeat_interleave(32)
    kv, memory = (noise * sizes).to(dtype), Memory()
    kv[3] = 0
    cache = new_cache(memory, kv_format, 4, 5)
    slots = [*range(14, 7, -1), -1, *range(7)]
    octavo.append_mla(kv, cache, slots, kv_format=kv_format)
    expected = torch.full((21, cache.shape[2]), 0xFF, dtype=torch.uint8)
    expected[slots] = getattr(formats, kv_format)(kv)[0]
    assert raw(cache) == raw(formats.into_pages(expected[:20].view(cache.shape), kv_format))
    assert (memory.buffers[0] != 0xFF).sum() == (cache != 0xFF).sum()


def test_a_page_has_its_data_and_then_its_scales(kv_format):
    kv = torch.tensor([[448.0], [-7]]).repeat(1, 512).to(DTYPE)
    cache = new_cache(Memory(), kv_format, 1, 2)
    plan = octavo.Plan(
        octavo.MlaSpec(1, 2, DTYPE, head_dim=512, kv_format=kv_format),
        num_blocks=1,
        max_tokens=2,
        max_seqs=1,
        max_kv_len=2,
    )
    scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8)
    plan.bind(scratch, octavo.Batch([2], [2], [[0]])).append(kv, cache)
    if kv_format == "fp8_ds_v4_mla":
        data = [0x7E] * 448 + [0xE0, 0x43] * 64 + [0xFE] * 448 + [0xE0, 0xC0] * 64
        scales = [127] * 7 + [0] + [121] * 7 + [0]
    else:
        data, scales = [0x7E] * 512 + [0xFE] * 512, [127] * 16 + [121] * 16
    assert cache.flatten().tolist() == data + scales
    assert torch.equal(read_back(cache, kv_format), kv)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_only_its_own_row(kv_format, value):
    kv, cache = torch.ones(2, 512, dtype=DTYPE), new_cache(Memory(), kv_format, 1, 2)
    kv[0, 130] = value
    octavo.append_mla(kv, cache, [0, 1], kv_format=kv_format)
    out = read_back(cache, kv_format)
    assert out[0].isnan().all()
    assert (out[1] == 1).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", thinned([3, 40], every=2))
def test_dense_attention(kv_format, heads, dtype):
    options = {"heads": heads, "dims": DIMS, "dtype": dtype, "kv_format": kv_format}
    MlaStep([(1, 150), (0, 4), (3, 21)], block_size=6, **options).run().check()


@pytest.mark.parametrize("kind", ["window", "all groups", "two lists"])
def test_windows_lists_and_extra_keys(kv_format, kind):
    options = {"dims": DIMS, "dtype": torch.bfloat16, "kv_format": kv_format}
    KINDS[kind]([(2, 101), (3, 9)], **options).run().check()


def test_bits_ignore_the_heads_and_the_pages(kv_format):
    options = {"dims": DIMS, "dtype": torch.bfloat16, "kv_format": kv_format, "heads": 40}
    wide = KINDS["listed groups"]([(1, 300)], **options).run()
    layout = {"block_size": pick(5, 6), "extra_block_size": pick(1, 2)}
    other = KINDS["listed groups"]([(1, 300)], **options, **layout)
    for heads in (2, 8):
        out = one_call(other, q=other.q[:, :heads], kv_format=kv_format, out=None)
        assert raw(out[0]) == raw(wide.out[0, :heads])


def test_other_sizes_and_broken_pages_are_refused(kv_format):
    for sizes in ({}, {"head_dim": 512, "v_dim": 448}):
        with pytest.raises(ValueError, match=f"but in '{kv_format}' both must be 512"):
            octavo.MlaSpec(1, 16, kv_format=kv_format, **sizes)
    memory = Memory()
    cache = new_cache(memory, kv_format, 1, 4)
    before, message = memory.snapshot(), "kv_cache has rows .* bytes apart, but .* one piece"
    with pytest.raises(ValueError, match=message):
        octavo.append_mla(torch.ones(1, 512, dtype=DTYPE), cache[:, ::2], [0], kv_format=kv_format)
    assert memory.snapshot() == before
    with pytest.raises(ValueError, match=message):
        read_back(cache[:, ::2], kv_format)
    step = KINDS["all groups"]([(1, 9)], dims=DIMS, kv_format=kv_format)
    with pytest.raises(ValueError, match="extra_" + message):
        one_call(step, extra_kv_cache=cache[:, ::2], kv_format=kv_format)
