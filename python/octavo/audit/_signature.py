"""Finds a user's function, and which of its parameters are Octavo's optional ones."""

import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Collection
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from octavo.audit._report import Absent, Unjudged

# Names that mean the same as Octavo's own.
_SYNONYMS = {
    "scale": ("sm_scale", "softmax_scale", "scaling"),
    "causal": ("is_causal", "use_causal", "causal_mask"),
    "v_dim": ("head_dim_v", "dv", "d_v", "kv_lora_rank"),
    "out": ("output",),
    "window": ("sliding_window",),
    "indices": ("topk_indices",),
    "has_state": ("has_initial_state",),
    "save_slots": (),
}
_OTHER_FEATURES = re.compile("scale|cap|sink|alibi|slope|bias|lse|norm|dtype|device|dropout|seed")
_OFF = ("None", "0", "-1", "(-1, -1)")


def load(target: str) -> Callable[..., Any]:
    """From `MODULE:FUNCTION`, with the current directory on the path, or `FILE.py:FUNCTION`."""
    module, _, name = target.rpartition(":")
    if not module or not name:
        raise ValueError(f"the target is {target!r}, but must be MODULE:FUNCTION")
    sys.path.insert(0, str(Path.cwd()))
    owner = (
        _import_file(Path(module)) if module.endswith(".py") else importlib.import_module(module)
    )
    function: Any = reduce(getattr, name.split("."), owner)
    if not callable(function):
        raise TypeError(f"{name} is a {type(function).__name__}, but must be a function")
    return function  # type: ignore[no-any-return]


def _import_file(path: Path) -> ModuleType:
    """By its path, since its name may be no identifier, or that of a module already loaded."""
    file = path.resolve(strict=True)
    sys.path.insert(0, str(file.parent))
    name = "audited" if file.stem in sys.modules or "." in file.stem else file.stem
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def prefers_torch(function: Callable[..., Any]) -> bool:
    """By the function's source, or else its module's. The other library is tried second."""
    for owner in (function, inspect.getmodule(function)):
        try:
            libraries = re.findall(r"\b(torch|numpy|np)\b", inspect.getsource(owner or function))
        except (OSError, TypeError):
            continue
        if libraries:
            return "torch" in libraries
    return False


class Signature:
    """A function's parameters, seen from an operation with these required `arguments`."""

    def __init__(self, function: Callable[..., Any], arguments: Collection[str]) -> None:
        try:
            signature = inspect.signature(getattr(function, "forward", function))
        except (TypeError, ValueError):
            signature = inspect.signature(lambda *args, **kwargs: None)
        kinds = inspect.Parameter
        parameters = signature.parameters.values()
        named = {
            p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }
        positional = [p.name for p in parameters if p.kind <= kinds.POSITIONAL_OR_KEYWORD]
        self.shared_names = len(named.keys() & set(arguments))
        self.by_name = self.shared_names == len(arguments)
        taken = list(arguments) if self.by_name else positional[: len(arguments)]
        self._rest = {name: p for name, p in named.items() if name not in taken}
        self.is_open = any(p.kind is kinds.VAR_KEYWORD for p in parameters)
        self.fits = len(taken) == len(arguments) or any(
            p.kind is kinds.VAR_POSITIONAL for p in parameters
        )
        # An optional argument of Octavo's that the function demands.
        self.required = [name for name, p in self._rest.items() if p.default is kinds.empty]

    def name_of(self, option: str) -> str | None:
        return next((name for name in (option, *_SYNONYMS[option]) if name in self._rest), None)

    def guess(self, feature: str) -> str:
        """The keyword to try for a feature that no parameter is known to mean."""
        known = {self.name_of(option) for option in _SYNONYMS}
        others = [n for n in self._rest if n not in known and not _OTHER_FEATURES.search(n)]
        if similar := [name for name in others if feature in name]:
            return similar[0]
        if self.is_open:
            return feature
        if unset := [
            n for n in others if n in self.required or repr(self._rest[n].default) in _OFF
        ]:
            raise Unjudged(
                f"`{unset[0]}` might mean `{feature}`; rename it or leave it out in an adapter"
            )
        raise Absent(f"it has no `{feature}` parameter")
