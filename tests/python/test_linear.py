"""octavo.linear from Python. tests/cpp/dense_test.cpp takes the kernels through their edges."""

import numpy as np
import pytest
import torch

import octavo

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def draw(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.fixture
def restore_threads():
    before = octavo.num_threads()
    yield
    octavo.set_num_threads(before)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("transposed", [False, True], ids=["out-in", "in-out"])
@pytest.mark.usefixtures("restore_threads")
def test_a_rows_bits_ignore_the_other_rows_and_the_threads(dtype, transposed):
    x, bias = draw(230, 600, dtype=dtype), draw(777, dtype=dtype)
    weight = draw(600, 777, dtype=dtype).T if transposed else draw(777, 600, dtype=dtype)
    exact = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
    sums = octavo.linear(x, weight, bias, out=torch.empty(230, 777))
    assert (sums - exact).norm() < 1e-6 * exact.norm()
    whole = octavo.linear(x, weight, bias)
    assert torch.equal(whole, sums.to(dtype))
    for threads, rows in [(1, 1), (2, 8), (3, 5), (5, 64)]:
        octavo.set_num_threads(threads)
        assert torch.equal(octavo.linear(x[101:][:rows], weight, bias), whole[101:][:rows])


def test_numpy_slices_are_read_and_written_in_place():
    x, weight = np.ones((3, 20), np.float32)[:, :7], np.ones((8, 9), np.float16)[::-2, :7]
    memory = np.zeros((3, 6), np.float32)
    out = memory[:, 1:5]
    assert octavo.linear(x, weight, out=out) is out
    assert memory.tolist() == [[0, 7, 7, 7, 7, 0]] * 3


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(0, 4, 5), (3, 0, 5), (3, 4, 0)])
def test_empty_sizes(rows, inputs, outputs):
    x, weight, bias = draw(rows, inputs), draw(outputs, inputs), draw(outputs)
    assert torch.equal(octavo.linear(x, weight, bias), torch.nn.functional.linear(x, weight, bias))


X, WEIGHT, OUT = draw(3, 4), draw(4, 4), draw(3, 4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[None]}, ValueError, r"x has shape \[1, 3, 4\], but must be \[rows"),
        ({"x": draw(4, 3).T}, ValueError, r"x has strides \[1, 3\], but the last must be 1"),
        ({"x": X.int()}, TypeError, "x is int32, but must be float32"),
        ({"x": X.half()}, TypeError, "weight is float32, but must be float16"),
        ({"weight": draw(4, 5)}, ValueError, r"weight has shape \[4, 5\], but must be .*in=4\]"),
        ({"weight": draw(8, 8)[::2, ::2]}, ValueError, r"\[16, 2\], but one of them must be 1"),
        ({"weight": draw(4, 4).requires_grad_()}, ValueError, "weight requires grad"),
        ({"bias": draw(5)}, ValueError, r"bias has shape \[5\], but must be \[out=4\]"),
        ({"bias": draw()}, ValueError, r"bias has shape \[\], but must be \[out=4\]"),
        ({"bias": draw(4).half()}, TypeError, "bias is float16, but must be float32"),
        ({"out": draw(3, 5)}, ValueError, r"out has shape \[3, 5\], but must be \[rows=3, out=4\]"),
        ({"out": draw(3, 4).half()}, TypeError, "out is float16, but must be float32"),
        ({"out": X}, ValueError, "out overlaps x"),
        ({"out": WEIGHT[:3]}, ValueError, "out overlaps weight"),
        ({"out": OUT, "bias": OUT[2]}, ValueError, "out overlaps bias"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(change, error, message):
    arguments = {"x": X, "weight": WEIGHT, "out": torch.zeros(3, 4)} | change
    before = arguments["out"].clone()
    with pytest.raises(error, match=f"^linear: .*{message}"):
        octavo.linear(**arguments)
    assert torch.equal(arguments["out"], before)


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("silu", torch.nn.functional.silu),
        ("gelu", lambda x: x * torch.special.erfc(-x / 2**0.5) / 2),
        ("gelu_tanh", lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
        ("sigmoid", torch.sigmoid),
        ("softplus", torch.nn.functional.softplus),
        ("tanh", torch.tanh),
    ],
)
def test_an_activation_on_every_bfloat16(kind, function):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()[None]
    x = x[~x.isinf()][None]
    found = octavo._core._activate(x, kind)
    torch.testing.assert_close(
        found, function(x.double()).float(), rtol=1e-6, atol=1e-7, equal_nan=True
    )
