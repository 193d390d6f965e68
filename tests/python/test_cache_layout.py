import numpy as np
import pytest

import octavo
from octavo import CacheLayout

SPLIT = CacheLayout(8, 64, kernel_block_size=16)


@pytest.mark.parametrize(
    ("arguments", "live", "allocated", "pad"),
    [
        ((100, 16), 100, 101, 100),
        ((100, 16, 16, True), 100, 101, 100),
        ((1003, 640, 128), 5015, 5016, 5015),
        ((1003, 640, 128, True), 5015, 5020, 5019),
    ],
)
def test_the_pad_block_is_the_last_and_no_live_one(arguments, live, allocated, pad):
    layout = CacheLayout(*arguments)
    assert (layout.live_blocks, layout.kernel_blocks, layout.pad_block) == (live, allocated, pad)
    assert layout.pad_state_slot == arguments[0]
    assert f"kernel_blocks={allocated}, pad_block={pad})" in repr(layout)
    size = layout.kernel_block_size
    slots = layout.pad_slots(50, speculate=3)
    assert slots.tolist() == [pad * size + i % size for i in range(200)]
    assert layout.pad_slots(0).shape == (0,)
    layout.check(np.empty((allocated, size, 0)))
    with pytest.raises(ValueError, match=f"has {allocated - 1} blocks, but needs {allocated}"):
        layout.check(np.empty((allocated - 1, size, 0)))


@pytest.mark.parametrize(
    ("state_bytes", "options", "sizes"),
    [
        (1_097_728, {}, (544, 544)),
        (1_097_728, {"kernel_block_size": 128}, (640, 128)),
        (2_146_304, {"kernel_block_size": 16}, (1056, 16)),
        (2_146_304, {"align": 128}, (1152, 1152)),
        (2_146_304, {"kernel_block_size": 48, "align": 256}, (1536, 48)),
        (512 * 2048, {"kernel_block_size": 128}, (512, 128)),
        (512 * 2048 + 1, {"kernel_block_size": 128}, (640, 128)),
    ],
)
def test_a_kv_block_holds_a_state(state_bytes, options, sizes):
    layout = CacheLayout.for_state(10, state_bytes, token_bytes=2048, **options)
    assert (layout.kv_block_size, layout.kernel_block_size) == sizes


def test_both_tables_give_the_same_slots():
    table = np.random.default_rng(0).permutation(8).reshape(2, 4)[:, ::-1]
    p = np.arange(4 * 64)
    slots = SPLIT.expand(table)[:, p // 16] * 16 + p % 16
    assert (slots == table[:, p // 64] * 64 + p % 64).all()
    assert SPLIT.expand([[8, -5], [1]]).tolist() == [[32] * 8, [4, 5, 6, 7] + [32] * 4]


def test_a_padded_decode_changes_only_its_real_slots():
    k_cache, v_cache = np.zeros((2, SPLIT.kernel_blocks, 16, 1, 8), np.float32)
    real = SPLIT.expand([[2], [0], [5]])[:, 1] * 16 + 3
    ones = np.ones((4, 1, 8), np.float32)
    octavo.append_kv(ones, ones, k_cache, v_cache, np.concatenate([real, SPLIT.pad_slots(1)]))
    assert np.flatnonzero(k_cache[: SPLIT.live_blocks, :, 0, 0]).tolist() == [19, 147, 339]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CacheLayout(0, 16), "kv_blocks is 0"),
        (
            lambda: CacheLayout(1, 640, 96),
            "kernel_block_size is 96, but must be a positive divisor",
        ),
        (lambda: CacheLayout(1, 640, 0), "kernel_block_size is 0"),
        (lambda: CacheLayout(2**30, 64, 16), "gives page ids up to 4294967296"),
        (lambda: CacheLayout.for_state(1, 0, 1), "state_bytes is 0"),
        (lambda: CacheLayout.for_state(1, 1, 0), "token_bytes is 0"),
        (lambda: CacheLayout.for_state(1, 2**60, 1), "the KV block size that holds state_bytes"),
        (lambda: SPLIT.pad_slots(2**40), "n is 1099511627776"),
        (lambda: SPLIT.pad_slots(1, -1), "speculate is -1"),
        (lambda: SPLIT.expand([[0, 9]]), r"block_table\[0, 1\] is 9, but KV blocks are 0 to 7"),
        (lambda: SPLIT.expand(np.broadcast_to(0, (2**20, 2**20))), "the number of columns"),
        (lambda: SPLIT.check(np.empty((33, 64, 0))), "blocks of 64 tokens"),
        (lambda: SPLIT.check(np.empty(33)), "k_cache has 1 dimensions"),
    ],
)
def test_bad_values_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
