"""What is particular to the CUDA back end. It runs with --device emulated or --device cuda."""

import math
import re

import pytest
import torch

import devices
import octavo
import shim
from octavo import _core
from support import DTYPES, FP8, WILD_PAGE, MlaStep, Step, random_lists, raw

pytestmark = pytest.mark.cuda_only

# A split decode, a draft tree's worth of queries, a prefill, and a short decode.
SEQS = [(1, 600), (3, 70), (37, 45), (1, 5)]
LAYERS = {
    "attention": lambda: Step(SEQS),
    "fp8": lambda: Step(SEQS, kv_scales=(0.02, [0.5, 0.1]), sinks=[1, 2, 3, 4]),
    "mla": lambda: MlaStep(SEQS, heads=2),
    "sparse": lambda: MlaStep(SEQS, heads=2, lists=random_lists(SEQS, 24)),
}


def only_on(name):
    is_other = getattr(devices.current, "name", None) != name
    return pytest.mark.skipif(is_other, reason=f"needs --device {name}")


class Resident:
    """A step whose arrays all stay on the device, as an engine's do. Nothing is checked for it."""

    def __init__(self, step, **limits):
        self.step, self.mirror = step, devices.Mirror()
        self.plan = _core.Plan(step.spec, **step.limits | limits, device="cuda")
        step.scratch = step.memory.array(self.plan.scratch_bytes, dtype=torch.uint8)
        self.scratch = self.mirror(step.scratch)
        self.to_append = self.place(step.append_arguments())
        self.to_run = self.place(step.run_arguments())

    def place(self, arguments):
        tensors = {name: shim.as_tensor(name, value) for name, value in arguments.items()}
        return {name: self.mirror(x) if torch.is_tensor(x) else x for name, x in tensors.items()}

    def bind(self, **changes):
        batch = _core.Batch(**self.place(self.step.batch_arguments() | changes))
        with self.mirror.on_device():
            self.binding = self.plan.bind(self.scratch, batch)
        return self

    def launch(self):
        if self.to_run.get("indices") is None:  # A sparse step has no pages for its own tokens.
            self.binding.append(**self.to_append)
        self.binding.run(**self.to_run)

    def do(self, work=None):
        with self.mirror.on_device():
            (work or self.launch)()
        self.step.memory.check_guards()
        return self


def is_padding(step, rows):
    return not any(raw(step.out[rows])) and bool(step.lse[rows].isneginf().all())


def caches_of(step):
    return [raw(cache) for cache in step.caches().values()]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_graph_replays_for_later_batches(layer):
    step, clean = LAYERS[layer](), LAYERS[layer]().run().check()
    resident = Resident(step).bind(num_seqs=0).do()
    graph = devices.current.capture(resident.launch)
    inputs = [name for name in ("q", "k", "v", "indices") if getattr(step, name, None) is not None]
    for order in ([3, 0], [2, 1, 0, 3], [], [1]):
        rows = [row for seq in order for row in range(step.tokens)[step.rows(seq)]]
        for name in inputs:
            getattr(step, name)[: len(rows)] = getattr(clean, name)[rows]
        if len(order) == len(SEQS) and layer != "sparse":
            step.erase_own_keys()
        batch = step.batch_arguments()
        lengths = {name: torch.tensor(batch[name])[order] for name in ("query_lens", "kv_lens")}
        resident.bind(**lengths, block_table=step.table[order]).do(graph.replay).binding.check()
        assert raw(step.out[: len(rows)]) == raw(clean.out[rows])
        assert raw(step.lse[: len(rows)]) == raw(clean.lse[rows])
        assert is_padding(step, slice(len(rows), None))
        assert caches_of(step) == caches_of(clean)


def test_a_graph_may_hold_bind_too():
    step, clean = Step(SEQS), Step(SEQS).run()
    query_lens = torch.zeros(len(SEQS), dtype=torch.int32)
    resident = Resident(step).bind(query_lens=query_lens).do()
    batch = _core.Batch(**resident.place(step.batch_arguments() | {"query_lens": query_lens}))
    graph = devices.current.capture(
        lambda: resident.plan.bind(resident.scratch, batch).run(**resident.to_run)
    )
    query_lens[:] = torch.tensor(step.query_lens)
    resident.do(graph.replay)
    assert raw(step.out) == raw(clean.out)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_cannot_hold_an_argument_on_the_host_nor_a_check():
    resident = Resident(Step(SEQS)).bind()
    resident.to_run["sinks"] = [0.0] * 4
    with pytest.raises(ValueError, match="while a graph is captured, every array must be on cuda"):
        devices.current.capture(lambda: resident.binding.run(**resident.to_run))
    with pytest.raises(ValueError, match="check: a graph is being captured, but this call waits"):
        devices.current.capture(resident.binding.check)


