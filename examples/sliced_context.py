"""Attends to a long context in slices, and joins the parts with merge_states.

One call handles any length in fixed memory. Slice when the pages are not all at hand together: when
they lie on other ranks, or are brought in from slower storage.
"""

import numpy as np

import octavo

BLOCK, CONTEXT, NEW, SLICE = 16, 4096, 128, 1024
random = np.random.default_rng(0)
pages = (CONTEXT + NEW) // BLOCK
k_cache, v_cache = random.standard_normal((2, pages, BLOCK, 2, 64), np.float32)
q = random.standard_normal((NEW, 8, 64), np.float32)
table = random.permutation(pages)[None]


def attend(start, length, causal):
    """The new tokens against `length` keys from position `start`, which begins a page."""
    slice_table = table[:, start // BLOCK :]
    return octavo.attention(
        q, k_cache, v_cache, [NEW], [length], slice_table, causal=causal, return_lse=True
    )


# Every new token sees all of the context, so only the new tokens' own slice is causal.
parts = [attend(start, SLICE, causal=False) for start in range(0, CONTEXT, SLICE)]
parts.append(attend(CONTEXT, NEW, causal=True))
out, lse = octavo.merge_states(*zip(*parts, strict=True))

whole, _ = attend(0, CONTEXT + NEW, causal=True)
difference = np.abs(out - whole).max()
print(f"{len(parts)} slices differ from one call by at most {difference:.1e}")
