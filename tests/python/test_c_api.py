"""The C API gives Python's bits, and refuses what only a caller in C can get wrong."""

import re
import subprocess
import threading

import pytest
import torch

import c_api
import devices
import octavo
from c_api import FUNCTIONS, ROOT, TYPES, Failure
from support import raw
from test_cuda import only_on

BF16, ROWS, NO_LIMIT = torch.bfloat16, 8, 2**63 - 1
LIMITS = {"max_tokens": ROWS, "max_seqs": 2}
PAGED = LIMITS | {"num_blocks": 5, "max_kv_len": 12}
SPECS = {
    "attention": octavo.AttentionSpec,
    "mla": octavo.MlaSpec,
    "indexer": octavo.IndexerSpec,
    "gated_delta": octavo.GatedDeltaSpec,
    "mamba2": octavo.Mamba2Spec,
    "conv1d": octavo.Conv1dSpec,
}


@pytest.fixture
def c():
    torch.manual_seed(0)
    return c_api.Caller()


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def longs(*values):
    return ints(*values, dtype=torch.int64)


def halves(*shape):
    return torch.randn(shape).to(BF16)


def pages(**more):
    table = ints([2, 0, 4], [1, 3, -1])
    return {"query_lens": ints(5, 2), "kv_lens": ints(11, 6), "block_table": table} | more


class Layer:
    """One step in C and in Python. Each call goes to both, and must write the same bytes."""

    def __init__(self, c, kind, spec, batch, in_python=None, context=None):
        self.c, self.kind, self.context, spec = c, kind, context, spec | {"dtype": BF16}
        limits = PAGED if "kv_lens" in batch else LIMITS | {"num_slots": 4}
        self.plan = c.result(f"plan_{kind}", spec, limits | {"device": c.device}, context)
        self.info = c.result("plan_get_info", self.plan, kind="plan_info")
        self.scratch = c.place(torch.empty(self.info.scratch_bytes, dtype=torch.uint8))
        self.bind(batch)

        spec = {name: x for name, x in (spec | (in_python or {})).items() if x is not None}
        plan = octavo.Plan(SPECS[kind](**spec), **limits)
        batch = {name: bool(x) if x.numel() == 1 else x for name, x in batch.items()}
        scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8)
        self.binding = plan.bind(scratch, octavo.Batch(**batch))

    def bind(self, batch):
        self.c.bind(self.plan, self.scratch, self.info.scratch_bytes, batch, self.context)

    def both(self, name, method, written, arguments):
        before = {label: raw(x) for label, x in written.items()}
        twins = {label: x.clone() for label, x in written.items()}
        getattr(self.c, name)(self.plan, arguments | written, self.context)
        self.c.check(self.plan, self.context)
        method(**arguments, **twins)
        for label, x in written.items():
            assert before[label] != raw(x) == raw(twins[label]), label

    def append(self, written, **arguments):
        def of_mla(k, k_cache):
            self.binding.append(k, k_cache)

        self.both("append", self.binding.append if "v" in arguments else of_mla, written, arguments)

    def run(self, written, **arguments):
        self.both(f"run_{self.kind}", self.binding.run, written, arguments)

    def cache(self, *sizes, values=False):
        """Zero bytes, which are zeros in every format."""
        dtypes = (BF16, torch.uint8, torch.float8_e4m3fn)
        dtype = next(x for x in dtypes if c_api.dtype_number(x) == self.info.cache_dtype)
        row = self.info.v_row_size if values else self.info.row_size
        return torch.zeros(*sizes, row, dtype=dtype)


