"""The types that the extension's signatures name."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias


class _Exportable(Protocol):
    def __dlpack_device__(self) -> Any: ...


# A NumPy array or a torch tensor. A result comes in the kind of its input, which no union could say
# without making every caller narrow it.
Array: TypeAlias = Any
Integers: TypeAlias = _Exportable | Sequence[int] | Sequence["Integers"]
# A name such as "bfloat16", or a dtype of NumPy or torch.
DType: TypeAlias = object
# "cpu", "cuda", "cuda:1", or a torch device.
Device: TypeAlias = object
Floats: TypeAlias = _Exportable | Sequence[float] | float
Window: TypeAlias = int | tuple[int | None, int | None]
