"""What cannot be served is refused, in words that name the argument."""

import contextlib
import math

import pytest
import torch

import surefoot as sf
from tests.linear.case import Case
from tests.linear.reference import E4M3
from tests.support import DEVICE, HALF


def zeros(*shape, dtype=HALF, device=DEVICE):
    return torch.zeros(shape, device=device).to(dtype)


def fp8(scales, block=None):
    return sf.Weight.fp8(zeros(130, 32, dtype=E4M3), scales, block)


def layer(weight=None, **options):
    return sf.Linear(fp8(1.0) if weight is None else weight, **{"dtype": HALF, "max_tokens": 4} | options)


WEIGHTS = {
    "Make a Weight with Weight.dense": lambda: sf.Weight(zeros(4, 16)),
    "matrix is a list; it must be a torch.Tensor": lambda: sf.Weight.dense([[1.0]]),
    r"matrix has shape \[16\]; it must be \[n, k\]": lambda: sf.Weight.dense(zeros(16)),
    r"matrix has shape .*; it must be \[experts, n, k\]": lambda: sf.Weight.dense(zeros(1, 1, 4, 16)),
    "matrix has shape .*; it must not be empty": lambda: sf.Weight.dense(zeros(0, 16)),
    "matrix is float64; convert it": lambda: sf.Weight.dense(zeros(4, 16, dtype=torch.float64)),
    "matrix is float8_e4m3fn; use Weight.fp8": lambda: sf.Weight.dense(zeros(4, 16, dtype=E4M3)),
    "codes is float8_e5m2; convert it": lambda: sf.Weight.fp8(zeros(4, 16, dtype=torch.float8_e5m2), 1.0),
    "scales is None; it must be a finite number": lambda: fp8(None),
    "scales is nan": lambda: fp8(math.nan),
    "scales is a list": lambda: fp8([1.0] * 130),
    r"scales has shape \[32\]; it must be one number or \[130\]": lambda: fp8(zeros(32)),
    r"scales has shape \[3\].*fused matrices": lambda: fp8(zeros(3)),
    r"codes is uint8.*codes.view": lambda: sf.Weight.fp8(zeros(4, 32, dtype=torch.uint8), 1.0),
    r"scales has shape \[2, 1\].*pass block=\(128, 128\)": lambda: fp8(zeros(2, 1)),
    r"scales has shape \[1, 1\]; it must be \[2, 1\]": lambda: fp8(zeros(1, 1), (128, 128)),
    "scales is a float; it must be a torch.Tensor": lambda: fp8(1.0, (128, 128)),
    "scales is uint8; convert it": lambda: fp8(zeros(130, dtype=torch.uint8)),
    "scales is on meta; move it": lambda: fp8(zeros(130, device="meta")),
    r"block is \(64, 64\); it must be \(128, 128\) or None": lambda: fp8(zeros(3, 1), (64, 64)),
    "block is 128": lambda: fp8(zeros(2, 1), 128),
}
LAYERS = {
    "weight is a Tensor; it must be a Weight": lambda: layer(zeros(4, 16)),
    "weight has shape .*, with an axis of experts": lambda: layer(sf.Weight.dense(zeros(2, 4, 16))),
    "weight is on meta": lambda: layer(sf.Weight.dense(zeros(4, 16, device="meta"))),
    "k is 24; it must be a multiple of 16": lambda: layer(sf.Weight.dense(zeros(4, 24))),
    "dtype is float64; it must be": lambda: layer(dtype=torch.float64),
    "dtype is 'bfloat16'; it must be the torch dtype": lambda: layer(dtype="bfloat16"),
    "max_tokens is 0; it must be an integer": lambda: layer(max_tokens=0),
    r"bias has shape \[1\]; it must be \[130\]": lambda: layer(bias=zeros(1)),
    "bias is float64; convert it": lambda: layer(bias=zeros(130, dtype=torch.float64)),
    "bias is on meta; move it": lambda: layer(bias=zeros(130, device="meta")),
    "bias is a bool": lambda: layer(bias=True),
    "fp8_inputs is an int; it must be True or False": lambda: layer(fp8_inputs=1),
    "batch_invariant is None; it must be True or False": lambda: layer(batch_invariant=None),
    "input_scale is given, but without fp8_inputs": lambda: layer(input_scale=1.0),
    "input_scale is 0.0; it must be": lambda: layer(fp8_inputs=True, input_scale=0.0),
    r"input_scale has shape \[2\]": lambda: layer(fp8_inputs=True, input_scale=zeros(2)),
    "backend is 'cublas'; it must be one of auto, hopper, triton, torch": lambda: layer(backend="cublas"),
    "backend='hopper' cannot serve this": lambda: layer(dtype=torch.float32, backend="hopper"),
    "backend='triton' cannot serve this: the weight has strides": (
        lambda: layer(sf.Weight.dense(zeros(16, 4).T), backend="triton")
    ),
}
CALLS = {
    "x is a list; it must be a torch.Tensor": lambda: layer()([1.0]),
    r"x has shape \[32\]; it must be \[tokens, 32\]": lambda: layer()(zeros(32)),
    r"x has shape \[1, 2, 32\]": lambda: layer()(zeros(1, 2, 32)),
    r"x has shape \[2, 16\]": lambda: layer()(zeros(2, 16)),
    "x is float32; convert it .* or build the layer with dtype=torch.float32": lambda: layer()(zeros(2, 32).float()),
    "x is float8_e4m3fn; convert it": lambda: layer(fp8_inputs=True)(zeros(2, 32, dtype=E4M3)),
    "x is on meta; move it": lambda: layer()(zeros(2, 32, device="meta")),
    "x has 5 tokens, and max_tokens is 4": lambda: layer()(zeros(5, 32)),
    "out is a list": lambda: layer()(zeros(2, 32), out=[]),
    r"out has shape \[4, 130\]; it must be \[2, 130\]": lambda: layer()(zeros(2, 32), out=zeros(4, 130)),
    "out is float32; convert it": lambda: layer()(zeros(2, 32), out=zeros(2, 130).float()),
    "out is on meta; move it": lambda: layer()(zeros(2, 32), out=zeros(2, 130, device="meta")),
    "out has strides .*; the last must be 1": lambda: layer()(zeros(2, 32), out=zeros(130, 2).T),
    "out has strides .*, so its rows overlap": lambda: layer()(zeros(2, 32), out=zeros(130).expand(2, 130)),
}
REFUSALS = WEIGHTS | LAYERS | CALLS