@only_on("emulated")
@pytest.mark.parametrize("layer", LAYERS)
def test_append_and_run_only_launch_and_always_the_same(layer):
    resident, controls, calls = Resident(LAYERS[layer]()), devices.current.controls, []
    for num_seqs in (0, 1, 4):
        with resident.bind(num_seqs=num_seqs).mirror.on_device():
            controls.take_calls()
            resident.launch()
            calls.append(controls.take_calls())
    assert calls[0] == calls[1] == calls[2]
    assert {call.split()[0] for call in calls[0]} == {"launch"}


@only_on("cuda")
@pytest.mark.parametrize("layer", LAYERS)
def test_work_goes_to_the_callers_stream_and_neither_waits_nor_allocates(layer):
    step, clean = LAYERS[layer](), LAYERS[layer]().run()
    resident, stream = Resident(step).bind().do(), torch.cuda.Stream()
    q = resident.to_run["q"]
    with resident.mirror.on_device():
        late = q.clone()
        q.fill_(math.nan)
        torch.cuda.synchronize()
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**9)
            q.copy_(late)
            resident.launch()
        assert not stream.query()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        stream.synchronize()
    assert raw(step.out) == raw(clean.out)


def table_with(step, row, column, page):
    table = step.table.long()
    table[row, column] = page
    return {"block_table": table}


def parents_with(*second):
    return {"parents": [-1, *second, *range(-1, 36), -1]}


# Each spoils sequence 1. After a bad query_len, nobody knows where the later tokens lie.
BAD_BATCHES = [
    ({"query_lens": [1, -3, 37, 1]}, [1, 2, 3], "query_lens[1] is -3"),
    ({"query_lens": [1, 2**32 + 3, 37, 1]}, [1, 2, 3], "query_lens[1] is 4294967299"),
    ({"query_lens": [1, 45, 37, 1]}, [1, 2, 3], "sum(query_lens) is 84, but must be from 0 to 45"),
    ({"kv_lens": [600, -1, 45, 5]}, [1], "kv_lens[1] is -1"),
    ({"kv_lens": [600, 604, 45, 5]}, [1], "kv_lens[1] is 604, but must be from 0 to 603"),
    ({"kv_lens": [600, 2**32 + 70, 45, 5]}, [1], "kv_lens[1] is 4294967366"),
    ({"q_starts": [599, -2, 8, 4]}, [1], "q_starts[1] is -2"),
    ({"kv_starts": [0, 2**31 - 1, 0, 0]}, [1], "kv_starts[1] is 2147483647"),
    ({"ranges": [[], [(2, 6), (6, 9)], [], []]}, [1], "ranges[1][1] is (6, 9)"),
    (parents_with(-1, 0, 2), [1], "parents[3] is 2"),
    (parents_with(-1, 0, 0) | {"causal": [True, False, True, True]}, [1], "sequence 1 a tree of 3"),
    (lambda step: table_with(step, 1, 2, -1), [1], "block_table[1][2] is -1"),
    (lambda step: table_with(step, 1, 4, step.blocks), [1], "block_table[1][4] is 50"),
    (lambda step: table_with(step, 1, 0, 2**32), [1], "block_table[1][0] is 4294967296"),
]


@pytest.mark.parametrize(
    ("change", "lost", "message"), BAD_BATCHES, ids=[x[2] for x in BAD_BATCHES]
)
def test_a_bad_sequence_is_flagged_and_becomes_padding(change, lost, message):
    step, clean = Step(SEQS), Step(SEQS).run()
    for seq in lost:
        step.v[step.rows(seq)] = 9
    resident = Resident(step).bind(**change(step) if callable(change) else change).do()
    with pytest.raises(ValueError, match=re.escape(message)):
        resident.binding.check()
    for seq in range(len(SEQS)):
        assert (
            is_padding(step, step.rows(seq)) if seq in lost else step.bits(seq) == clean.bits(seq)
        )
    assert caches_of(step) == caches_of(clean)
    resident.bind().binding.check()


