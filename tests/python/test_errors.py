"""Bad input gives an error that names the argument, value and rule, with nothing written."""

import math
import re
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import octavo
from support import DTYPE, DTYPE_NAME, Step, cpu_only, pick

pytestmark = [pytest.mark.any_device, pytest.mark.host_metadata]


@pytest.fixture
def step():
    return Step([(2, 20), (1, 5)])  # 6 rows, 6 pages, and 5 entries in each row of the table


@contextmanager
def refused(step, error, message):
    before = step.memory.snapshot()
    with pytest.raises(error, match=re.escape(message)):
        yield
    assert step.memory.snapshot() == before


def read_only(tensor):
    array = tensor.numpy()
    array.flags.writeable = False
    return array


def misaligned(tensor):
    return np.zeros(tensor.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(tensor.shape)


def ids(cases):
    return [getattr(case, "values", case)[-1] for case in cases]


BAD_BATCHES = [
    ({"query_lens": [2, -1]}, ValueError, "query_lens[1] is -1, but must be from 0"),
    ({"query_lens": [2, 2**62]}, ValueError, f"query_lens[1] is {2**62}"),
    ({"query_lens": [2, 2**80]}, ValueError, f"query_lens holds {2**80}, which does not fit"),
    ({"query_lens": [5, 5]}, ValueError, "sum(query_lens) is 10, but must be from 0 to 6"),
    ({"query_lens": [2, 1.0]}, TypeError, "query_lens holds 1.0, but must hold integers"),
    ({"query_lens": {2, 1}}, TypeError, "query_lens is a set"),
    ({"query_lens": np.int16([2, 1])}, TypeError, "query_lens is int16"),
    ({"kv_lens": torch.ones(2)}, TypeError, "kv_lens is float32, but must be int32 or int64"),
    ({"kv_lens": [20]}, ValueError, "kv_lens has shape [1], but must be [seqs=2]"),
    ({"kv_lens": [20, -3]}, ValueError, "kv_lens[1] is -3"),
    ({"kv_lens": [20, 2**32 + 5]}, ValueError, "kv_lens[1] is 4294967301"),
    (
        {"block_table": [[0], [1]]},
        ValueError,
        "kv_lens[0] is 20, but a row of block_table holds only 1",
    ),
    ({"block_table": [[0, 6], [1, 0]]}, ValueError, "block_table[0][1] is 6, but a page"),
    ({"block_table": [[0, 1], [-1, 0]]}, ValueError, "block_table[1][0] is -1"),
    ({"block_table": [[0, 2**32], [1, 0]]}, ValueError, "block_table[0][1] is 4294967296"),
    ({"block_table": np.int32([0, 1])}, ValueError, "block_table has shape [2], but must be"),
    ({"causal": [True]}, ValueError, "causal has shape [1], but must be [seqs=2]"),
    ({"causal": "no"}, TypeError, "causal is 'no', but must be a bool"),
    ({"ranges": [[(5, 3)], []]}, ValueError, "ranges[0][0] is (5, 3), but a range must"),
    ({"ranges": [[], [(-1, 3)]]}, ValueError, "ranges[1][0] is (-1, 3)"),
    (
        {"ranges": [[(2, 6), (6, 9)], []]},
        ValueError,
        "ranges[0][1] is (6, 9), but a range must start at 0 or later, after the one",
    ),
    ({"ranges": [[(2, 2**40)], []]}, ValueError, "ranges[0][0] is (2, 1099511627776)"),
    ({"ranges": [[(2, 6, 9)], []]}, ValueError, "ranges has shape [2, 1, 3]"),
    ({"ranges": [(2, 6), (1, 3)]}, TypeError, "ranges holds 2, but must be lists 3 deep"),
    ({"parents": [-1, 0]}, ValueError, "parents has 2 entries, but needs one for each live token"),
    ({"parents": [-1, 1, -1]}, ValueError, "parents[1] is 1, but must be from 0 to 0"),
    ({"parents": [-1, -1, -1]}, ValueError, "parents[1] is -1"),
    (
        {"parents": [-1, 0, 1]},
        ValueError,
        "parents[2] is 1, but must be -1, as a sequence's first token",
    ),
    (
        {"query_lens": [3, 0], "parents": [-1, 0, 0], "causal": False},
        ValueError,
        "a tree must be causal",
    ),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_BATCHES, ids=ids(BAD_BATCHES))
def test_bad_batch(step, change, error, message):
    plan = step.plan()
    step.bind(plan)
    with refused(step, error, message):
        plan.bind(step.scratch, step.batch(**change))
    batch = {"query_lens": step.query_lens, "kv_lens": step.kv_lens, "block_table": step.table}
    with refused(step, error, message):
        octavo.attention(step.q, step.k_cache, step.v_cache, **batch | change, out=step.out)


BAD_ARRAYS = [
    ("q", lambda s: s.q.tolist(), TypeError, "q is a list, but must be a NumPy or torch array"),
    ("q", lambda s: s.q.double(), TypeError, "q is float64"),
    ("q", lambda s: s.q.bfloat16(), TypeError, f"q is bfloat16, but must be {DTYPE_NAME}"),
    cpu_only("q", lambda s: s.q.numpy().astype(">f4"), TypeError, "q has dtype >f4"),
    ("q", lambda s: s.q[0], ValueError, "q has shape [4, 64], but must be [tokens"),
    ("q", lambda s: s.q[None, None], ValueError, "q has 5 dimensions"),
    ("q", lambda s: s.q[..., :32], ValueError, "q has shape [6, 4, 32]"),
    (
        "q",
        lambda s: s.q.mT.contiguous().mT,
        ValueError,
        "strides [256, 1, 4], but the last must be 1",
    ),
    cpu_only("q", lambda s: misaligned(s.q), ValueError, "must start at a nonzero multiple of 4"),
    ("q", lambda s: s.q.to("meta"), ValueError, "q is on meta, but must be on the CPU"),
    ("q", lambda s: s.q.to_sparse(), TypeError, "q must be a dense tensor"),
    cpu_only("q", lambda s: s.q.clone().requires_grad_(), ValueError, "q requires grad"),
    ("k_cache", lambda s: s.k_cache[0], ValueError, "k_cache has shape [16, 2, 64]"),
    (
        "v_cache",
        lambda s: s.v_cache[:5],
        ValueError,
        "v_cache has shape [5, 16, 2, 64], but must be [blocks>=6",
    ),
    ("v_cache", lambda s: s.v_cache[:, :8], ValueError, "block_size=16"),
    (
        "v_cache",
        lambda s: s.v_cache.bfloat16(),
        TypeError,
        f"v_cache is bfloat16, but must be {DTYPE_NAME}",
    ),
    ("out", lambda s: s.out[:3], ValueError, "out has shape [3, 4, 64], but must be [tokens=6"),
    ("out", lambda s: s.out.bfloat16(), TypeError, f"out is bfloat16, but must be {DTYPE_NAME}"),
    cpu_only("out", lambda s: read_only(s.out), ValueError, "out is read-only"),
    ("out", lambda s: s.q, ValueError, "out overlaps q"),
    ("out", lambda s: s.v_cache.view(-1, 4, 64)[7:13], ValueError, "out overlaps v_cache"),
    ("out", lambda s: s.out[:1].expand(6, -1, -1), ValueError, "must not overlap itself"),
    ("scale", lambda s: math.nan, ValueError, "scale is nan, but must be finite"),
    ("sinks", lambda s: [0.0] * 3, ValueError, "sinks has shape [3], but must be [q_heads=4]"),
    ("sinks", lambda s: torch.zeros(4).half(), TypeError, "sinks is float16, but must be float32"),
    (
        "sinks",
        lambda s: [0, 0, math.inf, 0],
        ValueError,
        "sinks[2] is inf, but must be finite or -inf",
    ),
    cpu_only("sinks", lambda s: s.out[0, 0, :4].zero_(), ValueError, "out overlaps sinks"),
    ("sinks", lambda s: np.zeros(4), TypeError, "sinks is float64, but must be float32"),
    ("k_scale", lambda s: np.array(1j), TypeError, "k_scale is complex128"),
    ("alibi_slopes", lambda s: [0, math.nan, 0, 0], ValueError, "alibi_slopes[1] is nan"),
    (
        "k_scale",
        lambda s: 0.5,
        ValueError,
        f"k_scale is 0.5, but a {DTYPE_NAME} cache is stored without a scale",
    ),
    (
        "v_scale",
        lambda s: [1, 0],
        ValueError,
        "v_scale[1] is 0, but must be finite and at least 1.2e-38",
    ),
    ("v_scale", lambda s: [1, 1, 1], ValueError, "v_scale has shape [3], but must be [kv_heads=2]"),
    (
        "k_cache",
        lambda s: s.k_cache.to(torch.float8_e5m2),
        TypeError,
        "k_cache is another small float",
    ),
]


@pytest.mark.parametrize(("name", "make", "error", "message"), BAD_ARRAYS, ids=ids(BAD_ARRAYS))
def test_bad_array(step, name, make, error, message):
    binding = step.bind()
    arrays = {"q": step.q, "k_cache": step.k_cache, "v_cache": step.v_cache, "out": step.out}
    arrays[name] = make(step)
    with refused(step, error, message):
        binding.run(**arrays, lse=step.lse)
    with refused(step, error, message):
        octavo.attention(**arrays, query_lens=[2, 1], kv_lens=[20, 5], block_table=step.table)


BAD_RUNS = [
    cpu_only("q", lambda s: s.q[:2], ValueError, "q has shape [2, 4, 64], but must be [tokens>=3"),
    ("lse", lambda s: s.lse.T, ValueError, "lse has shape [4, 6]"),
    ("lse", lambda s: s.lse.half(), TypeError, "lse is float16, but must be float32"),
    cpu_only("lse", lambda s: read_only(s.lse), ValueError, "lse is read-only"),
    ("lse", lambda s: s.out.view(torch.float32)[..., 9], ValueError, "lse overlaps out"),
    (
        "lse",
        lambda s: s.scratch[-96:].view(torch.float32).view(6, 4),
        ValueError,
        "lse overlaps scratch",
    ),
    (
        "q",
        lambda s: s.scratch[-256:].view(DTYPE)[:64].expand(6, 4, 64),
        ValueError,
        "scratch overlaps q",
    ),
]


@pytest.mark.parametrize(("name", "make", "error", "message"), BAD_RUNS, ids=ids(BAD_RUNS))
def test_bad_run(step, name, make, error, message):
    binding = step.bind()
    arrays = {"q": step.q, "k_cache": step.k_cache, "v_cache": step.v_cache, "out": step.out}
    with refused(step, error, message):
        binding.run(**arrays | {name: make(step)})


BAD_APPENDS = [
    ("k", lambda s: s.k[:, :1], ValueError, "k has shape [6, 1, 64]"),
    ("v", lambda s: s.v[:4], ValueError, "v has shape [4, 2, 64], but must be [tokens=6"),
    ("v", lambda s: s.v.bfloat16(), TypeError, f"v is bfloat16, but must be {DTYPE_NAME}"),
    ("k", lambda s: s.k_cache[0, :6], ValueError, "k_cache overlaps k"),
    ("v_cache", lambda s: s.k_cache, ValueError, "k_cache overlaps v_cache"),
    cpu_only("v_cache", lambda s: read_only(s.v_cache), ValueError, "v_cache is read-only"),
    (
        "v_cache",
        lambda s: s.v_cache[:1].expand(6, -1, -1, -1),
        ValueError,
        "must not overlap itself",
    ),
]


@pytest.mark.parametrize(("name", "make", "error", "message"), BAD_APPENDS, ids=ids(BAD_APPENDS))
def test_bad_append(step, name, make, error, message):
    step.erase_own_keys()
    binding = step.bind()
    arrays = {"k": step.k, "v": step.v, "k_cache": step.k_cache, "v_cache": step.v_cache}
    arrays[name] = make(step)
    with refused(step, error, message):
        binding.append(**arrays)
    with refused(step, error, message):
        octavo.append_kv(**arrays, slots=[*step.slots, -1, -1, -1])


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ([0, 1, 96, -1, -1, -1], "slots[2] is 96, but must be below 96 (6 pages of 16)"),
        ([0, 1, 2], "slots has shape [3], but must be [tokens=6]"),
    ],
)
def test_bad_slots(step, slots, message):
    with refused(step, ValueError, message):
        octavo.append_kv(step.k, step.v, step.k_cache, step.v_cache, slots)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_lens": [1, 5]}, "kv_lens[0] is 1, but must count the step's own 2 tokens"),
        (
            {"kv_lens": [20, 4], "block_table": [[0, 1], [1]]},
            "tokens 1 and 2 both to row 3 of page 1",
        ),
        (
            {"kv_lens": [20, 3], "block_table": [[0, 1], [1]]},
            "tokens 0 and 2 both to row 2 of page 1",
        ),
    ],
)
@pytest.mark.cpu_only
def test_a_batch_that_can_run_but_not_append(step, change, message):
    plan = step.plan()
    step.bind(plan)
    binding = plan.bind(step.scratch, step.batch(**change))
    with refused(step, ValueError, message):
        binding.append(step.k, step.v, step.k_cache, step.v_cache)
    step.run(binding)


