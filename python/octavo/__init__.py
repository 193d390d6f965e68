"""Paged attention for LLM serving.

Padding cannot touch live data, and a token's bits depend only on its context.

A module is public if no part of its path starts with an underscore, and its public names are those
in its ``__all__``. Everything else may change in any release.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from octavo._core import (
    AttentionSpec,
    Batch,
    Binding,
    BlockPool,
    BucketGrid,
    Buckets,
    CacheLayout,
    Conv1dBinding,
    Conv1dSpec,
    GatedDeltaBinding,
    GatedDeltaSpec,
    IndexerBinding,
    IndexerSpec,
    Mamba2Binding,
    Mamba2Spec,
    MlaBinding,
    MlaSpec,
    Plan,
    append_kv,
    append_mla,
    attention,
    causal_conv1d,
    cpu_isa,
    gated_delta_rule,
    indexer_topk,
    linear,
    mamba2_scan,
    merge_states,
    mla_attention,
    num_threads,
    set_num_threads,
)
from octavo._core import __version__ as __version__
from octavo._stream import cuda_stream

__all__ = [
    "AttentionSpec",
    "Batch",
    "Binding",
    "BlockPool",
    "BucketGrid",
    "Buckets",
    "CacheLayout",
    "Conv1dBinding",
    "Conv1dSpec",
    "GatedDeltaBinding",
    "GatedDeltaSpec",
    "IndexerBinding",
    "IndexerSpec",
    "Mamba2Binding",
    "Mamba2Spec",
    "MlaBinding",
    "MlaSpec",
    "Plan",
    "append_kv",
    "append_mla",
    "attention",
    "causal_conv1d",
    "cpu_isa",
    "cuda_stream",
    "gated_delta_rule",
    "indexer_topk",
    "linear",
    "mamba2_scan",
    "merge_states",
    "mla_attention",
    "num_threads",
    "register_transformers",
    "set_num_threads",
]


def register_transformers() -> None:
    """Make ``attn_implementation="octavo"`` work in transformers. Calling it again does no harm."""
    from octavo._integrations.transformers import register

    register()


if TYPE_CHECKING:
    from octavo import distributed as distributed
    from octavo import ops as ops
    from octavo import runner as runner
else:

    def __getattr__(name: str) -> ModuleType:
        """Import these on first use, because they bring in torch."""
        if name in ("distributed", "ops", "runner"):
            return importlib.import_module(f"octavo.{name}")
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")
