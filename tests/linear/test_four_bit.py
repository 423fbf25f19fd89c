"""What is particular to 4-bit weights. The tests of every format cover the rest."""

import pytest
import torch

import surefoot as sf
from tests.linear.case import HALVES, Case, skip_unless_served
from tests.linear.four_bit import KINDS, random_checkpoint
from tests.linear.reference import E4M3
from tests.support import DEVICE, HALF, HAS_GPU, floats


def read_back(weight, backend, dtype, size=1.0):
    """The matrix, as a layer multiplies it by this multiple of the identity."""
    return sf.Linear(weight, dtype=dtype, backend=backend)(
        size * torch.eye(weight.shape[1], dtype=dtype, device=DEVICE)
    ).T


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_each_weight_is_rounded_only_as_a_result(backend, kind, dtype):
    skip_unless_served(backend, dtype, form=kind)
    weight = random_checkpoint(kind, 40, 256 if HAS_GPU else 128).weight()
    assert torch.equal(read_back(weight, backend, dtype), weight.dequantize().to(dtype))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_nvfp4_scale(backend, dtype):
    """Each has a row of its own, which NaN spoils and no other."""
    scales = torch.arange(256, device=DEVICE).byte().view(E4M3)[:, None]
    checkpoint = random_checkpoint("nvfp4", 256, 16)._replace(scales=scales, extra=floats([1.0] * 256))
    found, expected = read_back(checkpoint.weight(), backend, dtype), checkpoint.matrix().to(dtype)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("least", [2, 64, 128, 192])
def test_mxfp4_scales_from_the_least_to_the_largest(backend, least):
    """A row's two lie 2^60 apart, and x keeps the results within the type's range."""
    dtype = torch.bfloat16 if HAS_GPU else torch.float32
    scales = torch.tensor([[least, least + 60], [least + 60, least], [least, 255]], dtype=torch.uint8, device=DEVICE)
    checkpoint, size = random_checkpoint("mxfp4", 3, 64)._replace(scales=scales), 2.0**40 if least < 100 else 0.25
    found = read_back(checkpoint.weight(), backend, dtype, size)
    assert torch.equal(found[:2], (checkpoint.matrix()[:2] * size).to(dtype))
    assert found[2].isnan().all()


def test_fused_shards_keep_their_own_global_scales(backend):
    _, codes, scales, _ = random_checkpoint("nvfp4", 24, 64, exact=True)
    weight = sf.Weight.nvfp4(codes.repeat(2, 1), torch.cat((scales, scales)), floats([1] * 24 + [2] * 24))
    gate, up = sf.Linear(weight, dtype=HALF, backend=backend)(Case(k=64, exact=True).inputs(3)).chunk(2, 1)
    assert gate.any()
    assert torch.equal(up, 2 * gate)


def test_mxfp4_with_three_groups(backend):
    case = Case("mxfp4", 8, 96, exact=True)
    case.scales[:] = torch.tensor([122, 124, 123])
    x = case.inputs(2)
    case.assert_matches(x, case.layer(backend)(x))


def test_fp8_inputs_is_only_a_permission(backend):
    case = Case("nvfp4")
    x = case.inputs(2)
    case.assert_matches(x, sf.Linear(case.weight(), bias=case.bias, dtype=HALF, fp8_inputs=True, backend=backend)(x))