@pytest.mark.parametrize(
    ("limits", "change", "message"),
    [
        ({"max_seqs": 1}, {}, "is 2, but must be from 0 to 1, the plan's max_seqs"),
        (
            {"max_kv_len": 19},
            {},
            "kv_lens[0] is 20, but must be from 0 to 19, the plan's max_kv_len",
        ),
        ({}, {"num_seqs": 3}, "num_seqs is 3, but must be from 0 to 2"),
    ],
)
def test_a_batch_past_the_plans_limits(step, limits, change, message):
    step.bind()
    with refused(step, ValueError, message):
        step.plan(**limits).bind(step.scratch, step.batch(**change))


def test_bad_scratch(step):
    plan = step.plan()
    size = plan.scratch_bytes
    scratch = step.memory.array(2 * size, dtype=torch.uint8)
    for bad, error, message in [
        (
            scratch[: size - 1],
            ValueError,
            f"scratch has {size - 1} bytes, but the plan needs {size}",
        ),
        (scratch[::2], ValueError, "scratch has strides [2]"),
        (scratch.view(torch.float32), TypeError, "scratch is float32, but must be uint8"),
        *pick([(read_only(scratch), ValueError, "scratch is read-only")], []),
    ]:
        with refused(step, error, message):
            plan.bind(bad, step.batch())
    step.run(plan.bind(scratch[1 : size + 1], step.batch())).check()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda s: s.scratch.fill_(0xFF),
        lambda s: s.scratch.zero_(),
        lambda s: s.plan().bind(s.scratch, s.batch(block_table=s.table.clone())),
        lambda s: s.plan(max_tokens=3).bind(s.scratch, s.batch()),
    ],
)
@pytest.mark.cpu_only
def test_a_binding_whose_scratch_was_reused(step, spoil):
    binding = step.bind()
    spoil(step)
    with refused(step, ValueError, "scratch no longer holds this binding"):
        step.run(binding)


