"""A token's bits depend only on its context, and not on the step that it came in.

One prefill gives the bits. Some of its tokens are then served again in other ways, each time with
other pages and threads. OCTAVO_TEST_SEEDS=500 runs so many random cases of each kind.
"""

import contextlib
import copy
import itertools
import math
import random
from dataclasses import dataclass, replace

import pytest
import torch

import formats
import octavo
from draws import seeds
from support import DTYPE, DTYPES, WILD_PAGE, Memory, Step, cheaper, cpu_only, pick, raw, thinned

pytestmark = pytest.mark.any_device

SEGMENT = 512
KINDS = ["attention", "mla", "sparse", "indexer"]
#: Keys are drawn from so many rows. Row NAN, which follows them, is 0xff in every byte.
ROWS = NAN = 509


@dataclass
class Request:
    """Queries from position `start` on. `keys` names a row of the layer for each position."""

    q: torch.Tensor
    keys: torch.Tensor
    start: int
    causal: bool = True
    kv_start: int = 0
    ranges: tuple = ()
    parents: list | None = None
    #: For each query: a sparse layer's list, or the indexer's weights.
    extra: torch.Tensor | None = None

    @property
    def end(self):
        return self.start + len(self.q)

    def piece(self, first, end, kv_len=None):
        """The queries at these positions, as the step that ends with them has them."""
        rows = slice(first - self.start, end - self.start)
        extra = None if self.extra is None else self.extra[rows]
        return replace(
            self, q=self.q[rows], keys=self.keys[: kv_len or end], start=first, extra=extra
        )


class Layer:
    """A spec and its options, with the rows that its keys are drawn from. Later rows are larger."""

    def __init__(
        self,
        kind="attention",
        *,
        heads=(4, 2),
        dims=(64, 64),
        dtype=DTYPE,
        out_dtype=torch.float32,
        kv_format=None,
        topk=None,
        shard=(0, 1, 1),
        seed=0,
        **options,
    ):
        self.kind, self.heads, self.dims, self.topk, self.shard = kind, heads, dims, topk, shard
        self.dtype, self.out_dtype, self.kv_format = dtype, out_dtype or dtype, kv_format
        names = {"sinks", "alibi_slopes", "k_scale", "v_scale", "scale"}
        self.variant = {name: x for name, x in options.items() if name not in names}
        self.options = {name: x for name, x in options.items() if name in names and x is not None}
        self.options.setdefault("scale", dims[0] ** -0.5)
        self.random = torch.Generator().manual_seed(seed)
        k, v = (self.normal(ROWS, heads[1], dim) for dim in dims)
        k *= torch.linspace(0.5, 2, ROWS)[:, None, None]
        if kind == "indexer":
            # All keys have the same channels in other orders, and a query's channels are equal.
            # So the scores differ by their rounding alone, and the chosen keys show it.
            channels = (self.normal(dims[0]) * 4).clamp(max=8).exp2()
            k = channels[k.argsort(-1)]
        self.store(k, v)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.random)

    def store(self, k, v):
        """Sets the rows: `held` has their bytes in each cache, and `values` what they stand for."""
        k, v = self.k, self.v = k.to(self.dtype), v.to(self.dtype)
        if not self.kv_format:
            encoded = [(k, k), (v, v)]
        elif self.kind == "attention":
            scales = (self.options.get(name, 1.0) for name in ("k_scale", "v_scale"))
            scales = [torch.as_tensor(scale).reshape(-1, 1) for scale in scales]
            encoded = formats.encode(self.kv_format, k, v, scales)
        else:
            encoded = [formats.fp8_ds_mla(k, self.dims[1])]
        self.values = [value for _, value in encoded]
        if self.kind != "attention":
            encoded, self.values = encoded[:1], [self.values[0], self.values[0][..., : v.shape[-1]]]
        self.stored = encoded[0][0].dtype
        held = [formats.as_bytes(held) for held, _ in encoded]
        self.held = [torch.cat([x, torch.full_like(x[:1], 0xFF)]) for x in held]

    def spec(self, block_size):
        sizes = {"block_size": block_size, "dtype": self.dtype, "head_dim": self.dims[0]}
        if self.kind == "indexer":
            return octavo.IndexerSpec(self.heads[0], **sizes, topk=self.topk)
        sizes |= {"kv_format": self.kv_format, "shard": self.shard}
        if self.kind == "attention":
            sizes |= self.variant
            return octavo.AttentionSpec(*self.heads, **sizes, v_head_dim=self.dims[1])
        return octavo.MlaSpec(self.heads[0], **sizes, v_dim=self.dims[1], topk=self.topk)

    def keys(self, count):
        """Ever larger ones come up, so that a row's maximum rises late too."""
        reach = torch.linspace(ROWS / 4, ROWS - 1, count)
        return (torch.rand(count, generator=self.random) * reach).long()

    def request(self, query_len, keys, **rules):
        """The last `query_len` tokens of a context, which is given or has so many keys."""
        keys = self.keys(keys) if isinstance(keys, int) else keys
        q, start = self.normal(query_len, self.heads[0], self.dims[0]), len(keys) - query_len
        if self.kind == "indexer":
            q[:] = q[..., :1].abs()
            rules["extra"] = self.normal(query_len, self.heads[0])
        if self.kind == "sparse":
            places, gaps = torch.rand(2, query_len, self.topk, generator=self.random)
            lists = (places * torch.arange(start + 1, len(keys) + 1)[:, None]).int()
            rules["extra"] = lists.clamp(max=len(keys) - 1).masked_fill(gaps < 0.2, -1)
        return Request(q.to(self.dtype), keys, start, **rules)

    def with_heads(self, kv_heads, members):
        """The layer of these KV heads and these members of their groups, and its query heads."""
        group, other = self.heads[0] // self.heads[1], copy.copy(self)
        q_heads = [head * group + member for head in kv_heads for member in members]
        other.heads, other.options = (len(q_heads), len(kv_heads)), dict(self.options)
        other.held = [x[:, kv_heads] for x in self.held]
        for name, x in self.options.items():
            if isinstance(x, list):
                other.options[name] = [x[i] for i in (kv_heads if "scale" in name else q_heads)]
        return other, q_heads


