"""The SGLang plugin. SGLang loads it in each of its processes, whether or not Octavo is wanted."""

from typing import Any


def register() -> None:
    """Add ``--attention-backend octavo``. Nothing changes unless it is chosen."""
    from sglang.srt.arg_groups.choices import add_attention_backend_choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    add_attention_backend_choices(["octavo"])
    register_attention_backend("octavo")(_create)


def _create(runner: Any) -> Any:
    from octavo._integrations.sglang_backend import OctavoBackend

    return OctavoBackend(runner)
