"""4-bit weights, repacked so that a kernel decodes them in about three instructions for each pair.

A *step* is 128 columns, and the last is padded. Steps are the outer axis, so a tile's step is contiguous:

    codes    uint8 [..., steps, n, 64]      32 half-words for each row. The j-th holds columns j, 32 + j, 64 + j and
                                            96 + j, one from each *quarter* of the step
    scales   int32 [..., steps, n, words]   what `kernels.decoders` says

Nothing is rounded.
"""

import functools
import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.ops.linear.kernels.arguments import INT4, MXFP4, NVFP4, PACKED_BYTES, PACKED_COLUMNS
from surefoot.runtime.variant import ceil_div

INT4_GROUPS = 32, 64, 128
_QUARTERS = 4
_BYTES_AT_ONCE = 1 << 22  # bounds the temporaries, at about ten times that
_E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_BOTH_SIGNS = 0x88
#: For each quarter, where in a half-word its code's bits lie, from the lowest.
_E2M1_BITS = (0, 1, 2, 9), (4, 5, 6, 13), (10, 11, 12, 3), (14, 7, 8, 15)
_INT4_BITS = (0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15)
#: A kernel's weights are smaller by this factor, so that the largest scale fits its type.
NVFP4_HEADROOM = 2.0**7
_E5M3_BIAS, _E5M3_NAN = 22, 0xFF
_E8M0_BIAS, _E8M0_NAN, _E2M1_IN_BF16 = 127, 0xFF, 126


class Packing(NamedTuple):
    """Each has kernels of its own."""

    decoder: str
    group: int  # columns with one scale
    words: int  # of scales, for a row in a step

    @property
    def has_wide_scales(self) -> bool:
        """A float32 scale leaves no room in its word for the zero point."""
        return self.words > PACKED_COLUMNS // self.group

    @property
    def name(self) -> str:
        return f"{INT4}-g{self.group}{'-f32' * self.has_wide_scales}" if self.decoder == INT4 else self.decoder

    @property
    def bytes_per_weight(self) -> float:
        return (PACKED_BYTES + 4 * self.words) / PACKED_COLUMNS


