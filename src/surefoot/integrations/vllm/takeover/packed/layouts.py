"""Checkpoints' 4-bit tensors, as vLLM loads them, to a `Weight`. Experts add a first axis to every shape here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.ops.linear.exports import Weight

NVFP4, MXFP4, INT4 = "NVFP4", "MXFP4", "int4"
_BYTES_AT_ONCE = 1 << 24  # bounds the temporaries, at about twice that
_LOW_CODES = 0x0F0F0F0F
_AWQ_PLACES = 0, 4, 1, 5, 2, 6, 3, 7  # in a word, of each of its eight rows


class Layout(NamedTuple):
    format: str
    #: Of the layer's parameters: codes, scales, and any global scales or zero points.
    names: tuple[str, ...]
    #: Takes those tensors, and may overwrite the codes. NVFP4 also takes the heights of the fused matrices.
    read: Callable[..., Weight]


def _modelopt(codes: Tensor, scales: Tensor, global_scales: Tensor, heights: Sequence[int]) -> Weight:
    by_matrix = global_scales.reshape(*codes.shape[:-2], -1)
    by_row = [by_matrix[..., place, None].expand(*codes.shape[:-2], rows) for place, rows in enumerate(heights)]
    return Weight.nvfp4(codes, scales, torch.cat(by_row, -1))


def _inverse_global_scales(codes: Tensor, scales: Tensor, inverses: Tensor, heights: Sequence[int]) -> Weight:
    return _modelopt(codes, scales, 1 / inverses, heights)


def _by_row(words: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Weight:
    """``[n, k / 8]`` and ``[n, groups]``, with zero points ``[n / 8, groups]``. The words may be bytes too."""
    if zeros is not None:
        zeros = _split(zeros.mT, range(2 * zeros.itemsize)).mT[..., : scales.shape[-2], :]
    return Weight.int4(words.view(torch.uint8), scales, zeros)


def _gptq(words: Tensor, scales: Tensor) -> Weight:
    """``[k / 8, n]`` and ``[groups, n]``. vLLM takes only symmetric checkpoints, whose zero point is 8."""
    return _by_row(_written_over(words, words.mT.contiguous()), scales.mT)


def _awq(words: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Weight:
    """``[k, n / 8]`` and ``[groups, n]``, with zero points ``[groups, n / 8]``."""
    codes = _written_over(words, _awq_codes(words))
    return Weight.int4(codes, scales.mT, None if zeros is None else _split(zeros, _AWQ_PLACES).mT)


def _awq_codes(words: Tensor) -> Tensor:
    """A word's byte ``2 * a + b`` holds rows ``4 * b + a`` and, in its high bits, ``4 * b + 2 + a``."""
    *experts, k, eighths = words.shape
    codes = words.new_empty(*experts, eighths, 2, 2, 2, k // 2, dtype=torch.uint8)
    step = max(1, _BYTES_AT_ONCE * eighths // words.nbytes)
    for part, target in zip(words.split(step, -1), codes.split(step, -5), strict=True):
        for half in range(2):
            even, odd = (part[..., first::2, :] >> 4 * half & _LOW_CODES for first in range(2))
            pairs = (even | odd << 4).contiguous()[..., None].view(torch.uint8).unflatten(-1, (2, 2))
            target[..., half, :, :] = pairs.movedim(-4, -1).transpose(-3, -2)
    return codes.flatten(-5, -2)


def _split(words: Tensor, places: Sequence[int]) -> Tensor:
    """Each code in a byte of its own."""
    return torch.stack([(words >> 4 * place & 15).byte() for place in places], -1).flatten(-2)


def _written_over(words: Tensor, codes: Tensor) -> Tensor:
    """So that this copy is gone before `Weight` makes its own."""
    return words.view(codes.dtype).view(codes.shape).copy_(codes)


MODELOPT_NVFP4 = Layout(NVFP4, ("weight", "weight_scale", "weight_scale_2"), _modelopt)
COMPRESSED_NVFP4 = Layout(NVFP4, ("weight_packed", "weight_scale", "weight_global_scale"), _inverse_global_scales)
PLAIN_MXFP4 = Layout(MXFP4, ("weight", "weight_scale"), Weight.mxfp4)
COMPRESSED_MXFP4 = Layout(MXFP4, ("weight_packed", "weight_scale"), Weight.mxfp4)
COMPRESSED_INT4 = Layout(INT4, ("weight_packed", "weight_scale", "weight_zero_point"), _by_row)
GPTQ = Layout(INT4, ("qweight", "scales"), _gptq)
AWQ = Layout(INT4, ("qweight", "scales", "qzeros"), _awq)
#: What vLLM makes of AWQ's and GPTQ's experts as it loads them, where tensor parallelism cuts through their groups.
REGROUPED = Layout(INT4, ("qweight", "scales", "qzeros"), _by_row)
