"""The operations that mix tokens: what each keeps for a block or a slot, and how it runs.

Their inputs are ``[tokens, ...]`` and may end in padding, which is never read and gives zeros.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

import octavo
from octavo.runner._settings import Settings

Storage = Sequence[Tensor]
Unit = tuple[tuple[int, ...], torch.dtype]  # The shape and dtype of one block or slot of a tensor.


@dataclass(frozen=True, eq=False)
class Layer(ABC):
    """Layers that are alike are one object, and share a plan."""

    spec: Any
    window: int | None = None
    # `run` gets the latest `BoundLayer` of this other layer as the last item of its storage.
    reads: "Layer | None" = None
    recurrent: ClassVar[bool] = False
    called: ClassVar[bool] = True  # If not, it only holds a cache for the layer that `reads` it.
    capturable: ClassVar[bool] = True  # Whether a CUDA graph can replay it.

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.spec.dtype)
        return dtype

    @property
    def unit_bytes(self) -> int:
        """The bytes of one kernel block, or of one state slot."""
        return sum(tensor.nbytes for tensor in self.allocate(1, torch.device("meta")))

    def plan(self, settings: Settings, count: int, longest: int) -> Any:
        """For a cache of `count` blocks or slots, and requests of up to `longest` tokens."""
        own = (
            {"num_slots": count} if self.recurrent else {"num_blocks": count, "max_kv_len": longest}
        )
        return octavo.Plan(
            self.spec,
            max_tokens=settings.max_tokens,
            max_seqs=settings.max_seqs,
            device=settings.device,
            **own,
        )

    def bind(self, plan: Any, scratch: Tensor, /, *step: Any) -> Any:
        """`step` has the query lengths, the KV lengths, and the table of this layer's pool."""
        return plan.bind(scratch, octavo.Batch(*step))

    def allocate(self, count: int, device: torch.device) -> Storage:
        """`count` blocks or slots, along each tensor's first axis. None is read unwritten."""
        units = self._units()
        return [torch.empty((count, *shape), dtype=dtype, device=device) for shape, dtype in units]

    @abstractmethod
    def _units(self) -> list[Unit]:
        """One for each tensor of the layer's storage."""

    @abstractmethod
    def new_out(self, *inputs: Any) -> Tensor: ...

    @abstractmethod
    def run(self, binding: Any, storage: Storage, out: Tensor, /, *inputs: Any) -> None: ...

    def _new_rows(self, q: Tensor, width: int) -> Tensor:
        """If the model's dtype is not the cache's, results are float32, to be rounded only once."""
        dtype = self.dtype if q.dtype == self.dtype else torch.float32
        return q.new_empty((*q.shape[:2], width), dtype=dtype)

    def _stored_dtype(self) -> torch.dtype:
        return torch.uint8 if self.spec.kv_format else self.dtype


class Attention(Layer):
    spec: octavo.AttentionSpec

    def _units(self) -> list[Unit]:  # Head-major is faster.
        page, dtype = (self.spec.kv_heads, self.spec.block_size), self._stored_dtype()
        return [((*page, size), dtype) for size in (self.spec.row_size, self.spec.v_row_size)]

    def allocate(self, count: int, device: torch.device) -> Storage:
        return [cache.transpose(1, 2) for cache in super().allocate(count, device)]

    def new_out(self, q: Tensor, *_: Any) -> Tensor:
        return self._new_rows(q, self.spec.head_dim)

    def run(self, binding: Any, storage: Storage, out: Tensor, /, *inputs: Any) -> None:
        _, k, v, *_ = inputs
        binding.append(k.to(self.dtype), v.to(self.dtype), *storage)
        self._attend(binding, storage, out, *inputs)

    def _attend(self, binding: Any, storage: Storage, out: Tensor, /, *inputs: Any) -> None:
        q, _, _, sinks, scale, window, softcap = inputs
        if window != self.window or (softcap is None) != (self.spec.softcap is None):
            raise ValueError(
                f"this model is not supported: a layer asks for window {window} and softcap "
                f"{softcap}, but its configuration says {self.window} and {self.spec.softcap}"
            )
        binding.run(q.to(self.dtype), *storage, out=out, scale=scale, sinks=sinks)


class SharedAttention(Attention):
    """It has no cache: the layer that it `reads` has stored the step's keys and values."""

    def _units(self) -> list[Unit]:
        return []

    def run(self, binding: Any, storage: Any, out: Tensor, /, *inputs: Any) -> None:
        [owner] = storage
        self._attend(binding, owner.storage, out, *inputs)


