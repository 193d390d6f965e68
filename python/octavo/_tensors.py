"""What the drop-ins and the integrations share, to hand torch tensors to the core."""

from typing import Any

import torch
from torch import Tensor

import octavo
from octavo._core import HEAD_DIM_STEP


def dense_rows(x: Tensor) -> Tensor:
    """With a last stride of 1. It is `x` itself if that has one."""
    return x if x.stride(-1) == 1 else x.contiguous()


def whole_heads(x: Tensor) -> Tensor:
    """With dense rows, and zeros up to a head size that the kernels take. They change no score."""
    missing = -x.shape[-1] % HEAD_DIM_STEP
    return dense_rows(torch.nn.functional.pad(x, (0, missing)) if missing else x)


def bind(
    spec: octavo.AttentionSpec, batch: octavo.Batch, device: torch.device, **limits: Any
) -> octavo.Binding:
    """One step, with a plan and a scratch of its own."""
    plan = octavo.Plan(spec, device=device, **limits)
    return plan.bind(torch.empty(plan.scratch_bytes, dtype=torch.uint8, device=device), batch)
