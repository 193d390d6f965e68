"""Paged attention for LLM serving.

Padding cannot touch live data, and a request's bits do not depend on its batch. The public API is
the names below and ``octavo.runner``; every other module is private.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from octavo._core import *  # noqa: F403
from octavo._core import __version__ as __version__

if TYPE_CHECKING:
    from octavo import runner as runner
else:

    def __getattr__(name: str) -> ModuleType:
        """Import ``octavo.runner`` on first use, because it brings in torch and transformers."""
        if name == "runner":
            return importlib.import_module("octavo.runner")
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")
