"""Declares the kernels' parameters, and the small kernels that both backends use."""

import torch

from surefoot.devices import Gpu
from surefoot.ops.linear.backends.variants import aligned_matrix, element_of, quantized_parameter, small_kernel
from surefoot.ops.linear.kernels.arguments import Matrix, Sizes
from surefoot.ops.linear.spec import K_MULTIPLE, LinearSpec
from surefoot.ops.moe.kernels import arguments as args
from surefoot.runtime.fits import stored_dtype
from surefoot.runtime.variant import F32, I32, I64, Parameters, Type, Variant, parameters, pointer, stride

KERNELS = "surefoot.ops.moe.kernels"
#: A layer gets the first kernel that has room for its experts.
ROUTE_WIDTHS, PLAN_WIDTHS = (128, 256, 512, 1024), (256, 1024)
_INTEGERS, _FLOATS = pointer(torch.int32), pointer(torch.float32)
_ANY_FLOATS = args.Floats(_FLOATS, I32, I64)
_ROUTING = args.Routing(_INTEGERS, I64, _FLOATS, I64, I32, I32, I32, _INTEGERS, I32)
_TILES = args.Tiles(pointer(torch.int32, 16), Type("i32", 16), _INTEGERS)
_SIZES = Sizes(I32, I32, Type("i32", K_MULTIPLE))  # as `quantize` declares them


def gemm_parameters(projection: LinearSpec, gpu: Gpu) -> Parameters:
    element = element_of(projection)
    weights, step = pointer(stored_dtype(element, gpu), 16), stride(16 // element.itemsize)
    return _inputs(projection.dtype, gpu) + parameters(
        tiles=_TILES,
        schedule=args.Schedule(Type("i32", args.GROUP_ROWS), I32, I32, I32, I32, I32, I32),
        results=aligned_matrix(projection.dtype),
        weight=args.Stack(weights, step, step, I32, I32, I32),
        scales=args.Scales(_FLOATS, I64, I64, I64, I32, _FLOATS),
        bias=_ANY_FLOATS,
        activation=args.Activation(I32, F32, F32, F32, F32),
    )


def logits_variant(dtype: torch.dtype, gpu: Gpu) -> Variant:
    rows = aligned_matrix(dtype)
    declared = parameters(x=rows, weight=rows, bias=Matrix(pointer(dtype), I64), out=Matrix(_FLOATS, I64), sizes=_SIZES)
    return small_kernel(KERNELS, "logits", declared, args.PlainConstants(gpu.has_pdl), warps=8)


def route_variant(choices: int, rounded: torch.dtype | None, gpu: Gpu) -> Variant:
    """``rounded`` is the type of an x that it rounds too."""
    width = next(each for each in ROUTE_WIDTHS if choices <= each)
    rule = args.Rule(I32, I32, I32, I32, F32)
    declared = parameters(logits=_ANY_FLOATS, choice_bias=_ANY_FLOATS, rule=rule)
    declared += parameters(padding=args.Padding(pointer(torch.uint8)), routing=_ROUTING, tiles=_TILES)
    constants = args.RouteConstants(width, rounded is not None, gpu.has_pdl)
    return small_kernel(KERNELS, "route", declared + _inputs(rounded, gpu), constants, warps=1)


def plan_variant(experts: int, counts: bool, places: bool, rounded: torch.dtype | None, gpu: Gpu) -> Variant:
    declared = parameters(routing=_ROUTING, tiles=_TILES, counters=args.Counters(_INTEGERS, _INTEGERS, I32))
    width = next(each for each in PLAN_WIDTHS if experts <= each)
    constants = args.PlanConstants(width, counts, places, rounded is not None, gpu.has_pdl)
    return small_kernel(KERNELS, "plan", declared + _inputs(rounded, gpu), constants)


def combine_variant(dtype: torch.dtype, gpu: Gpu) -> Variant:
    rows = aligned_matrix(dtype)
    declared = parameters(routing=_ROUTING, sizes=_SIZES._replace(n=_SIZES.k), results=rows, out=rows)
    return small_kernel(KERNELS, "combine", declared, args.PlainConstants(gpu.has_pdl))


def _inputs(dtype: torch.dtype | None, gpu: Gpu) -> Parameters:
    return parameters(x=aligned_matrix(dtype or torch.float32), quantized=quantized_parameter(gpu), sizes=_SIZES)
