"""The table of tile, segment and worker counts for CUDA, and the sweep's way to override it."""

import pytest
import torch

import octavo
from octavo import _core

pytestmark = pytest.mark.cuda_only

SPEC = octavo.AttentionSpec(8, 1, 64, 16, "bfloat16")
KEYS = 1024


@pytest.fixture(autouse=True)
def _restore_the_table():
    yield
    _core._override_tuning({})


def bind(queries):
    plan = octavo.Plan(SPEC, num_blocks=KEYS // 16, max_tokens=queries, max_seqs=1, max_kv_len=KEYS)
    scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8)
    return plan.bind(scratch, octavo.Batch([queries], [KEYS], [list(range(KEYS // 16))]))


def arrays(queries):
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(queries, 8, 64, generator=generator).bfloat16()
    return q, *torch.randn(2, KEYS // 16, 16, 1, 64, generator=generator).bfloat16()


@pytest.mark.parametrize(
    ("queries", "fields", "counted", "count"),
    [
        (3, {"hopper": 0, "narrow_limit": 16}, "tile_rows", 32),
        (3, {"hopper": 0, "narrow_limit": 32}, "tile_rows", 16),
        (5, {"hopper": 0, "narrow_limit": 16, "medium_percent": 25}, "tile_rows", 128),
        (9, {"hopper": 0, "narrow_limit": 16, "medium_percent": 100}, "tile_rows", 32),
        (1, {"segment": 128}, "segments", 8),
        (1, {"segment": 640}, "segments", 2),
        (1, {"segment": 1024}, "segments", 1),
    ],
)
def test_other_counts_cut_a_step_otherwise_and_give_its_result(queries, fields, counted, count):
    _core._override_tuning(fields)
    binding, (q, k, v) = bind(queries), arrays(queries)
    [sequence] = binding.describe()["sequences"]
    assert (sequence | {"segments": len(sequence["segments"])})[counted] == count
    scores = q.double() @ k.view(KEYS, 64).double().T / 8
    unseen = torch.arange(KEYS) > torch.arange(KEYS - queries, KEYS)[:, None, None]
    expected = scores.masked_fill(unseen, -torch.inf).softmax(-1) @ v.view(KEYS, 64).double()
    assert (binding.run(q, k, v).double() - expected).norm() < 5e-3 * expected.norm()


def test_the_workers_follow_their_percentage():
    workers = []
    for percent in (100, 200):
        _core._override_tuning({"worker_percent": percent})
        workers.append(bind(1).describe()["threads"])
    assert workers[1] == 2 * workers[0]


def test_an_override_replaces_the_one_before():
    table = _core._override_tuning({})
    assert _core._override_tuning({"segment": 384}) == table | {"segment": 384}
    assert _core._override_tuning({"rows_per_load": 5}) == table | {"rows_per_load": 5}
    assert _core._override_tuning({}) == table


def test_a_step_that_was_bound_with_other_counts_is_not_run():
    binding = bind(1)
    _core._override_tuning({"rows_per_load": 5})
    with pytest.raises(ValueError, match="scratch"):
        binding.run(*arrays(1))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"segment": 192}, "segment is 192"), ({"tiles": 1}, "there is no field 'tiles'")],
)
def test_a_bad_field_is_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        _core._override_tuning(fields)
