"""The packed formats: their bytes, and attention over them."""

import math

import pytest
import torch

import formats
import octavo
from support import DTYPE, DTYPES, Memory, MlaStep, Step, pick, random_lists, raw

pytestmark = pytest.mark.any_device

MIXED = [(1, 70), (0, 9), (3, 130), (30, 41), (1, 1100)]


def rows_of_many_sizes(*shape):
    random = torch.Generator().manual_seed(0)
    rows = torch.randn(64, *shape, generator=random)
    sizes = torch.logspace(-7, 4, 64).view(-1, *[1] * len(shape))
    return torch.cat([rows * sizes, torch.zeros(1, *shape)])


def write_nvfp4(k, **scales):
    memory = Memory()
    caches = [
        memory.array(1, len(k), k.shape[1], k.shape[2] // 16 * 9, dtype=torch.uint8) for _ in "kv"
    ]
    octavo.append_kv(k, k, *caches, range(len(k)), kv_format="nvfp4", **scales)
    memory.check_guards()
    return caches[0][0]


def write_record(kv, latent=512):
    spec = octavo.MlaSpec(1, 1, head_dim=kv.shape[1], v_dim=latent, kv_format="fp8_ds_mla")
    memory = Memory()
    cache = memory.array(1, len(kv), spec.row_size, dtype=torch.uint8)
    octavo.append_mla(kv, cache, range(len(kv)), v_dim=latent, kv_format="fp8_ds_mla")
    memory.check_guards()
    return cache[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [16, 80, 576])
@pytest.mark.cpu_only
def test_nvfp4_bytes(dim, dtype):
    k, scale = rows_of_many_sizes(2, dim).to(dtype), torch.tensor([1, 0.03])
    assert raw(write_nvfp4(k, k_scale=scale)) == raw(formats.nvfp4(k, scale[:, None])[0])


@pytest.mark.cpu_only
def test_nvfp4_puts_even_channels_low_and_breaks_ties_to_even():
    k = torch.tensor([6, -0.5, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5, 0.26, 5.1, 0, 1, 3, -6])
    codes = [0x97, 0x20, 0x42, 0x64, 0xE6, 0x71, 0x20, 0xF5]
    assert write_nvfp4(2 * k.view(1, 1, 16))[0, 0].tolist() == [*codes, 0x40]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "dims", [(576, 512), *pick([(20, 16), (200, 133), (128, 128)], [(520, 512), (512, 512)])]
)
def test_record_bytes(dims, dtype):
    kv = rows_of_many_sizes(dims[0]).to(dtype)
    assert raw(write_record(kv, dims[1])) == raw(formats.fp8_ds_mla(kv, dims[1])[0])


def test_the_record_has_flash_mlas_layout():
    latent = torch.tensor([448.0, 896, -7, 0]).repeat_interleave(128)
    (record,) = write_record(torch.cat([latent, torch.full((64,), 1.5)])[None].to(DTYPE))
    assert len(record) == 656
    assert record[:512:128].tolist() == [0x7E, 0x7E, 0xFE, 0]
    assert record[512:528].view(torch.float32).tolist() == [1, 2, 2**-6, 2**-13]
    assert record[528:].view(torch.bfloat16).tolist() == [1.5] * 64


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dims", [(64, 64), (80, 16), (576, 512)])
@pytest.mark.cpu_only
def test_attention_over_nvfp4(dims, dtype):
    scales = (torch.tensor([0.02, 3]), 0.5)
    Step(
        MIXED, dims=dims, dtype=dtype, kv_format="nvfp4", kv_scales=scales, window=900
    ).run().check()


@pytest.mark.cpu_only
def test_nvfp4_in_one_call_and_through_a_binding():
    step = Step(MIXED, kv_format="nvfp4", kv_scales=(2.0, 0.25), head_major=True).run()
    caches, expected = (step.k_cache, step.v_cache), step.memory.snapshot()[:2]
    step.erase_own_keys()
    step.bind().append(step.k, step.v, *caches, **step.scales)
    assert step.memory.snapshot()[:2] == expected
    out = octavo.attention(
        step.q, *caches, **step.batch_arguments(), kv_format="nvfp4", **step.scales
    )
    assert raw(out) == raw(step.out)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "dims"), [(4, (576, 512)), (64, (576, 512)), (5, pick((200, 133), (536, 512)))]
)
def test_mla_over_the_record(heads, dims, dtype):
    for lists in (None, random_lists(MIXED, 70)):
        MlaStep(
            MIXED, heads=heads, dims=dims, dtype=dtype, kv_format="fp8_ds_mla", lists=lists
        ).run().check()


