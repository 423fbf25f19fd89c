"""Repacking a 4-bit weight changes no value."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import surefoot as sf
from surefoot.ops.linear import packing
from surefoot.ops.linear.spec import LinearSpec
from surefoot.ops.linear.tuning.probe import random_weight
from tests.linear.four_bit import KINDS, Checkpoint, random_checkpoint, stacked, suitable_k
from tests.linear.reference import E4M3
from tests.support import DEVICE


def assert_keeps_its_values(checkpoint):
    weight, expected = checkpoint.weight(), checkpoint.matrix().float()
    assert weight.shape == expected.shape
    torch.testing.assert_close(weight.dequantize(), expected, rtol=0, atol=0, equal_nan=True)


@given(st.sampled_from(KINDS), st.integers(0, 3), st.integers(1, 20), st.integers(1, 20))
def test_any_shape(kind, experts, n, sixteens):
    matrices = [random_checkpoint(kind, n, suitable_k(kind, 16 * sixteens)) for _ in range(experts or 1)]
    assert_keeps_its_values(stacked(matrices) if experts else matrices[0])


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("at_once", [1, 200, 1000])
def test_in_several_parts_and_from_strided_tensors(monkeypatch, kind, at_once):
    monkeypatch.setattr(packing, "_BYTES_AT_ONCE", at_once)
    kind, *tensors = stacked([random_checkpoint(kind, 5, 160) for _ in range(3)])
    assert_keeps_its_values(Checkpoint(kind, *(each if each is None else each.mT.contiguous().mT for each in tensors)))


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("rows", [1, 16, 256])
def test_every_scale_that_a_byte_can_hold(kind, rows):
    """Negative, zero, subnormal and NaN among them."""
    scales = torch.arange(256, device=DEVICE).byte().view(rows, -1)
    checkpoint = random_checkpoint(kind, rows, scales.shape[1] * (16 if kind == "nvfp4" else 32))
    assert_keeps_its_values(checkpoint._replace(scales=scales.view(E4M3) if kind == "nvfp4" else scales))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("k", "groups"), [(192, 2), (512, 2), (400, 1), (384, 2)])
def test_int4_with_other_groups_and_any_scale(dtype, k, groups):
    codes, scales = torch.randint(256, (9, k // 2), device=DEVICE).byte(), torch.randn(9, groups, device=DEVICE)
    scales[:3, 0] = torch.tensor([0, 1e-7, torch.nan])
    assert_keeps_its_values(Checkpoint("int4", codes, scales.to(dtype), torch.randint_like(scales, 17).byte()))


def test_pytorch_s_own_types_are_taken():
    _, codes, scales, _ = checkpoint = random_checkpoint("mxfp4", 4, 64)
    weight = sf.Weight.mxfp4(codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu))
    assert torch.equal(weight.dequantize(), checkpoint.matrix().float())


@pytest.mark.parametrize("kind", KINDS[:5])
def test_one_copy_is_left(kind):
    checkpoint = random_checkpoint(kind, 64, 4096)
    weight, given = checkpoint.weight(), [each for each in checkpoint[1:] if each is not None]
    assert sum(each.nbytes for each in weight._stored.tensors if each is not None) < 1.06 * sum(t.nbytes for t in given)
    storages = [weakref.ref(each.untyped_storage()) for each in given]
    del checkpoint, given
    gc.collect()
    assert not any(each() for each in storages)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_the_workspace_can_be_sized_before_any_weight_exists(kind):
    checkpoint = random_checkpoint(kind, 24, 96)
    shapes = Checkpoint(kind, *(each if each is None else each.to("meta") for each in checkpoint[1:]))
    assert (
        sf.Linear.workspace_needed(shapes.weight()) == sf.Linear(checkpoint.weight(), backend="torch").workspace_bytes
    )


def _bytes(*shape, value=0):
    return torch.full(shape, value, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sf.Weight.nvfp4(_bytes(4, 16), _bytes(4, 2), 1.0), "scales is uint8; if its bytes are e4m3"),
        (lambda: sf.Weight.nvfp4(_bytes(4, 16), _bytes(4, 1).view(E4M3), 1.0), r"it must be \[4, 2\]"),
        (
            lambda: sf.Weight.nvfp4(_bytes(4, 8), _bytes(4, 1).view(E4M3), torch.ones(2)),
            "global_scale has shape .*fused",
        ),
        (lambda: sf.Weight.mxfp4(_bytes(4, 24), _bytes(4, 2)), "48 columns; mxfp4 needs a multiple of 32"),
        (lambda: sf.Weight.mxfp4(_bytes(4, 16), torch.ones(4, 1)), "scales is float32"),
        (lambda: sf.Weight.int4(_bytes(4, 16).int(), torch.ones(4, 1)), "in a checkpoint's own order"),
        (lambda: sf.Weight.int4(_bytes(4, 16), torch.ones(4, 2)), "2 groups for 32 columns"),
        (lambda: sf.Weight.int4(_bytes(4, 16), torch.ones(4, 0)), "0 groups"),
        (lambda: sf.Weight.int4(_bytes(4, 16), torch.ones(1, 4)), r"it must be \[4, groups\]"),
        (lambda: sf.Weight.int4(_bytes(4, 16), torch.ones(4, 1), _bytes(4, 1, value=0x88)), "zeros holds 136"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(sf.InputError, match=message):
        make()


@pytest.mark.parametrize("form", packing.PACKINGS.values(), ids=packing.PACKINGS)
@pytest.mark.parametrize("k", [32, 64, 160])
def test_tuning_s_weights_have_the_packing_of_their_kernels(form, k):
    stored = random_weight(LinearSpec(n=4, k=k, weight_dtype=torch.uint8, packing=form.name), torch.device(DEVICE))
    assert (stored.packing, stored.block_scales.shape[-1]) == (form, form.words)
