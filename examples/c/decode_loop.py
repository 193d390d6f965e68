"""The steps of decode_loop.c in Python. The two print the same lines."""

import numpy as np

import octavo

ROWS, Q_HEADS, KV_HEADS, DIM, PAGE = 64, 4, 2, 64, 16


def project(heads, seed):
    values = ((np.arange(ROWS * heads * DIM) * 37 + seed) % 101 - 50) / 32
    return values.astype(np.float32).reshape(ROWS, heads, DIM)


spec = octavo.AttentionSpec(Q_HEADS, KV_HEADS, DIM, PAGE, kv_format="fp8_e4m3")
plan = octavo.Plan(spec, num_blocks=8, max_tokens=ROWS, max_seqs=2, max_kv_len=4 * PAGE)
scratch = np.empty(plan.scratch_bytes, np.uint8)
k_cache, v_cache = np.empty((2, 8, PAGE, KV_HEADS, spec.row_size), np.uint8)
table = [[0, 1, 2, 3], [4, 5, 6, 7]]  # Which pages a request has changes no bit.

for step in range(4):
    query_lens = [1, 1] if step else [5, 31]
    binding = plan.bind(scratch, octavo.Batch(query_lens, [5 + step, 31 + step], table))
    binding.append(project(KV_HEADS, step + 10), project(KV_HEADS, step + 20), k_cache, v_cache)
    out = binding.run(project(Q_HEADS, step), k_cache, v_cache)

    checksum = 0
    for byte in out.tobytes():
        checksum = (checksum * 31 + byte) % 2**32
    print(f"step {step}: first output {out[0, 0, 0]:.6f}, checksum {checksum}")
