"""Sparse GQA: lists of positions or of blocks, for all heads or for each KV head."""

import math

import pytest
import torch

import octavo
from support import DTYPES, WILD_PAGE, Step, cheaper, cpu_only, pick, random_lists, raw, thinned

pytestmark = pytest.mark.any_device

MIXED = [(1, 70), (0, 9), (4, 130), (7, 7), (1, 1100), (2, 0)]
SMALL = {"dims": (16, 16)}
TREE = [-1, 0, 0, 1, 2, 2]


class SparseStep(Step):
    """`lists` has each sequence's [queries, topk] or [queries, kv_heads, topk] indices."""

    def __init__(self, seqs, *, lists, block=None, **options):
        self.lists, self.block = [torch.as_tensor(own) for own in lists], block
        super().__init__(seqs, topk=self.lists[0].shape[-1], index_block_size=block, **options)
        self.indices = self.memory.array(len(self.q), *self.lists[0].shape[1:], dtype=torch.int32)
        self.indices.fill_(WILD_PAGE)[: self.tokens] = torch.cat(self.lists)
        self.options["indices"] = self.indices

    def head_counts(self, seq):
        """[1 or kv_heads, queries, keys]"""
        lists = self.lists[seq]
        lists = (lists if lists.ndim == 3 else lists[:, None]).transpose(0, 1)
        kv_len = self.kv_lens[seq]
        entries = lists.long().clamp(min=-1) + 1
        counts = torch.zeros(*lists.shape[:2], kv_len + 2, dtype=torch.int64)
        counts.scatter_add_(2, entries, torch.ones_like(entries))
        counts = counts[..., 1 + torch.arange(kv_len) // (self.block or 1)] * self.owned(kv_len)
        return counts * self.rules(seq) if self.block else counts

    def counts(self, seq):
        return self.head_counts(seq).sum(0)

    def logits(self, seq, counts, dtype):
        own = self.head_counts(seq)
        logits = super().logits(seq, torch.ones_like(counts), dtype)
        own = own.repeat_interleave(len(logits) // len(own), 0)
        keys = logits[..., : self.kv_lens[seq]]
        keys.add_(own.clamp(min=1).to(keys.dtype).log()).masked_fill_(own == 0, -math.inf)
        return logits


def lists_of(seqs, topk, block=None, kv_heads=None):
    """Random lists with repeats and gaps. Blocks may lie after their query."""
    sizes = [(query_len * (kv_heads or 1), -(-n // (block or 1))) for query_len, n in seqs]
    lists = random_lists(sizes, topk)
    return [own.unflatten(0, (-1, kv_heads)) for own in lists] if kv_heads else lists


def random_step(seqs, topk, block=None, per_head=False, heads=(4, 2), **options):
    lists = lists_of(seqs, topk, block, heads[1] if per_head else None)
    return SparseStep(seqs, lists=lists, block=block, heads=heads, **options)


def one_call(step, **changes):
    arguments = step.run_arguments() | step.batch_arguments() | {"index_block_size": step.block}
    del arguments["lse"]
    return octavo.attention(**arguments | changes)


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize(("topk", "block"), [(90, None), (70, 1), (30, 4), (9, 24), (5, 128)])
def test_lists_of_positions_or_blocks(topk, block, per_head):
    step = random_step(MIXED, topk, block, per_head).run().check()
    assert raw(one_call(step, out=None)) == raw(step.out)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "dims", "layout"),
    thinned(
        [
            ((16, 2), (256, 256), {}),
            ((3, 3), (72, 24), {"head_major": True, "block_size": 5}),
            ((80, 2), (32, 32), {"block_size": 1}),
        ]
    ),
)
def test_heads_and_layouts(heads, dims, layout, dtype):
    for per_head in (False, True):
        options = {"heads": heads, "dims": dims, "dtype": dtype, **layout}
        random_step([(1, 300), (2, 40)], 80, None, per_head, **options).run().check()


@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 2.0, "sinks": torch.tensor([0.5, -math.inf, 3, -1])},
        {"kv_scales": (torch.tensor([0.5, 0.25]), torch.tensor([2.0, 0.125]))},
        cpu_only({"kv_format": "nvfp4"}),
        {"kv_format": "k8v4"},
        {"shard": (1, 3, 4)},
        {"causal": [False, True], "trees": {1: TREE}},
        {"kv_starts": [13, 61], "q_starts": [40, 70]},
        {"ranges": [[(80, 97)], [(0, 0)]]},
    ],
)
def test_options_and_the_rules_inside_a_block(options):
    for block in (None, 8):
        random_step([(9, 100), (6, 69)], 40, block, True, **SMALL, **options).run().check()