HEADS = {"q_heads": 4, "kv_heads": 2, "head_dim": 64, "block_size": 4}
SCALES = {"k_scale": torch.tensor([0.5, 2]), "v_scale": torch.tensor([0.25, 4])}
# The spec, where Python spells it otherwise, the batch, and the arguments of run.
ATTENTION = {
    "plain": ({}, {}, {}, {}),
    "window": (
        {"window": 3, "window_ahead": 2, "softcap": 1.5, "v_head_dim": 32},
        {"window": (2, 1), "window_ahead": None},
        {"causal": ints(0, 1)},
        {"scale": 0.3, "sinks": torch.arange(4.0), "alibi_slopes": torch.arange(4.0) / 4},
    ),
    "chunks": ({"chunk": 2, "chunk_lookback": 1}, {}, {"causal": ints(0)}, {}),
    "ranges": (
        {"window": 2, "clamp_ranges": True},
        {"window": (1, None)},
        {"ranges": ints([[6, 10]], [[0, 0]])},
        {},
    ),
    "starts": ({}, {}, {"q_starts": ints(3, 4), "kv_starts": ints(2, 1)}, {}),
    "tree": ({}, {}, {"parents": ints(-1, 0, 0, 1, 2, -1, 0)}, {}),
    "shard": ({"shard": (1, 2, 2)}, {}, {}, {}),
    "lists": ({"topk": 3}, {}, {}, {"indices": ints([0, 3, -1], [1, 2, 4]).expand(ROWS, 2, 3)}),
    "blocks": ({"topk": 2, "index_block_size": 2}, {}, {}, {"indices": ints(0, 2).repeat(ROWS, 1)}),
    "fp8_e4m3": ({"kv_format": "fp8_e4m3"}, {}, {}, SCALES),
    **{name: ({"kv_format": name}, {}, {}, {}) for name in ("nvfp4", "int8", "k8v4")},
}


def attend(c, case, context=None):
    spec, in_python, batch, options = ATTENTION[case]
    layer = Layer(c, "attention", HEADS | spec, pages(**batch), in_python, context)
    v_dim = spec.get("v_head_dim", 64)
    k_cache, v_cache = layer.cache(5, 2, 4).transpose(1, 2), layer.cache(5, 4, 2, values=True)
    caches = {"k_cache": k_cache, "v_cache": v_cache}
    if "kv_format" not in spec:
        k_cache.normal_(), v_cache.normal_()
    scales = {name: x for name, x in options.items() if name in SCALES}
    layer.append(caches, k=halves(ROWS, 2, 64), v=halves(ROWS, 2, v_dim), **scales)
    results = {"out": halves(ROWS, 4, v_dim), "lse": torch.randn(4, ROWS).T}
    layer.run(results, q=halves(ROWS, 4, 64), **caches, **options)
    c.plan_destroy(layer.plan)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(x, marks=[pytest.mark.any_device] * (x in ("plain", "fp8_e4m3")))
        for x in ATTENTION
    ],
)
def test_attention(c, case):
    attend(c, case)


@pytest.mark.parametrize(
    "spec",
    [
        {"kv_format": "fp8_ds_mla", "shard": (0, 2, 1)},
        {"topk": 2, "extra_topk": 2},
        {"window": 3, "compress_ratio": 2},
    ],
)
def test_mla(c, spec):
    layer = Layer(
        c, "mla", {"heads": 3, "head_dim": 48, "v_dim": 32, "block_size": 4} | spec, pages()
    )
    cache, options = layer.cache(5, 4), {"scale": 0.2, "sinks": torch.randn(3)}
    layer.append({"k_cache": cache}, k=halves(ROWS, 48))
    if "kv_format" not in spec:
        extra, rows, slots = layer.cache(3, 3), halves(9, 48), torch.randperm(9)
        c.append(layer.plan, {"k": rows, "k_cache": extra, "slots": slots}, None)
        assert extra.view(9, 48)[slots].equal(rows)
        options |= {"extra_kv_cache": extra, "extra_block_table": ints([2, 0], [1, -1])}
    if "topk" in spec:
        options |= {"indices": torch.randint(4, 6, (ROWS, 2))}
        options |= {"extra_indices": torch.randint(3, (ROWS, 2))}
    results = {"out": halves(ROWS, 3, 32), "lse": torch.randn(ROWS, 3)}
    layer.run(results, q=halves(ROWS, 3, 48), kv_cache=cache, **options)


