"""The indexer: its scores, its top-k and its ties."""

import math

import pytest
import torch

import octavo
from support import DTYPE, DTYPES, MlaStep, pick, raw

pytestmark = pytest.mark.any_device

MIXED = [(1, 700), (0, 9), (4, 130), (50, 50), (1, 5000), (3, 1)]
UNWRITTEN = -7  # A new array's bytes are 0xff, which would pass for the -1 that ends a list.


class IndexerStep(MlaStep):
    """With `coarse`, all numbers are small integers: scores are exact, and many of them tie."""

    def __init__(self, seqs, *, topk, heads=32, dim=128, coarse=False, **options):
        self.topk, self.coarse = topk, coarse
        super().__init__(seqs, heads=heads, dims=(dim, dim), **options)
        self.out = self.memory.array(len(self.q), topk, dtype=torch.int32).fill_(UNWRITTEN)
        self.weights = self.memory.array(len(self.q), heads)
        for seq, (query_len, kv_len) in enumerate(seqs):
            random = torch.Generator().manual_seed(kv_len)
            self.weights[self.rows(seq)] = torch.randn(query_len, heads, generator=random)
        if coarse:
            self.q.round_()
            self.weights.round_()

    def make_spec(self, heads, dims, block_size, dtype):
        return octavo.IndexerSpec(heads[0], dims[0], block_size, dtype, topk=self.topk)

    def key(self, k, v):
        return k.round() if self.coarse else k

    def caches(self):
        return {"k_cache": self.kv_cache}

    def append_arguments(self):
        return {"k": self.kv, **self.caches()}

    def run_arguments(self):
        return {"q": self.q, "weights": self.weights, **self.caches(), "out": self.out}

    def scores(self, seq):
        products = self.q[self.rows(seq)].double() @ self.data[seq][1][:, 0].T
        scores = (products.relu() * self.weights[self.rows(seq), :, None]).sum(1)
        return scores.masked_fill(~self.visible(seq), -math.inf)

    def check(self):
        for seq in (seq for seq, query_len in enumerate(self.query_lens) if query_len):
            for scores, chosen in zip(self.scores(seq), self.out[self.rows(seq)], strict=True):
                count = min(self.topk, int(scores.isfinite().sum()))
                best = scores.sort(descending=True, stable=True).indices[:count]
                assert (chosen[count:] == -1).all()
                assert (chosen[:count].diff() > 0).all()
                if self.coarse:
                    assert chosen[:count].tolist() == sorted(best.tolist())
                elif count:
                    # Keys may change places only where float32 cannot tell their scores apart.
                    assert scores[chosen[:count]].min() >= scores[best].min() - 1e-4
        assert (self.out[self.tokens :] == -1).all()
        return self


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "dim"), [*pick([(1, 2), (3, 20)], [(1, 8), (3, 136)]), (32, 128), (64, 128), (50, 72)]
)
def test_the_best_keys_are_chosen(heads, dim, dtype):
    IndexerStep(MIXED, topk=40, heads=heads, dim=dim, dtype=dtype).run().check()


@pytest.mark.parametrize("topk", [1, 7, 130, 4096])
def test_a_tie_goes_to_the_lower_position(topk):
    IndexerStep(MIXED, topk=topk, heads=2, dim=pick(4, 8), coarse=True, block_size=5).run().check()


def channels(*rows):
    """Rows of up to 8 channels, filled up with zeros, as one page of keys or one token's heads."""
    return torch.tensor([[[*row, *[0] * (8 - len(row))] for row in rows]], dtype=DTYPE)


def test_both_zeros_are_equal_and_nan_is_highest():
    k_cache = channels([-1], [1], [-1], [math.nan], [-1], [-math.nan])
    for weight, expected in ((1.0, [0, 1, 3, 5]), (-1.0, [0, 2, 3, 5])):
        arrays = channels([1]), torch.tensor([[weight]]), k_cache
        assert octavo.indexer_topk(*arrays, [1], [6], [[0]], topk=4).tolist() == [expected]