@pytest.mark.parametrize("call", ["append", "run"])
def test_too_few_rows_make_the_whole_step_padding(call):
    step = Step(SEQS)
    step.erase_own_keys()
    before = caches_of(step)
    step.q, step.k, step.v, step.out, step.lse = (
        array[:41] for array in (step.q, step.k, step.v, step.out, step.lse)
    )
    resident = Resident(step).bind()
    resident.do(lambda: getattr(resident.binding, call)(**getattr(resident, f"to_{call}")))
    with pytest.raises(ValueError, match="is 42, but an array of tokens has only 41 rows"):
        resident.binding.check()
    assert caches_of(step) == before
    assert is_padding(step, slice(None)) == (call == "run")


@pytest.mark.parametrize(
    ("second", "table", "stored", "message"),
    [
        (1, [[0], [1], [2]], [[0, 3], [2, 0]], r"token [12] was not appended: kv_lens must count"),
        (5, [[0], [0], [2]], [[0, 4], [2, 0]], r"token [01] was not appended: .* another token"),
    ],
)
def test_a_token_without_a_slot_of_its_own_is_flagged(second, table, stored, message):
    step = Step([(1, 4), (2, 5), (1, 1)])
    step.v_cache.fill_(math.nan)
    resident = Resident(step).bind(kv_lens=[4, second, 1], block_table=table).do()
    with pytest.raises(ValueError, match=message):
        resident.binding.check()
    assert (~step.v_cache.isnan()).any(-1).any(-1).nonzero().tolist() == stored


@pytest.mark.parametrize("index", [70, WILD_PAGE, 40])
def test_a_token_with_a_bad_index_is_flagged_and_sees_no_key(index):
    lists = [[[3, 20]], [[0, 1], [69, -1]]]
    step, clean = (MlaStep([(1, 40), (2, 70)], heads=2, lists=lists) for _ in range(2))
    step.indices[1, 1] = index  # No query sees key 40, so its page is wild.
    resident = Resident(step).bind().do()
    with pytest.raises(ValueError, match=rf"indices\[1\]\[1\] is {index}"):
        resident.binding.check()
    assert is_padding(step, slice(1, 2))
    assert raw(step.out[[0, 2]]) == raw(clean.run().out[[0, 2]])


@pytest.mark.parametrize("byte", [0, 0xFF])
def test_overwritten_scratch_is_flagged_and_all_is_padding(byte):
    step = Step(SEQS)
    resident = Resident(step).bind()
    step.scratch.fill_(byte)
    with pytest.raises(ValueError, match="scratch no longer holds this binding"):
        resident.do().binding.check()
    assert is_padding(step, slice(None))


def test_one_call_skips_bad_metadata_on_the_device(monkeypatch):
    step = Step(SEQS).run()
    before = caches_of(step)
    monkeypatch.setattr(shim, "metadata_on_device", True)
    batch = step.batch_arguments() | table_with(step, 1, 0, WILD_PAGE)
    out = octavo.attention(step.q, **step.caches(), **batch)
    step.out[step.rows(1)] = 0
    assert raw(out) == raw(step.out)
    octavo.append_kv(step.k[:2], step.v[:2], **step.caches(), slots=[step.blocks * 16, 2**32])
    assert caches_of(step) == before


@pytest.mark.parametrize("bad", [{}, {"kv_lens": [600, 9999, 45, 5]}], ids=["good", "bad"])
def test_batch_slots_are_those_of_append_and_a_bad_sequence_has_none(bad):
    step, out = Step(SEQS), torch.empty(50, dtype=torch.int64)
    resident = Resident(step)
    batch = resident.place(step.batch_arguments() | bad)
    arrays = [batch[name] for name in ("query_lens", "kv_lens", "block_table")]
    placed = resident.mirror(out)
    resident.do(lambda: _core._batch_slots(*arrays, 16, placed))
    if bad:
        step.slots[step.rows(1)] = [-1] * 3
    assert out.tolist() == step.slots + [-1] * 8


def shifted(step, name):
    tensor = getattr(step, name)
    setattr(step, name, step.memory.array(*tensor.shape[:-1], 72, dtype=tensor.dtype)[..., 4:68])
    return step


def plan_for(spec):
    return octavo.Plan(spec, num_blocks=1, max_tokens=1, max_seqs=1, max_kv_len=1)