class Served(Step):
    """A step of given requests. What no query sees is NaN in the caches, and `junk` in the table.

    With `share`, full pages with the same history are one page, as under a prefix cache.
    """

    def __init__(self, layer, requests, block_size=16, share=False, junk=WILD_PAGE):
        self.layer, self.requests, self.memory = layer, requests, Memory()
        self.spec, self.variant, self.shard = layer.spec(block_size), layer.variant, layer.shard
        self.options = {"sinks": None, "alibi_slopes": None} | layer.options
        self.seqs = [(len(r.q), len(r.keys)) for r in requests]
        self.query_lens, self.kv_lens = map(list, zip(*self.seqs, strict=True))
        self.tokens = sum(self.query_lens)
        self.causal = [r.causal for r in requests]
        self.trees = {seq: r.parents for seq, r in enumerate(requests) if r.parents}
        self.q_starts = self.kv_starts = self.ranges = None
        if any(r.end != len(r.keys) for r in requests):
            self.q_starts = [r.start for r in requests]
        if any(r.kv_start for r in requests):
            self.kv_starts = [r.kv_start for r in requests]
        if most := max(len(r.ranges) for r in requests):
            self.ranges = [[*r.ranges, *[(0, 0)] * (most - len(r.ranges))] for r in requests]
        self.seen = [self.visible(seq) for seq in range(len(requests))]
        self.fill_pages(block_size, share, junk)
        self.limits = {"num_blocks": len(self.pages[0]), "max_kv_len": max(self.kv_lens)}
        self.limits |= {"max_tokens": self.tokens, "max_seqs": len(requests)}

        self.q = torch.cat([r.q for r in requests])
        self.lse = self.memory.array(self.tokens, layer.heads[0])
        if layer.kind == "indexer":
            self.out = self.memory.array(self.tokens, layer.topk, dtype=torch.int32)
        else:
            self.out = self.memory.array(*self.lse.shape, layer.dims[1], dtype=layer.out_dtype)

    def fill_pages(self, block_size, share, junk):
        names, rows = {}, []
        for seq, request in enumerate(self.requests):
            owned = self.owned(len(request.keys))
            keys, seen = request.keys[owned], self.seen[seq].any(0)[owned]
            listed, page, row = keys.tolist(), None, []
            for first in range(0, len(keys), block_size):
                content = tuple(listed[first : first + block_size])
                owner = None if share and len(content) == block_size else seq
                row.append(page := names.setdefault((owner, page, content), len(names)))
            rows.append((torch.tensor(row, dtype=torch.int64), keys, seen))
        order = torch.randperm(len(names) + 1, generator=self.layer.random)
        slots = torch.full((len(order), block_size), NAN)
        columns = max(len(row) for row, *_ in rows) + 1
        self.table = torch.full((len(rows), columns), junk, dtype=torch.int32)
        for entries, (row, keys, seen) in zip(self.table, rows, strict=True):
            places = seen.nonzero()[:, 0]
            column = places // block_size
            slots[order[row[column]], places % block_size] = keys[places]
            entries[column] = order[row[column]].int()
        pages = (x.index_select(0, slots.flatten()) for x in self.layer.held)
        self.pages = [x.view(self.layer.stored).unflatten(0, slots.shape) for x in pages]

    def rules(self, seq):
        if self.layer.kind != "sparse":
            return super().rules(seq)
        entries = self.requests[seq].extra.long() + 1
        counts = torch.zeros(len(entries), self.kv_lens[seq] + 1, dtype=torch.int64)
        return counts.scatter_add(1, entries, torch.ones_like(entries))[:, 1:]

    def run_arguments(self):
        arguments, kind = {"q": self.q, "out": self.out}, self.layer.kind
        extra = torch.cat([r.extra for r in self.requests]) if self.layer.topk else None
        if kind == "indexer":
            return arguments | {"weights": extra, "k_cache": self.pages[0][:, :, 0]}
        arguments |= {"lse": self.lse, **self.layer.options}
        if kind == "attention":
            return arguments | {"k_cache": self.pages[0], "v_cache": self.pages[1]}
        return arguments | {"kv_cache": self.pages[0][:, :, 0], "indices": extra}

    def token_bits(self, seq, heads=slice(None)):
        """For each query, the bytes of its out and of its lse."""
        out, lse = self.out[self.rows(seq), heads], self.lse[self.rows(seq), heads]
        if self.layer.kind == "indexer":
            out = torch.where(out < 0, out, out - self.kv_start(seq))
        return [(raw(a), raw(b)) for a, b in zip(out, lse, strict=True)]

    def check_roughly(self, seq):
        """Equal bits must be those of the right answer. Other tests hold it to its tolerances."""
        request, rows = self.requests[seq], self.rows(seq)
        if self.layer.kind == "indexer":
            for chosen, seen in zip(self.out[rows], self.seen[seq], strict=True):
                chosen = chosen[chosen >= 0].unique()
                assert len(chosen) == min(self.layer.topk, seen.sum())
                assert seen[chosen].all()
            return
        values = (x[request.keys.clamp(max=ROWS - 1)] for x in self.layer.values)
        self.data = {seq: (request.q, *values)}
        logits = self.logits(seq, self.counts(seq), torch.float32)
        exact = self.weighted(seq, logits, torch.float32), logits.logsumexp(-1)
        for got, expected in zip((self.out, self.lse), exact, strict=True):
            got, expected = got[rows].float(), expected.transpose(0, 1)
            torch.testing.assert_close(got, expected, rtol=0.01, atol=0.04)


