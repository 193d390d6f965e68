"""Whole random cases of every operation: a spec, requests, and ways to arrange them in a step.

`arrange` puts some of the requests into a step, and `serve` takes it through Octavo. Every call
goes through `call(function, arguments, written)`, where `written` has an index into each array that
the function writes.
"""

import contextlib
import os
import random

import torch

import octavo
from support import DTYPES, WILD_PAGE, Memory, MlaStep, Step, pick, random_lists
from test_indexer import IndexerStep
from test_recurrent import Case, Conv, Delta, Kda, Mamba

#: Rows start on multiples of this many bytes.
ALIGNMENT = pick(1, 16)


def seeds(count):
    """So many, unless OCTAVO_TEST_SEEDS is `count` or `first:end`."""
    return range(*map(int, os.environ.get("OCTAVO_TEST_SEEDS", str(count)).split(":")))


@contextlib.contextmanager
def drawn(kind, seed):
    try:
        yield KINDS[kind](random.Random(f"{kind} {seed}"))
    except Exception as error:
        error.add_note(f"To repeat this case of {kind}: OCTAVO_TEST_SEEDS={seed}:{seed + 1}")
        raise


def directly(function, arguments, written):
    return function(**arguments)


class Strided(Memory):
    """Half of its arrays have gaps, and their axes but the last in any order."""

    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def array(self, *shape, dtype=torch.float32):
        if self.rng.random() < 0.5:
            return super().array(*shape, dtype=dtype)
        strides = [1] * len(shape)
        size = shape[-1] + self.rng.randrange(3) * max(ALIGNMENT // dtype.itemsize, 1)
        for axis in self.rng.sample(range(len(shape) - 1), len(shape) - 1):
            strides[axis] = size
            size *= shape[axis] + self.rng.randrange(2)
        return super().array(size, dtype=dtype).as_strided(shape, strides)


class Draw:
    def __init__(self, rng):
        self.rng, self.room = rng, Memory()
        self.one_call = rng.random() < 0.3

    def maybe(self, value, chance=0.4):
        return value if self.rng.random() < chance else None

    def size(self, most):
        """From 1 on, and as often below 10 as from 10 to 100."""
        return int((most + 1) ** self.rng.random())

    def among_padding(self, requests, padding):
        seqs = list(requests)
        for _ in range(self.rng.choice([0, 0, 1, 2])):
            seqs.insert(self.rng.randint(0, len(seqs)), padding())
        return seqs

    def integers(self, values):
        return torch.tensor(values, dtype=self.rng.choice([torch.int32, torch.int64]))

    def bind(self, spec, limits, batch, call):
        """With limits that are just enough, or more."""
        spare = self.rng.choice([0, 0, 70])
        limits = {name: n + spare * name.startswith("max") for name, n in limits.items()}
        plan = octavo.Plan(spec, **limits, max_threads=self.rng.choice([None, 1, 2, 5]))
        scratch = self.room.array(plan.scratch_bytes, dtype=torch.uint8)
        return call(lambda **arrays: plan.bind(scratch, octavo.Batch(**arrays)), batch, {})


class Paged(Draw):
    """A layer over a paged cache. A request is a dict of what the batch says about it."""

    appends = True

    def __init__(self, rng):
        super().__init__(rng)
        self.options = {"dtype": rng.choice(DTYPES)}
        self.rules = {rule for rule in ("ranges", "q_start", "kv_start") if rng.random() < 0.3}
        if self.one_call and self.function != "attention":
            self.rules = set()
        self.draw_spec()
        self.requests = [self.request() for _ in range(rng.choice([1, 1, 1, 2, 2, 3]))]

    def draw_shard(self):
        if not self.one_call and self.rng.random() < 0.4:
            world = self.rng.randint(2, 4)
            self.options["shard"] = self.rng.randrange(world), world, self.rng.choice([1, 2, 16])

    def request(self):
        rng = self.rng
        # Mostly small. A few have several tiles of rows, and a few several segments.
        shapes = {(6, 20): 50, (6, 150): 25, (40, 80): 22, (300, 20): 1, (6, 2600): 2}
        [(queries, keys)] = rng.choices(list(shapes), shapes.values())
        query_len, context = self.size(queries), rng.randrange(keys)
        kv_len = rng.randrange(query_len) if rng.random() < 0.1 else query_len + context
        start = kv_len - query_len
        if "q_start" in self.rules:
            start = rng.choice([0, max(start, 0), rng.randrange(kv_len + 9)])
        causal = rng.random() < 0.7
        ends = sorted(rng.sample(range(max(start - 20, 0), max(start, 0) + query_len + 9), 6))
        tree = [-1, *(rng.randrange(node) for node in range(1, query_len))]
        return {
            "lens": (query_len, kv_len),
            "causal": causal,
            "q_start": start,
            "kv_start": rng.choice([0, rng.randrange(kv_len + 3)]),
            "ranges": [self.maybe(ends[i : i + 2], 0.6) or [0, 0] for i in (0, 2, 4)],
            "tree": self.maybe(tree, 0.25 * (causal and start >= 0 and query_len <= 64)),
        }

    def arrange(self, requests, junk=WILD_PAGE):
        """The step, and where each request stands in it. Metadata that is padding holds `junk`."""
        rng, self.junk = self.rng, junk
        padding = dict.fromkeys(["causal", "q_start", "kv_start"], junk)
        padding |= {"lens": (0, junk), "ranges": [[junk, junk - 1]] * 3, "tree": None}
        seqs = self.among_padding(requests, lambda: padding)
        lens = [seq["lens"] for seq in seqs]
        rules = {rule.removesuffix("s") + "s": [seq[rule] for seq in seqs] for rule in self.rules}
        step = self.Step(
            lens,
            block_size=self.options.get("shard", [1])[-1] * self.size(70),
            causal=[seq["causal"] for seq in seqs],
            trees={i: seq["tree"] for i, seq in enumerate(seqs) if seq["tree"]},
            padding=rng.choice([1, 1, 2, 9]),
            page_seed=rng.randrange(100),
            memory=Strided(rng),
            **rules | self.options | self.lists(lens),
        )
        step.table[step.table == WILD_PAGE] = junk
        return step, [[seq is request for seq in seqs].index(True) for request in requests]

    def lists(self, lens):
        return {}

    def batch(self, step):
        """As arrays. A planned step may have a stale sequence past num_seqs."""
        batch = {name: x for name, x in step.batch_arguments().items() if x is not None}
        table = batch.pop("block_table")
        batch = {name: self.integers(values) for name, values in batch.items()}
        batch["block_table"] = table
        if self.one_call or self.rng.random() < 0.5:
            return batch
        stale = {n: torch.cat([x, torch.full_like(x[:1], self.junk)]) for n, x in batch.items()}
        return stale | {"num_seqs": len(step.seqs)}

    def serve(self, step, call=directly):
        octavo.set_num_threads(self.rng.choice([1, 2, 5]))
        batch, new, arguments = self.batch(step), step.append_arguments(), step.run_arguments()
        if self.one_call:
            append, run = getattr(octavo, self.writer), getattr(octavo, self.function)
            slots = [*step.slots, *[-1] * (len(step.k) - step.tokens)]
            slots = [slot if slot >= 0 else -self.size(2**31) for slot in slots]
            new = self.writer_arguments(step) | {"slots": self.integers(slots)}
            arguments |= batch | self.spec_arguments(step)
        else:
            binding = self.bind(step.spec, step.limits, batch, call)
            append, run = binding.append, binding.run
        if self.appends and (step.q_starts or all(n <= kv_len for n, kv_len in step.seqs if n)):
            step.erase_own_keys()
            caches = [name for name in new if name.endswith("cache")]
            call(append, new, dict.fromkeys(caches, step.own_places()))
        if self.one_call and arguments.pop("lse", None) is not None:
            step.lse[:] = call(run, arguments | {"return_lse": True}, {"out": ...})[1]
        else:
            call(run, arguments, {"out": ..., "lse": ...})


class Attention(Paged):
    Step, function, writer = Step, "attention", "append_kv"

    def draw_spec(self):
        rng, maybe = self.rng, self.maybe
        kv_heads, group = self.size(3), self.size(rng.choice([8, 8, 70]))
        heads = range(kv_heads * group)
        kv_format = rng.choice([*[None] * 4, "fp8_e4m3", pick("nvfp4", None), "int8", "k8v4"])
        unit = 8 if kv_format in (None, pick("fp8_e4m3", None)) else 16
        self.options |= {
            "heads": (len(heads), kv_heads),
            "dims": (unit * self.size(128 // unit), unit * self.size(128 // unit)),
            "out_dtype": maybe(torch.float32),
            "kv_format": kv_format,
            "kv_scales": kv_format and maybe((0.02, [rng.uniform(0.1, 2) for _ in heads[::group]])),
            "scale": maybe(rng.uniform(-0.1, 0.1)),
            "softcap": maybe(rng.choice([0.5, 30.0])),
            "sinks": maybe([rng.gauss(0, 2) for _ in heads]),
            "alibi_slopes": maybe([2 ** -rng.uniform(2, 8) for _ in heads]),
            "clamp_ranges": rng.random() < 0.5,
        }
        self.options |= rng.choice(
            [
                {},
                {"window": self.size(2000)},
                {"window": (maybe(self.size(99) - 1, 0.7), maybe(self.size(20) - 1, 0.7))},
                {"chunk": self.size(600), "chunk_lookback": rng.randrange(3)},
            ]
        )
        self.draw_shard()

    def writer_arguments(self, step):
        return step.append_arguments() | {"kv_format": step.kv_format}

    def spec_arguments(self, step):
        return step.variant | {"kv_format": step.kv_format}


class Mla(Paged):
    Step, function, writer = MlaStep, "mla_attention", "append_mla"

    def draw_spec(self):
        kv_format, unit = self.maybe("fp8_ds_mla", 0.3), pick(1, 8)
        v_dim = 512 if kv_format and ALIGNMENT > 1 else unit * self.size(200 // unit)
        rope = 2 * unit * (self.size(33 // unit) - 1) + v_dim % 2
        self.options |= {
            "heads": self.size(70),
            "dims": (v_dim + rope, v_dim),
            "out_dtype": self.maybe(torch.float32),
            "kv_format": kv_format,
        }
        self.draw_shard()

    def writer_arguments(self, step):
        format_ = {"v_dim": step.spec.v_dim, "kv_format": step.kv_format} if step.kv_format else {}
        return {"kv": step.kv, "kv_cache": step.kv_cache, **format_}

    def spec_arguments(self, step):
        return {"v_dim": step.spec.v_dim, "kv_format": step.kv_format}


class Sparse(Mla):
    # Its own keys need not be in its lists, and then the step has no page for them.
    appends = False

    def draw_spec(self):
        super().draw_spec()
        self.topk, self.gaps = self.size(self.rng.choice([100, 100, 2048])), self.rng.random() ** 3

    def lists(self, lens):
        return {"lists": random_lists(lens, self.topk, self.gaps)}


class Indexer(Mla):
    Step, function = IndexerStep, "indexer_topk"

    def draw_spec(self):
        sizes = {
            "heads": self.size(70),
            "dim": pick(2, 8) * self.size(pick(64, 32)),
            "topk": self.size(200),
        }
        self.options |= sizes | {"coarse": self.rng.random() < 0.5}

    def spec_arguments(self, step):
        return {"topk": step.topk}


class Recurrent(Draw):
    """A request is (query_len, slot, has_state, saves), and saves only into slots of its own."""

    SLOTS_EACH = 3

    def __init__(self, rng):
        super().__init__(rng)
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
        self.layer, self.out_dtype = self.draw_layer(dtype), self.maybe(torch.float32)
        self.saves = rng.random() < 0.5
        self.requests = [self.request(i) for i in rng.sample(range(4), rng.randint(1, 3))]

    def request(self, index):
        query_len = self.size(self.rng.choices([6, 70], [9, 1])[0])
        own = range(index * self.SLOTS_EACH, (index + 1) * self.SLOTS_EACH)
        saves = self.rng.sample([*own, *[-self.size(9)] * query_len], query_len)
        return query_len, self.rng.choice(own), self.rng.random() < 0.7, saves

    def arrange(self, requests, junk=WILD_PAGE):
        def padding():
            query_len = self.rng.randrange(3)
            return query_len, -self.size(2**31) if query_len else junk, junk, [junk] * query_len

        seqs = self.among_padding(requests, padding)
        batch = {"has_state": [seq[2] for seq in seqs]}
        if self.saves:
            batch["save_slots"] = [*(slot for seq in seqs for slot in seq[3]), junk]
        step = Case(
            self.layer,
            [seq[:2] for seq in seqs],
            slots=4 * self.SLOTS_EACH,
            padding=self.rng.choice([0, 1, 9]),
            out_dtype=self.out_dtype,
            memory=Strided(self.rng),
            **batch,
        )
        self.junk = junk
        return step, [seqs.index(request) for request in requests]

    def written(self, request):
        return [slot for slot in request[3] if slot >= 0] if self.saves else [request[1]]

    def serve(self, step, call=directly):
        octavo.set_num_threads(self.rng.choice([1, 2, 5]))
        batch = {name: self.integers([*x]) for name, x in step.batch.items()}
        slots = [slot for request in self.requests for slot in self.written(request)]
        if self.one_call:
            run, batch = getattr(octavo, self.layer.function), batch | self.layer.options
        else:
            stale = {n: torch.cat([x, x.new_tensor([self.junk])]) for n, x in batch.items()}
            stale["num_seqs"] = len(step.seqs)
            run, batch = self.bind(self.layer.spec, step.limits, stale, call).run, {}
        call(run, step.arrays() | batch, {"out": ..., "state": slots})


class GatedDelta(Recurrent):
    def draw_layer(self, dtype):
        heads, normalize = self.size(3), self.rng.random() < 0.5
        sizes = heads, heads * self.size(3), self.size(70), self.size(140)
        return self.rng.choice([Delta, Kda])(*sizes, dtype=dtype, normalize_qk=normalize)


class Mamba2(Recurrent):
    def draw_layer(self, dtype):
        groups = self.size(3)
        return Mamba(groups * self.size(3), groups, self.size(70), self.size(140), dtype=dtype)


class Conv1d(Recurrent):
    def draw_layer(self, dtype):
        return Conv(self.size(1200), self.size(16), dtype=dtype, activation=self.maybe("silu"))


PAGED = {"attention": Attention, "mla": Mla, "sparse": Sparse, "indexer": Indexer}
RECURRENT = {"delta": GatedDelta, "mamba": Mamba2, "conv": Conv1d}
KINDS = PAGED | RECURRENT
