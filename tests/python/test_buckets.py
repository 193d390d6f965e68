import bisect
import itertools
import random

import numpy as np
import pytest

from octavo import BucketGrid, Buckets


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ((0, 8, 64, 64, 0), [0, 1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64]),
        ((0, 8, 64, 0, 50), [0, 1, 2, 4, 8, 16, 32, 64]),
        ((0, 8, 64, 16, 50), [0, 1, 2, 4, 8, 16, 32, 48, 64]),
        ((16, 16, 128, 32, 25), [16, 32, 48, 64, 80, 96, 128]),
        ((1, 2, 32, 8, 25), [1, 2, 4, 6, 8, 12, 16, 22, 24, 32]),
        ((3, 8, 100, 0, 0), [3, 6, *range(12, 101, 8)]),
        ((0, 1, 0), [0]),
        ((5, 100, 7), [5, 7]),
    ],
)
def test_linear_gives_the_lists_of_vllm_gaudi(arguments, sizes):
    buckets = Buckets.linear(*arguments)
    assert (list(buckets), len(buckets)) == (sizes, len(sizes))


def test_linear_bounds_its_padding():
    rng = random.Random(0)
    for _ in range(500):
        step, top, pad_max = rng.randint(1, 40), rng.randint(1, 3000), rng.randint(1, 200)
        buckets = Buckets.linear(1, step, top, pad_max, rng.randint(0, 50))
        assert max(buckets) == top
        assert buckets.worst_padding()["padding"] <= max(pad_max, step - 1)


def test_linear_allows_exactly_pad_max():
    assert list(Buckets.linear(100, 2, 112, pad_max=5, pad_percent=50)) == [100, 106, 110, 112]


def test_exponential_rounds_exactly():
    expected = [128, 256, 384, 512, 640, 896, 1152, 1536, 2048]
    assert list(Buckets.exponential(128, 128, 2048, 10)) == expected
    assert list(Buckets.exponential(0, 8, 100, 1)) == [100]
    assert list(Buckets.exponential(1, 128, 64, 3)) == [1, 64]
    grid = itertools.product((0, 1, 3, 128), (1, 3, 128), (729, 1000, 4096, 2**40), range(2, 14))
    for low, step, top, count in grid:
        first, n = step if low <= 1 else low, count - 1
        sizes = {low} if low <= 1 else set()
        for i in range(count):
            power = first ** (n - i) * top**i
            root = bisect.bisect_left(range(top), power, key=lambda x, n=n: x**n)
            sizes.add(min(-(-root // step) * step, top))
        assert list(Buckets.exponential(low, step, top, count)) == sorted(sizes)


def test_cover_and_worst_padding_agree_with_a_search():
    rng = random.Random(1)
    for _ in range(100):
        sizes = [rng.randint(1, 60), *rng.choices(range(60), k=5)]
        buckets = Buckets(np.array(sizes))
        assert list(Buckets(buckets)) == sorted(set(sizes))
        covers = {n: min(size for size in sizes if size >= n) for n in range(1, max(sizes) + 1)}
        assert {n: buckets.cover(n) for n in covers} == covers
        worst, relative = buckets.worst_padding(), buckets.worst_padding(relative=True)
        assert worst["padding"] == covers[worst["size"]] - worst["size"]
        assert worst["padding"] == max(bucket - n for n, bucket in covers.items())
        assert relative["percent"] == max(100 * (b - n) / b for n, b in covers.items())


def test_a_grid_gives_its_first_covering_bucket_or_an_error():
    rng = random.Random(2)
    shapes = [tuple(rng.choices(range(6), k=3)) for _ in range(25)]
    grid = BucketGrid(shapes)
    assert list(grid) == sorted(set(shapes))
    for shape in itertools.product(range(7), repeat=3):
        if covering := [bucket for bucket in shapes if min(np.subtract(bucket, shape)) >= 0]:
            assert grid.cover(shape) == min(covering)
        else:
            with pytest.raises(ValueError, match="no bucket is that large"):
                grid.cover(shape)


def test_a_product_has_every_combination():
    axes = [[1, 2], [0, 5, 9], [4, 7]]
    grid = BucketGrid.product([Buckets(axis) for axis in axes])
    assert (list(grid), len(grid)) == (list(itertools.product(*axes)), 12)
    assert repr(grid) == "<BucketGrid of 12 shapes from (1, 0, 4) to (2, 9, 7)>"


@pytest.mark.parametrize(
    ("seqs", "tokens", "length", "block"),
    [(1, 1, 1, 16), (7, 100, 1000, 128), (256, 8192, 2**17, 16)],
)
def test_the_defaults_cover_an_engine_s_largest_step(seqs, tokens, length, block):
    limits = {"max_seqs": seqs, "max_kv_len": length, "block_size": block}
    largest = (seqs, tokens, -(-(length - 1) // block))
    assert BucketGrid.prefill(max_tokens=tokens, **limits).cover(largest) == largest
    decode, blocks = BucketGrid.decode(speculate=3, **limits), seqs * -(-length // block)
    assert decode.cover((seqs, 2, blocks)) == (seqs, 4, max(blocks, block))
    assert decode.cover((1, 1, 1)) == (1, 1, block)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Buckets([]), "the number of sizes is 0"),
        (lambda: Buckets([1, -2]), r"sizes\[1\] is -2"),
        (lambda: Buckets(range(10**12)), "sizes has 1000000000000 items"),
        (lambda: Buckets([4]).cover(5), "n is 5, but must be from 0 to 4, the largest bucket"),
        (lambda: Buckets.linear(5, 1, 4), "min is 5"),
        (lambda: Buckets.linear(1, 0, 4), "step is 0"),
        (lambda: Buckets.linear(1, 1, 4, -1), "pad_max is -1"),
        (lambda: Buckets.linear(1, 1, 4, 0, 51), "pad_percent is 51"),
        (lambda: Buckets.linear(1, 1, 10**18), "max is 1000000000000000000"),
        (lambda: Buckets.linear(0, 1, 10**12), "/ step is 1000000000000"),
        (lambda: Buckets.linear(1, 1, 10**7, 0, 0), "more than 1048576 buckets"),
        (lambda: Buckets.exponential(1, 1, 4, 10**12), "count is 1000000000000"),
        (lambda: BucketGrid([(1, 2), (3,)]), r"shapes\[1\] has 1 sizes"),
        (lambda: BucketGrid([(1, 2)]).cover([1]), "shape has 1 sizes"),
        (lambda: BucketGrid([(1, 2)]).cover([1, -1]), r"shape\[1\] is -1"),
        (lambda: BucketGrid.product([Buckets(range(1000))] * 8), "the product of the axes"),
        (lambda: BucketGrid.decode(max_seqs=0, max_kv_len=1, block_size=1), "max_seqs is 0"),
    ],
)
def test_bad_values_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
