"""The neighbours of test_fault_cases.py, on every path through the kernels.

A path is a layer, a cache format, a dtype, a narrow or a wide tile, and a context of one segment
or several. Several are run both by one task and split over many, with the same bits.
"""

import dataclasses
import itertools
import math

import pytest
import torch

import octavo
from support import DTYPES, MlaStep, Step, pick, poisoned, random_lists, raw

pytestmark = pytest.mark.any_device

#: Query heads per KV head. With the few tokens here, these make the tile on every instruction set.
GROUPS = {"narrow": 1, "wide": 49}
#: The keys that make such a tile worth splitting.
LONG = {"narrow": pick(4000, 1024), "wide": 1024}
#: Threads, or blocks of them.
MANY = pick(4, 64)


@dataclasses.dataclass
class Path:
    layer: str
    kv_format: str | None
    dtype: torch.dtype
    tile: str
    context: str

    def __str__(self):
        return "-".join(str(x).removeprefix("torch.") for x in vars(self).values() if x)

    @property
    def keys(self):
        return LONG[self.tile] if self.context == "long" else 0

    def step(self, seqs, *, group=None, dim=32, **options):
        """Each sequence that has keys gets the path's context before them."""
        seqs = [(n, kv_len and kv_len + self.keys) for n, kv_len in seqs]
        group = group or GROUPS[self.tile]
        options |= {"dtype": self.dtype, "kv_format": self.kv_format}
        if self.layer == "attention":
            scales = self.kv_format and (0.25, [0.5, 0.03])
            return Step(seqs, heads=(2 * group, 2), dims=(dim, dim), kv_scales=scales, **options)
        latent = pick(dim, 512) if self.kv_format else dim
        if self.layer == "sparse":
            options.setdefault("lists", random_lists(seqs, 20 + self.keys, gaps=0))
        return MlaStep(seqs, heads=group, dims=(latent + 16, latent), **options)

    def run(self, step):
        results = set()
        for threads in [1, MANY] if self.keys else [2]:
            octavo.set_num_threads(threads)
            step.out.view(torch.uint8).fill_(0xFF)
            step.lse.fill_(math.nan)
            step.run(step.bind(step.plan(max_threads=threads)))
            results.add((raw(step.out), raw(step.lse)))
        assert len(results) == 1
        return step


def paths(*layers):
    """The quick suite takes bfloat16 and short contexts, and the emulator a few long ones."""
    formats = {"attention": ["fp8_e4m3", "k8v4", *pick(["nvfp4"], [])]}
    cases = []
    for layer in layers:
        storages = [(None, dtype) for dtype in DTYPES]
        storages += [(name, torch.bfloat16) for name in formats.get(layer, ["fp8_ds_mla"])]
        for storage, tile, context in itertools.product(storages, GROUPS, ["short", "long"]):
            path, marks = Path(layer, *storage, tile, context), []
            if path.keys or path.dtype != torch.bfloat16:
                marks.append(pytest.mark.slow)
            if path.keys and (storage, tile) != ((None, torch.float16), "narrow"):
                marks.append(pytest.mark.large)
            cases.append(pytest.param(path, id=str(path), marks=marks))
    return pytest.mark.parametrize("path", cases)


each_path = paths("attention", "mla", "sparse")
each_dense_path = paths("attention", "mla")


def cache_bytes(step):
    return [raw(cache) for cache in step.caches().values()]


@each_path
def test_the_path_is_the_one_that_it_names(path):
    octavo.set_num_threads(MANY)
    step = path.step([(1, 13)])
    [alone], [shared] = (
        step.bind(step.plan(max_threads=threads)).describe()["sequences"] for threads in (1, MANY)
    )
    assert (len(alone["segments"]) > 1) == shared["split"] == (path.context == "long")
    assert not alone["split"]
    # On the CPU, only a wide tile pads a last row that stands alone.
    assert (alone["padded_heads"] > 0) == pick(path.tile == "wide", True)


@each_path
def test_empty_rows_and_stale_slots(path):
    """Last pages with 1, 13, 15 and 16 keys, between rows with none."""
    seqs = [(1, 0), (1, 1), (2, 13), (0, 5), (2, 0), (1, 15), (1, 16), (1, 0)]
    step = path.run(path.step(seqs)).check()
    expected = raw(step.out), raw(step.lse)
    for array in (step.q, *step.caches().values()):
        if array.itemsize > 1:
            array[poisoned(array)] = math.inf
        else:
            array.view(torch.uint8)[poisoned(array)] = 0x7E  # The largest FP8 number.
    path.run(step)
    assert (raw(step.out), raw(step.lse)) == expected


