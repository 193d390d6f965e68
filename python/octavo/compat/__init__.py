"""Drop-ins for other libraries' functions: ``flash_attn``, ``flash_mla``, ``fla`` and ``vllm``.

Each keeps upstream's names, argument order, defaults and layouts, and takes torch tensors.
"""
