"""For ``--worker-cls``, so that each worker process of an uncompiled vLLM imports this file."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker as Worker

__all__ = ["Worker"]

if not hasattr(torch.ops._C, "init_cpu_memory_env"):

    @torch.library.custom_op("_C::init_cpu_memory_env", mutates_args=())
    def _bind_to_numa_nodes(nodes: list[int]) -> None:
        """The one C++ function that vLLM's CPU worker always calls."""