def test_deepseek_v4s_record_in_both_caches(c):
    sizes = {"heads": 2, "head_dim": 512, "v_dim": 512, "block_size": 4}
    spec = sizes | {"kv_format": "fp8_ds_v4_mla", "window": 3, "compress_ratio": 2}
    layer, rows, slots = Layer(c, "mla", spec, pages()), halves(9, 512), torch.randperm(9)
    cache, (extra, expected) = layer.cache(5, 4), layer.cache(2, 3, 3)
    layer.append({"k_cache": cache}, k=halves(ROWS, 512))
    c.append(layer.plan, {"k": rows, "k_cache": extra, "slots": slots}, None)
    octavo.append_mla(rows, expected, slots, kv_format="fp8_ds_v4_mla")
    assert extra.equal(expected)
    extras = {"extra_kv_cache": extra, "extra_block_table": ints([2, 0], [1, -1])}
    out, q = halves(2, ROWS, 2, 512)
    layer.run({"out": out}, q=q, kv_cache=cache, scale=0.05, **extras)


@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        ({}, [2]),
        ({"compress_ratio": 2, "tail": True}, [3]),
        ({"index_block_size": 2, "local_blocks": 1}, [3, 2]),
    ],
)
def test_indexer(c, spec, shape):
    layer = Layer(
        c, "indexer", {"heads": 3, "head_dim": 16, "block_size": 4, "topk": 2} | spec, pages()
    )
    cache = layer.cache(5, 4).normal_()
    layer.append({"k_cache": cache}, k=halves(ROWS, 16))
    weights = TYPES["octavo_array"]() if "index_block_size" in spec else torch.rand(ROWS, 3)
    out, q = torch.zeros(ROWS, *shape, dtype=torch.int32), halves(ROWS, 3, 16)
    c.run_indexer(layer.plan, {"q": q, "weights": weights, "k_cache": cache, "out": out}, None)
    assert out.equal(layer.binding.run(q, weights if torch.is_tensor(weights) else None, cache))


@pytest.mark.any_device
@pytest.mark.parametrize("kind", ["gated_delta", "mamba2", "conv1d"])
def test_recurrent_layers(c, kind):
    (a, b), x, gates = halves(2, ROWS, 2, 16), halves(ROWS, 4, 8), torch.rand(2, ROWS, 4)
    spec, state, inputs = {
        "gated_delta": (
            {"k_heads": 2, "v_heads": 4, "k_dim": 16, "v_dim": 8, "normalize_qk": True},
            torch.randn(4, 4, 16, 8),
            {"q": a, "k": b, "v": x, "g": -gates[0], "beta": gates[1], "scale": 0.7},
        ),
        "mamba2": (
            {"heads": 4, "groups": 2, "head_dim": 8, "state_dim": 16},
            torch.randn(4, 4, 8, 16),
            {"x": x, "dt": gates[0], "A": -torch.rand(4), "B": a, "C": b, "D": torch.rand(4)},
        ),
        "conv1d": (
            {"channels": 32, "width": 3, "activation": "silu"},
            halves(4, 2, 32),
            {"x": x.flatten(1), "weight": halves(32, 3), "bias": halves(32)},
        ),
    }[kind]
    batch = {"query_lens": ints(5, 2), "state_slots": ints(2, 0), "has_state": ints(1, 0)}
    layer = Layer(c, kind, spec, batch | {"save_slots": ints(-1, -1, 3, -1, 2, -1, 1)})
    layer.run({"state": state, "out": inputs.get("x", x).clone()}, **inputs)


def test_append_at_slots_needs_no_step_and_takes_one_scale_for_all_heads(c):
    spec = HEADS | {"dtype": BF16, "kv_format": "fp8_e4m3"}
    plan = c.result("plan_attention", spec, PAGED, None)
    (k, v), slots = halves(2, 3, 2, 64), ints(7, -1, 2)
    caches = torch.zeros(2, 2, 2, 4, 2, 64, dtype=torch.float8_e4m3fn)
    arguments = {"k": k, "v": v, "k_cache": caches[0, 0], "v_cache": caches[0, 1], "slots": slots}
    c.append(plan, arguments | {"k_scale": torch.tensor([0.5])}, None)
    octavo.append_kv(k, v, *caches[1], slots, k_scale=0.5)
    assert raw(caches[0]) == raw(caches[1]) != raw(torch.zeros_like(caches[0]))