@each_dense_path
def test_padding_writes_to_no_slot_and_a_shared_page_is_kept(path):
    """Two requests share all but their last page, and a padding row's table names those too."""
    step = path.step([(2, 18), (0, 18), (2, 18)])
    step.table[1], shared = step.table[0], step.kv_lens[0] // 16
    step.table[2, :shared] = step.table[0, :shared]
    expected = cache_bytes(step)
    step.erase_own_keys()
    step.bind().append(**step.append_arguments())
    assert cache_bytes(step) == expected

    step.erase_own_keys()
    slots, arguments = [*step.slots, -1, -16, -(2**31)], step.append_arguments()
    if path.layer == "attention":
        octavo.append_kv(**arguments, slots=slots, kv_format=path.kv_format)
    else:
        octavo.append_mla(**arguments, slots=slots, kv_format=path.kv_format, v_dim=step.spec.v_dim)
    assert cache_bytes(step) == expected
    path.run(step).check()


@each_path
def test_odd_sizes_of_heads_and_groups(path):
    sizes = [80, 96] if path.kv_format in ("k8v4", pick("nvfp4", "fp8_e4m3")) else [72, 80]
    for dim, group in zip(sizes, {"narrow": [5, 7], "wide": [53, 71]}[path.tile], strict=True):
        path.run(path.step([(1, 17)], dim=dim, group=group)).check()


@each_path
def test_caches_whose_pages_alternate_in_one_buffer(path):
    step = path.run(path.step([(2, 40)]))
    expected = step.bits(0)
    caches = step.caches()
    first = max(caches.values(), key=torch.numel)
    buffer = step.memory.array(len(first), 2, *first.shape[1:], dtype=first.dtype)
    for (name, cache), view in zip(caches.items(), buffer.unbind(1), strict=False):
        setattr(step, name, view[..., : cache.shape[-1]].copy_(cache))
    assert path.run(step).bits(0) == expected


@each_path
def test_parts_merge_to_the_whole_although_some_saw_no_key(path):
    def step(**options):
        return path.step([(1, 10), (1, 0), (3, 19)], out_dtype=torch.float32, **options)

    parts, whole = [path.run(step(shard=(rank, 2, 16))) for rank in range(2)], step()
    whole.out, whole.lse = octavo.merge_states([p.out for p in parts], [p.lse for p in parts])
    whole.check()


@paths("attention")
@pytest.mark.parametrize("softcap", [None, 1.0])
def test_windows_with_a_sink(path, softcap):
    sinks = torch.linspace(-2, 8, 2 * GROUPS[path.tile])
    for window in [path.keys + 1] if path.keys else [1, 16, 17]:
        path.run(path.step([(1, 33), (3, 80)], window=window, softcap=softcap, sinks=sinks)).check()


@paths("sparse")
def test_lists_with_gaps_of_every_length(path):
    """At the start, at the end, in every other place, and from end to end."""
    count = min(24 + path.keys, 2048)
    keys, gap = torch.arange(1, count + 1), torch.full((count,), -1)
    rows = [(gap, keys), (keys, gap), torch.stack([keys, gap], 1), (gap, gap)]
    lists = [torch.stack([torch.cat(list(parts)) for parts in rows])]
    path.run(path.step([(4, 25)], lists=lists)).check()


@each_path
def test_stale_sequences_and_batch_mates_change_no_bit(path):
    seqs = [(1, 30), (2, 70), (1, 9), (3, 50)]
    step, alone = path.step(seqs), path.run(path.step(seqs[1:2], padding=0, page_seed=1))
    plan = step.plan()
    captured = step.bind(plan)
    first = step.run(captured).bits(0)
    assert step.bits(1) == alone.bits(0)

    plan.bind(step.scratch, step.batch(num_seqs=2))
    step.run(captured)
    assert [step.bits(0), step.bits(1)] == [first, alone.bits(0)]
    assert not any(raw(step.out[3:]))
    assert step.lse[3:].isneginf().all()
