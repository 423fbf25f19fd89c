"""Declares the kernels. A width only picks one of a few size classes."""

from typing import Any

import torch

from surefoot.devices import Gpu
from surefoot.ops.attention.kernels.arguments import CacheTensor, Scale, Slots
from surefoot.ops.elementwise.kernels import arguments as args
from surefoot.ops.elementwise.spec import INTERLEAVED_ROPE, NORM, ElementwiseSpec
from surefoot.ops.linear.backends.variants import quantized_parameter
from surefoot.runtime.fits import stored_dtype
from surefoot.runtime.variant import F32, I32, I64, Parameters, Type, Variant, parameters, pointer, stride

_KERNELS = "surefoot.ops.elementwise.kernels"
#: Widths and strides are multiples of this many elements.
VECTOR = 8
NORM_WIDTHS, HEAD_DIMS = (256, 1024, 2048, 4096, 8192, 16384), (64, 128, 256, 512)
_PAIRWISE_WIDTH = 2048
_ELEMENTS_PER_WARP = 32 * VECTOR  # one load for each thread, where there are threads enough
_MOST_WARPS = 16
_SHAPE = args.Shape(I32, I32, Type("i32", VECTOR))


def unsupported_reason(spec: ElementwiseSpec) -> str | None:
    """On any GPU."""
    widest = (NORM_WIDTHS if spec.operation == NORM else HEAD_DIMS)[-1]
    if spec.width % VECTOR or spec.width > widest:
        return f"the width is {spec.width}, and the kernel takes multiples of {VECTOR} up to {widest:,}"
    return None


def variant_of(spec: ElementwiseSpec, gpu: Gpu) -> Variant:
    declare = _pairwise if spec.operation in args.PAIRWISE else _norm if spec.operation == NORM else _rope
    return declare(spec, gpu)


def _norm(spec: ElementwiseSpec, gpu: Gpu) -> Variant:
    """Rows as short as a head share a program."""
    width, rows = next(each for each in NORM_WIDTHS if spec.width <= each), _rows(spec)
    constants = args.NormConstants(8 if width == NORM_WIDTHS[0] else 1, width, gpu.has_pdl)
    declared = parameters(x=rows, residual=rows, shape=_SHAPE, weight=_norm_weight(spec)) + _results(spec, gpu)
    return _kernel("norm", "rms_norm", declared, constants, constants.ROWS * width)


def _pairwise(spec: ElementwiseSpec, gpu: Gpu) -> Variant:
    constants = args.PairwiseConstants(args.PAIRWISE.index(spec.operation), _PAIRWISE_WIDTH, gpu.has_pdl)
    declared = parameters(first=_rows(spec), second=_rows(spec), shape=_SHAPE) + _results(spec, gpu)
    return _kernel("pairwise", "combine_pairs", declared, constants, _PAIRWISE_WIDTH // 2)


def _rope(spec: ElementwiseSpec, gpu: Gpu) -> Variant:
    dims, elements = next(each for each in HEAD_DIMS if spec.width <= each), 4 * _ELEMENTS_PER_WARP
    is_interleaved, largest = spec.operation == INTERLEAVED_ROPE, torch.finfo(spec.cache_dtype).max
    rows, norm, step, values = _rows(spec), _norm_weight(spec), stride(VECTOR), pointer(spec.dtype, 16)
    cache = CacheTensor(pointer(stored_dtype(spec.cache_dtype, gpu), 16), step, step, step)
    scale = Scale(F32, pointer(torch.float32))
    declared = parameters(
        q=rows,
        k=rows,
        v=rows,
        shape=_SHAPE,
        counts=args.HeadCounts(I32, I32, I32),
        q_norm=norm,
        k_norm=norm,
        angles=args.Angles(values, values, step, I64, Type("i32", VECTOR), pointer(torch.int64)),
        slots=Slots(pointer(torch.int32), I32, I32, I64),
        k_cache=cache,
        k_scale=scale,
        v_cache=cache,
        v_scale=scale,
    )
    constants = args.RopeConstants(elements // dims, dims, is_interleaved, largest, gpu.has_pdl)
    return _kernel("rope", "rope", declared, constants, elements)


def _kernel(module: str, function: str, declared: Parameters, constants: Any, elements: int) -> Variant:
    warps = min(elements // _ELEMENTS_PER_WARP, _MOST_WARPS)
    return Variant(f"{_KERNELS}.{module}", function, declared, constants, warps, max_carveout=True)


def _rows(spec: ElementwiseSpec) -> args.Rows:
    return args.Rows(pointer(spec.dtype, 16), stride(VECTOR), stride(VECTOR))


def _norm_weight(spec: ElementwiseSpec) -> args.NormWeight:
    return args.NormWeight(pointer(spec.dtype, 16), pointer(torch.float32, 16), F32, F32)


def _results(spec: ElementwiseSpec, gpu: Gpu) -> Parameters:
    values = pointer(spec.dtype, 16)
    return parameters(results=args.Results(values, values), quantized=quantized_parameter(gpu))