def test_a_record_may_have_any_scale():
    kv = torch.randn(9, 576, generator=torch.Generator().manual_seed(0))
    records, values = formats.fp8_ds_mla(kv, 512, scale_for=lambda largest: largest / 448)
    options = {"scale": 1, "kv_format": "fp8_ds_mla", "indices": [[i] for i in range(9)]}
    out = octavo.mla_attention(
        torch.zeros(9, 1, 576, dtype=DTYPE), records[None], [9], [9], [[0]], **options
    )
    assert torch.equal(out[:, 0], values[:, :512].float().to(DTYPE))


@pytest.mark.cpu_only
def test_nan_stays_nan_in_its_own_group():
    x = torch.ones(1, 1, 256)
    x[..., 130] = math.nan
    clean, spoilt = write_nvfp4(x.nan_to_num())[None], write_nvfp4(x)[None]
    out = octavo.attention(
        torch.zeros(1, 1, 256), clean, spoilt, [1], [1], [[0]], kv_format="nvfp4"
    )
    assert out.isnan().nonzero()[:, 2].tolist() == list(range(128, 144))


def test_nan_spoils_one_scale_of_a_record():
    kv = torch.ones(1, 512, dtype=DTYPE)
    kv[0, 130] = math.nan
    assert write_record(kv)[0, 512:].view(torch.float32).isnan().tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("size", "kv_format", "error", "message"),
    [
        (36, None, TypeError, "k_cache is uint8, so it needs kv_format='fp8_e4m3' or 'nvfp4'"),
        (
            32,
            "nvfp4",
            ValueError,
            "k_cache has rows of 32 bytes, but in 'nvfp4' a row of 16 channels has 9",
        ),
        (68, "k8v4", ValueError, r"v has shape \[1, 1, 64\], but must be .*v_head_dim=128"),
        (
            64,
            "int8",
            ValueError,
            "k_cache has rows of 64 bytes, but in 'int8' a row of 16 channels has 20",
        ),
        (18, "nvfp4", ValueError, r"k has shape \[1, 1, 64\], but must be .*head_dim=32"),
        (36, "fp8_ds_mla", ValueError, "kv_format is 'fp8_ds_mla', but must be 'fp8_e4m3' or"),
    ],
)
@pytest.mark.cpu_only
def test_a_cache_of_the_wrong_format_is_refused(size, kv_format, error, message):
    k, caches = torch.ones(1, 1, 64), torch.zeros(2, 1, 4, 1, size, dtype=torch.uint8)
    with pytest.raises(error, match=message):
        octavo.append_kv(k, k, *caches, [0], kv_format=kv_format)
    assert not caches.any()


@pytest.mark.parametrize("kv_format", ["nvfp4", "int8", "k8v4"])
def test_a_head_is_whole_groups(kv_format):
    message = f"head_dim is 72, but must be a multiple of 16 .* in a cache of {kv_format}$"
    with pytest.raises(ValueError, match=message):
        octavo.AttentionSpec(4, 2, 72, 16, kv_format=kv_format)


@pytest.mark.parametrize(
    ("size", "dtype", "error", "message"),
    [
        (36, torch.int8, TypeError, "v_cache is int8, but a cache with a kv_format, .* is uint8"),
        (580, torch.uint8, ValueError, r"v_cache has shape .*, kv_heads, bytes<=292\]"),
    ],
)
@pytest.mark.cpu_only
def test_a_packed_cache_is_asked_for_in_bytes(size, dtype, error, message):
    caches = torch.zeros(1, 4, 1, 68, dtype=torch.uint8), torch.zeros(1, 4, 1, size, dtype=dtype)
    with pytest.raises(error, match=message):
        octavo.attention(torch.ones(1, 1, 64), *caches, [1], [1], [[0]], kv_format="k8v4")


@pytest.mark.cpu_only
def test_the_record_holds_the_largest_floats():
    kv = torch.tensor([[1.75 * 2.0**127, 0]])
    options = {"scale": 1, "v_dim": 2, "kv_format": "fp8_ds_mla"}
    out = octavo.mla_attention(
        torch.zeros(1, 1, 2), write_record(kv, 2)[None], [1], [1], [[0]], **options
    )
    assert torch.equal(out[0], kv)


@pytest.mark.parametrize(
    ("kv_format", "sizes"),
    [
        (None, (128, 64)),
        ("fp8_e4m3", (128, 64)),
        ("nvfp4", (72, 36)),
        ("int8", (132, 68)),
        ("k8v4", (132, 36)),
    ],
)
def test_a_spec_gives_the_last_sizes_of_its_caches(kv_format, sizes):
    spec = octavo.AttentionSpec(4, 2, 128, 16, v_head_dim=64, kv_format=kv_format)
    assert (spec.row_size, spec.v_row_size) == sizes
