"""MLA with each rank holding a share of the keys and a share of the heads.

torchrun --nproc-per-node 2 examples/context_parallel.py
"""

from datetime import timedelta

import torch
import torch.distributed as dist

import octavo
from octavo.distributed import context_parallel, gather_heads, head_shard, key_shard

HEADS, BLOCK_SIZE, SCALE = 16, 16, 192**-0.5

dist.init_process_group("gloo", timeout=timedelta(seconds=60))
own_heads, _ = head_shard(HEADS)
spec = octavo.MlaSpec(HEADS, BLOCK_SIZE, shard=key_shard())
# A block of the pool is one page on every rank, so all ranks have the same table.
layout = octavo.CacheLayout(64, BLOCK_SIZE * dist.get_world_size())
pool = octavo.BlockPool(layout)
plan = octavo.Plan(spec, num_blocks=layout.live_blocks, max_tokens=100, max_seqs=1, max_kv_len=105)
scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8)
cache = torch.empty(layout.kernel_blocks, BLOCK_SIZE, spec.row_size)

torch.manual_seed(0)  # These stand in for a model's projections.
queries, latents = torch.randn(105, HEADS, 576), torch.randn(105, 576)
expected = octavo.mla_attention(queries, latents[None], [105], [105], [[0]], scale=SCALE)

pool.admit(0, [0] * 100)
for start, end in ((0, 100), (100, 101), (101, 105)):  # A prefill, a decode and a verify step.
    assert pool.reserve(0, end - start)
    binding = plan.bind(scratch, octavo.Batch([end - start], [end], pool.table([0])))
    binding.append(latents[start:end], cache)  # It keeps only this rank's tokens.
    q = gather_heads(queries[start:end, own_heads], HEADS)
    out = context_parallel(binding, q, cache, scale=SCALE)[:, own_heads]
    pool.commit(0, [0] * (end - start))
    torch.testing.assert_close(out, expected[start:end, own_heads])

print(f"rank {dist.get_rank()}: heads {own_heads.start} to {own_heads.stop - 1} match one process")
dist.destroy_process_group()
