"""The error against float64 is no more than 1.1 times that of PyTorch's own product."""

import pytest
import torch

from tests.linear import reference
from tests.linear.case import HAS_FP8, Case
from tests.linear.reference import BLOCK, E4M3

N, K, TOKENS = 4096, 4096, (1, 16, 64, 256, 1024)


def assert_no_worse(ours, theirs, exact):
    errors = [float((y.double() - exact).norm() / exact.norm()) for y in (ours, theirs)]
    assert errors[1] < 0.05, "the rival was called wrongly"
    assert errors[0] <= 1.1 * errors[1], f"at {len(exact)} tokens"


def scaled_mm(case, x):
    """As W8A8 layers call it. Not every release takes block scales, so there each 128 columns are a call."""
    scales = case.input_scales(x)
    codes = reference.nearest_e4m3(x.double() / scales).float().to(E4M3)
    scales = scales.float()
    if case.kind == "tensor":
        return torch._scaled_mm(codes, case.values.T, case.input_scale, case.scales, out_dtype=x.dtype)
    if case.kind == "channel":
        by_token = scales.amax(1, keepdim=True)
        return torch._scaled_mm(codes, case.values.T, by_token, case.scales.view(1, -1), out_dtype=x.dtype)
    one, total = scales.new_ones(()), 0
    for block, pair in enumerate(zip(codes.split(BLOCK, 1), case.values.split(BLOCK, 1), strict=True)):
        left, right = (part.clone(memory_format=torch.contiguous_format) for part in pair)
        sums = torch._scaled_mm(left, right.T, one, one, out_dtype=torch.float32)
        total += sums * scales[:, block * BLOCK, None] * case.scales[:, block].repeat_interleave(BLOCK)
    return total.to(x.dtype)


@pytest.mark.parametrize("form", ["dense", "channel", "block"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_16_bit_inputs(gpu_backend, form, dtype, batch_invariant):
    case = Case(form, N, K, dtype=dtype, bias=False)
    linear, matrix = case.layer(gpu_backend, batch_invariant=batch_invariant), case.matrix()
    for x in map(case.inputs, TOKENS):
        assert_no_worse(linear(x), x @ matrix.to(dtype).T, x.double() @ matrix.T)


@pytest.mark.skipif(not HAS_FP8, reason="needs tensor cores for fp8")
@pytest.mark.parametrize("form", ["tensor-static", "channel-dynamic", "block-dynamic"])
@pytest.mark.parametrize("lossless", [False, True], ids=["rounded", "lossless"])
def test_fp8_inputs(gpu_backend, form, lossless):
    """Rounding x is nearly all of the error. With an x that e4m3 holds, that of the sums shows."""
    case = Case(form, N, K, dtype=torch.bfloat16, bias=False)
    if case.input_scale is not None:
        case.input_scale.fill_(1 / 64)
    linear, matrix = case.layer(gpu_backend), case.matrix()
    for x in map(case.inputs, TOKENS):
        if lossless:
            x = (reference.nearest_e4m3(x.double() * 64) / 64).to(x.dtype)
            x[:, ::BLOCK] = 7
        assert_no_worse(linear(x), scaled_mm(case, x), x.double() @ matrix.T)