@pytest.mark.cpu_only
def test_a_table_that_went_bad_after_bind(step):
    binding = step.bind()
    step.table[1, 0] = 6
    with refused(step, ValueError, "run: block_table[1][0] is 6"):
        step.run(binding)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"head_dim": 60}, ValueError, "head_dim is 60, but must be a multiple of 8 from 8 to 576"),
        ({"head_dim": 584}, ValueError, "head_dim is 584"),
        ({"v_head_dim": 0}, ValueError, "v_head_dim is 0"),
        ({"kv_heads": 3}, ValueError, "q_heads is 4, but must be a multiple of kv_heads, 3"),
        ({"kv_heads": 0}, ValueError, "kv_heads is 0"),
        ({"block_size": 0}, ValueError, "block_size is 0"),
        ({"window": 0}, ValueError, "AttentionSpec: window is 0, but must be from 1"),
        ({"window": (-1, 0)}, ValueError, "the left of window is -1"),
        (
            {"window": (1, 2, 3)},
            ValueError,
            "window is (1, 2, 3), but must be a size or (left, right)",
        ),
        ({"window": 1.5}, TypeError, "window holds 1.5"),
        ({"window": True}, TypeError, "window holds a bool"),
        ({"window": np.array([3, 0])}, TypeError, "window holds array([3, 0])"),
        ({"window": 4, "chunk": 8}, ValueError, "chunk is 8 and there is a window too"),
        ({"chunk": 0}, ValueError, "chunk is 0"),
        (
            {"chunk_lookback": 1},
            ValueError,
            "chunk_lookback is 1, but must be from 0 to 0, as there is no chunk",
        ),
        ({"softcap": 0}, ValueError, "softcap is 0, but must be finite and at least 1.2e-38"),
        (
            {"kv_format": "int4"},
            ValueError,
            "kv_format is 'int4', but must be 'fp8_e4m3' or 'nvfp4' or 'int8' or 'k8v4' or None",
        ),
        ({"dtype": np.float64}, TypeError, "dtype is float64"),
        ({"dtype": torch.int32}, TypeError, "dtype is int32"),
    ],
)
def test_bad_spec(step, change, error, message):
    with refused(step, error, message):
        octavo.AttentionSpec(
            **{"q_heads": 4, "kv_heads": 2, "head_dim": 64, "block_size": 16} | change
        )


