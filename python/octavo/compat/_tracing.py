"""Lets ``torch.compile`` take a drop-in whole, as one op that calls it when the graph runs.

So a compiled call has the bits of an eager one, and the checks that read lengths still run.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from octavo._autograd import needing_grad, refuse_derivatives

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
Arguments = dict[str, Any]

_DROP_INS: dict[str, Callable[..., Any]] = {}


def traceable(
    results: Callable[[Arguments], Any] = lambda given: None,
    writes: Callable[[Arguments], tuple[str, ...]] = lambda given: (),
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Both functions take the arguments that a call gives, by name.

    `results` returns empty tensors in the form of the call's result, which the op then fills.
    `writes` names the arguments that the call writes in place.
    """

    def wrap(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        name, key = function.__name__, f"{function.__module__}.{function.__name__}"
        names = tuple(inspect.signature(function).parameters)
        _DROP_INS[key] = function

        @functools.wraps(function)
        def drop_in(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            if not torch.compiler.is_compiling():
                return function(*args, **kwargs)
            given = dict(zip(names, args, strict=False)) | kwargs
            tensors = {label: x for label, x in given.items() if isinstance(x, Tensor)}
            refuse_derivatives(name, needing_grad(tensors))
            call, written = _Call(), writes(given)
            positional = [call.add(x, names[i] in written) + "," for i, x in enumerate(args)]
            named = [f"'{label}':{call.add(x, label in written)}," for label, x in kwargs.items()]
            result: _Result = results(given)
            parts = result if isinstance(result, tuple) else (result,)
            # A result that is an argument too, such as `out`, needs no second place.
            own = [tensors[label] for label in written if label in tensors]
            fills = [
                call.add(None if any(x is y for y in own) else x, written=True) + "," for x in parts
            ]
            text = f"[{''.join(positional)}],{{{''.join(named)}}},[{''.join(fills)}]"
            torch.ops.octavo._drop_in(key, text, call.reads, call.writes, call.ints, call.floats)
            return result

        return drop_in

    return wrap


class _Call:
    """Sorts a call's values into the lists that an op takes.

    Numbers go in lists too, so that a graph may keep them symbolic, and need not be compiled again
    for each ``max_seqlen_k``.
    """

    def __init__(self) -> None:
        self.reads: list[Tensor] = []
        self.writes: list[Tensor] = []
        self.ints: list[int | torch.SymInt] = []
        self.floats: list[float] = []

    def add(self, value: object, written: bool = False) -> str:
        """Returns the value as a Python literal, in which bytes name the list that holds it."""
        if isinstance(value, Tensor):
            (self.writes if written else self.reads).append(value)
            return "b'writes'" if written else "b'reads'"
        if value is None or isinstance(value, bool | str):
            return repr(value)
        if isinstance(value, int | torch.SymInt):
            self.ints.append(value + 0)  # The sum of an IntEnum is a plain integer.
            return "b'ints'"
        if isinstance(value, float):
            self.floats.append(value)
            return "b'floats'"
        if isinstance(value, tuple | list):
            return f"[{','.join([self.add(item) for item in value])}]"
        # Any other object is a hint that the drop-in ignores, or an argument that it refuses.
        return repr(f"a {type(value).__name__}")


_parsed = functools.lru_cache(maxsize=256)(ast.literal_eval)


@torch.library.custom_op("octavo::_drop_in", mutates_args=("writes",))
def _run(
    key: str,
    text: str,
    reads: list[Tensor],
    writes: list[Tensor],
    ints: list[int],
    floats: list[float],
) -> None:
    lists: dict[bytes, Iterator[Any]] = {
        b"reads": iter(reads),
        b"writes": iter(writes),
        b"ints": iter(ints),
        b"floats": iter(floats),
    }

    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: restored(item) for name, item in value.items()}
        if isinstance(value, tuple | list):
            return [restored(item) for item in value]
        return next(lists[value]) if isinstance(value, bytes) else value

    args, kwargs, fills = restored(_parsed(text))
    result = _DROP_INS[key](*args, **kwargs)
    for fill, part in zip(fills, result if isinstance(result, tuple) else (result,), strict=True):
        if fill is not None:
            fill.copy_(part)