def int4_packing(group: int, has_wide_scales: bool = False) -> Packing:
    """A longer group's scale is repeated."""
    group = math.gcd(group, PACKED_COLUMNS)
    return Packing(INT4, group, PACKED_COLUMNS // group * (1 + has_wide_scales))


_INT4 = [int4_packing(group, is_wide) for is_wide in (False, True) for group in INT4_GROUPS]
PACKINGS = {each.name: each for each in (Packing(NVFP4, 16, 2), Packing(MXFP4, 32, 1), *_INT4)}

#: Some whole rows of a checkpoint's codes and of its other tensors, to those codes and their words of scales.
Encoder = Callable[..., tuple[Tensor, Tensor]]


def repack(packing: Packing, encode: Encoder, codes: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    """A few rows at a time. The tensors are ``[..., n, columns]``."""
    *experts, n, row_bytes = codes.shape
    shape = *experts, ceil_div(row_bytes, PACKED_BYTES), n
    packed = codes.new_empty(*shape, PACKED_BYTES), codes.new_empty(*shape, packing.words, dtype=torch.int32)
    tables = _words_by_byte(packing.decoder).to(codes.device)
    for *place, rows in () if codes.is_meta else _parts(codes.shape):
        own_codes, words = encode(*(each[(*place, rows)] for each in (codes, *others)))
        for target, source in zip(packed, (_interleaved(own_codes, tables), words), strict=True):
            target[(*place, slice(None), rows)] = source.transpose(-3, -2)
    return packed


def encode_nvfp4(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """A scale becomes e5m3, which has no subnormals. Its sign, or its being zero, moves into the codes."""
    sizes, groups = scales.float(), codes.unflatten(-1, (scales.shape[-1], -1))
    groups = (groups ^ sizes.signbit().byte()[..., None] * _BOTH_SIGNS) * (sizes != 0)[..., None]
    bits = (sizes.abs().view(torch.int32) >> 20) - (127 - _E5M3_BIAS << 3)
    by_quarter = _by_step(bits.clamp(0, _E5M3_NAN).byte(), 2 * _QUARTERS).unflatten(-1, (_QUARTERS, 2))
    return groups.flatten(-2), by_quarter.mT.contiguous().view(torch.int32).squeeze(-1)


def mxfp4_shifts(scales: Tensor) -> Tensor:
    """For each row, the power of two that must wait until after the sum. It is 0 unless a scale is over 2."""
    largest = (scales + 1).amax(-1).int() - 1  # NaN wraps round
    return (largest + _E2M1_IN_BF16 - (_E8M0_NAN - 1)).clamp(min=0)


def encode_mxfp4(codes: Tensor, scales: Tensor, shifts: Tensor) -> tuple[Tensor, Tensor]:
    """A scale becomes a bfloat16's exponent. NaN becomes infinity, over codes of zero."""
    is_nan = scales == _E8M0_NAN
    groups = codes.unflatten(-1, (scales.shape[-1], -1)) * ~is_nan[..., None]
    exponents = (scales + (_E2M1_IN_BF16 - shifts)).masked_fill(is_nan, _E8M0_NAN).byte()
    return groups.flatten(-2), _by_step(exponents, _QUARTERS).view(torch.int32)


def encode_int4(packing: Packing, codes: Tensor, scales: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
    """A 16-bit scale, as a float32, has a free low byte for the zero point."""
    repeats, per_step = (
        ceil_div(2 * codes.shape[-1] // scales.shape[-1], packing.group),
        PACKED_COLUMNS // packing.group,
    )
    sizes, points = (
        _by_step(each.repeat_interleave(repeats, -1), per_step)
        for each in (scales.float().view(torch.int32), zeros.int())
    )
    return codes, torch.cat((sizes, points), -1) if packing.has_wide_scales else sizes | points


def unpack(packing: Packing, codes: Tensor, words: Tensor, channel_scales: Tensor | None) -> Tensor:
    """As float32 ``[..., n, steps * 128]``."""
    codes, words = codes.transpose(-3, -2), words.transpose(-3, -2)
    halves = codes.view(torch.uint16).int()
    values: Tensor = _values_by_half_word(packing.decoder, codes.device).index_select(0, halves.flatten())
    groups = values.view(*halves.shape, _QUARTERS).mT.reshape(*halves.shape[:-1], -1, packing.group)
    if packing.decoder == INT4:
        count = groups.shape[-2]
        scales = words[..., :count] if packing.has_wide_scales else words & ~0xFF
        return groups.sub_(words[..., -count:, None] & 0xFF).mul_(scales.view(torch.float32)[..., None]).flatten(-3)
    assert channel_scales is not None
    bits, by_row = words.contiguous().view(torch.uint8).int(), channel_scales[..., None, None, None]
    if packing.decoder == MXFP4:
        scales = (bits.double() - _E8M0_BIAS - _E2M1_IN_BF16).exp2().masked_fill(bits == _E8M0_NAN, math.inf)
        return groups.mul_((scales[..., None] * by_row).float()).flatten(-3)
    bits = bits.unflatten(-1, (2, _QUARTERS)).mT.flatten(-2)
    scales = (bits + (127 - _E5M3_BIAS << 3) << 20).view(torch.float32).masked_fill(bits == _E5M3_NAN, math.nan)
    return groups.mul_(scales[..., None] / NVFP4_HEADROOM).mul_(by_row).flatten(-3)


def _parts(shape: torch.Size) -> Iterator[tuple[slice, ...]]:
    rows = max(1, _BYTES_AT_ONCE // shape[-1])
    steps = (max(1, rows // shape[-2]), rows)[3 - len(shape) :]
    axes = zip(shape[:-1], steps, strict=True)
    return product(*([slice(first, first + step) for first in range(0, size, step)] for size, step in axes))


def _by_step(rows: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, -rows.shape[-1] % width)).contiguous().view(*rows.shape[:-1], -1, width)


def _interleaved(codes: Tensor, tables: Tensor) -> Tensor:
    """The same byte of each quarter goes into one word, whose halves take its two codes."""
    quarters = _by_step(codes, PACKED_BYTES).unflatten(-1, (_QUARTERS, -1))
    words = torch.zeros_like(quarters[..., 0, :], dtype=torch.int32, memory_format=torch.contiguous_format)
    for table, quarter in zip(tables, quarters.unbind(-2), strict=True):
        words |= table.index_select(0, quarter.int().flatten()).view_as(words)
    return words.view(torch.uint8)


def _bit_places(decoder: str, device: torch.device) -> Tensor:
    return torch.tensor(_INT4_BITS if decoder == INT4 else _E2M1_BITS, device=device)


@functools.cache
def _words_by_byte(decoder: str) -> Tensor:
    """``[quarter, byte]``. Kept on the host: vLLM's deep sleep discards what loading left on the GPU."""
    device = torch.device("cpu")
    places = _bit_places(decoder, device)
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
    return (bits << torch.cat((places, places + 16), 1)[:, None]).sum(2).int()


@functools.cache
def _values_by_half_word(decoder: str, device: torch.device) -> Tensor:
    """``[half-word, quarter]``"""
    bits = torch.arange(1 << 16, device=device)[:, None, None] >> _bit_places(decoder, device) & 1
    codes = (bits << torch.arange(4, device=device)).sum(2)
    return codes.float() if decoder == INT4 else torch.tensor(_E2M1, dtype=torch.float32, device=device)[codes]