@pytest.mark.parametrize(
    "name", ["num_blocks", "max_tokens", "max_seqs", "max_kv_len", "max_threads"]
)
@pytest.mark.parametrize("value", [-1, 2**62])
def test_bad_limit(step, name, value):
    with refused(step, ValueError, f"Plan: {name} is {value}, but must be from"):
        step.plan(**{name: value})


@pytest.mark.cpu_only
@pytest.mark.skipif(bool(octavo._core._cuda()[1]), reason="there is a GPU")
@pytest.mark.parametrize("device", ["cuda", "cuda:1", torch.device("cuda", 0)])
def test_a_plan_for_cuda_says_why_there_is_none(step, device):
    reason = "no GPU can be used" if octavo._core._cuda()[0] else "this build has no CUDA back end"
    with refused(step, ValueError, f"Plan: device is cuda, but {reason}"):
        step.plan(device=device)


@pytest.mark.cpu_only
def test_bits_of_bfloat16_need_their_dtype(step):
    q, cache = np.zeros((1, 1, 8), np.uint16), np.zeros((1, 1, 1, 8), np.uint16)
    with refused(step, TypeError, "pass dtype='bfloat16'"):
        octavo.attention(q, cache, cache, [1], [1], [[0]])
    with refused(step, TypeError, "q is float32, but must be bfloat16"):
        octavo.attention(step.q, step.k_cache, step.v_cache, [1], [1], [[0]], dtype="bfloat16")