def test_linear_and_merge_states(c):
    x, weight, bias, out = halves(3, 16), halves(16, 5).T, halves(5), halves(3, 5)
    c.linear({"x": x, "weight": weight, "bias": bias, "out": out}, None)
    assert raw(out) == raw(octavo.linear(x, weight, bias))
    (*outs, out), (*lses, lse) = halves(4, 2, 4, 8), torch.randn(4, 2, 4)
    c.merge_states({"parts": 3, "outs": outs, "lses": lses, "out": out, "lse": lse}, None)
    assert [raw(out), raw(lse)] == list(map(raw, octavo.merge_states(outs, lses)))


def test_an_executor_does_the_work_and_changes_no_bit(c):
    seen = []

    @TYPES["octavo_executor"]
    def backwards(user, count, work, task):
        seen.append((user, count))
        for i in reversed(range(count)):
            work(task, i)

    x, weight = halves(64, 512), halves(512, 512)
    for context in ({"threads": 3, "executor": backwards, "user": 7}, {"threads": 3}):
        out = halves(64, 512)
        c.linear({"x": x, "weight": weight, "out": out}, context)
        assert raw(out) == raw(octavo.linear(x, weight))
        attend(c, "window", context)
    assert (7, 3) in seen


@pytest.mark.cuda_only
@only_on("emulated")
def test_a_stream_gets_all_work(c):
    layer = Layer(c, "attention", HEADS, pages())
    caches = {name: halves(5, 4, 2, 64) for name in ("k_cache", "v_cache")}
    arguments = {"q": halves(ROWS, 4, 64), "out": halves(ROWS, 4, 64), **caches}
    devices.current.controls.take_calls()
    c.run_attention(layer.plan, arguments, {"stream": 4096})
    launches = [x for x in devices.current.controls.take_calls() if x.startswith("launch")]
    assert {launch.split(" on ")[-1] for launch in launches} == {"4096"}


