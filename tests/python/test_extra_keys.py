"""DeepSeek V4's attention: a window or a list, the keys of an extra cache, and sinks."""

import math

import pytest
import torch

import octavo
from support import DTYPES, MlaStep, cheaper, pick, random_lists, raw, thinned

pytestmark = pytest.mark.any_device

MIXED = [(1, 70), (0, 9), (4, 130), (11, 11), (1, 1300)]
SMALL = (32, 32)


class WindowStep(MlaStep):
    def __init__(self, seqs, *, window=None, heads=4, dims=SMALL, more=None, **options):
        self.more = {"window": window, **(more or {})}
        rules = {"window": (window - 1, 0)} if window else {}
        super().__init__(seqs, heads=heads, dims=dims, **rules, **options)

    def make_spec(self, heads, dims, block_size, dtype):
        options = {"head_dim": dims[0], "v_dim": dims[1], "kv_format": self.kv_format}
        topk = self.lists and self.lists[0].shape[1]
        return octavo.MlaSpec(heads[0], block_size, dtype, topk=topk, **options, **self.more)

    def run_arguments(self):
        return super().run_arguments() | {"sinks": self.options["sinks"]}


class Compressed(MlaStep):
    """The extra cache. A group's key stands at its last position, so it is a shard's cache."""

    def key(self, k, v):
        return super().key(k, v.mul_(-0.75))  # Other data than the own cache has.


class ExtraStep(WindowStep):
    """`extra_lists` has each sequence's [queries, extra_topk] indices."""

    def __init__(self, seqs, *, ratio=None, extra_lists=None, extra_block_size=8, **options):
        self.extra, size = None, ratio or 1
        more = {"compress_ratio": ratio, "extra_topk": extra_lists and len(extra_lists[0][0])}
        super().__init__(seqs, more=more, **options)
        shared = ("dtype", "kv_format", "trees", "kv_starts", "padding")
        self.extra = Compressed(
            seqs,
            heads=self.spec.heads,
            dims=options.get("dims", SMALL),
            lists=extra_lists and [(torch.as_tensor(x) + 1) * size - 1 for x in extra_lists],
            shard=(size - 1, size, 1),
            block_size=extra_block_size,
            page_seed=5,
            memory=self.memory,
            **{name: options[name] for name in shared if name in options},
        )
        self.extra_indices = extra_lists and self.extra.indices.div_(size, rounding_mode="floor")
        for seq, (extra, own) in enumerate(zip(self.extra.data, self.data, strict=True)):
            self.data[seq] = own[0], *map(torch.cat, zip(own[1:], extra[1:], strict=True))

    def counts(self, seq):
        own = super().counts(seq)
        return own if self.extra is None else torch.cat([own, self.extra.counts(seq)], 1)

    def weighted(self, seq, logits, dtype):
        weights = logits.softmax(-1).nan_to_num_(0)[..., : 2 * self.kv_lens[seq]].to(dtype)
        return (weights.to(logits.dtype) @ self.operand(seq, 2, dtype)).to(dtype)

    def run_arguments(self):
        return super().run_arguments() | {
            "extra_kv_cache": self.extra.kv_cache,
            "extra_block_table": self.extra.table,
            "extra_indices": self.extra_indices,
        }


