"""The indexers of Qwen4, DeepSeek V4 and MiniMax-M3: compressed keys, a tail, and blocks."""

import math

import pytest
import torch

import octavo
from support import DTYPE, DTYPES, raw
from test_indexer import UNWRITTEN, IndexerStep

pytestmark = pytest.mark.any_device

MIXED = [(1, 700), (0, 9), (5, 130), (21, 21), (1, 5003), (3, 1)]
TREE = [-1, *(node // 2 for node in range(69))]


class VariantStep(IndexerStep):
    """All numbers are small integers, so scores are exact and each list has one right answer."""

    def __init__(self, seqs, *, topk, choice, weighted=False, heads=4, dim=16, **options):
        self.choice = choice
        self.ratio, self.block = choice.get("compress_ratio", 1), choice.get("index_block_size")
        # A group's key stands at its last position, so the cache is that of a shard.
        options |= {"shard": (self.ratio - 1, self.ratio, 1), "coarse": True}
        super().__init__(seqs, topk=topk, heads=heads, dim=dim, **options)
        shape = (heads, topk) if self.block else (topk + choice.get("tail", 0),)
        self.out = self.memory.array(len(self.q), *shape, dtype=torch.int32).fill_(UNWRITTEN)
        self.weighted = weighted
        if not weighted:
            self.weights.fill_(1)

    def make_spec(self, heads, dims, block_size, dtype):
        sizes = heads[0], dims[0], block_size, dtype
        return octavo.IndexerSpec(*sizes, topk=self.topk, **self.choice)

    def run_arguments(self):
        return super().run_arguments() | ({} if self.weighted else {"weights": None})

    def group_lists(self, seq):
        scores = self.scores(seq)[:, self.ratio - 1 :: self.ratio]
        for own, seen in zip(scores, self.rules(seq), strict=True):
            count = min(self.topk, int(own.isfinite().sum()))
            entries = sorted(own.sort(descending=True, stable=True).indices[:count].tolist())
            end = int(seen.nonzero().max()) + 1 if seen.any() else 0
            yield entries + [end // self.ratio] * bool(self.choice.get("tail") and end % self.ratio)

    def block_lists(self, seq):
        products = self.q[self.rows(seq)].double() @ self.data[seq][1][:, 0].T
        for heads, seen in zip(products, self.rules(seq), strict=True):
            keys = seen.nonzero().flatten().tolist()
            first = self.kv_start(seq) // self.block
            blocks = list(range(first, keys[-1] // self.block + 1)) if keys else []
            local = blocks[len(blocks) - min(self.choice.get("local_blocks", 0), len(blocks)) :]
            scores = heads.masked_fill(~seen, -math.inf)
            scores = torch.nn.functional.pad(scores, (0, -len(seen) % self.block), value=-math.inf)
            for own in scores.unflatten(1, (-1, self.block)).amax(2).tolist():
                others = sorted(blocks[: len(blocks) - len(local)], key=lambda b, own=own: -own[b])
                yield sorted(others[: self.topk - len(local)]) + local

    def check(self):
        width = self.out.shape[-1]
        for seq in (seq for seq, query_len in enumerate(self.query_lens) if query_len):
            lists = self.block_lists(seq) if self.block else self.group_lists(seq)
            expected = [entries + [-1] * (width - len(entries)) for entries in lists]
            assert self.out[self.rows(seq)].reshape(-1, width).tolist() == expected
        assert (self.out[self.tokens :] == -1).all()
        return self


QWEN4 = {"compress_ratio": 4, "tail": True}
MINIMAX = {"index_block_size": 128, "local_blocks": 1}
OUT = torch.zeros(1, 2, dtype=torch.int32)
CHOICES = [
    {},
    QWEN4,
    {"compress_ratio": 3},
    MINIMAX,
    {"index_block_size": 1},
    {"index_block_size": 24, "local_blocks": 3},
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("choice", CHOICES, ids=str)
def test_the_best_groups_or_blocks_are_chosen(choice, dtype):
    for heads, dim, block_size in ((4, 128, 16), (9, 24, 1), (1, 8, 5)):
        sizes = {"heads": heads, "dim": dim, "block_size": block_size, "dtype": dtype}
        VariantStep(MIXED, topk=5, choice=choice, **sizes).run().check()


@pytest.mark.parametrize("heads", [3, 64])
def test_weights_over_compressed_keys(heads):
    choice = {"compress_ratio": 4}
    VariantStep(MIXED, topk=30, choice=choice, weighted=True, heads=heads).run().check()


@pytest.mark.parametrize("choice", [QWEN4, {"index_block_size": 4, "local_blocks": 2}], ids=str)
def test_canvases_trees_and_left_padding(choice):
    options = {"causal": [False, True, True], "trees": {1: TREE}, "kv_starts": [0, 0, 37]}
    VariantStep([(9, 30), (70, 102), (4, 90)], topk=3, choice=choice, **options).run().check()


def test_local_blocks_beat_nan_and_nan_beats_the_rest():
    k_cache = torch.zeros(1, 12, 8, dtype=DTYPE)
    k_cache[0, :, 0] = torch.tensor([1, 9, math.nan, 1, 1, math.nan, 8, 8, -5, -5, -9, -9])
    arguments = torch.ones(1, 1, 8, dtype=DTYPE), None, k_cache, [1], [12], [[0]]
    for topk, expected in ((1, [5]), (2, [1, 5]), (4, [0, 1, 2, 5])):
        chosen = octavo.indexer_topk(*arguments, topk=topk, index_block_size=2, local_blocks=1)
        assert chosen.tolist() == [[expected]]


@pytest.mark.parametrize("choice", [QWEN4, MINIMAX], ids=str)
def test_append_the_one_call_form_and_decode_agree_with_a_prefill(choice):
    """On scores that float32 rounds, so that another order of sums would show."""
    step = VariantStep([(9, 4100), (1, 7)], topk=12, choice=choice, heads=6, dim=40)
    step.q.mul_(1 + torch.arange(40) / 3000)
    step.run()
    expected = raw(step.kv_cache)
    step.erase_own_keys()
    step.kv[[slot < 0 for slot in step.slots] + [True] * 3] = math.nan
    step.bind().append(step.kv, step.kv_cache)
    assert raw(step.kv_cache) == expected
    octavo.set_num_threads(5)
    for token in range(9):
        arguments = step.q[token : token + 1], None, step.kv_cache, [1], [4092 + token]
        out = octavo.indexer_topk(*arguments, step.table[:1], topk=12, **choice)
        assert raw(out) == raw(step.out[token])


def test_a_table_need_not_have_a_page_for_the_unfinished_group():
    arguments = torch.ones(1, 1, 8, dtype=DTYPE), None, torch.ones(1, 2, 8, dtype=DTYPE), [1]
    assert octavo.indexer_topk(*arguments, [11], [[0]], topk=3, **QWEN4).tolist() == [[0, 1, 2, -1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"compress_ratio": 0}, "compress_ratio is 0, but must be from 1 to 1024"),
        ({"tail": True}, "tail is set, but needs a compress_ratio above 1"),
        ({**QWEN4, "topk": 4096}, "topk is 4096, .* to 4095, as the tail is one more entry"),
        ({"local_blocks": 1}, "local_blocks is 1, .*as there is no index_block_size"),
        ({**MINIMAX, "local_blocks": 3}, "local_blocks is 3, but must be from 0 to 2, the topk"),
        ({**MINIMAX, "compress_ratio": 2}, "compress_ratio is 2, .*there is an index_block_size"),
        ({"index_block_size": 1025}, "index_block_size is 1025, but must be from 1 to 1024"),
        ({**MINIMAX, "weights": torch.ones(1, 2)}, "weights is given, but with an index_block"),
        ({"weights": torch.tensor(1.0)}, r"weights has shape \[\]"),
        ({**MINIMAX, "out": OUT}, r"out has shape \[1, 2\], but must be \[tokens, heads, topk=2"),
        ({**QWEN4, "out": OUT}, r"out has shape \[1, 2\], .*topk \+ 1=3"),
        ({"compress_ratio": 2, "kv_lens": [10]}, r"kv_lens\[0\] is 10, .* 1 pages of 4 keys"),
    ],
)
@pytest.mark.host_metadata
def test_bad_arguments_are_named(change, message):
    q, k_cache = torch.ones(1, 2, 8, dtype=DTYPE), torch.ones(1, 4, 8, dtype=DTYPE)
    batch = {"query_lens": [1], "kv_lens": [4], "block_table": [[0]], "topk": 2}
    with pytest.raises(ValueError, match=message):
        octavo.indexer_topk(**{"q": q, "weights": None, "k_cache": k_cache} | batch | change)
