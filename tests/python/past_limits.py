"""Calls each part of the core past its limits, and prints what was not refused by name.

It is a program, which needs NumPy alone, so that all of it fits in 2 GiB of address space.
"""

import re
import resource
from functools import partial

import numpy as np

import octavo
from octavo import Batch, BlockPool, BucketGrid, Buckets, CacheLayout, Plan

CAP = 2 << 30
TOKENS, SEQS, KV_LEN, BLOCKS, HEADS = 2**24, 2**20, 2**30, 2**31 - 1, 1024


def wide(*shape, dtype=np.float32):
    """Zeros that take one row of memory; or one element, if the row is absurd too."""
    row = shape[-1] if len(shape) > 1 and shape[-1] <= 4096 else 1
    strides = [0] * (len(shape) - 1) + [np.dtype(dtype).itemsize * (row > 1)]
    return np.lib.stride_tricks.as_strided(np.zeros(row, dtype), shape, strides)


def ints(*shape):
    return wide(*shape, dtype=np.int32)


def keywords(call, usual, **limits):
    """A case for each keyword of a call."""
    return [
        (name, most, lambda n, name=name: call(**usual | {name: n}))
        for name, most in limits.items()
    ]


def attention(tokens=1, heads=1, dim=8, v_dim=8, blocks=1, size=1, **changes):
    k, v = wide(blocks, size, 1, dim), wide(blocks, size, 1, v_dim)
    return octavo.attention(wide(tokens, heads, dim), k, v, **STEP | changes, return_lse=True)


def mla(tokens=1, heads=1, dim=8, v_dim=8, **changes):
    q, cache = wide(tokens, heads, dim), wide(1, 1, dim)
    return octavo.mla_attention(q, cache, **STEP | changes, scale=1, v_dim=v_dim, return_lse=True)


def indexer(tokens=1, heads=1, dim=8, topk=8):
    arrays = wide(tokens, heads, dim), wide(tokens, heads), wide(1, 1, dim)
    return octavo.indexer_topk(*arrays, **STEP, topk=topk)


def merge(parts=1, tokens=1, heads=1, dim=8):
    return octavo.merge_states(wide(parts, tokens, heads, dim), wide(parts, tokens, heads))


def delta(tokens=1, heads=1, k_dim=8, v_dim=8, seqs=1):
    k, v, g = wide(tokens, 1, k_dim), wide(tokens, heads, v_dim), wide(tokens, heads)
    return octavo.gated_delta_rule(k, k, v, g, g, wide(1, 1, 8, 8), ints(seqs), ints(seqs))


def mamba(tokens=1, heads=1, dim=8, state_dim=8):
    x, dt, b = wide(tokens, heads, dim), wide(tokens, heads), wide(tokens, 1, state_dim)
    return octavo.mamba2_scan(x, dt, wide(heads), b, b, wide(1, 1, 8, 8), [1], [0])


def conv(tokens=1, channels=8, width=2):
    x, weight = wide(tokens, channels), wide(channels, width)
    return octavo.causal_conv1d(x, weight, wide(1, 1, 8), [1], [0])


def bound(spec):
    plan = Plan(spec, **PAGED)
    return plan.bind(np.empty(plan.scratch_bytes, np.uint8), Batch(**STEP))


def pool(tokens=1):
    pool = BlockPool(CacheLayout(2**20, 1), state_slots=1)
    pool.admit(0, [1])
    pool.reserve(0, tokens)
    return pool


STEP = {"query_lens": [1], "kv_lens": [1], "block_table": [[0]]}
PAGED = {"num_blocks": 1, "max_tokens": 1, "max_seqs": 1, "max_kv_len": 1}
PLAN = {"max_tokens": TOKENS, "max_seqs": SEQS, "max_threads": 1024}
ENGINE = {"max_seqs": 1, "max_kv_len": 1, "block_size": 1}
CACHE, OTHER_CACHE = np.zeros((2, 1, 1, 1, 8), np.float32)
LAYOUT = CacheLayout(4, 16)
SPEC = partial(octavo.AttentionSpec, 1, 1, 8, 1)

