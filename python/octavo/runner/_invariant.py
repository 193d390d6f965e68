"""Makes a model's own code invariant on the CPU: a row's bits ignore other rows and the threads.

Two kinds of torch's operations are not: matrix products, which order their sums by shape, and
activations, whose vector loop and scalar tail round differently in versions such as 2.11. Octavo's
take their place. The rest of what the supported models call is invariant as it is, which the tests
check.
"""

import sys
from collections.abc import Callable
from functools import partial, reduce
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode
from transformers import activations
from transformers.pytorch_utils import Conv1D

import octavo
from octavo import _core
from octavo.runner._families import FAMILIES

Warn = Callable[[str], None]  # Takes the reason why equal bits are not promised.

_PLAIN_TENSORS = frozenset({Tensor, nn.Parameter})
_MOST_STREAMS = 16


def _by_rows(operation: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Octavo's operations take ``[rows, n]`` with a last stride of 1."""
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    result = operation(rows if rows.stride(1) == 1 else rows.contiguous(), *args, **kwargs)
    return result.view(*x.shape[:-1], result.shape[1])


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _by_rows(octavo.linear, x, weight, bias)


def _addmm(bias: Tensor, x: Tensor, weight: Tensor) -> Any:
    return _linear(x, weight.T, bias)


def _bmm(x: Tensor, weight: Tensor) -> Tensor:
    return torch.stack([_linear(*pair) for pair in zip(x, weight.mT, strict=True)])


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """DeepSeek V4 mixes each token's few residual streams with a matrix of the token's own."""
    if not (a.ndim == b.ndim == 4 and 0 < a.shape[3] == b.shape[2] <= _MOST_STREAMS):
        return torch.matmul(a, b)
    terms = zip(a.float()[..., None].unbind(3), b.float()[:, :, None].unbind(3), strict=True)
    return reduce(torch.add, (column * row for column, row in terms)).to(a.dtype)


def _activate(kind: str, x: Tensor, *, inplace: bool = False) -> Any:
    result = _by_rows(_core._activate, x, kind)
    return x.copy_(result) if inplace else result


_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    torch.bmm: _bmm,
    torch.matmul: _matmul,
    functional.silu: partial(_activate, "silu"),
    functional.softplus: partial(_activate, "softplus"),
    torch.sigmoid: partial(_activate, "sigmoid"),
    Tensor.sigmoid: partial(_activate, "sigmoid"),
}


class InvariantFunctions(TorchFunctionMode):
    """In this mode, torch's products and activations are Octavo's."""

    def __init__(self, warn: Warn) -> None:
        super().__init__()
        self._warn = warn

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        own = _FUNCTIONS.get(func)
        # A quantized or sharded tensor has its own way to run these, and is an obstacle anyway.
        if own and all(type(x) in _PLAIN_TENSORS for x in args if isinstance(x, Tensor)):
            try:
                return own(*args, **kwargs)
            except (TypeError, ValueError, IndexError) as error:
                self._warn(f"torch computes a call of {func.__name__} that Octavo cannot ({error})")
        return func(*args, **kwargs)


