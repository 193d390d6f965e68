"""Tells whether a model still computes what it did, so that no cache or compiled code is stale.

torch's version counters are not enough: fused optimizers, ``.data``, numpy views and collectives
all write weights without advancing them.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig

from octavo import _core

_PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
# Attributes with no effect on the runner's logits. Of those that every module has, a forward pass
# in eval mode reads only these five.
_READ = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_IGNORED = frozenset(vars(torch.nn.Module()).keys() - _READ | {"generation_config"})

# On a GPU, a checksum reads this many words at once, which outlasts a launch.
_GPU_CHUNK_WORDS = 2**23
# About this many words are read before each step of a stream, in equal shares from the tensors.
_SAMPLED_WORDS = 2**16


class Structure:
    """All that a model is made of except the contents of its tensors.

    That is its modules, hooks, attributes and configuration, and where each tensor lies. Compiled
    code and CUDA graphs hold these, but read the tensors' contents anew in each step.

    It keeps no module or tensor alive. The dicts, lists and sets that it finds are appended to
    `containers`, if that is given.
    """

    def __init__(self, model: torch.nn.Module, containers: list[Any] | None = None) -> None:
        self._containers = containers
        self._facts: list[Any] = []
        self._visited: dict[int, int] = {}  # Numbers the objects, which may be shared or cyclic.
        self._tensors: list[weakref.ref[Tensor]] = []
        self.versions: list[int] = []  # torch's counts of the writes that it knows of.
        self._add(model)
        self._add(torch_module._global_forward_hooks)
        self._add(torch_module._global_forward_pre_hooks)
        self._containers = None

    def matches(self, other: "Structure | None") -> bool:
        return other is not None and self._facts == other._facts

    def tensors(self) -> list[Tensor]:
        return [tensor for reference in self._tensors if (tensor := reference()) is not None]

    def memory(self) -> tuple[_core._Memory, list[list[Tensor]]]:
        """The tensors' memory on the CPU, and as flat integers in one list for each GPU."""
        on_cpu, by_gpu = [], defaultdict(list)
        for tensor in self.tensors():
            if not tensor.numel() or tensor.is_meta:
                continue
            memory = _bytes(tensor)
            if tensor.is_cpu:
                on_cpu.append(memory)
            else:
                aligned = len(memory) % 4 == 0 and memory.storage_offset() % 4 == 0
                by_gpu[tensor.device].append(memory.view(torch.int32) if aligned else memory)
        return _core._Memory(on_cpu), list(by_gpu.values())

    def _add(self, value: Any) -> None:
        facts, container = self._facts, value
        if isinstance(value, dict):
            items: Iterable[tuple[Any, Any]] = value.items()
        elif isinstance(value, (list, tuple, set, frozenset)):
            items = enumerate(value)
        elif isinstance(value, (torch.nn.Module, PreTrainedConfig)):
            container = vars(value)
            items = [item for item in container.items() if item[0] not in _IGNORED]
        elif isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
            # A quantized or sharded weight keeps its contents in inner tensors.
            container = vars(value)
            items = [(name, getattr(value, name)) for name in value.__tensor_flatten__()[0]]
        elif isinstance(value, Tensor) and value.layout == torch.strided:
            self._add_tensor(value)
            return
        else:
            facts.append((id(value), value))  # The id comes first, so `value`'s == never runs.
            return
        if not isinstance(value, tuple) and self._is_repeat(value):
            return
        if self._containers is not None:
            self._containers.append(container)
        facts.append(type(value))
        for key, item in items:
            facts.append(key)
            if type(item) in _PLAIN_TYPES:
                facts.append(item)
            else:
                self._add(item)
        facts.append(...)

    def _add_tensor(self, tensor: Tensor) -> None:
        if self._is_repeat(tensor):
            return
        # An address alone is not enough: a new weight may be given that of a freed one.
        storage = weakref.ref(tensor.untyped_storage())
        self._facts += storage, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        self._tensors.append(weakref.ref(tensor))
        self.versions.append(0 if tensor.is_inference() else tensor._version)

    def _is_repeat(self, value: object) -> bool:
        count = len(self._visited)
        if (number := self._visited.setdefault(id(value), count)) < count:
            self._facts.append(number)
        return number < count


def checksum(structure: Structure) -> list[int]:
    """A hash of every bit of every tensor."""
    on_cpu, on_gpus = structure.memory()
    return [on_cpu.checksum(), *chain.from_iterable(map(_gpu_checksum, on_gpus))]


def _gpu_checksum(tensors: list[Tensor]) -> list[int]:
    """A hash for each chunk: the sum, modulo 2**64, of its 32-bit words times random 64-bit keys.

    Whatever changes or moves in a chunk, its sum stays the same with a chance of at most 2**-32.
    The sums come back in one transfer.
    """
    device, size = tensors[0].device, min(_GPU_CHUNK_WORDS, max(map(len, tensors)))
    keys = torch.empty(size, dtype=torch.int64, device=device)
    keys.random_(-(2**63), None, generator=torch.Generator(device).manual_seed(0))
    scratch = torch.empty_like(keys)
    hashes = [  # CUDA has no dot product of integers.
        torch.mul(chunk, keys[: len(chunk)], out=scratch[: len(chunk)]).sum()
        for words in tensors
        for chunk in torch.split(words, size)
    ]
    return torch.stack(hashes).tolist()


class Watch:
    """Looks for a change to a model, quickly enough to do so before each step of a stream.

    It compares the structure, torch's version counters, and an evenly spread sample of each tensor.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self.structure = self._walk()
        self._tensors = self.structure.tensors()
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._states = self._tensor_states()
        self._share = max(_SAMPLED_WORDS // len(self._tensors), 1)
        self._on_cpu, on_gpus = self.structure.memory()
        # An odd stride does not stay in the same few columns of a matrix.
        self._views = [[x[:: len(x) // self._share | 1] for x in words] for words in on_gpus]
        self._cpu_sample = self._on_cpu.checksum(4 * self._share)
        self._gpu_samples = [torch.cat(views) for views in self._views]

    def sees_change(self) -> bool:
        # A walk takes milliseconds, so it runs only if some container holds other objects now.
        same_items = _core._hash_identities(self._containers) == self._identities
        if not same_items and not self._walk().matches(self.structure):
            return True
        return (
            self._tensor_states() != self._states  # First, since the samples' memory may be gone.
            or self._on_cpu.checksum(4 * self._share) != self._cpu_sample
            or not all(map(torch.equal, map(torch.cat, self._views), self._gpu_samples))
        )

    def _walk(self) -> Structure:
        self._containers: list[Any] = []
        structure = Structure(self._model, self._containers)
        self._identities = _core._hash_identities(self._containers)
        # While the items are alive, no new object can have the address of one.
        self._items = [list(x.values() if isinstance(x, dict) else x) for x in self._containers]
        return structure

    def _tensor_states(self) -> list[int]:
        return [_core._hash_layouts(self._tensors), *map(attrgetter("_version"), self._counted)]


def _bytes(tensor: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided([span], [1]).view(torch.uint8)
