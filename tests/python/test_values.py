"""Specs, layouts and buckets are values: they compare, hash, copy and pickle."""

import copy
import itertools
import pickle
import re

import pytest

import octavo

# For each class: the arguments of one object, and for every keyword a change that makes another.
SIZES = {"block_size": 16}
BOTH = {"block_size": 32, "dtype": "float16"}
CLASSES = {
    octavo.AttentionSpec: (
        {"q_heads": 4, "kv_heads": 2, "head_dim": 64, **SIZES},
        {"q_heads": 8, "kv_heads": 4, "head_dim": 32, **BOTH, "v_head_dim": 16}
        | {"kv_format": "nvfp4", "window": (3, None), "chunk": 8, "clamp_ranges": True}
        | {"chunk_lookback": {"chunk": 8, "chunk_lookback": 1}, "softcap": 0.1, "shard": (1, 2, 4)}
        | {"topk": 9, "index_block_size": {"topk": 9, "index_block_size": 4}},
    ),
    octavo.MlaSpec: (
        {"heads": 4, **SIZES},
        {"heads": 8, **BOTH, "head_dim": 640, "v_dim": 256, "kv_format": "fp8_ds_mla"}
        | {"topk": 9, "shard": (1, 2, 4), "window": 8}
        | {name: {"window": 8, name: 4} for name in ("compress_ratio", "extra_topk")},
    ),
    octavo.IndexerSpec: (
        {"heads": 4, "head_dim": 64, **SIZES, "topk": 3},
        {"heads": 8, "head_dim": 32, **BOTH, "topk": 4, "compress_ratio": 4, "index_block_size": 4}
        | {"tail": {"compress_ratio": 4, "tail": True}}
        | {"local_blocks": {"index_block_size": 4, "local_blocks": 1}},
    ),
    octavo.GatedDeltaSpec: (
        {"k_heads": 2, "v_heads": 4, "k_dim": 8, "v_dim": 8},
        {"k_heads": 1, "v_heads": 2, "k_dim": 9, "v_dim": 9, "dtype": "float16"}
        | {"normalize_qk": True},
    ),
    octavo.Mamba2Spec: (
        {"heads": 4, "groups": 2, "head_dim": 8, "state_dim": 8},
        {"heads": 2, "groups": 1, "head_dim": 9, "state_dim": 9, "dtype": "float16"},
    ),
    octavo.Conv1dSpec: (
        {"channels": 4, "width": 2},
        {"channels": 5, "width": 3, "dtype": "float16", "activation": "silu"},
    ),
    octavo.CacheLayout: (
        {"kv_blocks": 4, "kv_block_size": 16},
        {"kv_blocks": 5, "kv_block_size": 32, "kernel_block_size": 8, "shared": True},
    ),
    octavo.Buckets: ({"sizes": [1, 8]}, {"sizes": [1, 9]}),
    octavo.BucketGrid: ({"shapes": [(1, 2), (3, 4)]}, {"shapes": [(1, 2), (3, 5)]}),
}


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_equal_arguments_make_equal_values_and_every_argument_counts(kind):
    arguments, changes = CLASSES[kind]
    assert set(changes) == set(re.findall(r"[( ](\w+): ", kind.__init__.__doc__.splitlines()[0]))
    changes = [x if isinstance(x, dict) else {name: x} for name, x in changes.items()]
    values = [kind(**arguments | change) for change in [{}, *changes]]
    assert all(a != b for a, b in itertools.combinations([*values, None, 1], 2))
    assert kind(**arguments) == values[0]
    for value in values:
        copies = [pickle.loads(pickle.dumps(value, protocol)) for protocol in (0, 5)]
        for other in (*copies, copy.copy(value), copy.deepcopy(value)):
            assert (other, hash(other), repr(other)) == (value, hash(value), repr(value))


def test_two_spellings_of_one_value_are_equal():
    spec = octavo.AttentionSpec
    assert spec(4, 2, 64, 16, window=5) == spec(4, 2, 64, 16, window=(4, 4), v_head_dim=64)
    assert octavo.CacheLayout(4, 16) == octavo.CacheLayout(4, 16, 16)
    assert octavo.Buckets([8, 1, 8]) == octavo.Buckets([1, 8])
