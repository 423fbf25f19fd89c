"""`GatedActivation`, and `Add`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.ops.elementwise.exports import Add
from tests.elementwise import reference
from tests.elementwise.cases import ALIGNED, MISALIGNED, calls_to_the_twin, each_dtype, laid_out, randn
from tests.elementwise.reference import assert_rounded_once
from tests.linear.case import same_bits, skip_unless_served
from tests.support import DEVICE, HALF, GuardedAllocations

NAMES = "silu", "gelu", "gelu_tanh"
each_name = pytest.mark.parametrize("name", NAMES)


def build(name, backend, dtype=HALF):
    return sf.GatedActivation(name, dtype=dtype, device=DEVICE, backend=backend)


def check(name, backend, gate, up):
    """The gate's factor is good to float32's absolute error, since 1 + erf(x) cancels."""
    found, expected = build(name, backend, gate.dtype)(gate, up), reference.activation(name, gate) * up.double()
    assert_rounded_once(found, expected, (gate.double() * up).abs())


@each_name
@each_dtype
def test_the_halves_of_one_product(backend, name, dtype):
    skip_unless_served(backend, dtype)
    check(name, backend, *(3 * randn(3, 2 * 2056, dtype=dtype)).chunk(2, 1))


@pytest.mark.parametrize("width", [8, 2040, 2048, 4096, 11008])
def test_whole_and_partial_slices(backend, width):
    with GuardedAllocations():
        check("silu", backend, *randn(2, 2, width))


@each_name
@pytest.mark.filterwarnings("ignore:overflow")
def test_gates_at_which_the_exponential_overflows(backend, name):
    gate = torch.tensor([[-60000, -200, -90, -20, 0, 20, 200, 60000]], device=DEVICE).to(HALF)
    check(name, backend, gate, torch.ones_like(gate))


def test_ones_whose_halves_are_not_aligned(backend):
    out = build("silu", backend)(*torch.ones(2, 2 * 3420, dtype=HALF, device=DEVICE).chunk(2, 1))
    assert same_bits(out, torch.full((2, 3420), 0.7310586, dtype=HALF, device=DEVICE))


@pytest.mark.parametrize("layout", ALIGNED + MISALIGNED)
def test_any_strides_are_served_and_only_misaligned_ones_by_the_twin(monkeypatch, layout):
    calls = calls_to_the_twin(monkeypatch)
    check("silu", "triton", laid_out(randn(3, 72), layout), randn(3, 72))
    check("silu", "triton", randn(3, 72), laid_out(randn(3, 72), layout))
    assert len(calls) == 2 * (layout in MISALIGNED)


@pytest.mark.parametrize("overwritten", [0, 1])
def test_the_result_may_overwrite_an_input(backend, overwritten):
    activation, inputs = build("gelu", backend), randn(2, 3, 2056).unbind()
    expected = activation(*inputs)
    assert activation(*inputs, out=inputs[overwritten]) is inputs[overwritten]
    assert same_bits(inputs[overwritten], expected)


@pytest.mark.parametrize("shape", [(0, 64), (2, 0)])
def test_nothing_to_do(backend, shape):
    assert build("silu", backend)(randn(*shape), randn(*shape)).shape == shape


@each_name
@pytest.mark.parametrize("width", [72, 75])
def test_a_row_has_the_same_bits_alone_and_among_others(backend, name, width):
    activation, (gate, up) = build(name, backend, torch.float32), randn(2, 7, width, dtype=torch.float32)
    gate[3] = torch.nan
    together = activation(gate, up)
    for rows in (slice(0, 1), slice(2, 3), slice(4, 7)):
        assert same_bits(activation(gate[rows], up[rows]), together[rows])


@each_dtype
@pytest.mark.parametrize("layout", ["padded", "shifted"])
@pytest.mark.parametrize("tokens", [0, 3])
def test_a_sum_has_pytorch_s_bits(monkeypatch, backend, dtype, layout, tokens):
    skip_unless_served(backend, dtype)
    monkeypatch.setenv("SUREFOOT_ELEMENTWISE", backend)
    add, (x, residual) = Add(dtype, DEVICE), laid_out(randn(2, tokens, 2056, dtype=dtype), layout)
    assert add.backend == backend
    assert torch.equal(add(x, residual), x + residual)


@settings(max_examples=15)
@given(name=st.sampled_from(NAMES), tokens=st.integers(1, 3), width=st.integers(1, 700), scale=st.sampled_from([1, 8]))
def test_any_shape(name, tokens, width, scale):
    torch.manual_seed(width)
    check(name, "triton", *randn(tokens, 2 * width * scale).chunk(2, 1))
