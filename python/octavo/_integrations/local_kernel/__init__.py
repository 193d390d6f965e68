"""What transformers loads for ``attn_implementation="octavo/flash"``, through ``LOCAL_KERNELS``.

The ``kernels`` package imports this folder under a name of its own, so the code lives elsewhere.
"""

from octavo._integrations.transformers_paged import attention as flash_attn_forward

__all__ = ["flash_attn_forward", "supports_flash_attn"]

# With this name present, transformers takes `flash_attn_forward` as the whole attention function.
supports_flash_attn = True