def test_the_pool_agrees_with_pythons(c):
    layout = {"kv_blocks": 6, "kv_block_size": 4, "kernel_block_size": 2, "shared": True}
    options = {"prefix_cache": True, "window": 6, "state_slots": 9, "speculate": 1}
    pool = c.result("pool_create", layout | options)
    twin = octavo.BlockPool(layout := octavo.CacheLayout(**layout), **options)
    tokens, salt = torch.arange(11), ints(*b"a\0b", dtype=torch.uint8)
    prompt = {"tokens": tokens, "num_tokens": 11, "salt": salt, "salt_bytes": 3}

    def agree(*requests):
        info = c.result("pool_get_info", pool, kind="pool_info")
        for name, _ in info._fields_[1:]:
            assert getattr(info, name) == getattr(layout if hasattr(layout, name) else twin, name)
        table, expected = torch.zeros(len(requests), 9, dtype=torch.int32), twin.table(requests)
        c.pool_table(pool, longs(*requests), len(requests), 9, table)
        assert table[:, : expected.shape[1]].tolist() == expected.tolist()
        assert (table[:, expected.shape[1] :] == layout.pad_block).all()

    assert c.result("pool_admit", pool, 1, prompt, NO_LIMIT) == twin.admit(1, tokens, salt=b"a\0b")
    c.pool_reserve(pool, 1, 12), twin.reserve(1, 12)
    step = ints(9), ints(9, dtype=torch.uint8), torch.zeros(12, dtype=torch.int32)
    c.pool_state_step(pool, longs(1), 1, longs(12), longs(1), *step)
    assert [x.tolist() for x in step] == [x.tolist() for x in twin.state_step([1], [12], [1])]
    c.pool_commit(pool, 1, tokens, 11), twin.commit(1, tokens)
    agree(1)

    copies, (pages, states) = c.result("pool_fork", pool, 1, 2, kind="fork_copies"), twin.fork(1, 2)
    assert (copies.pages, copies.states) == (2, 1)
    assert [(copies.from_page + i, copies.to_page + i) for i in (0, 1)] == list(map(tuple, pages))
    assert [(copies.from_slot, copies.to_slot)] == list(map(tuple, states))
    pools = longs(pool)
    hits = [({}, NO_LIMIT), ({}, 7), ({"salt_bytes": 2}, 99), ({"salt": 0, "salt_bytes": 0}, 99)]
    found = [c.result("pool_lookup", pools, 1, prompt | other, limit) for other, limit in hits]
    assert found == [8, twin.lookup(tokens, 7, salt=b"a\0b"), 0, 0]
    assert c.result("pool_admit", pool, 3, prompt, 8) == twin.admit(3, tokens, 8, salt=b"a\0b") == 8
    c.pool_release_before(pool, 2, 5), twin.release_before(2, 5)
    assert c.result("pool_truncate", pool, 1, 10) == twin.truncate(1, 10) == 8
    agree(1, 2, 3)

    with pytest.raises(Failure, match=r"^POOL_FULL .* 99 more tokens of request 1"):
        c.pool_reserve(pool, 1, 99)
    with pytest.raises(Failure, match="columns is 5, but a request has 6 pages"):
        c.pool_table(pool, longs(2), 1, 5, torch.zeros(5))
    with pytest.raises(Failure, match="salt is given, but salt_bytes is 0"):
        c.result("pool_admit", pool, 4, prompt | {"salt_bytes": 0}, 0)
    with pytest.raises(Failure, match="copies is NULL"):
        c.pool_fork(pool, 1, 4, None)
    with pytest.raises(Failure, match="cached is NULL"):
        c.pool_admit(pool, 4, prompt, 0, None)
    with pytest.raises(Failure, match="request 4 is not in the pool"):
        c.pool_free_request(pool, 4)
    c.pool_free_request(pool, 2), twin.free(2)
    agree(3, 1)
    c.pool_destroy(pool)


@pytest.mark.parametrize("name", [x for x in FUNCTIONS if FUNCTIONS[x][0] == "octavo_status"])
def test_null_is_refused(c, name):
    with pytest.raises(Failure, match=rf"^INVALID_ARGUMENT octavo_{name}: \w+ is NULL"):
        getattr(c, name)(*(None if "*" in kind else 1 for kind, _ in FUNCTIONS[name][1]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rank": 0}, "the rank of q is 0"),
        ({"rank": 5}, "the rank of q is 5"),
        ({"rank": 2**32 + 3}, "the rank of q is 4294967299"),
        ({"rank": 0, "data": None}, "q is absent, but is required"),
        ({"data": None}, "q starts at address 0"),
        ({"dtype": 0}, "^WRONG_DTYPE .* the dtype of q is 0"),
        ({"dtype": 9}, "^WRONG_DTYPE .* the dtype of q is 9"),
        ({"dtype": 1}, "^WRONG_DTYPE octavo_run_attention: q is float32, but must be bfloat16"),
        ({"strides": (256, 64, 1)}, "q has strides, but its `strided` is 0"),
        ({"shape": (2**62, 4, 64)}, "no address space holds"),
        ({"device": (0, 1)}, r"the device of q is \{0, 1\}"),
        ({"device": (1, -1)}, r"the device of q is \{1, -1\}"),
        ({"device": (1, 0)}, "q is on cuda:0, but must be on the CPU"),
    ],
)
def test_a_bad_array_is_refused(c, changes, message):
    layer, q, out = (
        Layer(c, "attention", HEADS, pages()),
        c.array(halves(ROWS, 4, 64)),
        torch.zeros(ROWS, 4, 64),
    )
    for name, value in changes.items():
        setattr(q, name, value)
    caches = dict.fromkeys(("k_cache", "v_cache"), halves(5, 4, 2, 64))
    with pytest.raises(Failure, match=message):
        c.run_attention(layer.plan, {"q": q, "out": out, **caches}, None)
    assert not out.any()