def test_scores_one_last_place_apart_are_told_apart():
    places = torch.randperm(3000, generator=torch.Generator().manual_seed(0))
    k_cache = channels(*([1, place // 64, place % 64] for place in places.tolist()))
    # Each head reads one channel, and the weights make the score 1 + place * 2**-23.
    q, weights = channels([1], [0, 1], [0, 0, 1]), torch.tensor([[1, 2**-17, 2**-23]])
    chosen = octavo.indexer_topk(q, weights, k_cache, [1], [3000], [[0]], topk=9)
    assert places[chosen[0]].min() == 3000 - 9


@pytest.mark.parametrize("topk", [4, 100])
def test_canvases_and_trees(topk):
    tree = [-1, *(node // 2 for node in range(69))]
    options = {"causal": [False, True], "trees": {1: tree}, "coarse": True}
    IndexerStep([(9, 30), (70, 72)], topk=topk, heads=4, dim=8, **options).run().check()


def test_a_prefill_of_several_waves():
    queries, keys = pick((130, 20000), (21, 9000))
    step = IndexerStep([(queries, keys), (1, 90), (2, 9)], topk=16, heads=2, dim=8)
    plan = step.plan(max_threads=3)
    assert plan.scratch_bytes < queries * keys * 4
    step.run(step.bind(plan)).check()


def test_the_choice_does_not_depend_on_the_batch():
    alone = IndexerStep([(2, 9000)], topk=2048, dim=16).run().check()
    octavo.set_num_threads(5)
    crowded = IndexerStep([(30, 100), (2, 9000)], topk=2048, dim=16, page_seed=3, padding=9).run()
    assert raw(crowded.out[30:32]) == raw(alone.out[:2])


def test_append_and_the_one_call_form():
    step = IndexerStep(MIXED[:4], topk=9, heads=4, dim=16, dtype=torch.bfloat16, coarse=True).run()
    step.erase_own_keys()
    step.bind().append(step.kv, step.kv_cache)
    arrays = step.q, step.weights.bfloat16(), step.kv_cache
    out = octavo.indexer_topk(*arrays, step.query_lens, step.kv_lens, step.table, topk=9)
    assert raw(out) == raw(step.out)


def test_a_context_within_topk_gives_dense_attention():
    seqs = [(5, 60), (1, 33)]
    lists = IndexerStep(seqs, topk=64, heads=2, dim=8).run().out[:6].split([5, 1])
    dense = MlaStep(seqs, heads=4).run()
    sparse = MlaStep(seqs, heads=4, lists=list(lists)).run()
    torch.testing.assert_close(sparse.out, dense.out, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"topk": 0}, ValueError, "topk is 0, but must be from 1 to 4096"),
        ({"weights": torch.ones(1, 3)}, ValueError, r"weights has shape \[1, 3\], .*heads=2"),
        ({"weights": torch.ones(1, 2).bfloat16()}, TypeError, "weights is bfloat16"),
        (
            {"k_cache": torch.ones(1, 4, 6, dtype=DTYPE)},
            ValueError,
            r"k_cache has shape \[1, 4, 6\]",
        ),
        ({"block_table": [[1]]}, ValueError, r"indexer_topk: block_table\[0\]\[0\] is 1"),
        ({"out": torch.zeros(1, 3, dtype=torch.int32)}, ValueError, "out has shape .*topk=2"),
    ],
)
@pytest.mark.host_metadata
def test_bad_arguments_are_named(change, error, message):
    arrays = {
        "q": channels([], []),
        "weights": torch.ones(1, 2),
        "k_cache": channels([], [], [], []),
    }
    batch = {"query_lens": [1], "kv_lens": [4], "block_table": [[0]], "topk": 2}
    with pytest.raises(error, match=message):
        octavo.indexer_topk(**arrays | batch | change)


@pytest.mark.parametrize("heads", [3, 16])
def test_padded_heads_do_not_reach_the_score(heads):
    k_cache = channels([1, 1], [1, 1], [-math.inf, 1], [1, 1])
    arrays = channels(*[[1, 1]] * heads), torch.ones(1, heads), k_cache
    assert octavo.indexer_topk(*arrays, [1], [4], [[0]], topk=3).tolist() == [[0, 1, 3]]