def test_bad_merge(step):
    out, lse = step.out, step.lse
    for outs, lses, error, message in [
        ([], [], ValueError, "outs is empty"),
        ([out, out], [lse], ValueError, "outs has 2 parts and lses 1"),
        ([out, out[:2]], [lse, lse], ValueError, "outs[1] has shape [2, 4, 64]"),
        (
            [out, out.bfloat16()],
            [lse, lse],
            TypeError,
            f"outs[1] is bfloat16, but must be {DTYPE_NAME}",
        ),
        ([out], [lse.T], ValueError, "lses[0] has shape [4, 6]"),
    ]:
        with refused(step, error, message):
            octavo.merge_states(outs, lses)


@pytest.mark.cpu_only
def test_a_table_that_changed_between_bind_and_append(step):
    binding = step.bind()
    step.table[1, 0] = step.table[0, 0]
    with refused(step, ValueError, "block_table or scratch has changed since bind, at token 2"):
        binding.append(step.k, step.v, step.k_cache, step.v_cache)


@pytest.mark.parametrize("name", ["scratch", "block_table", "kv_lens"])
@pytest.mark.cpu_only
def test_a_tensor_that_was_resized_while_held(step, name):
    plan = step.plan()
    held = {"block_table": step.table.clone(), "kv_lens": torch.tensor(step.kv_lens)}
    batch = step.batch(**held)
    scratch = held["scratch"] = torch.empty(plan.scratch_bytes, dtype=torch.uint8)
    binding = plan.bind(scratch, batch)
    held[name].resize_(1 << 23)
    with refused(step, ValueError, f"{name} has been resized or moved"):
        plan.bind(scratch, batch) if name == "kv_lens" else step.run(binding)


