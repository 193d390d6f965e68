"""The name under which transformers' continuous batching takes Octavo.

Continuous batching admits only sdpa, eager and names that hold "flash", and transformers loads each
such name as a kernel of its hub. The variable ``LOCAL_KERNELS`` sends a name to a folder instead,
and reaches the processes that ``transformers serve`` starts.
"""

import os
from pathlib import Path

PAGED_NAME = "octavo/flash"


def local_kernels() -> str:
    """``LOCAL_KERNELS`` as it stands, with Octavo's entry last."""
    entries = os.environ.get("LOCAL_KERNELS", "").split(":")
    others = [entry for entry in entries if entry and not entry.startswith(f"{PAGED_NAME}=")]
    return ":".join([*others, f"{PAGED_NAME}={Path(__file__).parent / 'local_kernel'}"])
