"""Capture of CUDA graphs, for the runner and the benchmark."""

import gc
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

_Result = TypeVar("_Result")


class SynchronizesError(RuntimeError):
    """The call waits for the GPU, so no graph can hold it. No capture was begun."""


class Recorder:
    """Its graphs share their memory, so a result lasts until any of them is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, call: Callable[[], _Result]) -> tuple[torch.cuda.CUDAGraph, _Result]:
        """Return the graph and the result that it fills. `call` first runs twice for real."""
        outer = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self._stream):
                call()  # Libraries load their kernels, and make a workspace for this stream.
                _refuse_waits(call)
                return self._record(call)
        finally:
            outer.wait_stream(self._stream)

    def _record(self, call: Callable[[], _Result]) -> tuple[torch.cuda.CUDAGraph, _Result]:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # To destroy an old graph would spoil the capture.
        try:
            # A capture makes tensors for torch's generator, which all later captures write.
            with (
                torch.inference_mode(False),
                torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
                torch.inference_mode(),
            ):
                return graph, call()
        finally:
            if collecting:
                gc.enable()


def _refuse_waits(call: Callable[[], object]) -> None:
    """A capture that fails leaves torch's allocator and generator in doubt, so look first."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for warning in caught:
        if "called a synchronizing CUDA operation" in str(warning.message):
            place = f"{Path(warning.filename).name}:{warning.lineno}"
            raise SynchronizesError(f"it waits for the GPU at {place}")