def _experts(self: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Each expert takes its rows together. A token's results are summed in the router's order."""
    ranked, order = chosen.flatten().sort()
    experts, counts = (each.tolist() for each in ranked.unique_consecutive(return_counts=True))

    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(self, name).mT if self.is_transposed else getattr(self, name)
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        parts = [
            functional.linear(part, weight[expert], None if bias is None else bias[expert])
            for expert, part in zip(experts, rows.split_with_sizes(counts), strict=True)
        ]
        return torch.cat(parts)

    rows = x[order // chosen.shape[1]]
    if self.has_gate:
        rows = self._apply_gate(project(rows, "gate_up_proj"))
    else:
        rows = self.act_fn(project(rows, "up_proj"))
    results = project(rows, "down_proj")[order.argsort()].view(*chosen.shape, -1)
    return reduce(torch.add, (results.float() * weights[..., None]).unbind(1)).to(x.dtype)


def epsilon(norm: Any, unit_offset: bool) -> float:
    return float(norm.eps if unit_offset else norm.variance_epsilon)


def _rms_norm(self: Any, x: Tensor, unit_offset: bool) -> Any:
    """Llama's, or with `unit_offset` Gemma's, which multiplies by 1 + weight."""
    eps = epsilon(self, unit_offset)
    if self.weight.dtype != x.dtype or type(self.weight) not in _PLAIN_TENSORS:
        return type(self).forward(self, x)
    with torch._C.DisableTorchFunction():  # The mode would slow down each look at a tensor.
        return _by_rows(_core._rms_norm, x, self.weight, eps, unit_offset=unit_offset)


def _activation(self: nn.Module, x: Tensor) -> Any:
    return _activate(ACTIVATIONS[type(self)], x)


ACTIVATIONS: dict[type, str] = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}
_NORMS = {
    f"{family.prefix}RMSNorm": partial(_rms_norm, unit_offset=family.norm == "gemma")
    for family in FAMILIES.values()
    if family.norm
}


def replace_forwards(twin: nn.Module) -> None:
    """Give Octavo's forward to the modules that `InvariantFunctions` leaves variant, or slow."""
    for module in twin.modules():
        kind = type(module)
        forward: Callable[..., Tensor] | None = _NORMS.get(kind.__name__)
        if hasattr(kind, "_apply_gate"):
            forward = _experts
        elif ACTIVATIONS.get(kind, "silu") != "silu":  # The mode takes care of SiLU.
            forward = _activation
        if forward and not _why_unknown(module):
            module.forward = MethodType(forward, module)


_KNOWN_CLASSES = frozenset(
    {
        *(nn.Conv1d, nn.Dropout, nn.Embedding, nn.LayerNorm, nn.Linear, nn.ModuleList, Conv1D),
        *(nn.Identity, nn.ReLU, nn.Sigmoid, *ACTIVATIONS),
        *(activations.ReLUSquaredActivation, activations.SqrtSoftplusActivation),
    }
)
# In some releases, Nemotron-H takes a norm from Zamba 2.
_KNOWN_SOURCES = frozenset(f"transformers.models.{x}.modeling_{x}" for x in (*FAMILIES, "zamba2"))
_NEVER_RUN = frozenset(
    {
        "audio_tower",
        "embed_audio",
        "embed_vision",
        "multi_modal_projector",
        "vision_tower",
        "visual",
    }
)
# transformers adds these hooks to collect hidden states, and for training. They change no value.
_IDLE_HOOKS = ("transformers.utils.output_capturing", "transformers.modeling_utils")


def _is_patched(function: object) -> bool:
    """By where its code was written, which `wraps` does not hide. `kernels` wraps stock code."""
    source = getattr(function, "__globals__", {}).get("__name__")
    return source is not None and not source.startswith(("torch.", "transformers.", "kernels."))


def _why_unknown(module: nn.Module, name: str = "") -> str | None:
    """None if the module runs the code that its family was released with."""
    kind = type(module)
    if "forward" in vars(module):
        return f"{name} has a forward of its own"
    if kind not in _KNOWN_CLASSES and kind.__module__ not in _KNOWN_SOURCES:
        return f"{name} is a {kind.__name__}, which Octavo does not know"
    return f"{kind.__name__}.forward is patched" if _is_patched(kind.forward) else None


def obstacle(model: nn.Module) -> str | None:
    """The first part of the model whose code is not known to be invariant, in words."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "a hook is registered for all modules"
    for function in ("apply_rotary_pos_emb", "rotate_half"):  # The fused step would skip them.
        if _is_patched(getattr(sys.modules.get(type(model).__module__), function, None)):
            return f"{function} is patched"
    for path, module in model.named_modules():
        if not _NEVER_RUN.isdisjoint(path.split(".")):
            continue
        name = path or "the model"
        if reason := _why_unknown(module, name):
            return reason
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            if getattr(hook, "__module__", None) not in _IDLE_HOOKS:
                return f"{name} has a hook"
        for key, weight in module._parameters.items():
            if weight is not None and type(weight) not in _PLAIN_TENSORS:
                return f"{name}'s {key} is a {type(weight).__name__}"
    return None