def differing(got, expected):
    """The indices of the tokens that differ, which read better in a failure than their bytes."""
    return [i for i, (a, b) in enumerate(zip(got, expected, strict=True)) if a != b]


def left_padded(layer, request, count):
    extra = request.extra
    if layer.kind == "sparse":
        extra = torch.where(extra < 0, extra, extra + count)
    return replace(
        request,
        keys=torch.cat([torch.full((count,), NAN), request.keys]),
        start=request.start + count,
        kv_start=count,
        ranges=tuple((first + count, last + count) for first, last in request.ranges),
        extra=extra,
    )


class Prefill:
    """One prefill's bits, and the other ways to serve its tokens."""

    def __init__(self, layer, request, rng):
        self.layer, self.request, self.rng = layer, request, rng
        self.step = self.serve(layer, [request])
        self.bits = self.step.token_bits(0)
        # How many keys each query needs its step to have.
        reach = (self.step.seen[0] * torch.arange(1, len(request.keys) + 1)).amax(1).tolist()
        self.reach = dict(enumerate(reach, request.start))

    def serve(self, layer, requests):
        rng = self.rng
        octavo.set_num_threads(rng.choice([1, 2, 3, 7, 16]))
        block_size = rng.choice([1, 3, 16, 16, 24, 64, 100, 600])
        step = Served(layer, requests, block_size, share=rng.random() < 0.5)
        return step.run(step.bind(step.plan(max_threads=rng.choice([None, None, 1, 64]))))

    def piece(self, count, at=None):
        """So many tokens. Unless they end `at` a place, they often stand at the edge of a tile."""
        request, rng = self.request, self.rng
        count = min(count, len(request.q))
        ends = range(request.start + count, request.end + 1)
        edges = [end for end in ends if (end + 1) % rng.choice([64, SEGMENT]) < 4]
        end = at or rng.choice(rng.choice([ends, edges or ends]))
        kv_len = max(end, *(self.reach[p] for p in range(end - count, end)))
        piece = request.piece(end - count, end, rng.choice([kv_len] * 4 + [len(request.keys)]))
        if count == 1 and len(piece.keys) == end and self.layer.kind != "sparse":
            return replace(piece, causal=rng.random() < 0.7)  # Either way it sees the same keys.
        return piece

    def expect(self, how, step, pieces, bits=None):
        for seq, piece in enumerate(pieces):
            first = piece.start - self.request.start
            expected = (bits or self.bits)[first : first + len(piece.q)]
            wrong = differing(step.token_bits(seq)[: len(expected)], expected)
            assert not wrong, f"{how}: {len(piece.q)} tokens from position {piece.start}"

    def some_pieces(self):
        return [self.piece(1), self.piece(self.rng.choice([2, 3, 5, cheaper(40, 9)]))]

    def check_steps(self):
        rng = self.rng
        counts = [1, rng.randint(2, 8), rng.randint(1, len(self.request.q))]
        pieces = [self.piece(1, self.request.end), *map(self.piece, counts)]
        self.expect("in a batch", self.serve(self.layer, pieces), pieces)
        alone = self.serve(self.layer, decode := [self.piece(1)])
        self.expect("alone", alone, decode)
        alone.check_roughly(0)

    def check_left_padding(self):
        # Chunks stand at absolute positions, so only whole ones leave a row the same keys.
        chunk, pieces = self.layer.variant.get("chunk"), self.some_pieces()
        counts = [chunk or self.rng.choice([1, 7, 33, 63, 65, 301, 513]) for _ in pieces]
        padded = [left_padded(self.layer, *both) for both in zip(pieces, counts, strict=True)]
        self.expect(f"padded by {counts}", self.serve(self.layer, padded), pieces)

    def check_heads(self):
        rng, (q_heads, kv_heads) = self.rng, self.layer.heads
        if self.layer.kind == "indexer":
            return  # It sums over its heads.
        counts = kv_heads, q_heads // kv_heads
        chosen = [rng.sample(range(n), rng.choice([1, rng.randint(1, n)])) for n in counts]
        layer, heads = self.layer.with_heads(*chosen)
        pieces = [replace(piece, q=piece.q[:, heads]) for piece in self.some_pieces()]
        bits = self.step.token_bits(0, heads)
        self.expect(f"heads {heads}", self.serve(layer, pieces), pieces, bits)

    def check_trees(self):
        """A tree's leading chain has the bits of a plain step, whatever branches follow it."""
        rng, chains, trees = self.rng, [], []
        for branches in (0, rng.choice([1, 2, 6, cheaper(70, 3)])):
            chain = self.piece(rng.choice([1, 2, 5, cheaper(70, 8)]))
            if any(self.reach[p] > p + 1 for p in range(chain.start, chain.end)):
                continue  # Tokens that look ahead would see other keys.
            if not self.request.causal:
                continue
            count = len(chain.q)
            keys = torch.cat([chain.keys[: chain.end], self.layer.keys(branches)])
            tree = self.layer.request(count + branches, keys, ranges=chain.ranges)
            tree.q[:count] = chain.q
            if chain.extra is not None:
                tree.extra[:count] = chain.extra
            others = [rng.randrange(max(node - 1, 1)) for node in range(count, count + branches)]
            chains.append(chain)
            trees.append(replace(tree, parents=[*range(-1, count - 1), *others]))
        if trees:
            self.expect("in a tree", self.serve(self.layer, trees), chains)

    def check(self):
        self.check_steps()
        self.check_left_padding()
        self.check_heads()
        self.check_trees()


