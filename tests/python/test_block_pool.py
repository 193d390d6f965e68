import random

import pytest

import octavo


@pytest.fixture
def pool():
    return octavo.BlockPool(octavo.CacheLayout(kv_blocks=4, kv_block_size=16))


def test_the_pad_block_is_no_live_page():
    layout = octavo.CacheLayout(kv_blocks=100, kv_block_size=16)
    assert (layout.live_blocks, layout.kernel_blocks, layout.pad_block) == (100, 101, 100)


def test_a_request_from_start_to_end(pool):
    assert pool.admit(7, range(20)) == 0
    assert pool.table([7]).shape == (1, 0)
    assert pool.reserve(7, 20)
    pool.commit(7, range(20))
    pool.admit(-1, [5])
    assert pool.reserve(-1, 1)
    assert pool.table([-1, 7]).tolist() == [[2, 4], [0, 1]]

    assert not pool.reserve(7, 29)
    assert pool.free_blocks == 1
    assert pool.reserve(7, 28)
    pool.truncate(7, 16)
    assert pool.table([7]).tolist() == [[0]]
    pool.free(7)
    pool.free(-1)
    assert pool.free_blocks == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.admit(1, [1]), "request 1 is in the pool already"),
        (lambda p: p.admit(2, []), "the number of tokens is 0"),
        (lambda p: p.release_before(1, 1), "n is 1, but must be from 0 to 0"),
        (lambda p: p.reserve(2, 1), "request 2 is not in the pool"),
        (lambda p: p.reserve(1, -1), "n is -1"),
        (lambda p: p.commit(1, range(17)), "is 17, but must be from 0 to 16"),
        (lambda p: p.truncate(1, 1), "n is 1, but must be from 0 to 0"),
        (lambda p: p.free(2), "request 2 is not in the pool"),
        (lambda p: p.table([1, 2]), "request 2 is not in the pool"),
        (lambda p: octavo.CacheLayout(0, 16), "kv_blocks is 0"),
    ],
)
def test_misuse_changes_nothing(pool, call, message):
    pool.admit(1, [1])
    pool.reserve(1, 1)
    with pytest.raises(ValueError, match=message):
        call(pool)
    assert (pool.table([1]).tolist(), pool.free_blocks) == ([[0]], 3)


def test_no_page_is_lost_or_owned_twice():
    rng = random.Random(0)
    pool, lengths = octavo.BlockPool(octavo.CacheLayout(40, 4)), {}
    for _ in range(3000):
        request, n, action = rng.randrange(8), rng.randrange(30), rng.random()
        if request not in lengths:
            lengths[request] = pool.admit(request, [0])
        elif action < 0.1:
            pool.free(request)
            del lengths[request]
        elif action < 0.3:
            lengths[request] = min(n, lengths[request])
            pool.truncate(request, lengths[request])
        elif pool.reserve(request, n):
            pool.commit(request, range(n))
            lengths[request] += n
        table = pool.table(list(lengths))
        assert (table != 40).sum(1).tolist() == [-(-n // 4) for n in lengths.values()]
        assert len(set(table[table != 40])) == (table != 40).sum() == 40 - pool.free_blocks


def test_a_window_needs_only_the_pages_under_it(pool):
    pool.admit(0, range(1000))
    for end in range(10, 1001, 10):
        assert pool.reserve(0, 10)
        pool.commit(0, range(10))
        pool.release_before(0, max(end - 32, 0))
    [row] = pool.table([0]).tolist()
    assert row[:60] == [4] * 60
    assert len(set(row[60:]) - {4}) == 3 == 4 - pool.free_blocks
    with pytest.raises(ValueError, match="n is 959, but must be from 960 to 1000"):
        pool.truncate(0, 959)
    pool.free(0)
    assert pool.free_blocks == 4