@pytest.mark.parametrize("message", REFUSALS)
def test_refused_by_name(message):
    with pytest.raises(sf.InputError, match=message):
        REFUSALS[message]()


def test_out_may_lie_beside_x_but_not_over_it(backend):
    case = Case("dense", 32, 32, exact=True)
    linear, rows = case.layer(backend), case.inputs(4)
    wide = rows.view(2, 64)
    for x, out in [(rows, rows), (rows[:2], rows[1:3]), (rows[1:3], rows[:2]), (wide[:, :32], rows[:2])]:
        with pytest.raises(sf.InputError, match="out overlaps x"):
            linear(x, out=out)
    for x, out in [(rows[:2], rows[2:]), (rows[2:], rows[:2]), (wide[:, :32], wide[:, 32:])]:
        x.copy_(case.inputs(2))
        case.assert_matches(x, linear(x, out=out))


@pytest.mark.parametrize("start", range(0, 400, 7))
def test_with_one_row_stride_out_is_refused_exactly_where_it_meets_x(start):
    def views(flat):
        return flat.as_strided((3, 16), (50, 1), 180), flat.as_strided((3, 20), (50, 1), start)

    x_places, out_places = views(torch.arange(600))
    meets = bool(torch.isin(x_places, out_places).any())
    with pytest.raises(sf.InputError, match="out overlaps x") if meets else contextlib.nullcontext():
        sf.Linear(sf.Weight.dense(zeros(20, 16)), dtype=HALF, backend="torch")(*views(zeros(600)))


def test_a_workspace_that_does_not_suit():
    size = layer().workspace_bytes
    room = zeros(2 * size, dtype=torch.uint8)
    for workspace, message in [
        (room[: size - 1], f"workspace has {size - 1} bytes, and this layer needs {size}"),
        (room[1:], "workspace starts at .*aligned to 16 bytes"),
        (room[::2], "workspace has strides"),
        (room.float(), "workspace is float32"),
        (room.to("meta"), "workspace is on meta"),
    ]:
        with pytest.raises(sf.WorkspaceError, match=message):
            layer(workspace=workspace)