def test_qwen4s_list_has_the_same_bits_by_blocks_and_by_positions():
    """512 groups of 4, and the 3 positions of the unfinished group."""
    groups = torch.randperm(700, generator=torch.Generator().manual_seed(0))[:512].sort().values
    groups = torch.cat([groups, torch.tensor([700])])[None]
    positions = (4 * groups[..., None] + torch.arange(4)).flatten(1)[:, :2051]
    by_blocks = SparseStep([(1, 2803)], lists=[groups], block=4, **SMALL).run().check()
    assert SparseStep([(1, 2803)], lists=[positions], **SMALL).run().bits(0) == by_blocks.bits(0)


@pytest.mark.cpu_only
def test_all_blocks_in_order_give_the_bits_of_dense_attention():
    seqs = [(3, 1300), (40, 40)]
    lists = [torch.arange(11).expand(3, -1), torch.tensor([0] + [-1] * 10).expand(40, -1)]
    assert raw(SparseStep(seqs, lists=lists, block=128).run().out) == raw(Step(seqs).run().out)


@pytest.mark.parametrize(("topk", "block"), [(1200, None), (40, 32)])
def test_a_tokens_bits_depend_only_on_its_list(topk, block):
    seqs = [(3, 1500)]
    step = random_step(seqs, topk, block, **SMALL).run()
    [lists] = step.lists
    gapped = torch.stack([lists, torch.full_like(lists, -7)], -1).flatten(1)
    other = torch.zeros(5, 2, 2 * topk, dtype=torch.int64)
    for threads in cheaper([1, 7], [7]):
        crowded = SparseStep(
            [(5, 9), (0, 4), *seqs],
            lists=[other, other[:0], gapped[:, None].expand(-1, 2, -1)],
            block=block,
            block_size=7,
            head_major=True,
            padding=9,
            **SMALL,
        )
        octavo.set_num_threads(threads)
        assert crowded.run(crowded.bind(crowded.plan(max_threads=threads))).bits(2) == step.bits(0)
    for token in range(3):  # Each as a decode step. Blocks that start after it are left out.
        kv_len = 1498 + token
        own = lists[token][None]
        arrays = step.q[token : token + 1], step.k_cache, step.v_cache
        batch = [1], [kv_len if block else 1500], step.table
        out = octavo.attention(*arrays, *batch, indices=own, index_block_size=block)
        assert raw(out) == raw(step.out[token])


def test_nan_reaches_only_the_heads_and_tokens_that_list_it():
    lists = [[[[0, 1], [0, 1]], [[0, -1], [0, 1]]]]
    step = SparseStep([(2, 8)], lists=lists, block=4, **SMALL)
    step.v_cache[step.table[0, 0], 7] = math.nan  # The first token stands before it.
    spoiled = step.run().out[:2].isnan().any(-1)
    assert spoiled.tolist() == [[False] * 4, [False, False, True, True]]


def test_lists_may_be_python_lists_int64_strided_or_narrow():
    step = random_step([(2, 50)], 6, None, True, **SMALL).run()
    lists = step.indices[:2]
    for indices in (lists.tolist(), lists.long(), lists.mT.contiguous().mT):
        assert raw(one_call(step, indices=indices, out=None)[:2]) == raw(step.out[:2])
    step.options["indices"] = step.indices[..., :0]
    assert not step.run().out.any()


