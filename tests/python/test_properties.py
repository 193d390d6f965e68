"""Random cases of every operation against the reference, and against the first two promises.

A case is served twice. First with NaN in all padding, for the reference. Then one request is served
in another step, with other pages, strides, padding, limits and threads, alone or beside a request
of NaN, and must give the same bits. OCTAVO_TEST_SEEDS=5000 runs so many cases of each kind.
"""

import math

import pytest
import torch

from draws import PAGED, RECURRENT, drawn, seeds
from support import cheaper, poisoned, raw

pytestmark = pytest.mark.any_device


def rearranged(draw):
    """One of the requests, and another step that has it. Its padding names live pages and slots."""
    rng = draw.rng
    chosen = rng.sample(draw.requests, min(rng.randint(1, 2), len(draw.requests)))
    step, places = draw.arrange(chosen, junk=rng.choice([0, 1, -1]))
    own = rng.randrange(len(chosen))
    return chosen[own], step, places.pop(own), places


def spoil_padding(rng, *arrays):
    """These bytes make zeros, ordinary numbers, huge ones and other NaNs."""
    for array in arrays:
        if array.numel():
            array.view(torch.uint8)[poisoned(array)] = rng.choice([0, 0x3C, 0x7B, 0x7F, 0xFE])


def serve_and_write_nothing_else(draw, step):
    """append must restore the very bytes that `serve` erased, and run write only its results."""
    before, results = step.memory.snapshot(), (step.out, step.lse)
    unwritten = [x.view(torch.uint8).clone() for x in results]
    draw.serve(step)
    step.out, step.lse = (x.clone() for x in results)
    for x, earlier in zip(results, unwritten, strict=True):
        x.view(torch.uint8).copy_(earlier)
    assert step.memory.snapshot() == before
    draw.room.check_guards()


def check_paged(draw):
    step, places = draw.arrange(draw.requests)
    serve_and_write_nothing_else(draw, step)

    request, other, place, mates = rearranged(draw)
    spoil_padding(draw.rng, other.q, other.k, other.v, other.k_cache, other.v_cache)
    for mate in mates:
        other.q[other.rows(mate)] = math.nan
    serve_and_write_nothing_else(draw, other)
    assert other.bits(place) == step.bits(places[draw.requests.index(request)])
    step.check()


def check_recurrent(draw):
    step, places = draw.arrange(draw.requests)

    def serve(step):
        draw.serve(step)
        step.memory.check_guards()
        draw.room.check_guards()
        request, other, place, mates = rearranged(draw)
        spoil_padding(draw.rng, other.state, *other.inputs.values())
        for mate in mates:
            for x in other.inputs.values():
                x[other.rows(mate)] = math.nan
        draw.serve(other)
        rows, slots = step.rows(places[draw.requests.index(request)]), draw.written(request)
        assert raw(other.out[other.rows(place)]) == raw(step.out[rows])
        assert raw(other.state[slots]) == raw(step.state[slots])

    step.check(serve)


@pytest.mark.parametrize("kind", PAGED | RECURRENT)
def test_the_reference_and_the_promises(kind):
    # Attention has the most options to combine.
    for seed in seeds(cheaper(20, 10) * (3 if kind == "attention" else 1)):
        with drawn(kind, seed) as draw:
            (check_paged if kind in PAGED else check_recurrent)(draw)
