"""`RMSNorm`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from tests.elementwise import reference
from tests.elementwise.cases import ALIGNED, MISALIGNED, calls_to_the_twin, each_dtype, laid_out, randn
from tests.elementwise.reference import assert_rounded_once
from tests.linear.case import same_bits, skip_unless_served
from tests.support import HALF, HAS_GPU, GuardedAllocations

# Each size class, full and just past the one before it; and some models' own.
WIDTHS = 8, 96, 256, 264, 1024, 1032, 2048, 2880, 4096, 5120, 8192, 8200, 16384


def check(norm, x, residual, eps=1e-6, offset=0):
    assert_rounded_once(norm(x), reference.norm(x, norm.weight, eps, offset))
    out, sums = norm.with_residual(x, residual)
    assert_rounded_once(sums, x.double() + residual.double())
    assert_rounded_once(out, reference.norm(sums, norm.weight, eps, offset))


@pytest.mark.parametrize("width", WIDTHS)
def test_every_size_class(backend, width):
    norm, (x, residual) = sf.RMSNorm(randn(width), backend=backend), randn(2, 9 if width <= 256 else 2, width)
    with GuardedAllocations():
        check(norm, x, residual)


@each_dtype
@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("wide", [False, True], ids=["own weight", "float32 weight"])
def test_types_and_options(backend, dtype, zero_centered, wide):
    skip_unless_served(backend, dtype)
    weight = randn(520, dtype=torch.float32 if wide else dtype)
    norm = sf.RMSNorm(weight, eps=0.5, zero_centered=zero_centered, dtype=dtype, backend=backend)
    check(norm, *randn(2, 2, 520, dtype=dtype), eps=0.5, offset=int(zero_centered))


@pytest.mark.parametrize("layout", ALIGNED + MISALIGNED)
@pytest.mark.parametrize("shape", [(3, 264), (3, 3, 128)], ids=["rows", "heads"])
def test_any_strides_are_served_and_only_misaligned_ones_by_the_twin(monkeypatch, layout, shape):
    calls, norm = calls_to_the_twin(monkeypatch), sf.RMSNorm(randn(shape[-1]), backend="triton")
    check(norm, laid_out(randn(*shape), layout), randn(*shape))
    check(norm, randn(*shape), laid_out(randn(*shape), layout))
    assert len(calls) == 3 * (layout in MISALIGNED)


def test_heads_that_lie_apart_and_a_row_that_repeats(backend):
    check(sf.RMSNorm(randn(64), backend=backend), randn(5, 3, 64).transpose(0, 1), randn(64).expand(3, 5, 64))


@pytest.mark.parametrize("layout", ["shifted", "every other"])
def test_a_misaligned_weight_or_out(layout):
    x, out = randn(2, 64), randn(129)[1:].view(2, 64)
    check(sf.RMSNorm(laid_out(randn(64), layout), backend="triton"), x, x)
    norm = sf.RMSNorm(randn(64), backend="triton")
    assert_rounded_once(norm(x, out), reference.norm(x, norm.weight))


@pytest.mark.parametrize("width", [128, 1032])
@pytest.mark.parametrize("crossed", [False, True])
def test_results_may_overwrite_the_inputs(backend, width, crossed):
    norm, (x, residual) = sf.RMSNorm(randn(width), backend=backend), randn(2, 3, width)
    alone, expected, copy = norm(x), norm.with_residual(x, residual), x.clone()
    assert norm(copy, copy) is copy
    assert same_bits(copy, alone)
    out, sums = (residual, x) if crossed else (x, residual)
    norm.with_residual(x, residual, out, residual_out=sums)
    assert all(map(same_bits, (out, sums), expected))


@pytest.mark.parametrize("shape", [(0, 64), (0, 2, 64), (2, 0, 64)])
def test_nothing_to_do(backend, shape):
    norm, x = sf.RMSNorm(randn(64), backend=backend), randn(*shape)
    assert [each.shape for each in (norm(x), *norm.with_residual(x, x))] == [shape] * 3


def test_squares_beyond_float16_and_a_row_of_zeros(backend):
    x = randn(3, 64, dtype=torch.float16)
    x[0], x[1] = 60000, 0
    norm = sf.RMSNorm(randn(64, dtype=torch.float16), backend=backend)
    assert_rounded_once(norm(x), reference.norm(x, norm.weight))


@pytest.mark.parametrize("width", [1, 100, 16392])
def test_a_width_that_no_kernel_has_is_served_by_pytorch(width, recwarn):
    norm = sf.RMSNorm(randn(width))
    assert (norm.backend, f"not triton: the width is {width}" in norm.explain()) == ("torch", True)
    check(norm, *randn(2, 2, width))


@pytest.mark.parametrize("width", [128, 1032])
def test_a_row_has_the_same_bits_alone_and_among_others_that_are_not_finite(backend, width):
    norm, (x, residual) = sf.RMSNorm(randn(width), backend=backend), randn(2, 11, width)
    x[4], x[6] = torch.nan, torch.inf
    together = norm.with_residual(x, residual)
    for rows in (slice(0, 1), slice(5, 6), slice(7, 11)):
        assert all(map(same_bits, norm.with_residual(x[rows], residual[rows]), (each[rows] for each in together)))


def test_a_row_has_the_same_bits_among_255_and_among_256(backend):
    """A kernel that chose its block size by the number of rows would sum in another order."""
    for width in (128, 4096) if HAS_GPU or backend == "torch" else (128,):
        norm, x = sf.RMSNorm(randn(width), backend=backend), randn(256, width)
        assert same_bits(norm(x[:255]), norm(x)[:255])


@settings(max_examples=15)
@given(tokens=st.integers(1, 4), heads=st.integers(1, 3), vectors=st.integers(1, 150), seed=st.integers(0, 999))
def test_any_shape_is_right_and_a_power_of_two_changes_no_bit(tokens, heads, vectors, seed):
    torch.manual_seed(seed)
    norm, x = sf.RMSNorm(randn(8 * vectors), eps=0, backend="triton"), randn(tokens, heads, 8 * vectors, dtype=HALF)
    assert_rounded_once(norm(x), reference.norm(x, norm.weight, 0))
    assert same_bits(norm(4 * x), norm(x))
