"""The int8 and k8v4 caches: their bytes, and attention over them."""

import math

import pytest
import torch

import formats
import octavo
from support import DTYPE, DTYPES, Memory, Step, cheaper, pick, raw, thinned

pytestmark = pytest.mark.any_device

MIXED = [(1, 70), (0, 9), (2, 131), (30, 41), (1, cheaper(1100, 600))]
each_format = pytest.mark.parametrize("kv_format", formats.INTEGER_BITS)


def written(kv_format, k, v, **scales):
    """One page with these rows, for keys and for values."""
    spec = octavo.AttentionSpec(1, 1, k.shape[2], 1, v_head_dim=v.shape[2], kv_format=kv_format)
    memory = Memory()
    sizes = spec.row_size, spec.v_row_size
    caches = [memory.array(1, *k.shape[:2], size, dtype=torch.uint8) for size in sizes]
    octavo.append_kv(k, v, *caches, range(len(k)), kv_format=kv_format, **scales)
    memory.check_guards()
    return caches


def attend(kv_format, q, k, v):
    caches, lengths = written(kv_format, k, v), ([len(q)], [len(k)])
    return octavo.attention(q, *caches, *lengths, [[0]], kv_format=kv_format, return_lse=True)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DTYPE)


@each_format
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [16, 96, 256, pick(576, 448)])
def test_bytes(kv_format, dim, dtype):
    sizes = torch.tensor([0, 2.0**-133, 1e-7, 1e-3, 1, 1e4, torch.finfo(dtype).max / 8])
    x = (normal(len(sizes), 2, dim).float() * sizes[:, None, None]).to(dtype)
    scale = torch.tensor([1, 3.0])
    expected = formats.encode(kv_format, x, x, (scale[:, None], 1.0))
    caches = written(kv_format, x, x, k_scale=scale)
    assert [raw(cache) for cache in caches] == [raw(held) for held, _ in expected]


def test_the_layout_is_the_documented_one():
    rotated = torch.tensor([-127, 63.5, 64.5, 120, 8, -8, 24, 0, *[0] * 8])
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
    signs = torch.tensor([1, 1, 1, -1, 1, 1, -1, 1, 1, 1, 1, -1, -1, -1, 1, -1])
    x = (signs * (hadamard @ rotated)).view(1, 1, 16).to(DTYPE)
    nibbles = torch.tensor([-8.0, 4, 4, 7, 1, -1, 2, 0, *[0] * 8])
    y = (signs * (hadamard @ nibbles)).view(1, 1, 16).to(DTYPE)
    k, v = (cache.flatten() for cache in written("k8v4", x, -3 * y))
    assert k[:16].view(torch.int8).tolist() == [-127, 64, 64, 120, 8, -8, 24, 0, *[0] * 8]
    assert k[16:].view(torch.float32).item() == 1
    assert v[:8].tolist() == [0x48, 0x74, 0xF1, 0x02, 0, 0, 0, 0]
    assert v[8:].view(torch.float32).item() == -3


@each_format
@pytest.mark.parametrize(
    ("dtype", "dims", "heads"),
    thinned(
        (DTYPES[i % len(DTYPES)], dims, heads)
        for i, (dims, heads) in enumerate(
            [
                ((128, 128), (8, 2)),
                ((16, 80), (2, 2)),
                ((80, 16), (6, 2)),
                ((64, 192), (4, 2)),
                ((256, 48), (7, 1)),
                ((pick(576, 512), 512), (2, 1)),
            ]
        )
    ),
)
def test_attention(kv_format, dtype, dims, heads):
    scales = (torch.linspace(0.02, 3, heads[1]), 0.5)
    options = {"dims": dims, "heads": heads, "dtype": dtype, "out_dtype": torch.float32}
    Step(MIXED, kv_format=kv_format, kv_scales=scales, window=500, **options).run().check()