# Each kind of spec, with the limits of its sizes, which may all be 8.
PAGED_SPECS = {
    octavo.AttentionSpec: {"q_heads": HEADS, "kv_heads": HEADS, "head_dim": 576, "v_head_dim": 576},
    octavo.MlaSpec: {"heads": HEADS, "head_dim": 2048, "v_dim": 2048, "topk": 4096},
    octavo.IndexerSpec: {"heads": HEADS, "head_dim": 2048, "topk": 4096},
}
RECURRENT_SPECS = {
    octavo.GatedDeltaSpec: dict.fromkeys(["k_heads", "v_heads", "k_dim", "v_dim"], 1024),
    octavo.Mamba2Spec: dict.fromkeys(["heads", "groups", "head_dim", "state_dim"], 1024),
    octavo.Conv1dSpec: {"channels": 2**20, "width": 64},
}


def numbers():
    """What a refusal must name, the limit, and a call with a number in that place."""
    for kind, limits in (PAGED_SPECS | RECURRENT_SPECS).items():
        if kind in PAGED_SPECS:
            sizes = limits | {"block_size": KV_LEN}
            plan = PLAN | {"num_blocks": BLOCKS, "max_kv_len": KV_LEN}
        else:
            sizes, plan = limits, PLAN | {"num_slots": BLOCKS}
        usual = dict.fromkeys(sizes, 8)
        yield from keywords(kind, usual, **sizes)
        yield from keywords(partial(Plan, kind(**usual)), dict.fromkeys(plan, 1), **plan)
    for call in (SPEC, attention):
        yield from keywords(call, {}, window=KV_LEN, chunk=KV_LEN)
        yield from keywords(call, {"chunk": 1}, chunk_lookback=KV_LEN)
    yield "shard", 4096, lambda n: SPEC(shard=(0, n, 1))
    yield "set_num_threads", 1024, octavo.set_num_threads
    yield "query_lens", TOKENS, lambda n: attention(query_lens=[n])
    for name in ("kv_lens", "q_starts", "kv_starts"):
        yield name, KV_LEN, lambda n, name=name: attention(**{name: [n]})
    for name in ("sinks", "alibi_slopes", "k_scale", "v_scale"):
        yield name, HEADS, lambda n, name=name: attention(**{name: range(n)})
    yield "kv_lens", 2**26, lambda n: Batch([1], range(n), [[0]])
    yield from keywords(mla, {}, v_dim=2048)
    yield from keywords(indexer, {}, topk=4096)

    usual = {"kv_blocks": 1, "kv_block_size": 1}
    yield from keywords(
        CacheLayout, usual, kv_blocks=BLOCKS, kv_block_size=KV_LEN, kernel_block_size=KV_LEN
    )
    usual = {"kv_blocks": 1, "state_bytes": 1, "token_bytes": 1}
    yield from keywords(CacheLayout.for_state, usual, state_bytes=KV_LEN, align=KV_LEN)
    yield from keywords(LAYOUT.pad_slots, {"n": 1}, n=TOKENS, speculate=TOKENS - 1)
    yield from keywords(partial(BlockPool, LAYOUT), {}, state_slots=BLOCKS, speculate=TOKENS - 1)
    yield from keywords(partial(pool().reserve, 0), {}, n=KV_LEN)

    usual, sizes = dict.fromkeys(["min", "step", "max"], 1), {"step": 2**40, "max": 2**40}
    yield from keywords(Buckets.linear, usual, **sizes, min=1, pad_max=2**40)
    yield from keywords(Buckets.exponential, usual | {"count": 1}, **sizes, count=2**20 - 1)
    sizes = {"max_seqs": SEQS, "max_kv_len": KV_LEN, "block_size": KV_LEN}
    yield from keywords(BucketGrid.decode, ENGINE, **sizes, speculate=TOKENS - 1)
    yield from keywords(BucketGrid.prefill, ENGINE | {"max_tokens": 1}, **sizes, max_tokens=TOKENS)
    yield "sizes", 2**40, lambda n: Buckets([n])
    yield "sizes", 2**20, lambda n: Buckets(range(n))
    yield "shapes", 8, lambda n: BucketGrid([range(n)])