def group_lists(seqs, topk, ratio):
    return random_lists([(query_len, kv_len // ratio) for query_len, kv_len in seqs], topk)


def one_call(step, **changes):
    arguments = step.run_arguments() | step.more | {"v_dim": step.spec.v_dim}
    arguments |= {"query_lens": step.query_lens, "kv_lens": step.kv_lens, "block_table": step.table}
    arguments = {name: x for name, x in arguments.items() if name not in ("lse", "extra_topk")}
    return octavo.mla_attention(**arguments | changes)


SINKS = torch.tensor([0.5, -math.inf, 3, -1])
KINDS = {
    "window": lambda seqs, **options: WindowStep(seqs, window=20, **options),
    "all groups": lambda seqs, **options: ExtraStep(seqs, window=20, ratio=2, **options),
    "listed groups": lambda seqs, **options: ExtraStep(
        seqs, window=20, ratio=4, extra_lists=group_lists(seqs, 70, 4), **options
    ),
    "two lists": lambda seqs, **options: ExtraStep(
        seqs, lists=random_lists(seqs, 33), extra_lists=random_lists(seqs, 70), **options
    ),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_one_softmax_over_both_caches_and_the_sinks(kind, dtype):
    step = KINDS[kind](MIXED, dtype=dtype, sinks=SINKS).run().check()
    assert raw(one_call(step, out=None)) == raw(step.out)


@pytest.mark.parametrize(
    "options",
    thinned(
        [
            {"heads": 64, "dims": (512, 512), "dtype": torch.bfloat16},
            {"dims": (576, 512), "kv_format": "fp8_ds_mla", "dtype": torch.bfloat16},
            {"trees": {1: [-1, 0, 0, 1, 2, 2]}, "kv_starts": [91, 0]},
            {"causal": False, "block_size": 3},
        ],
        every=2,
    ),
)
@pytest.mark.parametrize("kind", KINDS)
def test_formats_and_mask_rules(kind, options):
    KINDS[kind]([(2, 100), (6, 69)], **options).run().check()


@pytest.mark.parametrize("extra_block_size", [1, 64])
def test_a_ratio_above_the_page_and_sequences_without_a_finished_group(extra_block_size):
    seqs = [(3, 129), (2, 5), (1, 1000)]
    ExtraStep(seqs, window=128, ratio=128, extra_block_size=extra_block_size).run().check()


@pytest.mark.parametrize("kind", ["all groups", "listed groups"])
def test_a_tokens_bits_depend_only_on_its_context(kind):
    step = KINDS[kind]([(5, 1300)], sinks=SINKS).run()
    for threads in cheaper([1, 7], [7]):
        layout = {"block_size": 7, "extra_block_size": 3, "padding": 9}
        crowded = KINDS[kind]([(3, 9), (0, 4), (5, 1300)], sinks=SINKS, **layout)
        octavo.set_num_threads(threads)
        plan = crowded.plan(max_threads=threads, max_kv_len=5000)
        assert crowded.run(crowded.bind(plan)).bits(2) == step.bits(0)
    for token in range(5):  # Each as a decode step, and with half of the heads.
        row, kv_len = slice(token, token + 1), 1296 + token
        changes = {"q": step.q[row, 2:], "sinks": SINKS[2:], "out": None}
        if step.extra_indices is not None:
            assert step.extra_indices[row].max() < kv_len // 4
            changes["extra_indices"] = step.extra_indices[row]
        out = one_call(step, query_lens=[1], kv_lens=[kv_len], **changes)
        assert raw(out) == raw(step.out[token, 2:])


def test_a_group_reaches_only_the_tokens_from_its_last_position_on():
    step = ExtraStep([(6, 10)], window=2, ratio=4)
    step.extra.kv_cache[step.extra.table[0, 0], 1] = math.nan
    assert step.run().out[:6].isnan().any(2).all(1).tolist() == [False] * 3 + [True] * 3
    assert step.out[:3].isfinite().all()


def small_step(listed=True):
    lists = [[[3, 9]], [[0, 1], [11, -1]]] if listed else None
    return ExtraStep([(1, 40), (2, 50)], window=4, ratio=4, extra_lists=lists, extra_block_size=2)


@pytest.mark.parametrize(
    ("listed", "where", "index", "value", "on_cpu", "on_cuda"),
    [
        (True, "extra_indices", (0, 1), 10, *[r"extra_indices\[0\]\[1\] is 10, .*below 10"] * 2),
        (
            True,
            "extra_table",
            (1, 5),
            -1,
            r"extra_block_table\[1\]\[5\] is -1",
            r"\[2\]\[0\] is 11",
        ),
        (
            False,
            "extra_table",
            (0, 4),
            14,
            r"\[0\]\[4\] is 14, .*num_blocks, 14",
            "extra_block_table has no",
        ),
        (True, "table", (0, 2), -1, r" block_table\[0\]\[2\] is -1", "but block_table has no page"),
    ],
)
def test_a_list_that_leads_nowhere_is_refused(listed, where, index, value, on_cpu, on_cuda):
    step = small_step(listed)
    (step.extra.table if where == "extra_table" else getattr(step, where))[index] = value
    binding = step.bind()
    before = step.memory.snapshot()
    with pytest.raises(ValueError, match=pick(on_cpu, on_cuda)):
        step.run(binding)
    # A GPU goes on without that list, and writes only the outputs and the scratch.
    kept = pick(slice(None), slice(5))
    assert step.memory.snapshot()[kept] == before[kept]
    step.memory.check_guards()


def test_an_extra_table_must_hold_every_finished_group():
    step = small_step(listed=False)
    message = pick("makes 12 compressed keys, but .* only 5 pages of 2", "extra_block_table has no")
    arguments = step.run_arguments() | {"extra_block_table": step.extra.table[:, :5]}
    with pytest.raises(ValueError, match=message):
        step.bind().run(**arguments)


NO_EXTRAS = {"extra_kv_cache": None, "extra_block_table": None, "extra_indices": None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": None}, "extra keys, but they need a window, or a topk"),
        ({"window": 0}, "window is 0, but must be from 1 to 4096"),
        ({"indices": [[0]] * 3}, "window is 4, but with a topk"),
        ({"compress_ratio": 1}, "compress_ratio is 1, but must be from 2 to 1024"),
        ({"compress_ratio": None, "extra_indices": None}, "extra_kv_cache is given, but needs"),
        ({"extra_block_table": None}, "extra_block_table is missing"),
        (NO_EXTRAS, "extra_kv_cache is missing"),
        ({"extra_block_table": [[0]]}, r"extra_block_table has shape \[1, 1\], .*seqs>=2"),
        ({"extra_indices": [[0] * 4097] * 3}, "the last size of extra_indices is 4097"),
        ({"extra_kv_cache": lambda x: x[..., :16]}, "extra_kv_cache has shape .*head_dim=32"),
        ({"extra_kv_cache": lambda x: x[:, :0]}, "the block_size of extra_kv_cache is 0"),
        ({"sinks": torch.ones(3)}, r"sinks has shape \[3\], .*heads=4"),
    ],
)
def test_bad_arguments_are_named(change, message):
    step = small_step()
    change = {name: x(step.extra.kv_cache) if callable(x) else x for name, x in change.items()}
    before = step.memory.snapshot()
    with pytest.raises(ValueError, match=message):
        one_call(step, **change)
    assert step.memory.snapshot() == before


def test_extra_keys_take_no_shard():
    with pytest.raises(ValueError, match="the world of shard is 2, but must be 1 with extra keys"):
        octavo.MlaSpec(4, 16, window=8, compress_ratio=4, shard=(0, 2, 1))
