"""The cache formats, as they are documented. Each gives what is stored, and its value."""

import torch

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def as_bytes(x):
    return x.contiguous().view(torch.uint8)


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