def test_attention_refuses_a_batch_for_recurrent_layers(step):
    step.bind()
    with refused(step, ValueError, "bind: the batch has no kv_lens array"):
        step.plan().bind(step.scratch, octavo.Batch([1], state_slots=[0]))


@pytest.mark.parametrize("table", [[range(10**12)], [[0] * 10**4] + [[]] * 10**4])
def test_an_absurd_list_is_refused_before_it_is_copied(table):
    with pytest.raises(ValueError, match=r"block_table has a list of .* at most 67108864 integers"):
        octavo.Batch([1], [1], table)


def small_pool():
    pool = octavo.BlockPool(octavo.CacheLayout(4, 1), prefix_cache=True)
    pool.admit(2**63 - 1, [1])
    return pool


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: octavo.MlaSpec(4.0, 16),
            TypeError,
            "MlaSpec: heads is 4.0, but must be an int",
        ),
        (
            lambda: octavo.MlaSpec(4, 16, kv_format=8),
            TypeError,
            "kv_format is 8, but must be a",
        ),
        (lambda: octavo.AttentionSpec(1, 1, 8, 1, softcap="2"), TypeError, "softcap is '2', but"),
        (lambda: octavo.CacheLayout(1, 1, shared="no"), TypeError, "shared is 'no', but must be"),
        (lambda: octavo.Buckets.linear(1, "2", 4), TypeError, "Buckets.linear: step is '2'"),
        (lambda: small_pool().free(-(2**64)), ValueError, f"free: request is {-(2**64)}, which"),
        # Clipped, these would be another request, and the tokens of another prompt.
        (lambda: small_pool().table([2**63]), ValueError, f"requests holds {2**63}, which"),
        (lambda: small_pool().admit(0, [2**64, 1]), ValueError, f"tokens holds {2**64}, which"),
    ],
)
def test_a_bad_scalar_is_named(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


@pytest.mark.cpu_only
def test_numpy_scalars_count_as_numbers_and_flags():
    spec = octavo.AttentionSpec(
        np.int32(4), torch.tensor(2), 8, 1, clamp_ranges=np.True_, softcap=np.float16(2)
    )
    assert (spec.q_heads, spec.kv_heads, spec.clamp_ranges, spec.softcap) == (4, 2, True, 2)


def test_heads_that_were_left_flat_are_refused_before_the_result_is_made(step):
    binding = step.bind()
    with refused(step, ValueError, "q has shape [6, 256], but must be [tokens<=16777216, q_heads"):
        binding.run(step.q.flatten(1), step.k_cache, step.v_cache)
