"""Strides, alignment and far offsets, of every tensor."""

import math

import pytest
import torch

from tests.linear.case import MAIN_FORMATS, READ_IN_PLACE, Case, bytes_of, same_bits
from tests.support import DEVICE, HALF, HAS_GPU, Guarded, GuardedAllocations, sparse_storage

TOKENS = (1, 7, 50, 300) if HAS_GPU else (3,)


def among_nans(rows, offset, strides):
    """A copy with these strides. A stray read gives NaN."""
    size = offset + sum(length * stride for length, stride in zip(rows.shape, strides, strict=True)) + 1
    storage = torch.full((size * rows.itemsize,), 0xFF, dtype=torch.uint8, device=DEVICE).view(rows.dtype)
    return storage.as_strided(rows.shape, strides, offset).copy_(rows)


X_LAYOUTS = {
    "padded": lambda x: among_nans(x, 8, (x.shape[1] + 8, 1)),
    "odd stride": lambda x: among_nans(x, 0, (x.shape[1] + 1, 1)),
    "odd start": lambda x: among_nans(x, 1, (x.shape[1], 1)),
    "transposed": lambda x: among_nans(x, 0, (1, len(x) + 1)),
    "one row repeated": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("form", ["dense", "block-dynamic"])
@pytest.mark.parametrize("layout", X_LAYOUTS)
def test_x_may_have_any_strides_and_is_not_written(backend, form, layout):
    case = Case(form, 40, 144, exact=True)
    linear = case.layer(backend)
    for tokens in (*TOKENS, 1, 70):  # more than pass through the workspace at once
        x = X_LAYOUTS[layout](case.inputs(tokens))
        before = x.clone()
        case.assert_matches(before, linear(x))
        assert same_bits(x, before)


@pytest.mark.parametrize("form", ["dense", "channel-dynamic"])
@pytest.mark.parametrize(("n", "start", "gap"), [(40, 0, 0), (40, 8, 8), (40, 1, 0), (40, 0, 3), (37, 0, 3), (1, 0, 1)])
def test_out_may_have_any_row_stride_and_nothing_else_is_written(backend, form, n, start, gap):
    case = Case(form, n, 1024 if HAS_GPU or gap == 3 else 32, exact=True)
    linear = case.layer(backend)
    for x in map(case.inputs, TOKENS):
        room = Guarded((start + len(x) * (n + gap),), HALF)
        out = room.tensor[start:].view(len(x), n + gap)[:, :n]
        assert linear(x, out=out) is out
        case.assert_matches(x, out)
        assert int((room.tensor.view(torch.int16) != -1).sum()) == out.numel()
        assert room.intact()


@pytest.mark.parametrize("form", MAIN_FORMATS)
@pytest.mark.parametrize("tokens", [1, 17, 257] if HAS_GPU else [2])
def test_max_tokens_stay_within_the_workspace(kernel_backend, form, tokens):
    case = Case(form, 9, 1040, exact=True)
    x = case.inputs(tokens)
    inputs = x, X_LAYOUTS["odd start"](x)
    with GuardedAllocations():
        results = list(map(case.layer(kernel_backend, max_tokens=tokens), inputs))
    for y in results:
        case.assert_matches(x, y)


@pytest.mark.parametrize("form", READ_IN_PLACE)
def test_a_weight_and_its_scales_may_be_views(backend, form):
    case = Case(form, 130, 144, exact=True)
    case.values = among_nans(case.values, 16, (160, 1))
    if case.scales is not None:
        case.scales = among_nans(case.scales, 1, (3, 7)[: case.scales.dim()])
    linear = case.layer(backend)
    for x in map(case.inputs, TOKENS):
        case.assert_matches(x, linear(x))


@pytest.mark.filterwarnings("ignore:Surefoot falls back")
@pytest.mark.parametrize(("offset", "strides"), [(1, (144, 1)), (0, (145, 1)), (0, (1, 72))])
@pytest.mark.parametrize("form", ["dense", "block"])
def test_a_misaligned_weight_goes_to_the_torch_backend(form, offset, strides):
    case = Case(form, exact=True)
    case.values = among_nans(case.values, offset, strides)
    x, linear = case.inputs(3), case.layer()
    case.assert_matches(x, linear(x))
    assert linear.backend == "torch"
    assert "not triton: the weight has strides" in linear.explain()


@pytest.mark.parametrize("form", ["dense", "block-dynamic"])
def test_zero_tokens(backend, form):
    case = Case(form)
    linear, room = case.layer(backend), Guarded((1, case.n), HALF)
    assert linear(case.inputs(0)).shape == (0, case.n)
    linear(case.inputs(0), out=room.tensor[:0])
    assert (bytes_of(room.tensor) == 0xFF).all()


@pytest.mark.parametrize("form", ["dense", "block-dynamic"])
@pytest.mark.parametrize(("rows", "stride"), [(3, 2**30), pytest.param(264, 2**23, marks=pytest.mark.gpu)])
def test_rows_beyond_32_bit_offsets(backend, form, rows, stride):
    """Of x, of out and of the weight, side by side in one tensor."""
    case = Case(form, rows, 144, exact=True)
    storage = sparse_storage((rows - 1) * stride + 1024, HALF)
    x = storage.as_strided((rows, 144), (stride, 1)).copy_(case.inputs(rows))
    out = storage.as_strided((rows, rows), (stride, 1), 256).fill_(math.nan)
    per_half = 2 // case.values.itemsize
    far = storage.view(case.values.dtype).as_strided((rows, 144), (stride * per_half, 1), 768 * per_half)
    case.values = far.copy_(case.values)
    case.assert_matches(x, case.layer(backend)(x, out=out))


def test_rounded_inputs_beyond_32_bit_offsets(gpu_backend):
    """The rows of x overlap, so only their codes take 2 GiB."""
    tokens, k = 2**15 + 8, 2**16
    case = Case("block-dynamic", 16, k)
    x = torch.randn(k + 8 * tokens, device=DEVICE).to(HALF).as_strided((tokens, k), (8, 1))
    linear = case.layer(gpu_backend, max_tokens=tokens, batch_invariant=True)
    assert same_bits(linear(x)[-16:], linear(x[-16:].contiguous()))
