"""Errors in the caller's own terms, for what is lost in translation before the core can see it."""

from typing import NoReturn

import torch
from torch import Tensor


class Check:
    """The checks of one call. A size that has a name must be the same wherever it stands."""

    def __init__(self, call: str) -> None:
        self._call = call
        self._sizes: dict[str, int] = {}

    def fail(self, message: str, kind: type[Exception] = ValueError) -> NoReturn:
        raise kind(f"{self._call}: {message}")

    def shape(self, name: str, tensor: object, *dims: str | int) -> Tensor:
        if not isinstance(tensor, Tensor):
            self.fail(f"{name} is a {type(tensor).__name__}, but must be a torch tensor", TypeError)
        known = self._sizes
        if tensor.ndim != len(dims) or any(
            size != (known.setdefault(dim, size) if isinstance(dim, str) else dim)
            for dim, size in zip(dims, tensor.shape, strict=True)
        ):
            rule = ", ".join(f"{dim}={known[dim]}" if dim in known else str(dim) for dim in dims)
            self.fail(f"{name} has shape {list(tensor.shape)}, but must be [{rule}]")
        return tensor

    def unsupported(self, default: object = None, /, **arguments: object) -> None:
        for name, value in arguments.items():
            if value is not default and (default is None or value != default):
                given = "given" if isinstance(value, Tensor) else repr(value)
                self.fail(f"{name} is {given}, but Octavo supports only {default}")

    def gaps(self, name: str, offsets: Tensor) -> Tensor:
        """The lengths of the sequences that lie between cumulative offsets."""
        if self.shape(name, offsets, "seqs + 1").dtype not in (torch.int32, torch.int64):
            self.fail(f"{name} is {offsets.dtype}, but must be int32 or int64", TypeError)
        lens = offsets.diff()
        if lens.is_cpu and len(lens) and lens.min() < 0:
            i = int(lens.argmin())
            self.fail(f"{name}[{i}:{i + 2}] is {offsets[i : i + 2].tolist()}, but must not fall")
        return lens

    def lengths(self, name: str, offsets: Tensor) -> Tensor:
        """The gaps of offsets that start at 0. Their number is ``seqs``."""
        lens = self.gaps(name, offsets)
        if len(offsets) == 0 or (offsets.is_cpu and offsets[0] != 0):
            self.fail(f"{name} starts with {offsets[:1].tolist()}, but must start with 0")
        self._sizes["seqs"] = len(lens)
        # To look would synchronize. A device skips a sequence with a bad length.
        return lens if lens.is_cpu else lens.masked_fill_(offsets[0] != 0, -1)