def one_call(step):
    options = step.batch_arguments() | {"kv_format": step.kv_format}
    return octavo.attention(step.q, **step.caches(), **options)


REFUSALS = [
    ("float32", lambda: Step(SEQS, dtype=torch.float32).plan()),
    ("float32", lambda: one_call(Step(SEQS, dtype=torch.float32))),
    ("float32", lambda: MlaStep(SEQS, dtype=torch.float32).plan()),
    ("nvfp4", lambda: Step(SEQS, kv_format="nvfp4").plan()),
    ("nvfp4", lambda: one_call(Step(SEQS, kv_format="nvfp4"))),
    (
        "nvfp4",
        lambda: octavo.append_kv(
            **Step([(1, 1)], kv_format="nvfp4").append_arguments(), slots=[0] * 4, kv_format="nvfp4"
        ),
    ),
    ("520", lambda: Step(SEQS, dims=(520, 64)).plan()),
    ("520", lambda: one_call(Step(SEQS, dims=(64, 520)))),
    ("640", lambda: MlaStep(SEQS, dims=(640, 512)).plan()),
    ("520", lambda: MlaStep(SEQS, dims=(576, 520)).plan()),
    ("float32", lambda: plan_for(octavo.IndexerSpec(2, 64, 16, "float32", topk=4))),
    ("264", lambda: plan_for(octavo.IndexerSpec(2, 264, 16, "bfloat16", topk=4))),
    ("12", lambda: plan_for(octavo.IndexerSpec(2, 12, 16, "bfloat16", topk=4))),
    (
        "65 parts",
        lambda: octavo.merge_states([torch.zeros(1, 1, 8)] * 65, [torch.zeros(1, 1)] * 65),
    ),
    ("size of 3", lambda: octavo.merge_states([torch.zeros(1, 1, 3)], [torch.zeros(1, 1)])),
    ("72", lambda: Step(SEQS, dims=(72, 64), kv_scales=(1.0, 1.0)).plan()),
    ("20", lambda: MlaStep(SEQS, dims=(20, 16)).plan()),
    ("fp8_ds_mla", lambda: MlaStep(SEQS, dims=(192, 128), kv_format="fp8_ds_mla").plan()),
    ("pages of 16", lambda: Step(SEQS).plan(num_blocks=1 << 27)),
]


@pytest.mark.parametrize(("name", "call"), REFUSALS, ids=[name for name, _ in REFUSALS])
def test_what_cuda_lacks_is_refused_by_name(name, call):
    with pytest.raises((TypeError, ValueError), match="CUDA does not support") as refusal:
        call()
    assert name in str(refusal.value).lower()


@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache", "out", "k", "v"])
def test_rows_must_start_on_16_bytes(name):
    step = shifted(Step([(1, 5)]), name)
    binding = step.bind()
    with pytest.raises(ValueError, match=rf"layout of {name}, .* multiples of 16"):
        binding.append(**step.append_arguments()) if name in "kv" else step.run(binding)


@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache", "out", "lse"])
def test_data_on_the_host_is_refused(name):
    resident = Resident(Step([(1, 5)])).bind()
    with pytest.raises(ValueError, match=f"{name} is on the CPU, but must be on cuda:0"):
        resident.binding.run(**resident.to_run | {name: getattr(resident.step, name)})


@pytest.mark.parametrize("layer", LAYERS)
def test_bits_do_not_depend_on_where_the_metadata_lies(layer, monkeypatch):
    bits = set()
    for on_device in (False, True):
        monkeypatch.setattr(shim, "metadata_on_device", on_device)
        step = LAYERS[layer]().run()
        bits.add((raw(step.out), raw(step.lse)))
    assert len(bits) == 1


LONG = {
    "decode": lambda: Step([(1, 1500), (1, 9)], sinks=[0.5] * 4),
    "verify": lambda: Step([(5, 900), (1, 9)], heads=(4, 1), dims=(128, 128), window=800),
    "canvas": lambda: Step([(128, 800), (1, 9)], heads=(1, 1), causal=False, dtype=torch.bfloat16),
    "mla": lambda: MlaStep([(1, 800), (1, 9)], heads=4),
    "sparse": lambda: MlaStep([(1, 2000)], heads=4, lists=random_lists([(1, 2000)], 1024)),
}


