"""What a `Weight` stands for."""

import pytest
import torch

import surefoot as sf
from tests.linear import reference
from tests.linear.case import SCALES, Case, randn
from tests.linear.reference import E4M3
from tests.support import DEVICE


@pytest.mark.parametrize("kind", ["dense", *SCALES])
@pytest.mark.parametrize(("n", "k"), [(1, 16), (128, 128), (129, 272), (3, 5)])
def test_dequantize_gives_the_matrix_in_float32(kind, n, k):
    case = Case(kind, n, k)
    weight = case.weight()
    assert (weight.shape, weight.device) == ((n, k), case.values.device)
    torch.testing.assert_close(weight.dequantize(), case.matrix().float(), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["dense", *SCALES])
@pytest.mark.parametrize("experts", [1, 3, 130])
def test_with_experts_every_tensor_has_their_axis(kind, experts):
    """With as many experts as rows, a scale for each is still not one for each row."""
    cases = [Case(kind, 130, 16) for _ in range(experts)]
    expected, stacked = torch.stack([case.matrix() for case in cases]), cases[0]
    stacked.values = torch.stack([case.values.float() for case in cases]).to(stacked.values.dtype)
    stacked.scales = None if kind == "dense" else torch.stack([case.scales for case in cases])
    assert torch.equal(stacked.weight().dequantize(), expected.float())


def test_the_dequantised_matrix_is_the_caller_s_own():
    matrix = randn(4, 16)
    sf.Weight.dense(matrix).dequantize().zero_()
    assert matrix.all()


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (6,), (6, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_scales_are_taken_as_checkpoints_give_them_and_only_float32_in_place(shape, dtype):
    codes, scales = randn(6, 16).to(E4M3), (1 + torch.rand(shape, device=DEVICE)).to(dtype)
    weight, expected = sf.Weight.fp8(codes, scales), reference.matrix_of(codes, scales.flatten()).float()
    assert torch.equal(weight.dequantize(), expected)
    scales *= 2
    assert torch.equal(weight.dequantize(), expected * (2 if dtype == torch.float32 else 1))


def test_block_scales_are_taken_as_modelopt_gives_them():
    case = Case("block", 200, 272)
    weight = sf.Weight.fp8(case.values, case.scales[:, None, :, None], (128, 128))
    assert torch.equal(weight.dequantize(), case.matrix().float())


def test_a_weight_describes_itself():
    weight = Case("block", 200, 32).weight()
    assert repr(weight) == f"Weight([200, 32], float8_e4m3fn, block scales, {weight.device})"


def test_the_reference_rounds_every_float16_as_pytorch_does():
    values = torch.arange(0x5F01, dtype=torch.int16, device=DEVICE).view(torch.float16)  # from 0 to 448
    values = torch.cat([values, -values])
    assert torch.equal(reference.nearest_e4m3(values.double()), values.to(E4M3).double())
