"""What `pytest --device` runs on: a GPU through torch, or the emulator of tests/cuda."""

import contextlib
import importlib.util
import math
import os
import sys
import weakref
from pathlib import Path
from typing import ClassVar

import torch

#: None on the CPU.
current = None
#: Whether the running test has the Hopper kernel, and not the portable one.
hopper = False


def choose_kernel(name):
    """Returns whether the device has it."""
    from octavo import _core

    global hopper
    hopper = bool(_core._override_tuning({"hopper": int(name == "hopper")})["hopper"])
    return hopper == (name == "hopper")


def sticky_error():
    """The error that every CUDA call of this process gives since a kernel faulted, or None."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


class Gpu:
    name = "cuda"

    def __init__(self):
        if not torch.cuda.is_available():
            raise OSError("torch finds no GPU")

    def allocate(self, size):
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    def write(self, buffer, host):
        buffer.copy_(host)

    def read(self, buffer, host):
        host.copy_(buffer)

    def view(self, buffer, like):
        layout = like.storage_offset(), like.shape, like.stride()
        return buffer.new_empty(0, dtype=like.dtype).set_(buffer.untyped_storage(), *layout)

    def synchronize(self):
        torch.cuda.synchronize()

    def capture(self, work):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph


class Emulator:
    """Puts the extension that is linked over the emulator in the place of `octavo._core`."""

    name = "emulated"

    def __init__(self):
        built = Path(__file__).parents[2].glob("build/*/tests/cuda/emulated_core.so")
        path = os.environ.get("OCTAVO_EMULATOR") or max(built, key=os.path.getmtime, default=None)
        if not path:
            raise OSError("the emulator is not built: set the CMake option OCTAVO_BUILD_EMULATOR")
        assert "octavo" not in sys.modules
        core, self.controls = (self.load(name, path) for name in ("octavo._core", "_emulator"))
        importlib.import_module("octavo")._core = core
        self.allocate, self.synchronize = self.controls.Buffer, self.controls.synchronize

    @staticmethod
    def load(name, path):
        spec = importlib.util.spec_from_file_location(name, path)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def write(self, buffer, host):
        buffer.write(host.numpy())

    def read(self, buffer, host):
        buffer.read(host.numpy())

    def view(self, buffer, like):
        return EmulatedArray(buffer, like)

    def capture(self, work):
        self.controls.begin_capture()
        try:
            work()
        finally:
            graph = self.controls.end_capture()
        return graph


class EmulatedArray:
    """An array in the emulator's memory, laid out as a tensor is in its storage."""

    device, is_cuda = "cuda:0", True
    # The class is its own array namespace, with the dtypes that Octavo asks one for.
    float32, int32, uint8 = torch.float32, torch.int32, torch.uint8

    def __init__(self, buffer, like):
        self.buffer, self.like, self.dtype, self.shape = buffer, like, like.dtype, like.shape

    def __len__(self):
        return len(self.like)

    def __dlpack__(self, **options):
        like = self.like
        start, sample = like.storage_offset() * like.itemsize, like.new_empty(1)
        return self.buffer.view(start, like.shape, like.stride(), sample)

    def __dlpack_device__(self):
        return 2, 0  # CUDA, and its first GPU.

    def __array_namespace__(self):
        return EmulatedArray

    @staticmethod
    def empty(shape, dtype, device):
        buffer = current.allocate(math.prod(shape) * dtype.itemsize)
        return EmulatedArray(buffer, torch.empty(shape, dtype=dtype))

    def cpu(self):
        current.read(self.buffer, bytes_of(self.like))
        return self.like


def bytes_of(tensor):
    """The whole storage."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class Twin:
    """The device's copy of a storage. It keeps its address while it is referenced."""

    alive: ClassVar = weakref.WeakValueDictionary()

    def __init__(self, host):
        self.host, self.buffer = host, current.allocate(len(host))

    @classmethod
    def of(cls, tensor):
        host = bytes_of(tensor)
        key = host.data_ptr(), len(host)
        return cls.alive.get(key) or cls.alive.setdefault(key, cls(host))


class Mirror:
    """Gives CPU tensors arrays on the device, with the same strides, neighbours and aliases."""

    def __init__(self, twins=()):
        self.twins = set(twins)

    def __call__(self, tensor):
        twin = Twin.of(tensor)
        self.twins.add(twin)
        return current.view(twin.buffer, tensor)

    @contextlib.contextmanager
    def on_device(self):
        """Copy all storages to the device and afterwards back, so that stray writes show too."""
        for twin in self.twins:
            current.write(twin.buffer, twin.host)
        try:
            yield
        finally:
            for twin in self.twins:
                current.read(twin.buffer, twin.host)
