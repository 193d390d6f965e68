"""Padding lies on pages that cannot be read, so reading it ends the process.

NaN shows only that padding does not reach a result. This shows that it is never loaded, and that
nothing is loaded from just before or after a row. Some arrays also span more than 2^32 elements,
where an offset of 32 bits would miss.
"""

import ctypes
import faulthandler
import mmap
import multiprocessing
import random
import resource
import signal
import warnings

import numpy as np
import pytest
import torch

import octavo
from draws import KINDS, directly, drawn, seeds
from support import DTYPES, WILD_PAGE, Step, poisoned, raw

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

PAGE = mmap.PAGESIZE
# Each costs two of the 65,530 mappings that Linux allows a process.
MOST_FENCES = 5000
mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def unreadable(size):
    """Address space, with no memory behind it."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE, prot=0)
    with warnings.catch_warnings(action="ignore"):  # That they are not writable.
        return torch.frombuffer(pages, dtype=torch.uint8)


def fenced(rng, array, live):
    """A copy in which only the pages under the `live` rows, or elements, can be touched.

    Its first axes get strides that leave a whole page between neighbours, and the rest stay dense.
    One edge of a live row, chosen at random, lies on the edge of a page. Where all axes are spread,
    every row's does.
    """
    spread = rng.choice([live.ndim, rng.randint(0, live.ndim)])
    while array.shape[:spread].numel() > MOST_FENCES:
        spread -= 1
    strides, size = [], array.itemsize
    for axis in reversed(range(array.ndim)):
        if axis < spread:
            size = (-(-size // PAGE) + 1) * PAGE
            if axis == 0 and rng.random() < 0.2:
                size += -(-(array.itemsize << 33) // len(array) // PAGE) * PAGE
        strides.insert(0, size)
        size *= array.shape[axis]

    starts = live.nonzero().numpy() @ np.int64(strides[: live.ndim])
    ends = starts + array.itemsize * array.shape[live.ndim :].numel()
    edges = np.setdiff1d(*rng.choice([(ends, starts), (ends, starts), (starts, ends)]))
    offset = PAGE + (-int(rng.choice(edges)) % PAGE if len(edges) else 0)

    memory = unreadable(size + 3 * PAGE)
    for start, end in zip(np.setdiff1d(starts, ends), np.setdiff1d(ends, starts), strict=True):
        first = (offset + int(start)) // PAGE * PAGE
        access = mmap.PROT_READ | mmap.PROT_WRITE
        assert mprotect(memory.data_ptr() + first, offset + int(end) - first, access) == 0
    copy = memory[offset : offset + size].view(array.dtype)
    copy = copy.as_strided(array.shape, [stride // array.itemsize for stride in strides])
    copy[live] = array[live]
    return copy


def live_part(array):
    """Whatever is not poisoned: rows of data, and single entries of metadata."""
    if array.dtype in (torch.int32, torch.int64):
        return (array != WILD_PAGE) & (array != WILD_PAGE - 1)
    return ~poisoned(array)


def behind_fences(rng):
    def call(function, arguments, written):
        arrays = {name: x for name, x in arguments.items() if torch.is_tensor(x) and x.numel()}
        live = {n: ~poisoned(x) if n in written else live_part(x) for n, x in arrays.items()}
        for name in written.keys() & live:
            live[name][written[name]] = True
        copies = {name: fenced(rng, x, live[name]) for name, x in arrays.items()}
        result = function(**arguments | copies)
        for name in written.keys() & live:
            arrays[name][live[name]] = copies[name][live[name]]
        return result

    return call


def open_table_rows(step):
    """Before it follows a sparse step's lists, run checks the table up to kv_len in one sweep."""
    for row, (query_len, kv_len) in zip(step.table, step.seqs, strict=True):
        keys = int(step.owned(kv_len).sum()) if query_len else 0
        entries = row[: -(-keys // step.spec.block_size)]
        entries[entries == WILD_PAGE] = -1


def exit_code(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("kind", KINDS)
def test_no_operation_reads_padding(kind):
    def work():
        for seed in seeds(8):
            print(f"seed {seed}", flush=True)
            with drawn(kind, seed) as draw:
                bits = []
                for call in (directly, behind_fences(random.Random(seed))):
                    step, places = draw.arrange(draw.requests)
                    if kind == "sparse":
                        open_table_rows(step)
                    draw.serve(step, call)
                    bits.append([raw(step.out[step.rows(seq)]) for seq in places])
                assert bits[0] == bits[1]

    assert exit_code(work) == 0


@pytest.mark.parametrize("dtype", DTYPES)
def test_merge_does_not_read_a_part_that_saw_no_key(dtype):
    def work():
        rng = random.Random(0)
        for dim in (1, 8, 21, 64, 100):
            outs, lses = torch.randn(3, 9, 4, dim).to(dtype), torch.randn(3, 9, 4)
            lses[lses < 0] = -torch.inf
            parts = [fenced(rng, out, lse.isfinite()) for out, lse in zip(outs, lses, strict=True)]
            got, expected = (octavo.merge_states(x, list(lses)) for x in (parts, list(outs)))
            assert list(map(raw, got)) == list(map(raw, expected))

    torch.manual_seed(0)
    assert exit_code(work) == 0


@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache", "block_table", "kv_lens"])
def test_reading_behind_a_fence_does_end_the_process(name):
    step = Step([(1, 1)])
    arguments = {"q": step.q, **step.caches(), **step.batch_arguments()}
    arguments["kv_lens"] = torch.tensor(step.kv_lens)

    def work():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        array = arguments[name]
        octavo.attention(**arguments | {name: fenced(random.Random(0), array, ~live_part(array))})

    assert -exit_code(work) in (signal.SIGSEGV, signal.SIGBUS)
