"""A consumer's warpgroup: the products for its share of a tile, in *waves* of 64 rows of the first operand."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from surefoot.ops.linear.kernels.arguments import BlockScales
from surefoot.ops.linear.kernels.hopper.arguments import HopperConstants
from surefoot.ops.linear.kernels.hopper.epilogue import EpilogueArgs, affine_of, new_store_buffers, write_tile
from surefoot.ops.linear.kernels.hopper.products import add_stage
from surefoot.ops.linear.kernels.hopper.stages import Stages
from surefoot.ops.linear.kernels.hopper.waves import new_accumulators
from surefoot.ops.linear.kernels.schedule import item_count, work_of
from surefoot.runtime.kernels.common import is_given


@gluon.jit
def consume(
    stages: Stages, block_scales: BlockScales, to: EpilogueArgs, RANK: gl.constexpr, C: HopperConstants
) -> None:
    """It writes only once x has arrived, and so need not itself wait for the kernel before this one."""
    buffers, n = new_store_buffers(to.out.base.dtype.element_ty, C), gl.to_tensor(0)
    for item in range(gl.program_id(0), item_count(to.schedule), gl.num_programs(0)):
        work = work_of(item, to.schedule, to.sizes, C.BOXES)
        affine, accs = affine_of(work, to, RANK, C), new_accumulators(stages.inputs.data.dtype, C.MMA_COLUMNS, C)
        for _ in range(work.k_start, work.k_stop, C.STEPS * C.BLOCK_K):
            accs = add_stage(accs, (stages,), n, is_given(block_scales.base), RANK, C)
            n += 1
        write_tile(accs, affine, work, buffers, to, RANK, C)
    if not C.SWAP_AB:
        tma.store_wait(0)
