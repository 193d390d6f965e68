"""One rank's share of the keys, in one process."""

import pytest
import torch

import octavo
from support import MlaStep, Step, pick, random_lists, raw, thinned

pytestmark = pytest.mark.any_device

# The first two leave some ranks without a key.
SEQS = [(1, 1), (3, 3), (5, 11), (0, 7), (40, 150), (2, 2300)]
LAYERS = {
    "causal": (Step, {}),
    "canvas": (Step, {"causal": False, "window": (20, 3)}),
    "window": (Step, {"window": 7, "softcap": 2.0}),
    "chunks": (Step, {"chunk": 24, "ranges": [[], [], [[4, 9]], [], [[100, 130]], []]}),
    "tree": (Step, {"trees": {2: [-1, 0, 0, 1, 2]}}),
    "alibi": (Step, {"alibi_slopes": [0.5, 0.1, 0.01, 0]}),
    "packed": (Step, {"kv_format": pick("nvfp4", "fp8_e4m3")}),
    "mla": (MlaStep, {"heads": 3, "dims": (48, 32)}),
    "sparse": (MlaStep, {"heads": 3, "dims": (48, 32), "lists": random_lists(SEQS, 1100)}),
}


@pytest.mark.parametrize(("world", "interleave"), thinned([(3, 2), (2, 1), (4, 16)]))
@pytest.mark.parametrize("layer", LAYERS)
def test_ranks_merge_to_the_whole(layer, world, interleave):
    kind, options = LAYERS[layer]
    ranks = [
        kind(SEQS, shard=(rank, world, interleave), **options).run().check()
        for rank in range(world)
    ]
    whole = kind(SEQS, **options)
    whole.out, whole.lse = octavo.merge_states([r.out for r in ranks], [r.lse for r in ranks])
    whole.check()


@pytest.mark.parametrize("rank", range(4))
def test_a_rank_appends_only_its_own_tokens(rank):
    step = Step(SEQS, shard=(rank, 4, 2))
    expected = raw(step.k_cache), raw(step.v_cache)
    step.erase_own_keys()
    step.bind().append(step.k, step.v, step.k_cache, step.v_cache)
    assert (raw(step.k_cache), raw(step.v_cache)) == expected


def test_a_row_counts_the_keys_up_to_its_own_position():
    # Rank 1 holds 2, 3, 6, 7 and 10. The last 5 queries stand at 6 to 10.
    step = Step([(5, 11)], shard=(1, 2, 2), ramp=True).run()
    torch.testing.assert_close(step.lse[:5, 0].exp(), torch.tensor([3.0, 4, 4, 4, 5]))
    assert step.bind().describe()["sequences"][0]["segments"] == [(0, 5)]
