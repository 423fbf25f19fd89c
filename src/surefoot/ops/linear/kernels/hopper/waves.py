"""How consumers share a tile. One WGMMA takes 64 rows of the first operand, a *wave*, and all of the second."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.ops.linear.kernels.hopper.arguments import MMA_ROWS, HopperConstants

WAVE = gl.constexpr(MMA_ROWS)


@gluon.constexpr_function
def _mma_layout(columns: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // dtype.primitive_bitwidth])


@gluon.jit
def accumulator_layout(dtype: gl.constexpr, C: HopperConstants) -> gl.constexpr:
    """For products of operands of this type."""
    return _mma_layout(C.BLOCK_M if C.SWAP_AB else C.BLOCK_N, dtype)


@gluon.jit
def wave_count(C: HopperConstants) -> gl.constexpr:
    """Of each consumer."""
    return (C.BLOCK_N if C.SWAP_AB else C.BLOCK_M) // WAVE // C.CONSUMERS


@gluon.jit
def first_of_wave(RANK: gl.constexpr, wave: gl.constexpr, C: HopperConstants) -> gl.constexpr:
    """Its first row of the first operand's tile."""
    return (RANK * wave_count(C) + wave) * WAVE


@gluon.jit
def new_accumulators(dtype: gl.constexpr, C: HopperConstants) -> gl.tuple:
    zeros = gl.zeros([WAVE, C.BLOCK_M if C.SWAP_AB else C.BLOCK_N], gl.float32, accumulator_layout(dtype, C))
    return (zeros, zeros) if wave_count(C) == 2 else (zeros,)