def small_step(block=None):
    lists = [[[[3, 20], [0, 0]]], [[[0, 1], [1, 1]], [[49, -1], [-1, -1]]]]
    lists = [torch.tensor(own) // (block or 1) for own in lists]
    return SparseStep([(1, 40), (2, 50)], lists=lists, block=block, **SMALL)


@pytest.mark.parametrize(
    ("block", "where", "index", "value", "on_cpu", "on_cuda"),
    [
        (
            None,
            "indices",
            (0, 1, 1),
            40,
            r"\[0\]\[1\]\[1\] is 40, .*kv_lens\[0\], 40",
            r"\[1\]\[1\] is 40",
        ),
        (
            8,
            "indices",
            (2, 1, 0),
            7,
            r"\[2\]\[1\]\[0\] is 7, .*below 7, as kv_lens\[1\] is 50",
            "below 7",
        ),
        (8, "indices", (2, 0, 1), 2**31 - 1, "is 2147483647", "is 2147483647"),
        (
            8,
            "indices",
            (1, 1, 0),
            2,
            r"block_table\[1\]\[1\] is 2147480000",
            r"\[1\]\[1\]\[0\] is 2",
        ),
        (None, "table", (0, 1), -1, r"block_table\[0\]\[1\] is -1", r"\[0\]\[0\]\[1\] is 20"),
    ],
)
def test_a_list_that_leads_nowhere_is_refused(block, where, index, value, on_cpu, on_cuda):
    step = small_step(block)
    getattr(step, where)[index] = value
    binding = step.bind()
    before = step.memory.snapshot()
    with pytest.raises(ValueError, match=pick(on_cpu, on_cuda)):
        step.run(binding)
    # A GPU goes on without that list, and writes only the outputs and the scratch.
    kept = pick(slice(None), slice(5))
    assert step.memory.snapshot()[kept] == before[kept]
    step.memory.check_guards()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": [[[0]] * 3] * 3}, r"indices has shape \[3, 3, 1\], .*kv_heads=2"),
        ({"indices": torch.zeros(6, dtype=torch.int32)}, r"indices has shape \[6\]"),
        ({"indices": [[0] * 4097] * 3}, "the last size of indices is 4097, .* to 4096"),
        ({"indices": None, "index_block_size": 4}, "index_block_size is 4, but needs a topk"),
        ({"index_block_size": 0}, "index_block_size is 0, but must be from 1 to 1024"),
        ({"window": 8}, "there is a window, but with a topk"),
        ({"chunk": 8}, "there is a chunk, but with a topk"),
        ({"alibi_slopes": torch.ones(4)}, "alibi_slopes is given, but sparse attention"),
    ],
)
def test_bad_arguments_are_named(change, message):
    step = small_step()
    before = step.memory.snapshot()
    with pytest.raises(ValueError, match=message):
        one_call(step, **change)
    assert step.memory.snapshot() == before


def test_indices_must_agree_with_the_spec():
    sparse, dense = small_step(), Step([(1, 9)], **SMALL)
    cases = (sparse, None), (sparse, [[0] * 3] * 3), (dense, [[0]])
    messages = "is missing, .*topk of 2", "is 3, .* to 2, the spec's topk", "spec has no topk"
    for (step, indices), message in zip(cases, messages, strict=True):
        step.options["indices"] = indices
        with pytest.raises(ValueError, match=message):
            step.run()


@pytest.mark.cpu_only
def test_indices_must_not_overlap_an_output():
    step = small_step()
    for name in ("out", "lse"):
        output = getattr(step, name).flatten(1).view(torch.int32)
        step.options["indices"] = output[:, :2]
        with pytest.raises(ValueError, match=f"{name} .*overlap.* indices"):
            step.run()
