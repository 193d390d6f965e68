"""Sends Octavo's public calls on CPU tensors to the device, so that the suites run as they are."""

import re

import numpy as np
import pytest
import torch

import devices
import octavo
from octavo import _core

FUNCTIONS = [
    *("attention", "append_kv", "merge_states", "mla_attention", "append_mla", "indexer_topk"),
    *("gated_delta_rule", "mamba2_scan", "causal_conv1d"),
]
METADATA = {
    torch.int32: [
        *("query_lens", "kv_lens", "block_table", "ranges", "parents", "q_starts", "kv_starts"),
        *("slots", "indices", "state_slots", "save_slots", "extra_block_table", "extra_indices"),
    ],
    torch.bool: ["causal", "has_state"],
    torch.float32: ["sinks", "alibi_slopes", "k_scale", "v_scale"],
}
METADATA_DTYPES = {name: dtype for dtype, names in METADATA.items() for name in names}
LISTS = (list, tuple, range)

#: Set for each test.
metadata_on_device = False


def padded(lists):
    """Ragged lists as an array, filled up with -1 as Octavo fills them."""
    if not lists or not isinstance(lists[0], LISTS):
        return np.array(lists)
    rows = [padded(row) for row in lists]
    full = [row for row in rows if row.size]
    result = np.full((len(rows), *map(max, zip(*(row.shape for row in full), strict=True))), -1)
    for i, row in enumerate(rows):
        if row.size:
            result[i, *map(slice, row.shape)] = row
    return result


def as_tensor(name, value):
    """Metadata as a tensor, unless it is a single number or empty lists."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if not isinstance(value, LISTS) or all(isinstance(row, LISTS) and not row for row in value):
        return value
    array, dtype = padded(value), METADATA_DTYPES[name]
    is_wide = dtype == torch.int32 and abs(array).max() >= 2**31
    return torch.from_numpy(array).to(torch.int64 if is_wide else dtype)


def by_name(function, args, kwargs):
    names = re.findall(r"[( ](\w+): ", function.__doc__.partition("\n")[0])
    return dict(zip(names[: len(args)], args, strict=True)) | kwargs


class Call:
    """One call's arguments on their way to the device and back."""

    def __init__(self, twins=()):
        self.mirror, self.tensors, self.host_storages = devices.Mirror(twins), {}, []

    def place(self, arguments):
        return {
            name: self.metadata(name, value) if name in METADATA_DTYPES else self.data(value)
            for name, value in arguments.items()
        }

    def data(self, value):
        if isinstance(value, np.ndarray):
            pytest.skip("NumPy arrays are on the CPU")
        if type(value) in (list, tuple):
            return type(value)(map(self.data, value))
        if not torch.is_tensor(value) or not value.is_cpu or value.is_sparse:
            return value
        array = self.mirror(value)
        self.tensors[id(array)] = value, array
        return array

    def metadata(self, name, value):
        if metadata_on_device:
            return self.data(as_tensor(name, value))
        if torch.is_tensor(value) and value.is_cpu:
            # A copy that is spoiled after the call, since no kernel may read the host's memory.
            self.host_storages.append(storage := devices.bytes_of(value).clone())
            layout = value.storage_offset(), value.shape, value.stride()
            return value.new_empty(0).set_(storage.untyped_storage(), *layout)
        return value

    def __call__(self, function, arguments):
        placed = self.place(arguments)
        with self.mirror.on_device():
            result = function(**placed)
            for storage in self.host_storages:
                storage.fill_(0x7F)
            return self.fetch(result)

    def fetch(self, result):
        if isinstance(result, tuple):
            return tuple(map(self.fetch, result))
        if id(result) in self.tensors:
            return self.tensors[id(result)][0]
        return result.cpu() if hasattr(result, "is_cuda") else result


def on_device(function):
    return lambda *args, **kwargs: Call()(function, by_name(function, args, kwargs))


class Batch:
    def __init__(self, *args, **kwargs):
        _core.Batch(*args, **kwargs)
        self.arguments = by_name(_core.Batch.__init__, args, kwargs)


class Plan:
    def __init__(self, spec, **limits):
        self.plan = _core.Plan(spec, **limits | {"device": "cuda"})

    def __getattr__(self, name):
        return getattr(self.plan, name)

    def _unsplit(self):
        unsplit = object.__new__(Plan)
        unsplit.plan = self.plan._unsplit()
        return unsplit

    def bind(self, scratch, batch):
        def bind(scratch, **arguments):
            return self.plan.bind(scratch, _core.Batch(**arguments))

        call = Call()
        binding = call(bind, {"scratch": scratch, **batch.arguments})
        binding.check()
        return Binding(binding, {devices.Twin.of(scratch)})


class Binding:
    """Each call is followed by `check()`, so a fault is an error here as it is on the CPU."""

    def __init__(self, binding, twins):
        self.binding, self.twins, self.spec = binding, twins, binding.spec

    def __getattr__(self, name):
        method = getattr(self.binding, name)

        def call(*args, **kwargs):
            result = Call(self.twins)(method, by_name(method, args, kwargs))
            self.binding.check()
            return result

        return call


_attend = _core._DenseStep.attend


def install():
    if devices.current.name == "emulated":
        _core._choose_stream(0)  # Or each call on the emulator's arrays would wait.
    for name in FUNCTIONS:
        setattr(octavo, name, on_device(getattr(_core, name)))
    _core._DenseStep.attend = lambda step, *args: on_device(_attend.__get__(step))(*args)
    octavo.Batch, octavo.Plan = Batch, Plan
