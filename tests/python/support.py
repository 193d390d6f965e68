"""Batches with NaN in all padding and guard bytes round every array, and the float64 reference."""

import math
import mmap
import tempfile

import numpy as np
import pytest
import torch

import devices
import formats
import octavo


def pick(cpu, device, hopper=None):
    """For what differs between the back ends, or between CUDA's attention kernels."""
    if devices.hopper and hopper is not None:
        return hopper
    return device if devices.current else cpu


def cheaper(full, emulated):
    return emulated if isinstance(devices.current, devices.Emulator) else full


def cpu_only(*case):
    return pytest.param(*case, marks=pytest.mark.cpu_only)


def thinned(cases, every=3):
    """Parameters, of which the quick suite and the emulator take only the first of every few."""
    marks = [pytest.mark.slow, pytest.mark.large]
    return [
        pytest.param(*case if isinstance(case, tuple) else [case], marks=marks if i % every else [])
        for i, case in enumerate(cases)
    ]


FP8 = formats.FP8
GUARD = 64
WILD_PAGE = 2_147_480_000
DTYPES = [*pick([torch.float32], []), torch.bfloat16, torch.float16]
#: The default: the most precise one that the device takes.
DTYPE = pick(torch.float32, torch.float16)
DTYPE_NAME = str(DTYPE).removeprefix("torch.")
LARGEST_HEAD = pick(576, 256)


def raw(tensor):
    """The bytes of a tensor, for comparisons that NaN and -0 cannot fool."""
    return tensor.contiguous().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def poisoned(tensor):
    """Which rows hold nothing but the 0xff that Memory starts with."""
    return tensor.view(torch.uint8).amin(-1) == 0xFF


def unbacked(*shape, dtype=torch.float32):
    """Zeros that take room only where they are touched, and so may be larger than memory."""
    with tempfile.TemporaryFile() as file:
        file.truncate(math.prod(shape) * dtype.itemsize)
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype).view(shape)


class Memory:
    """Hands out arrays whose bytes are all 0xff, which is NaN in every format, between guards."""

    def __init__(self):
        self.buffers = []

    def array(self, *shape, dtype=torch.float32):
        size = math.prod(shape) * dtype.itemsize
        self.buffers.append(torch.full((size + 2 * GUARD,), 0xFF, dtype=torch.uint8))
        return self.buffers[-1][GUARD : GUARD + size].view(dtype).view(shape)

    def check_guards(self):
        for buffer in self.buffers:
            data = buffer.numpy()
            assert data[:GUARD].tobytes() == data[-GUARD:].tobytes() == b"\xff" * GUARD

    def snapshot(self):
        return [raw(buffer) for buffer in self.buffers]


