"""The vLLM plugin. vLLM loads it in each of its processes, whether or not Octavo is wanted."""

import os

_BACKEND = "octavo._integrations.vllm_backend.OctavoBackend"


def register() -> None:
    """If ``OCTAVO_VLLM`` is 1, make Octavo vLLM's ``CUSTOM`` back end, and that of the CPU."""
    wanted = os.environ.get("OCTAVO_VLLM") or "0"
    if wanted not in ("0", "1"):
        raise ValueError(f"OCTAVO_VLLM is {wanted!r}, but must be 0 or 1")
    if wanted == "0":
        return

    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CUSTOM, _BACKEND)
    # The CPU platform ignores --attention-backend, and always takes this entry.
    register_backend(AttentionBackendEnum.CPU_ATTN, _BACKEND)