class SparseAttention(Attention):
    def run(self, binding: Any, storage: Storage, out: Tensor, /, *inputs: Any) -> None:
        q, k, v, indices, scale = inputs
        binding.append(k.to(self.dtype), v.to(self.dtype), *storage)
        binding.run(q.to(self.dtype), *storage, out=out, scale=scale, indices=indices)


class Latent(Layer):
    spec: octavo.MlaSpec

    def _units(self) -> list[Unit]:
        return [((self.spec.block_size, self.spec.row_size), self._stored_dtype())]

    def new_out(self, q: Tensor, *_: Any) -> Tensor:
        return self._new_rows(q, self.spec.v_dim)

    def run(self, binding: Any, storage: Storage, out: Tensor, /, *inputs: Any) -> None:
        q, kv, indices, scale = inputs
        binding.append(kv.to(self.dtype), *storage)
        binding.run(q.to(self.dtype), *storage, scale=scale, indices=indices, out=out)


class Indexer(Layer):
    spec: octavo.IndexerSpec

    def _units(self) -> list[Unit]:
        return [((self.spec.block_size, self.spec.head_dim), self.dtype)]

    def new_out(self, q: Tensor, *_: Any) -> Tensor:
        heads = [self.spec.heads] if self.spec.index_block_size else []
        return q.new_empty((len(q), *heads, self.spec.topk + self.spec.tail), dtype=torch.int32)

    def run(self, binding: Any, storage: Storage, out: Tensor, /, *inputs: Any) -> None:
        q, k, weights = inputs
        binding.append(k.to(self.dtype), *storage)
        binding.run(q.to(self.dtype), weights, *storage, out=out)


class Convolution(Layer):
    spec: octavo.Conv1dSpec
    recurrent = True

    def _units(self) -> list[Unit]:
        return [((self.spec.width - 1, self.spec.channels), self.dtype)]

    def new_out(self, x: Tensor, *_: Any) -> Tensor:
        return x.new_empty(x.shape)

    def run(self, binding: Any, storage: Storage, out: Tensor, /, *inputs: Any) -> None:
        x, weight, bias = inputs
        binding.run(x, weight, *storage, bias=bias, out=out)


class GatedDelta(Layer):
    """It splits the convolution's ``[q | k | v]`` itself, so no code is compiled between them."""

    spec: octavo.GatedDeltaSpec
    recurrent = True

    def _units(self) -> list[Unit]:
        return [((self.spec.v_heads, self.spec.k_dim, self.spec.v_dim), torch.float32)]

    def new_out(self, qkv: Tensor, *_: Any) -> Tensor:
        return qkv.new_empty((len(qkv), self.spec.v_heads, self.spec.v_dim))

    def run(self, binding: Any, storage: Storage, out: Tensor, /, *inputs: Any) -> None:
        qkv, g, beta = inputs
        keys, values = (self.spec.k_heads, self.spec.k_dim), (self.spec.v_heads, self.spec.v_dim)
        binding.run(*_split_heads(qkv, keys, keys, values), g, beta, *storage, out=out)


class Mamba2(Layer):
    """It splits the convolution's ``[x | B | C]`` itself, as `GatedDelta` does."""

    spec: octavo.Mamba2Spec
    recurrent = True

    def _units(self) -> list[Unit]:
        return [((self.spec.heads, self.spec.head_dim, self.spec.state_dim), torch.float32)]

    def new_out(self, xbc: Tensor, *_: Any) -> Tensor:
        return xbc.new_empty((len(xbc), self.spec.heads, self.spec.head_dim), dtype=torch.float32)

    def run(self, binding: Any, storage: Storage, out: Tensor, /, *inputs: Any) -> None:
        xbc, dt, a, d = inputs
        groups = (self.spec.groups, self.spec.state_dim)
        x, b, c = _split_heads(xbc, (self.spec.heads, self.spec.head_dim), groups, groups)
        binding.run(x, dt, a, b, c, *storage, D=d, out=out)


def _split_heads(x: Tensor, *shapes: tuple[int, int]) -> list[Tensor]:
    parts = x.split_with_sizes([math.prod(shape) for shape in shapes], dim=1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]


class BoundLayer(NamedTuple):
    """One layer in one step."""

    layer: Layer
    binding: Any
    storage: Sequence[Any]

    def __call__(self, *inputs: Any) -> Tensor:
        with torch._C.DisableTorchFunction():  # A mode would slow down each look at a tensor.
            out = self.layer.new_out(*inputs)
            self.layer.run(self.binding, self.storage, out, *inputs)
        return out