def shapes():
    """The same for one size of an array."""
    for call in (attention, mla, indexer):
        yield "q", TOKENS, lambda n, call=call: call(tokens=n)
        yield "(q_)?heads", HEADS, lambda n, call=call: call(heads=n)
        yield "head_dim", 576 if call is attention else 2048, lambda n, call=call: call(dim=n)
    yield "v_head_dim", 576, lambda n: attention(v_dim=n)
    yield "num_blocks|k_cache", BLOCKS, lambda n: attention(blocks=n)
    yield "block_size", KV_LEN, lambda n: attention(size=n)
    yield "max_ranges", 2**16, lambda n: attention(ranges=ints(1, n, 2))
    yield "indices", 4096, lambda n: mla(indices=ints(1, n))
    yield (
        "sequences",
        SEQS,
        lambda n: attention(query_lens=ints(n), kv_lens=ints(n), block_table=ints(n, 1)),
    )
    run, run_mla = bound(SPEC()).run, bound(octavo.MlaSpec(1, 1, head_dim=8, v_dim=8)).run
    yield "q", TOKENS, lambda n: run(wide(n, 1, 8), CACHE, CACHE)
    yield "q", HEADS, lambda n: run(wide(1, n, 8), CACHE, CACHE)
    yield "v_cache", 576, lambda n: run(CACHE[0], CACHE, wide(1, 1, 1, n))
    yield "q", HEADS, lambda n: run_mla(wide(1, n, 8), CACHE[0], scale=1)
    yield (
        "tokens",
        TOKENS,
        lambda n: octavo.append_kv(*[wide(n, 1, 8)] * 2, CACHE, OTHER_CACHE, ints(n)),
    )
    yield "tokens", TOKENS, lambda n: octavo.append_mla(wide(n, 8), CACHE[0], ints(n))
    for size, most in {"parts": 2**16, "tokens": TOKENS, "heads": HEADS, "dim": 2048}.items():
        yield "outs", most, lambda n, size=size: merge(**{size: n})

    for call in (delta, mamba, conv):
        yield "v|x", TOKENS, lambda n, call=call: call(tokens=n)
    yield from keywords(delta, {}, k_dim=1024, v_dim=1024)
    yield "v_heads", HEADS, lambda n: delta(heads=n)
    yield "sequences", SEQS, lambda n: delta(seqs=n)
    yield from keywords(mamba, {}, heads=HEADS, state_dim=1024)
    yield "head_dim", 1024, lambda n: mamba(dim=n)
    yield from keywords(conv, {}, channels=2**20, width=64)

    yield "block_table", SEQS, lambda n: LAYOUT.expand(ints(n, 1))
    yield "block_table", BLOCKS, lambda n: LAYOUT.expand(ints(1, n))
    for call in (pool().lookup, partial(pool().admit, 1), partial(pool().commit, 0)):
        yield "tokens", KV_LEN, lambda n, call=call: call(ints(n))
    yield "requests", SEQS, lambda n: pool().table(ints(n))
    yield "requests", BLOCKS // 2**16, lambda n: pool(2**16).table(ints(n))
    yield "query_lens", SEQS, lambda n: pool().state_step([0], ints(n))


def faults(cases, *absurd):
    for name, most, call in cases:
        for n in (most + 1, *absurd):
            try:
                call(n)
            except ValueError as error:
                if not (re.search(rf"\b({name})\b", str(error)) and re.search(r"\d", str(error))):
                    yield f"{name} of {n}: {error}"
            except Exception as error:
                yield f"{name} of {n}: {error!r}"
            else:
                yield f"{name} of {n} was accepted"


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    # NumPy itself refuses an array of 2**62 floats.
    print(*faults(numbers(), 2**62, 2**80), *faults(shapes(), 2**50), "done", sep="\n")
