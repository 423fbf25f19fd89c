"""Random 4-bit weights as a checkpoint holds them, so that each library can repack the same ones in its own way."""

import torch
from torch import Tensor

from surefoot.ops.linear.kernels.arguments import INT4, MXFP4, NVFP4
from surefoot.ops.linear.packing import Packing
from surefoot.ops.linear.spec import E4M3
from surefoot.ops.linear.weight import Weight

#: With it a weight's standard deviation is about 0.02, and its scales are near e4m3's largest.
NVFP4_GLOBAL_SCALE = 2.7e-5
_MEAN_SCALES = {NVFP4: (256.0, E4M3), MXFP4: (0.007, torch.float8_e8m0fnu), INT4: (0.0043, torch.bfloat16)}
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
_INT4 = list(range(-8, 8))


def random(packing: Packing, shape: tuple[int, ...], generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Codes, two to a byte, and scales. Those differ by up to three times, so that a wrong one shows."""
    (*rows, k), (mean, dtype), device = shape, _MEAN_SCALES[packing.decoder], generator.device
    codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=device, generator=generator)
    scales = torch.empty(*rows, k // packing.group, device=device).uniform_(0.5 * mean, 1.5 * mean, generator=generator)
    return codes, scales.to(dtype).view(torch.uint8 if packing.decoder == MXFP4 else dtype)


def dequantize(packing: Packing, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Apart from `Weight.dequantize`, so that the check does not rest on what it checks."""
    table = torch.tensor(_INT4 if packing.decoder == INT4 else _E2M1, dtype=dtype, device=codes.device)
    values = table.index_select(0, torch.stack((codes & 15, codes >> 4), -1).flatten().int())
    sizes = (scales.to(dtype) - 127).exp2() if packing.decoder == MXFP4 else scales.to(dtype)
    if packing.decoder == NVFP4:
        sizes *= NVFP4_GLOBAL_SCALE
    return values.view(*scales.shape, packing.group).mul_(sizes[..., None]).flatten(-2)


def ours(packing: Packing, codes: Tensor, scales: Tensor) -> Weight:
    if packing.decoder == NVFP4:
        return Weight.nvfp4(codes, scales, NVFP4_GLOBAL_SCALE)
    return (Weight.mxfp4 if packing.decoder == MXFP4 else Weight.int4)(codes, scales)
