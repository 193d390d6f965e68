"""What a step needs on a GPU: its memory, one transfer, and a graph for each bucket."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo import _core
from octavo._errors import first_line
from octavo._graphs import Recorder, SynchronizesError
from octavo.runner._settings import Settings

_log = logging.getLogger("octavo.runner")
_ALIGNMENT = 16


def free_memory(settings: Settings) -> int:
    if not settings.on_gpu:
        available = psutil.virtual_memory().available
        allowed = _core._memory_under_limit()  # By a container's cgroup.
        return available if allowed is None else min(available, allowed)
    device = settings.device
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def upload(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Copy the arrays to the device, in one transfer."""
    *starts, size = accumulate((x.nbytes + -x.nbytes % _ALIGNMENT for x in arrays), initial=0)
    places = [slice(start, start + x.nbytes) for start, x in zip(starts, arrays, strict=True)]
    packed = np.empty(size, np.uint8)
    for place, x in zip(places, arrays, strict=True):
        packed[place] = x.ravel().view(np.uint8)
    copy = torch.from_numpy(packed).to(device)
    return [
        copy[place].view(getattr(torch, x.dtype.name)).view(x.shape)
        for place, x in zip(places, arrays, strict=True)
    ]


@dataclass(frozen=True)
class _Graph:
    inputs: Tensor
    graph: torch.cuda.CUDAGraph
    logits: Tensor


class Graphs:
    """A model's steps on one cache. Each graph holds the addresses of its storage and scratch."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._name = name
        self._recorder = Recorder(device)
        self._graphs: dict[int, _Graph] = {}
        self._synchronizes = False

    def lacks(self, size: int) -> bool:
        return size not in self._graphs and not self._synchronizes

    def capture(self, size: int, inputs: Tensor, run: Callable[[Tensor], Tensor]) -> None:
        """`run` also executes before the capture, so the bound step must be all padding."""
        static = inputs.clone()
        try:
            self._graphs[size] = _Graph(static, *self._recorder.capture(lambda: run(static)))
        except SynchronizesError as error:
            self._synchronizes = True
            _log.warning("%s runs without CUDA graphs, because %s", self._name, error)
        except RuntimeError as error:
            raise ValueError(
                f"{self._name} cannot be captured in a CUDA graph: {first_line(error)}; "
                "graphs=False runs it without"
            ) from error

    def replay(self, size: int, inputs: Tensor) -> Tensor | None:
        """The logits of the step that is bound, until the next replay; None without a graph."""
        if (own := self._graphs.get(size)) is None:
            return None
        own.inputs.copy_(inputs)
        own.graph.replay()
        return own.logits
