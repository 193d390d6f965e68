"""Bad arguments to the recurrent layers are refused by name, before anything is written."""

import math

import pytest
import torch

import devices
import octavo
from support import Step, raw
from test_recurrent import Case, Conv, Delta, Kda, Mamba

pytestmark = [pytest.mark.any_device, pytest.mark.host_metadata]

DELTA, MAMBA, CONV = Delta(2, 4, 8, 12), Mamba(4, 2, 8, 12), Conv(10, 4)
KDA = Kda(2, 4, 8, 12)
SEQS = [(2, 0), (1, 1)]


def refused(case, call, error, message):
    before = raw(case.state), raw(case.out)
    with pytest.raises(error, match=message):
        call()
    assert (raw(case.state), raw(case.out)) == before


@pytest.mark.parametrize("layer", [DELTA, MAMBA, CONV], ids=repr)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query_lens": [2, -1]}, r"query_lens\[1\] is -1"),
        ({"query_lens": [2**24, 1]}, r"sum\(query_lens\) is 16777217"),
        ({"state_slots": [0]}, r"state_slots has shape \[1\], but must be \[seqs=2\]"),
        ({"state_slots": [0, 8]}, r"state_slots\[1\] is 8, but must be below .* 8"),
        ({"state_slots": [0, 2**32]}, r"state_slots\[1\] is 4294967296"),
        ({"state_slots": [1, 1]}, r"state_slots\[0\] and state_slots\[1\] are both 1"),
        ({"has_state": [True]}, r"has_state has shape \[1\]"),
        ({"save_slots": [0, 2]}, "save_slots has 2 entries"),
        ({"save_slots": [0, 8, 1]}, r"save_slots\[1\] is 8"),
        ({"save_slots": [3, 3, 1]}, r"save_slots\[0\] and save_slots\[1\] are both 3"),
        ({"save_slots": [3, -1, 3]}, r"save_slots\[0\] and save_slots\[2\] are both 3"),
        ({"save_slots": [-1, 1, 2]}, r"save_slots\[1\] and state_slots\[1\] are both 1"),
        ({"save_slots": [-1, 2, 0]}, r"save_slots\[2\] and state_slots\[0\] are both 0"),
    ],
)
def test_a_bad_batch(layer, changes, message):
    case = Case(layer, SEQS)
    case.batch |= changes
    refused(case, case.call, ValueError, message)
    refused(case, case.bind, ValueError, message)


@pytest.mark.parametrize("layer", [DELTA, MAMBA, CONV, KDA], ids=repr)
def test_every_array_is_checked(layer):
    case = Case(layer, SEQS)
    binding = case.bind()
    for name, array in case.arrays().items():
        faults = [
            (array[:1], ValueError),
            (array[..., :1].contiguous(), ValueError),
            (array[None] if array.ndim < 4 else array[0], ValueError),
            (array.half(), TypeError),
            (array.tolist(), TypeError),
        ]
        if devices.current and name in ("q", "x"):
            del faults[0]  # There the first array's rows set the number that the others must have.
        for bad, error in faults:
            arrays = case.arrays() | {name: bad}
            refused(case, lambda a=arrays: binding.run(**a), error, f"^run: {name} ")


@pytest.mark.parametrize(
    ("layer", "changes", "error", "message"),
    [
        (DELTA, lambda c: {"out": c.inputs["v"]}, ValueError, "out overlaps v"),
        (DELTA, lambda c: {"scale": math.inf}, ValueError, "scale is inf"),
        (DELTA, lambda c: {"state": c.state.mT.contiguous().mT}, ValueError, "the last must be 1"),
        (DELTA, lambda c: {"v": c.inputs["v"][:, :3]}, ValueError, "multiple of k_heads, 2"),
        (
            DELTA,
            lambda c: {"query_lens": [5, 1]},
            ValueError,
            "is 6, .* 5, the number of rows of q",
        ),
        (KDA, lambda c: {"g": c.inputs["g"][:, :2]}, ValueError, "v_heads=4, k_dim=8"),
        (KDA, lambda c: {"g": torch.zeros(5, 8, 4).mT}, ValueError, "g has .* the last must be 1"),
        (MAMBA, lambda c: {"state": c.state[:1].expand_as(c.state)}, ValueError, "overlap itself"),
        (MAMBA, lambda c: {"dtype": "bfloat16"}, TypeError, "x is float32, but must be bfloat16"),
        (MAMBA, lambda c: {"has_state": "no"}, TypeError, "has_state is 'no'"),
        (CONV, lambda c: {"out": c.state[:5, 0]}, ValueError, "out overlaps state"),
        (CONV, lambda c: {"activation": "relu"}, ValueError, "activation is 'relu'"),
        (CONV, lambda c: {"weight": torch.ones(10, 65)}, ValueError, "width is 65"),
    ],
)
def test_a_bad_call(layer, changes, error, message):
    case = Case(layer, SEQS)
    refused(case, lambda: case.call(**changes(case)), error, message)


