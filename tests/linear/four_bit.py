"""4-bit weights as checkpoints hold them, and their values, worked out apart from the library."""

from typing import NamedTuple

import torch

import surefoot as sf
from tests.linear.reference import E4M3
from tests.support import DEVICE

#: int4's name has its group. Those of 32 and 64 have zero points, and "wide" has float32 scales too.
KINDS = ("nvfp4", "mxfp4", "int4g32", "int4g64", "int4g128", "wide32", "wide64", "wide128")


class Checkpoint(NamedTuple):
    kind: str
    codes: torch.Tensor
    scales: torch.Tensor
    extra: torch.Tensor | None = None  # the global scales, or the zero points

    def weight(self):
        make = {"nvfp4": sf.Weight.nvfp4, "mxfp4": sf.Weight.mxfp4}.get(self.kind, sf.Weight.int4)
        return make(*(each for each in self[1:] if each is not None))

    def matrix(self):
        codes = torch.stack((self.codes % 16, self.codes // 16), -1).flatten(-2).long()
        repeats = codes.shape[-1] // self.scales.shape[-1]
        scales = self.scales.double().repeat_interleave(repeats, -1)
        if self.kind == "nvfp4":
            return e2m1(codes) * scales * self.extra.double()[..., None]
        if self.kind == "mxfp4":
            return e2m1(codes) * torch.where(scales == 255, torch.nan, (scales - 127).exp2())
        return (codes - (8 if self.extra is None else self.extra.long().repeat_interleave(repeats, -1))) * scales


def e2m1(codes):
    exponent, fraction = codes // 2 % 4, codes % 2 / 2
    size = torch.where(exponent == 0, fraction, (1 + fraction) * (1 << exponent) / 2)
    return torch.where(codes >= 8, -size, size).double()


def group_of(kind):
    return {"nvfp4": 16, "mxfp4": 32}.get(kind) or int(kind[4:].lstrip("g"))


def packing_of(kind):
    return kind if "fp4" in kind else f"int4-g{group_of(kind)}{'-f32' * ('wide' in kind)}"


def suitable_k(kind, k):
    """The nearest from k up. An int4 row of a single group, which may be short, has the kernels of 128."""
    group = group_of(kind) if kind in KINDS else 1
    if k < group and "fp4" not in kind:
        return k if group == 128 else 2 * group
    return -(-k // group) * group


def stacked(checkpoints):
    kinds, *tensors = zip(*checkpoints, strict=True)
    return Checkpoint(kinds[0], *(None if each[0] is None else torch.stack(each) for each in tensors))


def random_checkpoint(kind, n, k, exact=False):
    """Its results are about as large as x. With ``exact``, its values are small multiples of 1 / 64."""

    def integers(least, stop, *shape):
        return torch.randint(least, stop, shape, device=DEVICE)

    codes, groups = integers(0, 256, n, k // 2).byte(), -(-k // group_of(kind))
    sizes = integers(1, 8, n, groups) if exact else 0.5 + torch.rand(n, groups, device=DEVICE)
    if kind == "nvfp4":
        by_row = (1 << integers(0, 2, n)) / 32 if exact else (0.5 + torch.rand(n, device=DEVICE)) / 600 / k**0.5
        return Checkpoint(kind, codes, (sizes * (1 if exact else 200)).to(E4M3), by_row)
    if kind == "mxfp4":
        return Checkpoint(
            kind, codes, (integers(0, 3, n, groups) + (122 if exact else 124 - k.bit_length() // 2)).byte()
        )
    scales = (sizes / (64 if exact else 5 * k**0.5)).to(torch.float32 if "wide" in kind else torch.float16)
    return Checkpoint(kind, codes, scales, None if kind == "int4g128" else integers(0, 17, n, groups).byte())
