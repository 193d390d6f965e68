"""Prefills two requests and then decodes both, in buffers that are padded with NaN to a fixed size.

Queries are 0 and the value at position p is p, so a token's output is the mean position, p / 2.
"""

import numpy as np

import octavo

DIM, PAGE, ROWS = 64, 16, 32

# Once: the cache, the plan and its scratch.
layout = octavo.CacheLayout(kv_blocks=8, kv_block_size=PAGE)
spec = octavo.AttentionSpec(q_heads=1, kv_heads=1, head_dim=DIM, block_size=PAGE)
plan = octavo.Plan(spec, num_blocks=layout.live_blocks, max_tokens=ROWS, max_seqs=2, max_kv_len=64)
scratch = np.empty(plan.scratch_bytes, np.uint8)
k_cache, v_cache = np.full((2, layout.kernel_blocks, PAGE, 1, DIM), np.nan, np.float32)
q, k, v, out = np.zeros((4, ROWS, 1, DIM), np.float32)

pool = octavo.BlockPool(layout)
pending = {0: [0] * 5, 1: [0] * 15}  # each request's tokens that are not in the cache yet
kv_lens = np.zeros(2, np.int32)
for request, prompt in pending.items():
    pool.admit(request, prompt)

for step in range(4):
    # Once per step: pages for the new tokens, and the schedule.
    query_lens = [len(tokens) for tokens in pending.values()]
    for request, tokens in pending.items():
        if not pool.reserve(request, len(tokens)):
            raise MemoryError("the cache is full; an engine would pause a request")
    positions = np.concatenate([n + np.arange(m) for n, m in zip(kv_lens, query_lens, strict=True)])
    kv_lens += query_lens
    binding = plan.bind(scratch, octavo.Batch(query_lens, kv_lens, pool.table(list(pending))))

    # Once per layer. A model would project q, k and v here.
    v[:] = np.nan
    v[: len(positions)] = positions[:, None, None]
    binding.append(k, v, k_cache, v_cache)
    binding.run(q, k_cache, v_cache, out=out)

    first, second = out[np.cumsum(query_lens) - 1, 0, 0]
    assert np.allclose([first, second], (kv_lens - 1) / 2)
    print(f"step {step}: outputs {first:g} and {second:g}, padding {out[-1, 0, 0]:g}")
    for request, tokens in pending.items():
        pool.commit(request, tokens)
        pending[request] = [0]  # A model would sample the next token here.
