"""The vLLM plugin. vLLM loads it in each of its processes, whether or not Octavo is wanted."""

import os

_BACKEND = "octavo._integrations.vllm_backend.OctavoBackend"
_MLA_BACKENDS = {
    "OCTAVO_MLA": "octavo._integrations.vllm_mla.OctavoMlaBackend",
    "OCTAVO_MLA_SPARSE": "octavo._integrations.vllm_mla.OctavoSparseMlaBackend",
}


def register() -> None:
    """If ``OCTAVO_VLLM`` is 1, name Octavo's back ends to vLLM, and make them the CPU's."""
    wanted = os.environ.get("OCTAVO_VLLM") or "0"
    if wanted not in ("0", "1"):
        raise ValueError(f"OCTAVO_VLLM is {wanted!r}, but must be 0 or 1")
    if wanted == "0":
        return

    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CUSTOM, _BACKEND)
    for name, path in _MLA_BACKENDS.items():
        if name not in AttentionBackendEnum.__members__:
            register_backend(name, path)
    # The CPU platform ignores --attention-backend, and always takes one of these entries.
    register_backend(AttentionBackendEnum.CPU_ATTN, _BACKEND)
    for entry in (AttentionBackendEnum.CPU_MLA, AttentionBackendEnum.AMX_MLA):
        register_backend(entry, _MLA_BACKENDS["OCTAVO_MLA"])