def draw_layer(kind, rng, **fixed):
    def maybe(value, chance=0.35):
        return value if rng.random() < chance else None

    options = {"dtype": rng.choice(DTYPES), "out_dtype": maybe(torch.float32, 0.6)}
    options |= {"seed": rng.randrange(2**31), "scale": maybe(rng.choice([-0.1, 0.01, 0.6]))}
    if kind == "attention":
        kv_format = rng.choice([*[None] * 4, "fp8_e4m3", pick("nvfp4", None), "int8", "k8v4"])
        sizes = [8, 16, 40, 64, 72, 80, 128, 200, 256, pick(576, 400)]
        if kv_format not in (None, pick("fp8_e4m3", None)):
            sizes = [size for size in sizes if size % 16 == 0]
        dim, kv_heads = rng.choice(sizes), rng.choice(cheaper([1, 2, 3], [1, 1, 2]))
        heads = range(kv_heads * rng.choice(cheaper([1, 2, 3, 4, 7, 8, 17], [1, 2, 3, 5])))
        options |= {
            "heads": (len(heads), kv_heads),
            "dims": (dim, maybe(rng.choice(sizes)) or dim),
            "kv_format": kv_format,
            "k_scale": kv_format and maybe(0.03, 0.6),
            "v_scale": kv_format and maybe([rng.uniform(0.1, 2) for _ in range(kv_heads)], 0.6),
            "softcap": maybe(rng.choice([0.5, 30.0])),
            "sinks": maybe([rng.gauss(2, 4) for _ in heads]),
            "alibi_slopes": maybe([2 ** -rng.uniform(1, 10) for _ in heads]),
            "clamp_ranges": rng.random() < 0.5,
        }
        width = rng.choice([rng.randint(1, 70), rng.randint(70, 1700)])
        chunks = {"chunk": width // 2 | 1, "chunk_lookback": rng.randrange(3)}
        windows = {"window": width}, {"window": (maybe(width, 0.7), rng.randrange(70))}
        options |= rng.choice([{}, {}, chunks, *windows])
    elif kind == "indexer":
        dim, topk = rng.choice([8, pick(20, 256), 72, 128]), rng.choice([7, 64, 300])
        options |= {"heads": (rng.choice([1, 3, 16, 33, 64]), 1), "dims": (dim, dim), "topk": topk}
    else:
        dims = [(576, 512), (40, 32), (72, 72), (96, 80), (208, 200), *pick([(10, 7)], [])]
        dims = rng.choice(dims)
        options |= {
            "heads": (rng.choice(cheaper([1, 3, 8, 16, 20, 50], [1, 2, 5])), 1),
            "dims": dims,
            "kv_format": maybe("fp8_ds_mla", 0.4 * pick(1, dims[1] == 512)),
            "topk": rng.choice([5, 100, 700, cheaper(2048, 70)]) if kind == "sparse" else None,
        }
    return Layer(kind, **options | fixed)


def draw_request(layer, rng):
    """The last tokens of a context, with fewer of them where a token costs more."""
    near = rng.choice([64, 512, 512, 1024, 1536, 2048, 2560, cheaper(4608, 200)])
    cost = (layer.topk if layer.kind == "sparse" else near) * sum(layer.dims)
    if layer.kind == "sparse":
        cost *= max(layer.heads[0], 16)
    else:
        cost *= layer.heads[0]
    query_len = min(max(cheaper(200_000_000, 4_000_000) // cost, 6), cheaper(300, 140))
    kv_len = near + rng.randrange(query_len)
    query_len, rules = min(query_len, kv_len), {}
    if layer.kind != "sparse":
        rules["causal"] = rng.random() < 0.8
        if rng.random() < 0.3:
            ends = sorted(rng.sample(range(max(kv_len - query_len - 90, 0), kv_len), 4))
            rules["ranges"] = (rng.choice([ends[0], ends[0] // 3]), ends[1]), tuple(ends[2:])
    return layer.request(query_len, kv_len, **rules)


@contextlib.contextmanager
def seeded(name, seed):
    try:
        yield random.Random(f"{name} {seed}")
    except Exception as error:
        error.add_note(f"To repeat this case: OCTAVO_TEST_SEEDS={seed}:{seed + 1}")
        raise


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_has_the_same_bits_in_any_step(kind):
    # Attention has the most options to combine.
    for seed in seeds(cheaper(8, 4) * (4 if kind == "attention" else 1)):
        with seeded(kind, seed) as rng:
            layer = draw_layer(kind, rng)
            Prefill(layer, draw_request(layer, rng), rng).check()


# A float32 output shows every bit, and a narrow output has kernels of its own.
PRECISIONS = [(dtype, out) for dtype in DTYPES for out in dict.fromkeys([torch.float32, dtype])]


@pytest.mark.parametrize(("dtype", "out_dtype"), PRECISIONS)
def test_every_token_of_a_prompt_in_any_chunking(dtype, out_dtype):
    layer = Layer(heads=(2, 1), dims=(40, 24), dtype=dtype, out_dtype=out_dtype, scale=0.5)
    prompt, rng = layer.request(*[cheaper(1100, 150)] * 2), random.Random(0)
    prefill, cuts = Prefill(layer, prompt, rng), [0]
    while cuts[-1] < prompt.end:
        cuts.append(min(cuts[-1] + rng.choice([1, 1, 2, 5, 5, 37, 64, 131]), prompt.end))
    chunks = list(itertools.starmap(prompt.piece, itertools.pairwise(cuts)))
    prefill.expect("in chunks", prefill.serve(layer, chunks), chunks)


@pytest.mark.parametrize(
    "variant", [{}, {"window": 1203}, {"chunk": 777, "chunk_lookback": 1}], ids=str
)
def test_any_number_of_threads_folds_the_same(variant):
    """Eleven segments make a lopsided tree, and a window cuts off its first leaves."""
    layer = Layer(heads=(2, 1), dims=(16, 16), dtype=torch.bfloat16, scale=0.5, **variant)
    request = layer.request(cheaper(70, 8), 10 * SEGMENT + 5)
    prefill = Prefill(layer, request, random.Random(0))
    pieces = [request.piece(request.end - 1, request.end), request.piece(5117, 5122)]
    for piece, threads in itertools.product(pieces, cheaper([1, 2, 3, 5, 16, 64], [1, 64])):
        octavo.set_num_threads(threads)
        step = Served(layer, [piece])
        step.run(step.bind(step.plan(max_threads=threads)))
        prefill.expect(f"on {threads} threads", step, [piece])


def hiding_places(layer, count, kv_len):
    """Requests, each with a key that some of its queries see and others do not."""
    start, request = kv_len - count, layer.request(count, kv_len)
    if layer.kind == "sparse":
        request.extra[:] = request.extra.where(request.extra >= 4, -1)
        request.extra[0, 0] = request.extra[-1, 1] = 2
        return [(request, 2)]
    fan = replace(request, parents=[-1, *[node // 3 for node in range(count - 1)]])
    ahead = replace(request, ranges=((start + 1, start + 4),))
    places = [(request, start + 1), (request, start + 2), (request, kv_len - 1), (ahead, start + 4)]
    places += [(fan, start + 1), (fan, start + 2)]
    if window := layer.variant.get("window"):
        places += [(request, start - window + 1), (request, start - window + 2)]
    return places


HIDING = [
    {"dtype": torch.bfloat16, "window": 101},
    {"dtype": torch.bfloat16, "out_dtype": None, "dims": (72, 40), "window": 36},
    {"kind": "mla", "dtype": torch.bfloat16, "heads": (3, 1), "dims": (40, 32)},
    {"kind": "sparse", "dtype": torch.bfloat16, "heads": (3, 1), "dims": (40, 32), "topk": 70},
    {"dtype": torch.float16, "window": 101, "softcap": 20.0, "alibi_slopes": [0.1, 0.01]},
    {"dtype": torch.bfloat16, "out_dtype": None, "kv_format": "fp8_e4m3", "window": 101},
    {"dtype": torch.float16, "kv_format": "k8v4", "window": 101},
    {"kind": "mla", "dims": (576, 512), "kv_format": "fp8_ds_mla", "out_dtype": None},
    {"dtype": torch.bfloat16, "dims": (512, 512), "softcap": 20.0, "alibi_slopes": [0.1, 0.01]},
    {"kind": "indexer", "dtype": torch.bfloat16, "topk": 30},
]
HIDING_ON_THE_CPU = [
    {"dtype": torch.float32, "dims": (8, 200), "window": 101},
    {"dtype": torch.bfloat16, "kv_format": "nvfp4", "window": 101},
]


@pytest.mark.parametrize("options", [*HIDING, *map(cpu_only, HIDING_ON_THE_CPU)], ids=str)
def test_a_hidden_key_changes_no_bit(options):
    """It stands at even and at odd places, so it is either half of a pair with a visible key."""
    layer = Layer(**{"heads": (2, 1), "dims": (32, 32)} | options)
    # The last row is never drawn, and takes the poison.
    poisons = [math.nan] if layer.kv_format else [math.nan, math.inf, -math.inf]
    shapes = cheaper([(6, SEGMENT + 3), (70, 200)], [(6, 131)])
    places = [place for shape in shapes for place in hiding_places(layer, *shape)]
    clean = Served(layer, [request for request, _ in places]).run()
    spoiled = [replace(r, keys=r.keys.index_fill(0, torch.tensor(j), ROWS - 1)) for r, j in places]
    k, v = layer.k, layer.v
    targets = ["k", "v", "kv"] if layer.kind == "attention" else ["k"]
    for poison, target in list(itertools.product(poisons, targets))[:: cheaper(1, 4)]:
        rows = {"k": k.clone(), "v": v.clone()}
        for name in target:
            rows[name][-1] = poison
        layer.store(**rows)
        step = Served(layer, spoiled).run()
        assert raw(step.out) != raw(clean.out)
        for seq, (_, key) in enumerate(places):
            sees = step.seen[seq][:, key].tolist()
            assert set(sees) == {False, True}
            changed = differing(step.token_bits(seq), clean.token_bits(seq))
            assert [row for row in changed if not sees[row]] == [], (poison, target, seq, key)


@pytest.mark.parametrize(("dtype", "out_dtype"), thinned(PRECISIONS, pick(1, 3)))
@pytest.mark.parametrize("context", [0, SEGMENT - 9, 2 * SEGMENT + 60])
def test_a_sum_of_minus_zero_has_one_sign(dtype, out_dtype, context):
    """A hidden key with a weight of 0, or an empty partial sum, would turn -0 into +0."""
    rng, tiny = random.Random(context), torch.finfo(dtype).tiny
    window = {"window": 600} if context > SEGMENT else {}
    layer = Layer(heads=(3, 1), dims=(8, 16), dtype=dtype, out_dtype=out_dtype, scale=-4, **window)
    # Zeros, and products that underflow to them. The rows from `half` on have other signs.
    least, half = tiny * torch.finfo(dtype).eps, ROWS // 2
    v = torch.tensor([-0.0, -least, -tiny, -1.0]).repeat(ROWS, 1, 4)
    v[..., 4:8] *= layer.normal(ROWS, 1, 4) > 1.5
    v[..., 8:12] *= layer.normal(ROWS, 1, 4).sign()
    v[half:, :, 12:] = 1
    v[half:, :, :2] = 1
    layer.store(layer.k, v)
    keys = layer.keys(context + 18) % half
    keys[-7:] += half
    request = layer.request(18, keys)
    request.q[:, 0] = 0  # Its scores are zeros too, and all of its weights are equal.
    prefill = Prefill(layer, request, rng)
    assert not prefill.step.out[:11, :, 0].any()
    decodes = [request.piece(p, p + 1) for p in range(context, context + 13, cheaper(1, 2))]
    prefill.expect("decoded", prefill.serve(layer, decodes), decodes)
    prefill.check()


@pytest.mark.cpu_only
@pytest.mark.parametrize(("spread", "mean"), [(1, 0), (0.1, 1), (2, 1)])
def test_a_long_float32_prefill_errs_at_most_twice_as_much_as_sdpa(spread, mean):
    """Values with a mean make sums that grow with the context, and so round more."""
    length, count, compared, dim = 131_072, 300, 32, 16
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(count, dim, generator=generator) * spread
    k, v = torch.randn(2, length, dim, generator=generator)
    v += mean
    mask = torch.ones(compared, length, dtype=torch.bool).tril(length - compared)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    exact, rough = (
        sdpa(*(x.to(dtype)[None, None] for x in (q[-compared:], k, v)), mask)[0, 0]
        for dtype in (torch.float64, torch.float32)
    )
    caches = (x.view(-1, 128, 1, dim) for x in (k, v))
    out = octavo.attention(q[:, None], *caches, [count], [length], [range(length // 128)])
    assert (out[-compared:, 0] - exact).norm() <= 2 * (rough - exact).norm()


def test_alibi_past_the_integers_that_a_float_holds():
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(64, 1, 64, generator=generator).bfloat16()
    k, v = torch.randn(2, 1, 64, 1, 64, generator=generator).bfloat16()
    options = {"q_starts": [2**24 + 100], "alibi_slopes": torch.tensor([2.0**-8])}
    alone, among = (octavo.attention(q[:n], k, v, [n], [64], [[0]], **options) for n in (1, 64))
    assert torch.equal(alone[0], among[0])