@pytest.mark.parametrize("layer", LONG)
def test_bits_do_not_depend_on_the_blocks_or_on_who_folds(layer, kernel):
    bits, split = set(), set()
    for blocks in (1, 2, 7, 300):
        step = LONG[layer]()
        binding = step.bind(step.plan(max_threads=blocks))
        first = binding.describe()["sequences"][0]
        assert len(first["segments"]) > 1
        split.add(first["split"])
        bits.add(step.run(binding).bits(0))
    step.check()
    assert split == {False, True}
    assert len(bits) == 1


@pytest.mark.large
def test_past_the_budget_for_partials_a_block_folds():
    step = Step([(256, 1100)] * 3, heads=(64, 1), dims=(8, 256))
    binding = step.bind(step.plan(max_threads=1000))
    # The scratch has room for two runs of each row, but there are three segments.
    for sequence in binding.describe()["sequences"]:
        assert sequence["tasks"] == 2 * 256 * 64 // sequence["tile_rows"]
    assert step.run(binding).bits(0) == step.bits(2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256, 512, 576])
def test_every_tile_of_every_kernel(dim, fp8, dtype, kernel):
    seqs = [(1, 150), (8, 70), (9, 70), (16, 70), (75, 100)]
    if dim == 576:
        step = MlaStep(seqs, heads=2, dtype=dtype, kv_format="fp8_ds_mla" if fp8 else None)
    else:
        scales = (0.02, 0.1) if fp8 else None
        step = Step(seqs, heads=(2, 1), dims=(dim, dim), dtype=dtype, kv_scales=scales)
    binding = step.bind(step.plan(max_threads=1))  # Among more blocks, a tile may be halved.
    rows = [sequence["tile_rows"] for sequence in binding.describe()["sequences"]]
    if kernel == "hopper" and dim != 512:
        assert rows == [64, 64, 64, 64, 64 if dim == 576 else 128]
    else:
        assert rows == [16, 16, 32, 32, {64: 128, 128: 128, 256: 64}.get(dim, 32)]
    step.run(binding).check()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_fp8_code_is_read_and_written_exactly(dtype, kernel):
    values = torch.arange(256, dtype=torch.uint8).view(FP8).view(1, 1, 256)
    caches = torch.zeros(2, 1, 1, 1, 256, dtype=FP8)
    octavo.append_kv(torch.zeros_like(values, dtype=dtype), values.to(dtype), *caches, [0])
    out = octavo.attention(torch.zeros(1, 1, 256, dtype=dtype), *caches, [1], [1], [[0]])
    for got in (caches[1, 0], out):
        torch.testing.assert_close(got.float(), values.float(), rtol=0, atol=0, equal_nan=True)


@only_on("emulated")
def test_the_emulator_shows_each_barrier_and_wait_that_attention_loses(kernel):
    controls, met, shown = devices.current.controls, set(), set()
    for step in (Step([(1, 300), (140, 0), (9, 70)]), LAYERS["fp8"](), LAYERS["mla"]()):
        resident = Resident(step, max_threads=1).bind()
        controls.reset(0)
        expected = raw(resident.do().step.out)
        met.update(sites := controls.sites())
        for site in sorted(set(sites) - shown):
            resident.bind()
            controls.drop(site)
            try:
                if any(raw(resident.do().step.out) != expected for _ in range(3)):
                    shown.add(site)
            except RuntimeError:
                shown.add(site)
            controls.drop("")
    waits = {"sync_block", "wait_copies"}
    if kernel == "hopper":
        waits |= {"sync_threads", "wait_for_phase", "wait_products"}
    assert {site.split()[0] for site in met} >= waits
    # The lanes of a consumer also meet in a shuffle next to each sync_warp. Only on a GPU does a
    # shuffle leave their reads and writes unordered.
    assert shown >= {site for site in met if not site.startswith("sync_warp at consumer.h")}


@only_on("emulated")
@pytest.mark.parametrize(
    "model_type", ["gpt_oss", "deepseek_v32", "deepseek_v4", "bamba", "qwen4_exp_text"]
)
def test_a_model_runs_on_the_kernels(model_type, logits, monkeypatch):
    import test_gpu

    monkeypatch.setattr(test_gpu, "GPU", "cpu")
    devices.current.controls.take_calls()
    test_gpu.check_runner(test_gpu.tiny_model(model_type), logits, max_tokens=32, speculate=2)
    assert any("Attend" in call for call in devices.current.controls.take_calls())