class Step:
    """Sequences given as (query_len, kv_len). Each one's data follow from its lengths alone.

    With `ramp`, q is 0 and the value at position j is j, so that a row's output is the mean of the
    positions that it sees, and its lse the log of their count. `kv_scales`, a pair, makes the
    caches FP8, or `kv_format`. `trees` maps a sequence to its parents. With a `shard`, other ranks'
    keys are unseen. What no query sees is poisoned.
    """

    def __init__(
        self,
        seqs,
        *,
        heads=(4, 2),
        dims=(64, 64),
        block_size=16,
        dtype=DTYPE,
        out_dtype=None,
        causal=True,
        scale=None,
        head_major=False,
        padding=3,
        page_seed=0,
        ramp=False,
        ranges=None,
        trees=None,
        q_starts=None,
        kv_starts=None,
        sinks=None,
        alibi_slopes=None,
        kv_scales=None,
        kv_format=None,
        shard=(0, 1, 1),
        memory=None,
        **variant,
    ):
        self.seqs, self.causal = seqs, causal
        self.q_starts, self.kv_starts = q_starts, kv_starts
        self.memory = memory = memory or Memory()
        self.variant, self.ranges, self.trees = variant, ranges, trees or {}
        self.shard, self.kv_format = shard, kv_format or (kv_scales and "fp8_e4m3")
        self.spec = self.make_spec(heads, dims, block_size, dtype)
        self.scales = dict(zip(("k_scale", "v_scale"), kv_scales or (), strict=False))
        self.options = {"scale": scale, "sinks": sinks, "alibi_slopes": alibi_slopes, **self.scales}
        self.query_lens = [query_len for query_len, _ in seqs]
        self.kv_lens = [kv_len for _, kv_len in seqs]
        self.tokens = sum(self.query_lens)
        live = [kv_len if query_len else 0 for query_len, kv_len in seqs]
        counts = [-(-int(self.owned(kv_len).sum()) // block_size) for kv_len in live]
        self.blocks = sum(counts) + padding
        self.limits = {
            "num_blocks": self.blocks,
            "max_tokens": self.tokens + padding,
            "max_seqs": len(seqs) + padding,
            "max_kv_len": max(live, default=0) + padding,
        }

        def cache(row):
            size, stored = row.shape[-1], row.dtype
            if head_major:
                pages = memory.array(self.blocks, heads[1], block_size, size, dtype=stored)
                return pages.transpose(1, 2)
            return memory.array(self.blocks, block_size, heads[1], size, dtype=stored)

        rows = self.tokens + padding
        sample = self.encode(*(torch.zeros(1, heads[1], dim, dtype=dtype) for dim in dims))
        self.k_cache, self.v_cache = (cache(held) for held, _ in sample)
        self.q = memory.array(rows, heads[0], dims[0], dtype=dtype)
        self.k, self.v = (memory.array(rows, heads[1], dim, dtype=dtype) for dim in dims)
        self.out = memory.array(rows, heads[0], dims[1], dtype=out_dtype or dtype)
        self.lse = memory.array(rows, heads[0])
        self.table = memory.array(len(seqs), max(counts, default=0) + padding, dtype=torch.int32)
        self.table.fill_(WILD_PAGE)

        free = torch.randperm(self.blocks, generator=torch.Generator().manual_seed(page_seed))
        self.data, self.slots = [], []
        for i, (query_len, kv_len) in enumerate(zip(self.query_lens, live, strict=True)):
            random = torch.Generator().manual_seed(kv_len * 7919 + query_len)
            q = torch.randn(query_len, heads[0], dims[0], generator=random).to(dtype)
            k, v = (torch.randn(kv_len, heads[1], d, generator=random).to(dtype) for d in dims)
            if ramp:
                q.zero_()
                v[:] = torch.arange(kv_len)[:, None, None]
            k = self.key(k, v)
            self.table[i, : counts[i]], free = free[: counts[i]], free[counts[i] :]
            owned = self.owned(kv_len)
            places = torch.arange(int(owned.sum()))
            pages = self.table[i, places // block_size].long()
            seen = self.visible(i).any(0)[owned] if query_len else places.bool()
            encoded = self.encode(k, v)
            for cache, (held, _) in zip((self.k_cache, self.v_cache), encoded, strict=True):
                cache[pages[seen], places[seen] % block_size] = held[owned][seen]
            unseen = torch.bincount(places // block_size, seen) == 0
            self.table[i, : counts[i]][unseen] = WILD_PAGE
            self.q[self.rows(i)] = q
            if query_len:
                slots = torch.full((kv_len,), -1)
                slots[owned] = pages * block_size + places % block_size
                own = self.positions(i)[0][:, 0]
                is_key = (self.kv_start(i) <= own) & (own < kv_len)
                for new, keys in ((self.k, k), (self.v, v)):
                    new[self.rows(i)][is_key] = keys[own[is_key]]
                self.slots += (
                    torch.full_like(own, -1).masked_scatter(is_key, slots[own[is_key]]).tolist()
                )
            self.data.append((q, *(value for _, value in encoded)))

    def make_spec(self, heads, dims, block_size, dtype):
        options = {"v_head_dim": dims[1], "kv_format": self.kv_format, "shard": self.shard}
        return octavo.AttentionSpec(*heads, dims[0], block_size, dtype, **options, **self.variant)

    def key(self, k, v):
        return k

    def encode(self, k, v):
        """For keys and for values: what the cache holds, and what that stands for."""
        if not self.kv_format:
            return [(x, x.double()) for x in (k, v)]
        scales = [torch.as_tensor(s).reshape(-1, 1) for s in self.scales.values() or (1.0, 1.0)]
        return formats.encode(self.kv_format, k, v, scales)

    def owned(self, kv_len):
        rank, world, interleave = self.shard
        return torch.from_numpy(np.arange(kv_len) // interleave % world == rank)

    def rows(self, seq):
        start = sum(self.query_lens[:seq])
        return slice(start, start + self.query_lens[seq])

    def visible(self, seq):
        return self.counts(seq) > 0

    def counts(self, seq):
        """[queries, keys]: how often a query sees a key."""
        return self.rules(seq) * self.owned(self.kv_lens[seq])

    def positions(self, seq):
        """Of the queries, as a column, and of the keys."""
        query_len, kv_len = self.seqs[seq]
        start = self.q_starts[seq] if self.q_starts else kv_len - query_len
        return torch.arange(start, start + query_len)[:, None], torch.arange(kv_len)

    def rules(self, seq):
        """Which keys a query sees, written out as it is documented."""
        query_len = self.query_lens[seq]
        p, j = self.positions(seq)
        causal = self.causal if isinstance(self.causal, bool) else self.causal[seq]
        window = self.variant.get("window") or (None, None)
        left, right = (window - 1,) * 2 if isinstance(window, int) else window
        within_left = p - j <= (math.inf if left is None else left)
        see = within_left & (j - p <= (0 if causal else math.inf if right is None else right))
        if chunk := self.variant.get("chunk"):
            see &= p // chunk - j // chunk <= self.variant.get("chunk_lookback", 0)
        for first, last in self.ranges[seq] if self.ranges else ():
            inside = (first < last) & (first <= p) & (p <= last) & (first <= j) & (j <= last)
            see |= inside & within_left if self.variant.get("clamp_ranges") else inside
        if (parents := self.parents(seq)) != list(range(-1, query_len - 1)):
            lineage = torch.eye(query_len, dtype=torch.bool)
            for node in range(1, query_len):
                lineage[node] |= lineage[parents[node]]
            own = see[:, int(p[0]) : int(p[0]) + query_len]
            own &= lineage[:, : own.shape[1]]
        return see & (j >= self.kv_start(seq))

    def kv_start(self, seq):
        return self.kv_starts[seq] if self.kv_starts else 0

    def parents(self, seq):
        return self.trees.get(seq, list(range(-1, self.query_lens[seq] - 1)))

    def erase_own_keys(self):
        """Take the step's own keys and values out of the cache again, for append to write."""
        for cache in self.caches().values():
            cache.view(torch.uint8)[self.own_places()] = 0xFF

    def own_places(self):
        """The pages and rows that append writes."""
        slots = torch.tensor([slot for slot in self.slots if slot >= 0], dtype=torch.int64)
        return slots // self.spec.block_size, slots % self.spec.block_size

    def plan(self, **limits):
        return octavo.Plan(self.spec, **self.limits | limits)

    def batch_arguments(self):
        parents = [parent for seq in range(len(self.seqs)) for parent in self.parents(seq)]
        return {
            "query_lens": self.query_lens,
            "kv_lens": self.kv_lens,
            "block_table": self.table,
            "causal": self.causal,
            "ranges": self.ranges,
            "parents": [*parents, WILD_PAGE] if self.trees else None,
        } | {name: at for name in ("q_starts", "kv_starts") if (at := getattr(self, name))}

    def batch(self, **changes):
        return octavo.Batch(**self.batch_arguments() | changes)

    def bind(self, plan=None):
        plan = plan or self.plan()
        self.scratch = self.memory.array(plan.scratch_bytes, dtype=torch.uint8)
        return plan.bind(self.scratch, self.batch())

    def caches(self):
        return {"k_cache": self.k_cache, "v_cache": self.v_cache}

    def append_arguments(self):
        return {"k": self.k, "v": self.v, **self.caches(), **self.scales}

    def run_arguments(self):
        return {"q": self.q, **self.caches(), "out": self.out, "lse": self.lse, **self.options}

    def run(self, binding=None):
        (binding or self.bind()).run(**self.run_arguments())
        self.memory.check_guards()
        return self

    def bits(self, seq):
        return raw(self.out[self.rows(seq)]), raw(self.lse[self.rows(seq)])

    def operand(self, seq, index, dtype):
        """q, k or v as [q_heads or 1, tokens, dim], in at least float32."""
        x = self.data[seq][index].transpose(0, 1).to(torch.promote_types(dtype, torch.float32))
        group = self.q.shape[1] // len(x)
        return x.repeat_interleave(group, dim=0) if min(len(x), group) > 1 else x

    def logits(self, seq, counts, dtype):
        """Of attention as the textbook has it, with the products stored in `dtype`."""
        q, k = (self.operand(seq, index, dtype) for index in (0, 1))
        scale = q.shape[-1] ** -0.5 if self.options["scale"] is None else self.options["scale"]
        scores = (q @ k.mT).mul_(scale).to(dtype).to(q.dtype)
        if cap := self.variant.get("softcap"):
            scores.div_(cap).tanh_().mul_(cap)
        if (slopes := self.options["alibi_slopes"]) is not None:
            distance = torch.sub(*self.positions(seq)).abs()
            scores -= torch.as_tensor(slopes).to(q.dtype)[:, None, None] * distance
        scores.add_(counts.clamp(min=1).to(q.dtype).log()).masked_fill_(counts == 0, -math.inf)
        if (sinks := self.options["sinks"]) is None:
            return scores
        column = torch.as_tensor(sinks).to(q.dtype)[:, None, None].expand(-1, len(counts), 1)
        return torch.cat([scores, column], dim=-1)

    def weighted(self, seq, logits, dtype):
        """Its output, with that and the weights stored in `dtype`."""
        weights = logits.softmax(-1).nan_to_num_(0)[..., : self.kv_lens[seq]].to(dtype)
        return (weights.to(logits.dtype) @ self.operand(seq, 2, dtype)).to(dtype)

    def rounding(self, seq):
        """What out and lse may lose over an integer cache, whose kernels round their operands to 16
        bits: integers on the CPU, and bfloat16 on a device. For other formats it is nothing.
        """
        if self.kv_format not in formats.INTEGER_BITS or self.kv_lens[seq] == 0:
            return 0, 0
        q, k, v = (
            x.double().nan_to_num(0, 0, 0).square().mean(-1).max() ** 0.5 for x in self.data[seq]
        )
        dim, scale = self.q.shape[-1], self.options["scale"]
        logit = q * k * (1 if scale is None else abs(scale) * dim**0.5)
        unit = pick(2**-13, 2**-7)
        return float(unit * v * (1 + logit)), float(unit * logit)

    def check(self, lse_rtol=0):
        """FlashAttention's rule for KV caches: at most 3 times the error of plain attention in the
        same precision, and 1e-5 more. On a device that is the precision of q, which the weights go
        through. The CPU is held to that of out, and to 1e-6. The lse is always held to float32.
        """
        precision, slack = pick((self.out.dtype, 1e-6), (self.q.dtype, 1e-5))
        for seq, query_len in enumerate(self.query_lens):
            if query_len == 0:
                continue
            counts, dtypes = self.counts(seq), {torch.float64, torch.float32, precision}
            logits = {dtype: self.logits(seq, counts, dtype) for dtype in dtypes}
            outs = [self.weighted(seq, logits[x], x) for x in (torch.float64, precision)]
            lses = [logits[x].logsumexp(-1) for x in (torch.float64, torch.float32)]
            checks = zip(
                (self.out, self.lse), (outs, lses), (0, lse_rtol), self.rounding(seq), strict=True
            )
            for got, (exact, rough), rtol, rounding in checks:
                tolerance = 3 * float((rough - exact).nan_to_num(0).abs().max()) + slack + rounding
                torch.testing.assert_close(
                    got[self.rows(seq)].double(), exact.transpose(0, 1), rtol=rtol, atol=tolerance
                )
        assert not any(raw(self.out[self.tokens :]))
        assert self.lse[self.tokens :].isneginf().all()
        return self


class MlaStep(Step):
    """The same for MLA. `lists` has each sequence's [queries, topk] indices."""

    def __init__(self, seqs, *, heads=16, dims=(576, 512), scale=0.07, lists=None, **options):
        self.lists = lists and [torch.as_tensor(own) for own in lists]
        super().__init__(seqs, heads=(heads, 1), dims=dims, scale=scale, **options)
        self.kv, self.kv_cache = self.k[:, 0], self.k_cache[:, :, 0]
        if self.kv_format in formats.SCALE_BYTES:
            self.kv_cache[:] = formats.into_pages(self.kv_cache, self.kv_format)
        self.indices = None
        if lists:
            self.indices = self.memory.array(len(self.q), self.spec.topk, dtype=torch.int32)
            self.indices.fill_(WILD_PAGE)[: self.tokens] = torch.cat(self.lists)

    def make_spec(self, heads, dims, block_size, dtype):
        options = {"head_dim": dims[0], "v_dim": dims[1], "kv_format": self.kv_format}
        topk = self.lists and self.lists[0].shape[1]
        return octavo.MlaSpec(heads[0], block_size, dtype, topk=topk, shard=self.shard, **options)

    def key(self, k, v):
        return torch.cat([v, k[..., v.shape[-1] :]], -1)

    def encode(self, k, v):
        encoder = self.kv_format and getattr(formats, self.kv_format)
        held, value = encoder(k, v.shape[-1]) if encoder else (k, k.double())
        return [(held, value), (held[..., :1], value[..., : v.shape[-1]])]

    def rules(self, seq):
        if not self.lists:
            return super().rules(seq)
        entries = self.lists[seq].long().clamp(min=-1) + 1
        counts = torch.zeros(len(entries), self.kv_lens[seq] + 1, dtype=torch.int64)
        return counts.scatter_add(1, entries, torch.ones_like(entries))[:, 1:]

    def caches(self):
        return {"kv_cache": self.kv_cache}

    def append_arguments(self):
        return {"kv": self.kv, **self.caches()}

    def run_arguments(self):
        arrays = {"q": self.q, **self.caches(), "out": self.out, "lse": self.lse}
        return arrays | {"scale": self.options["scale"], "indices": self.indices}


def random_lists(seqs, topk, gaps=0.2):
    """Indices for MlaStep that follow from the lengths, with repeats and with -1 here and there."""
    lists = []
    for query_len, kv_len in seqs:
        random = torch.Generator().manual_seed(kv_len * 31 + query_len)
        entries = torch.randint(max(kv_len, 1), (query_len, topk), generator=random)
        gap = torch.rand(entries.shape, generator=random) < max(gaps, 1 - 2 * kv_len / topk)
        lists.append(entries.masked_fill(gap, -1))
    return lists
