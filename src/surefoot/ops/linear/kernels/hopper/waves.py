"""How consumers share a tile. One WGMMA takes 64 rows of the first operand, a *wave*, and all of the second."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.ops.linear.kernels.hopper.arguments import MMA_ROWS, HopperConstants

WAVE = gl.constexpr(MMA_ROWS)


@gluon.constexpr_function
def mma_layout(columns: int, operands: gl.dtype) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // operands.primitive_bitwidth])


@gluon.constexpr_function
def first_of_wave(rank: int, waves: int, wave: int) -> int:
    """Its first row of the first operand's tile."""
    return (rank * waves + wave % waves) * MMA_ROWS


@gluon.jit
def new_accumulators(operands: gl.constexpr, COLUMNS: gl.constexpr, C: HopperConstants) -> gl.tuple:
    zeros = gl.zeros([WAVE, COLUMNS], gl.float32, mma_layout(COLUMNS, operands))
    return (zeros, zeros) if C.WAVES == 2 else (zeros,)


@gluon.jit
def in_pieces(results: gl.tensor, COLUMNS: gl.constexpr) -> gl.tuple:
    """A wave's, from left to right, none wider than that. No element leaves its thread."""
    if results.shape[1] > COLUMNS:
        left, right = results.reshape([WAVE, 2, results.shape[1] // 2]).permute((0, 2, 1)).split()
        return in_pieces(left, COLUMNS) + in_pieces(right, COLUMNS)
    else:
        return (results,)
