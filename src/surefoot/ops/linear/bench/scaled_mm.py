"""`torch._scaled_mm` as a contender. PyTorch has no kernel that quantises x, so it is given one."""

from collections.abc import Callable

import torch
from torch import Tensor

from surefoot.ops.benchmark import CannotServe, Contender
from surefoot.ops.linear.bench.case import LinearCase
from surefoot.ops.linear.bench.workloads import Format
from surefoot.ops.linear.kernels.arguments import E4M3_MAX, LEAST_AMAX, SCALE_BLOCK
from surefoot.ops.linear.spec import E4M3

#: From x to its e4m3 codes and float32 scales: ``[tokens, 1]``, or ``[tokens, k / 128]`` in column-major order.
Quantizer = Callable[[Tensor], tuple[Tensor, Tensor]]

ALIGNMENT = 16  # of n, for every fp8 kernel of CUTLASS and cuBLAS
_SCALES_ALIGNMENT = 4  # cuBLAS reads block scales in fours: along the tokens for x, and along k for the weight


def contender(case: LinearCase, quantizer_for: Callable[[Format], Quantizer]) -> Contender | None:
    if not case.format.fp8_inputs:
        return None
    x, tokens, layers = case.x, len(case.x), case.weights.layers
    if case.format.block_scales:
        if not x.is_cuda or torch.cuda.get_device_capability(x.device) != (9, 0):
            raise CannotServe("block scales need an sm90 GPU")
        require_multiples(case, n=SCALE_BLOCK, k=_SCALES_ALIGNMENT * SCALE_BLOCK)
        x = torch.nn.functional.pad(x, (0, 0, 0, -tokens % _SCALES_ALIGNMENT))  # not timed: a server pads its batch
        operands = [(codes.T, scales.T) for codes, scales in layers]
    else:
        require_multiples(case, n=ALIGNMENT)
        operands = [(codes.T, scales[None]) for codes, scales in layers]
    quantize = quantizer_for(case.format)

    def run(layer: int) -> Tensor:
        (codes, scales), (weight, weight_scales) = quantize(x), operands[layer]
        return torch._scaled_mm(codes, weight, scales, weight_scales, out_dtype=x.dtype)[:tokens]

    return run


def plain_quantizer(format: Format) -> Quantizer:
    """Of PyTorch's own operators, so several kernels."""

    def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
        groups = x.unflatten(1, (-1, SCALE_BLOCK if format.block_scales else x.shape[1]))
        scales = groups.abs().amax(-1).float().clamp_(min=LEAST_AMAX).div_(E4M3_MAX)
        codes = (groups / scales[..., None]).to(E4M3).flatten(1)
        return codes, scales.T.contiguous().T if format.block_scales else scales

    return quantize


def require_multiples(case: LinearCase, n: int = 1, k: int = 1) -> None:
    for name, size, multiple in (("n", case.n, n), ("k", case.k, k)):
        if size % multiple:
            raise CannotServe(f"{name} is not a multiple of {multiple}")
