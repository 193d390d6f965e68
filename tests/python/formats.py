"""The cache formats, as they are documented. Each gives what is stored, and its value."""

import math

import torch

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def as_bytes(x):
    return x.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def to_fp8(x):
    return x.clamp(-448, 448).to(FP8)


def fp8_e4m3(x, scale):
    stored = to_fp8(x.float() / scale)
    return stored, stored.double() * scale


def nvfp4(x, scale):
    groups = x.float().unflatten(-1, (-1, 16))
    group_scales = to_fp8(groups.abs().amax(-1) / (6 * scale))
    step = (group_scales.float() * scale)[..., None]
    ratio = torch.where(step > 0, groups / step, 0)
    # With the even codes first, the first nearest one breaks a tie to even.
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    size = order[(ratio.abs().clamp(max=6)[..., None] - E2M1[order]).abs().argmin(-1)]
    codes = (size + 8 * ratio.signbit()).flatten(-2).to(torch.uint8)
    stored = torch.cat([codes[..., 0::2] | codes[..., 1::2] << 4, as_bytes(group_scales)], -1)
    value = E2M1[size].copysign(ratio).double() * group_scales.double()[..., None]
    return stored, value.flatten(-2) * scale


def hadamard(x):
    """H on each block, in butterflies from the nearest on, which decides the float32 sums' bits."""
    dim, apart = x.shape[-1], 1
    while apart < math.gcd(dim, 128):
        a, b = x.unflatten(-1, (-1, 2, apart)).unbind(-2)
        x, apart = torch.stack([a + b, a - b], -2).flatten(-3), 2 * apart
    return x


def signs(dim):
    return torch.tensor([(-1.0) ** (c & c >> 1).bit_count() for c in range(dim)])


def integers(x, scale, bits):
    dim = x.shape[-1]
    rotated = hadamard(x.float() * signs(dim) / math.gcd(dim, 128))
    largest = rotated.abs().amax(-1, keepdim=True)
    is_negative = (rotated == -largest).any(-1, keepdim=True)
    lowest = -(2 ** (bits - 1))
    trials = torch.tensor([127.0] if bits == 8 else [7, 7.5, 8, 8.5, 9]).view(-1, *[1] * x.ndim)
    steps = largest / trials.where(is_negative | (bits == 8), -trials)
    steps = steps.where(largest.isfinite(), math.nan)
    ratios = (rotated / steps).where(steps.abs() > 0, 0)
    rounded = ratios.round().clamp(lowest, ~lowest)
    errors = ((256 * ratios.clamp(-10, 10)).round() - 256 * rounded).long().square()
    best = (errors.sum(-1, keepdim=True).float() / trials**2).argmin(0, keepdim=True)
    step, codes = (
        steps.take_along_dim(best, 0)[0],
        rounded.take_along_dim(best, 0)[0].to(torch.int8),
    )
    packed = codes if bits == 8 else codes[..., 0::2] & 15 | codes[..., 1::2] << 4
    own = step / scale
    value = hadamard(codes.double() * own.double() * scale) * signs(dim)
    return torch.cat([as_bytes(packed), as_bytes(own)], -1), value


INTEGER_BITS = {"int8": (8, 8), "k8v4": (8, 4)}


def encode(kv_format, k, v, scales=(1.0, 1.0)):
    """Keys and values in one of attention's formats."""
    if kv_format in INTEGER_BITS:
        return list(map(integers, (k, v), scales, INTEGER_BITS[kv_format]))
    return list(map(globals()[kv_format], (k, v), scales))


def power_of_two(largest):
    return (largest / 448).clamp(min=1e-4).double().log2().ceil().exp2().float()


def fp8_ds_mla(x, latent, scale_for=power_of_two):
    groups = x[..., :latent].float().split(128, -1)
    scales = [scale_for(group.abs().amax(-1, keepdim=True)) for group in groups]
    codes = [to_fp8(group / scale) for group, scale in zip(groups, scales, strict=True)]
    rope = x[..., latent:].bfloat16()
    values = [code.double() * scale for code, scale in zip(codes, scales, strict=True)]
    stored = torch.cat([as_bytes(part) for part in (*codes, *scales, rope)], -1)
    return stored, torch.cat([*values, rope.double()], -1)


def v4_record(x, coded, group):
    """A row's data and then its scales. `into_pages` moves the scales to where they are stored."""
    groups = x[..., :coded].float().unflatten(-1, (-1, group))
    scales = power_of_two(groups.abs().amax(-1, keepdim=True))
    codes, rest = to_fp8(groups / scales), x[..., coded:].bfloat16()
    exponents = (scales[..., 0].log2() + 127).to(torch.uint8)
    exponents = torch.nn.functional.pad(exponents, (0, (512 - coded) // group))
    stored = torch.cat([as_bytes(codes).flatten(-2), as_bytes(rest), exponents], -1)
    return stored, torch.cat([(codes.double() * scales).flatten(-2), rest.double()], -1)


def fp8_ds_v4_mla(x, _latent=512):
    return v4_record(x, 448, 64)


def fp8_ds_v41_mla(x, _latent=512):
    return v4_record(x, 512, 32)


SCALE_BYTES = {"fp8_ds_v4_mla": 8, "fp8_ds_v41_mla": 16}


def into_pages(cache, kv_format):
    """For [blocks, block_size, bytes] of whole records: each page's data, and then its scales."""
    data, scales = cache.tensor_split([-SCALE_BYTES[kv_format]], 2)
    return torch.cat([data.flatten(1), scales.flatten(1)], 1).view(cache.shape)
