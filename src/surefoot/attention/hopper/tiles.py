"""The Hopper kernel's shapes, and the specs that it covers."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from surefoot.attention.hopper.kernels.arguments import BOX_SLOTS, CONSUMER_ROWS
from surefoot.attention.spec import AttentionSpec
from surefoot.attention.tiles import Costs, Tiling, Tilings, choose_tilings
from surefoot.devices import Gpu


class Registers(NamedTuple):
    """For each thread of a warpgroup. An SM has 512 to share among the warpgroups of its programs."""

    consumer: int
    producer: int
    widener: int = 0


@dataclass(frozen=True)
class Shape:
    consumers: int
    keys: int  # in a block
    stages: int
    registers: Registers
    costs: Costs
    fp8_stages: int = 0
    q_stages: int = 1
    hold_q: bool = False
    turns: bool = False
    overlaps: bool = True
    warm_keys: int = 128
    programs: int = 1  # resident on one SM

    @property
    def rows(self) -> int:
        return self.consumers * CONSUMER_ROWS

    @property
    def tiling(self) -> Tiling:
        warps = 4 * (self.consumers + 1 + bool(self.fp8_stages))
        return Tiling(self.rows, self.keys, warps, self.stages, self.programs, self.costs, self.warm_keys)

    @property
    def mean_registers(self) -> int:
        """What each thread is launched with, before the warpgroups trade."""
        shares = [self.registers.consumer] * self.consumers + [count for count in self.registers[1:] if count]
        return sum(shares) // len(shares)


class Shapes(NamedTuple):
    narrow: Shape  # for a step of decodes
    wide: Shape  # for any other


_STREAMING = Costs(item=32, merge=48, saturation=0.9, jitter=0.06)
_MULTIPLYING = Costs(item=96, merge=384, saturation=1.0)
_WITH_FP8, _WIDE_FP8 = Registers(216, 40, 80), Registers(208, 40, 56)
# ptxas wants the launch to have room for a product's 256 columns, which raises the mean for a head dim of 256.
_D256_FP8 = Shape(1, 64, 2, Registers(256, 96, 128), _STREAMING, fp8_stages=2)

# By head dim and the bytes of a cached element. Measured on an H100 80GB HBM3 with the cases of `surefoot bench`, which
# among the fp8 shapes cover only the narrow one for 128. Decode is slower with more stages: the SMs then get unequal
# shares of the memory's bandwidth.
_SHAPES = {
    (64, 2): Shapes(
        Shape(1, 64, 2, Registers(152, 40), _STREAMING, q_stages=2, hold_q=True, programs=2),
        Shape(4, 64, 4, Registers(112, 32), _MULTIPLYING, q_stages=2, turns=True, overlaps=False),
    ),
    (128, 2): Shapes(
        Shape(1, 128, 2, Registers(216, 40), _STREAMING, q_stages=2),
        Shape(2, 128, 2, Registers(232, 40), _MULTIPLYING, hold_q=True),
    ),
    (256, 2): Shapes(
        Shape(1, 64, 2, Registers(256, 64), _STREAMING),
        Shape(2, 64, 2, Registers(232, 40), _MULTIPLYING),
    ),
    (64, 1): Shapes(
        Shape(1, 128, 2, _WITH_FP8, _STREAMING, fp8_stages=4, q_stages=2, hold_q=True),
        Shape(2, 128, 2, _WIDE_FP8, _MULTIPLYING, fp8_stages=4, hold_q=True),
    ),
    (128, 1): Shapes(
        Shape(1, 128, 2, _WITH_FP8, _STREAMING, fp8_stages=2, q_stages=2),
        Shape(2, 128, 2, _WIDE_FP8, _MULTIPLYING, fp8_stages=2),
    ),
    (256, 1): Shapes(_D256_FP8, replace(_D256_FP8, costs=_MULTIPLYING)),
}

# With batch invariance a consumer's stash takes shared memory too. The two shapes must have blocks of one length.
_LONE_D256, _LONE_D256_FP8 = _SHAPES[256, 2].narrow, replace(_D256_FP8, keys=32, fp8_stages=4)
_INVARIANT_SHAPES = _SHAPES | {
    (256, 2): Shapes(_LONE_D256, replace(_LONE_D256, costs=_MULTIPLYING)),
    (128, 1): Shapes(*(replace(shape, keys=64, fp8_stages=4) for shape in _SHAPES[128, 1])),
    (256, 1): Shapes(_LONE_D256_FP8, replace(_LONE_D256_FP8, costs=_MULTIPLYING)),
}


def choose_shapes(spec: AttentionSpec) -> Shapes:
    return (_INVARIANT_SHAPES if spec.batch_invariant else _SHAPES)[spec.head_dim, spec.cache_dtype.itemsize]


def plan_tilings(spec: AttentionSpec, shapes: Shapes, gpu: Gpu) -> Tilings:
    """What the plan is made for. The workspace is sized for the portable kernels' rows, so no tile may have fewer."""
    portable, (narrow, wide) = choose_tilings(spec, gpu), shapes
    prefill_rows = max(wide.rows, portable.prefill.rows)
    return Tilings(replace(narrow.tiling, rows=portable.decode.rows), replace(wide.tiling, rows=prefill_rows))


def gpu_obstacle(gpu: Gpu) -> str | None:
    return None if gpu.arch == "sm90" else f"it needs an sm90 GPU such as the H100, and this is {gpu.name}"


def hopper_obstacle(spec: AttentionSpec, gpu: Gpu) -> str | None:
    """Why the Hopper kernel cannot serve this, or None if it can."""
    if obstacle := gpu_obstacle(gpu):
        return obstacle
    if spec.dtype == torch.float32:
        return "the tensor cores have no true float32"
    if (spec.head_dim, spec.cache_dtype.itemsize) not in _SHAPES:
        return f"the head dim is {spec.head_dim}, and it covers 64, 128 and 256"
    if (spec.page_size or 0) % BOX_SLOTS:
        return f"the page size is {spec.page_size}, and it copies {BOX_SLOTS} slots at a time"
    return None