@pytest.mark.parametrize(
    ("spec", "context", "message"),
    [
        ({"size": 0}, None, r"spec->size is 0, but must be sizeof\(\*spec\)"),
        ({"size": 8}, None, "spec->size is 8"),
        ({"size": 2**40}, None, "spec->size is 1099511627776"),
        ({"kv_format": "fp8"}, None, "kv_format is 'fp8', but must be 'fp8_e4m3' or .* or NULL"),
        ({"kv_format": "fp8_ds_mla"}, None, "but attention takes only"),
        ({"window": -1}, None, "window is -1"),
        ({}, {"threads": 2**32 + 1}, "context->threads is 4294967297"),
        ({}, {"executor": TYPES["octavo_executor"](print)}, "context->threads is 0"),
    ],
)
def test_a_bad_spec_gives_no_plan(c, spec, context, message):
    plan = longs(1)
    with pytest.raises(Failure, match=message):
        c.plan_attention(HEADS | {"dtype": BF16} | spec, PAGED, context, plan)
    assert plan == 0


def test_a_plan_refuses_calls_that_are_not_its_own(c):
    layer = Layer(c, "mla", {"heads": 1, "head_dim": 8, "v_dim": 8, "block_size": 4}, pages())
    with pytest.raises(Failure, match="octavo_run_attention: plan is from octavo_plan_mla"):
        c.run_attention(layer.plan, {}, None)
    with pytest.raises(Failure, match="v is given, but MLA"):
        c.append(layer.plan, {"v": halves(1)}, None)
    with pytest.raises(Failure, match="scale is 0, but MLA has no default"):
        c.run_mla(layer.plan, {}, None)
    with pytest.raises(Failure, match=r"octavo_bind: kv_lens\[0\] is 13"):
        layer.bind(pages(kv_lens=ints(13, 6)))
    with pytest.raises(Failure, match="the plan holds no step"):
        c.run_mla(layer.plan, {}, None)


def test_structs_of_older_and_newer_callers(c):
    def words(*values, size=None):
        return longs(size or 8 * (len(values) + 1), *values)

    def info_of(spec, info):
        c.pool_get_info(c.result("pool_create", spec), info)
        return info.tolist()[1:]

    assert info_of(words(3, 4, 2, size=24), words(9, 9, 9, size=24)) == [4, 3, 9]
    assert info_of(words(3, 4, *[0] * 20), words(*[9] * 20)) == [4, 3, 3, 3] + [0] * 16
    with pytest.raises(Failure, match=r"spec sets a field at byte 176, .* use a newer library"):
        c.result("pool_create", words(3, 4, *[0] * 19, 1))


def test_each_thread_has_its_own_message(c):
    with pytest.raises(Failure):
        c.linear(None, None)
    seen = []
    thread = threading.Thread(target=lambda: seen.append(c_api.library().octavo_last_error()))
    thread.start(), thread.join()
    assert (seen, c_api.library().octavo_last_error()) == ([b""], b"octavo_linear: args is NULL")
    assert c_api.library().octavo_version().decode() == octavo.__version__


def test_the_library_exports_the_header_and_nothing_else():
    path = c_api.built("src/c_api/liboctavo_c.so")
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", path], text=True)
    exported = set(re.findall(r" [^A] (\S+)", symbols))
    assert exported == {f"octavo_{name}@@OCTAVO_1" for name in FUNCTIONS}
    assert "[liboctavo_c.so.1]" in subprocess.check_output(["readelf", "-d", path], text=True)


def test_what_was_released_stays():
    """c_abi.txt may gain lines, and a struct with a size may gain fields at its end."""
    released = (ROOT / "tests/python/c_abi.txt").read_text("utf-8").splitlines()
    current = c_api.declarations()
    for line in released:
        grows = "{ size_t size;" in line
        assert any(own.startswith(line) if grows else own == line for own in current), line
    assert current == released, "add the new declarations to c_abi.txt"
