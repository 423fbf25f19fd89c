"""Declares the kernels' parameters, and the two small kernels that both backends use."""

from typing import Any

import torch

from surefoot.devices import Gpu
from surefoot.ops.linear.kernels.arguments import (
    BOX_MULTIPLE,
    MAX_SPLITS,
    QUANTIZE_WIDTHS,
    SCALE_BLOCK,
    BlockScales,
    Channels,
    CombineConstants,
    Matrix,
    Output,
    QuantizeConstants,
    Quantized,
    Schedule,
    Sizes,
)
from surefoot.ops.linear.spec import E4M3, K_MULTIPLE, LinearSpec
from surefoot.runtime.fits import stored_dtype
from surefoot.runtime.variant import (
    I32,
    I64,
    Grid,
    Parameters,
    Type,
    Variant,
    ceil_div,
    parameters,
    pointer,
    round_up,
    stride,
)

KERNELS = "surefoot.ops.linear.kernels"
#: The columns and the most splits that a program of `combine` adds up.
COMBINE_SHAPES = (256, MAX_SPLITS), (1024, 4)
_NARROW_RESULTS = 1 << 15
_FLOATS = pointer(torch.float32)


def rounds_inputs(spec: LinearSpec, gpu: Gpu) -> bool:
    """Only where the tensor cores take e4m3 is there anything to gain. The interpreter stands in for those."""
    return spec.fp8_inputs and (gpu.capability >= 89 or not gpu.is_real)


def element_of(spec: LinearSpec) -> torch.dtype:
    """The kernels read a 4-bit weight in words."""
    return torch.int32 if spec.packing else spec.weight_dtype


def as_tma_reads(values: torch.Tensor, spec: LinearSpec) -> torch.Tensor:
    """A 4-bit weight's steps lie one under another, as if they were more rows, or more experts."""
    return values.view(element_of(spec)).flatten(0, 1) if spec.packed else values


def decoder_constants(spec: LinearSpec) -> dict[str, Any]:
    return dict(zip(("DECODER", "GROUP", "SCALE_WORDS"), spec.packed, strict=True)) if spec.packed else {}


def gemm_parameters(spec: LinearSpec, gpu: Gpu) -> Parameters:
    """`quantize` takes the first three, so every chain of kernels takes its values in this order."""
    return parameters(
        x=aligned_matrix(spec.dtype),
        quantized=quantized_parameter(gpu),
        sizes=Sizes(I32, I32, Type("i32", K_MULTIPLE)),
        out=Output(pointer(spec.dtype), I64, pointer(torch.float32, 16)),
        schedule=Schedule(I32, Type("i32", BOX_MULTIPLE), I32, I32, I32, Type("i32", K_MULTIPLE), I32, I32),
        weight=aligned_matrix(stored_dtype(element_of(spec), gpu)),
        block_scales=BlockScales(_FLOATS, I64, I64),
        channels=Channels(_FLOATS, I64, pointer(spec.dtype), _FLOATS, I64),
    )


def quantized_parameter(gpu: Gpu) -> Quantized:
    return Quantized(pointer(stored_dtype(E4M3, gpu), 16), pointer(torch.float32, 16), stride(16), _FLOATS)


def quantize_width(spec: LinearSpec) -> int:
    """Where a token may have one scale, a program holds its whole row if it can, and so reads it once."""
    return next((width for width in QUANTIZE_WIDTHS if spec.block_scales or spec.k <= width), QUANTIZE_WIDTHS[-1])


def quantize_grid(spec: LinearSpec, tokens: int, width: int) -> Grid:
    sharing = max(1, width // round_up(spec.k, SCALE_BLOCK)) if spec.block_scales else 1
    return ceil_div(tokens, sharing) * ceil_div(spec.k, width), 1


def quantize_variant(spec: LinearSpec, gpu: Gpu, width: int) -> Variant:
    declared, constants = _some_parameters(spec, gpu, "x", "quantized", "sizes"), QuantizeConstants(width, gpu.has_pdl)
    return small_kernel(KERNELS, "quantize", declared, constants, warps=max(4, width // 1024))


def combine_shape(results: int, splits: int) -> tuple[int, int] | None:
    """Narrow programs are quickest, until there are more than a GPU starts at once."""
    narrow, wide = COMBINE_SHAPES
    return None if splits == 1 else wide if splits <= wide[1] and results > _NARROW_RESULTS else narrow


def combine_variant(spec: LinearSpec, gpu: Gpu, shape: tuple[int, int]) -> Variant:
    declared = _some_parameters(spec, gpu, "sizes", "out", "schedule", "channels")
    return small_kernel(KERNELS, "combine", declared, CombineConstants(*shape, gpu.has_pdl))


def small_kernel(package: str, name: str, declared: Parameters, constants: Any, warps: int = 4) -> Variant:
    return Variant(f"{package}.{name}", name, declared, constants, warps, strict=True, max_carveout=True)


def _some_parameters(spec: LinearSpec, gpu: Gpu, *names: str) -> Parameters:
    return tuple(each for each in gemm_parameters(spec, gpu) if each[0] in names)


def aligned_matrix(dtype: torch.dtype) -> Any:
    return Matrix(pointer(dtype, 16), stride(16 // dtype.itemsize))
