"""The C API through ctypes, with declarations that are read from the header."""

import contextlib
import ctypes
import functools
import os
import re
from pathlib import Path

import pytest
import torch

import devices

ROOT = Path(__file__).parents[2]
HEADER = re.sub(r"//.*", "", (ROOT / "include/octavo/c_api.h").read_text("utf-8"))
CONSTANTS = {name: int(value) for name, value in re.findall(r"OCTAVO_(\w+) = (\d+)", HEADER)}
FUNCTIONS = {
    name: (result, re.findall(r"\s*([^,]+?)\s*(\w+)(?:,|$)", "" if rest == "void" else rest))
    for result, name, rest in re.findall(r"^(?!typedef)(.+) octavo_(\w+)\(([^)]*)\);", HEADER, re.M)
}
WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
TYPES = {
    "void": None,
    "size_t": ctypes.c_size_t,
    "int64_t": ctypes.c_int64,
    "double": ctypes.c_double,
    "const char*": ctypes.c_char_p,
    "octavo_status": ctypes.c_int32,
    "octavo_executor": ctypes.CFUNCTYPE(
        None, ctypes.c_void_p, ctypes.c_int64, WORK, ctypes.c_void_p
    ),
}


def c_type(text):
    return ctypes.c_void_p if text.endswith("*") and text not in TYPES else TYPES[text]


for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", HEADER, re.S):
    fields = [
        (field, c_type(kind) * int(count) if count else c_type(kind))
        for kind, field, count in re.findall(r"\s*([^;]+) (\w+)(?:\[(\d)\])?;", body)
    ]
    TYPES[name] = type(name, (ctypes.Structure,), {"_fields_": fields})


def built(pattern):
    if found := max(ROOT.glob(f"build/cp*/{pattern}"), key=os.path.getmtime, default=None):
        return found
    if "CI" in os.environ and not devices.current:
        pytest.fail(f"{pattern} is not built")
    pytest.skip(f"{pattern} is not built: scripts/test builds it")


@functools.cache
def library():
    emulated = isinstance(devices.current, devices.Emulator)
    loaded = ctypes.CDLL(
        devices.current.controls.__file__ if emulated else built("src/c_api/liboctavo_c.so")
    )
    for name, (result, parameters) in FUNCTIONS.items():
        function = getattr(loaded, f"octavo_{name}")
        function.restype = c_type(result)
        function.argtypes = [c_type(kind) for kind, _ in parameters]
    return loaded


class Failure(Exception):
    """Its text is the status's name, and then the message."""


def dtype_number(dtype):
    return CONSTANTS[str(dtype).removeprefix("torch.").removesuffix("fn").upper()]


def address(array):
    """The first field of a DLPack tensor is its data."""
    if torch.is_tensor(array):
        return array.data_ptr()
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = array.__dlpack__()
    tensor = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return ctypes.c_void_p.from_address(tensor).value


class Caller:
    """Calls `octavo_NAME` as its method NAME: a dict for a struct, and a tensor for an array.

    With --device, arrays have twins there. Everything that a call was given stays alive.
    """

    def __init__(self):
        self.mirror, self.alive = devices.Mirror(), []
        self.device = (CONSTANTS["CUDA" if devices.current else "CPU"], 0)

    def place(self, tensor):
        self.alive.append(tensor)
        return address(self.mirror(tensor) if devices.current else tensor)

    def array(self, tensor):
        layout = {"rank": tensor.ndim, "shape": tuple(tensor.shape), "device": self.device}
        if not tensor.is_contiguous():
            layout |= {"strided": 1, "strides": tensor.stride()}
        return TYPES["octavo_array"](self.place(tensor), dtype_number(tensor.dtype), **layout)

    def struct(self, name, **fields):
        kind = TYPES[f"octavo_{name}"]
        own = kind(size=ctypes.sizeof(kind))
        for field, value in fields.items():
            setattr(own, field, self.value(value, dict(kind._fields_)[field]))
        return own

    def value(self, value, kind):
        if torch.is_tensor(value):
            self.alive.append(value)
            return value.data_ptr() if kind is ctypes.c_void_p else self.array(value)
        if isinstance(value, torch.dtype):
            return dtype_number(value)
        if isinstance(value, list):
            value = (TYPES["octavo_array"] * len(value))(*map(self.array, value))
        if kind is ctypes.c_void_p and isinstance(value, ctypes.Structure | ctypes.Array):
            self.alive.append(value)
            return ctypes.addressof(value)
        return value.encode() if isinstance(value, str) else value

    def __getattr__(self, name):
        def call(*values):
            arguments = []
            for value, (kind, _) in zip(values, FUNCTIONS[name][1], strict=True):
                if isinstance(value, dict):
                    value = self.struct(re.search(r"octavo_(\w+)", kind)[1], **value)
                arguments.append(self.value(value, c_type(kind)))
            with self.mirror.on_device() if devices.current else contextlib.nullcontext():
                status = getattr(library(), f"octavo_{name}")(*arguments)
            if status:
                code = next(code for code, number in CONSTANTS.items() if number == status)
                raise Failure(f"{code} {library().octavo_last_error().decode()}")

        return call

    def result(self, name, *values, kind=ctypes.c_int64):
        """Calls a function whose last argument receives a number, a handle or a struct."""
        result = self.struct(kind) if isinstance(kind, str) else kind()
        getattr(self, name)(*values, ctypes.addressof(result))
        return result if isinstance(kind, str) else result.value


def declarations():
    """One line for each constant, struct and function."""
    structs = re.findall(r"typedef struct (\w+) \{(.*?)\}", HEADER, re.S)
    return [
        *(f"OCTAVO_{name} = {value}" for name, value in CONSTANTS.items()),
        *(f"{name} {{ {' '.join(body.split())}" for name, body in structs),
        *(
            f"{result} octavo_{name}({', '.join(kind for kind, _ in parameters)})"
            for name, (result, parameters) in FUNCTIONS.items()
        ),
    ]