@each_format
def test_in_one_call_and_through_a_binding(kv_format):
    step = Step(MIXED, kv_format=kv_format, head_major=True, sinks=[0.0, 1, 2, -math.inf])
    expected = step.run().check().memory.snapshot()[:2]
    step.erase_own_keys()
    step.bind().append(**step.append_arguments())
    assert step.memory.snapshot()[:2] == expected
    arguments = step.caches() | step.batch_arguments() | step.options
    assert raw(octavo.attention(step.q, **arguments, kv_format=kv_format)) == raw(step.out)


@pytest.mark.parametrize(("kv_format", "error"), [("int8", 0.008), ("k8v4", 0.13)])
def test_an_outlier_or_an_offset_costs_no_more_than_plain_noise(kv_format, error):
    v = normal(1, 3, 128)
    v[0, 1, 5] = 50
    v[0, 2] += 20
    out, _ = attend(kv_format, v, v, v)
    assert ((out - v).float().norm(dim=-1) < error * v.float().norm(dim=-1)).all()


@each_format
@pytest.mark.parametrize("dim", [64, 128])
def test_a_constant_row_does_not_shrink(kv_format, dim):
    v = torch.full((1, 1, dim), 3.0).to(DTYPE)
    torch.testing.assert_close(attend(kv_format, v, v, v)[0], v)


@each_format
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
@pytest.mark.parametrize("name", "qkv")
@pytest.mark.parametrize(("tokens", "at"), [(3, 2), (40, 1)])
def test_what_is_not_finite_reaches_only_the_rows_that_see_it(kv_format, bad, name, tokens, at):
    arrays = {name: normal(tokens, 2, 48, seed=seed) for seed, name in enumerate("qkv")}
    clean, _ = attend(kv_format, **arrays)
    arrays[name][at, 1, 20] = bad
    out, lse = attend(kv_format, **arrays)
    spoilt = torch.zeros(tokens, 2, dtype=torch.bool)
    spoilt[at : at + 1 if name == "q" else None, 1] = True
    assert out[spoilt].isnan().all()
    assert torch.equal(lse.isfinite(), ~spoilt | (name == "v"))
    assert raw(out[~spoilt]) == raw(clean[~spoilt])


@pytest.mark.cpu_only
@pytest.mark.parametrize("dim", [512, 576])
@pytest.mark.parametrize("heads", [1, 48])
def test_the_largest_integers_do_not_overflow(dim, heads):
    """Every channel of the rotated query is at its extreme, and so is every code."""
    block = math.gcd(dim, 128)
    row = torch.cat(
        [torch.full((dim,), -128).to(torch.int8), torch.tensor([-1.0]).view(torch.int8)]
    )
    cache = row.view(torch.uint8).expand(1, 64, 1, -1)
    x = formats.hadamard(torch.ones(dim)) * formats.signs(dim)
    q, options = (x / block).expand(1, heads, dim), {"scale": 2.0**-16, "return_lse": True}
    out, lse = octavo.attention(q, cache, cache, [1], [64], [[0]], kv_format="int8", **options)
    torch.testing.assert_close(lse, torch.full_like(lse, dim / 512 + math.log(64)))
    torch.testing.assert_close(out, 128 * x.expand_as(out))


@each_format
@pytest.mark.parametrize("size", [2.0**-90, 2.0**100])
def test_a_power_of_two_scales_the_output_and_changes_nothing_else(kv_format, size):
    q, k, v = (normal(9, 1, 32, seed=seed).bfloat16() for seed in range(3))
    out, lse = attend(kv_format, q, k, v)
    scaled, same = attend(kv_format, q / size, k * size, v * size)
    assert (raw(scaled), raw(same)) == (raw(out * size), raw(lse))


@pytest.mark.cpu_only
def test_a_query_too_small_to_scale_up_fully_still_scores():
    """32,767 over its largest channel is more than float32 holds."""
    q, k, v = (normal(9, 1, 32, seed=seed).float() for seed in range(3))
    out, lse = attend("int8", q, k, v)
    tiny = attend("int8", q * 2.0**-118, k * 2.0**118, v)
    # Its integers have about 11 bits, in place of 16.
    torch.testing.assert_close(tiny, (out, lse), rtol=0, atol=2.0**-8)