def test_bad_specs_limits_and_batches():
    case = Case(DELTA, SEQS)
    for call, error, message in [
        (lambda: octavo.GatedDeltaSpec(1, 1, 0, 8), ValueError, "k_dim is 0"),
        (lambda: octavo.Mamba2Spec(3, 2, 8, 8), ValueError, "heads is 3"),
        (lambda: octavo.Mamba2Spec(2, 2, 8, 1025), ValueError, "state_dim is 1025"),
        (lambda: octavo.Conv1dSpec(8, 4, "int32"), TypeError, "dtype is int32"),
        (lambda: case.bind(num_slots=-1), ValueError, "num_slots is -1"),
        (lambda: case.bind(max_tokens=2), ValueError, "the plan's max_tokens"),
        (lambda: case.bind(max_seqs=1), ValueError, "the plan's max_seqs"),
        (lambda: octavo.Batch([1]), TypeError, "kv_lens is None"),
        (lambda: octavo.Batch([1], [1], state_slots=[0]), TypeError, "block_table is None"),
        (lambda: octavo.Batch([1], [1], [[0]], has_state=True), TypeError, "state_slots is None"),
    ]:
        refused(case, call, error, message)


def test_a_batch_must_suit_its_plan():
    case, step = Case(DELTA, SEQS), Step([(3, 3)])
    case.bind(), step.bind()
    with pytest.raises(ValueError, match="no state_slots"):
        case.plan.bind(case.scratch, step.batch())
    with pytest.raises(ValueError, match=r"parents\[2\] is 0, .* not trees"):
        case.plan.bind(case.scratch, step.batch(state_slots=[0], parents=[-1, 0, 0]))
    with pytest.raises((TypeError, ValueError), match="kv_lens"):
        step.plan().bind(step.scratch, octavo.Batch([3], state_slots=[0]))


def test_scratch_must_be_large_enough_apart_and_intact():
    case = Case(CONV, SEQS)
    binding, batch = case.bind(), octavo.Batch(**case.batch)
    with pytest.raises(ValueError, match=f"but the plan needs {len(case.scratch)}"):
        case.plan.bind(case.scratch[1:], batch)
    inside = {"out": case.scratch[-200:].view(torch.float32).view(5, 10)}
    refused(case, lambda: binding.run(**case.arrays() | inside), ValueError, "out overlaps scratch")

    if devices.current:
        case.out.zero_()  # There run takes every row for padding.
    other = octavo.Plan(octavo.Conv1dSpec(10, 3), **case.limits)
    for overwrite in (lambda: other.bind(case.scratch, batch), case.scratch.zero_):
        case.plan.bind(case.scratch, batch)
        overwrite()
        refused(case, lambda: binding.run(**case.arrays()), ValueError, "no longer holds")
        refused(case, binding.check, ValueError, "^check: scratch no longer holds")


def test_a_refused_bind_leaves_the_binding_before_it():
    case = Case(MAMBA, SEQS)
    binding = case.bind()
    with pytest.raises(ValueError, match="only once"):
        case.plan.bind(case.scratch, octavo.Batch([1, 1], state_slots=[0, 0]))
    assert raw(binding.run(**case.arrays())) == raw(Case(MAMBA, SEQS).run().out)
