"""A consumer's warpgroup: the products for its share of a tile, in *waves* of 64 rows of the first operand."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from surefoot.ops.linear.kernels.arguments import BlockScales
from surefoot.ops.linear.kernels.hopper.arguments import HopperConstants
from surefoot.ops.linear.kernels.hopper.epilogue import EpilogueArgs, affine_of, new_store_buffers, write_tile
from surefoot.ops.linear.kernels.hopper.stages import Stages, release_stage, step_index, step_scales, wait_for_stage
from surefoot.ops.linear.kernels.hopper.waves import WAVE, first_of_wave, mma_layout, new_accumulators
from surefoot.ops.linear.kernels.schedule import item_count, work_of
from surefoot.runtime.kernels.common import is_given
from surefoot.runtime.kernels.fp8 import widen

_BRANCH_NEVER_TAKEN = gl.constexpr("""{
    .reg .pred p;
    setp.lt.s32 p, $1, 0;
    again: mov.u32 $0, %clock;
    setp.ne.and.u32 p, $0, 0, p;
    @p bra.uni again;
}""")


@gluon.jit
def consume(
    stages: Stages, block_scales: BlockScales, to: EpilogueArgs, RANK: gl.constexpr, C: HopperConstants
) -> None:
    """It writes only once x has arrived, and so need not itself wait for the kernel before this one."""
    buffers, n = new_store_buffers(to.out.base.dtype.element_ty, C), gl.to_tensor(0)
    for item in range(gl.program_id(0), item_count(to.schedule), gl.num_programs(0)):
        work = work_of(item, to.schedule, to.sizes, C.BOXES)
        affine, accs = affine_of(work, to, RANK, C), new_accumulators(stages.inputs.data.dtype, C)
        for _ in range(work.k_start, work.k_stop, C.STEPS * C.BLOCK_K):
            wait_for_stage(stages, n, C)
            if C.FP8_WEIGHTS:
                accs = _add_scaled_products(accs, stages, n, is_given(block_scales.base), RANK, C)
            else:
                accs = _add_products(accs, stages, n, RANK, C)
            n += 1
        write_tile(accs, affine, work, buffers, to, RANK, C)
    if not C.SWAP_AB:
        tma.store_wait(0)


@gluon.jit
def _add_products(accs: gl.tuple, stages: Stages, n: gl.tensor, RANK: gl.constexpr, C: HopperConstants) -> gl.tuple:
    """16-bit products add up in the tensor cores."""
    gl.static_assert(len(accs) == 1)
    acc = accs[0]
    for step in gl.static_range(C.STEPS):
        a, b = _operands(stages, n, step, RANK, C)
        acc = warpgroup_mma(a, b, acc, is_async=True)
    acc = warpgroup_mma_wait(0, deps=[acc])
    release_stage(stages, n, C)
    return (acc,)


@gluon.jit
def _add_scaled_products(
    accs: gl.tuple, stages: Stages, n: gl.tensor, has_block_scales: gl.tensor, RANK: gl.constexpr, C: HopperConstants
) -> gl.tuple:
    """``acc += product * (input scale * block scale)``, for each step and wave.

    Other scales would allow one long sum, but the tensor cores keep only 14 bits of a sum of fp8 products. While one
    product is added, they work on this consumer's next ones, or on the other consumer's.
    """
    PRODUCTS: gl.constexpr = C.STEPS * C.WAVES
    unused = gl.zeros_like(accs[0])
    started: gl.tuple = ()
    for turn in gl.static_range(PRODUCTS + C.IN_FLIGHT - 1):
        if turn < PRODUCTS:
            a, b = _operands(stages, n, turn, RANK, C)
            if turn and C.WAVES > 1:
                accs = _finish_adding(accs, n)
            started = started + (warpgroup_mma(a, b, unused, use_acc=False, is_async=True),)  # noqa: RUF005
        if turn >= C.IN_FLIGHT - 1:
            factors = _factors(stages, n, turn - C.IN_FLIGHT + 1, has_block_scales, RANK, C)
            product, started = warpgroup_mma_wait(len(started) - 1, deps=[started[0]]), started[1:]
            if turn == PRODUCTS + C.IN_FLIGHT - 2:
                release_stage(stages, n, C)
            accs = accs[1:] + (gl.fma(product, factors, accs[0]),)  # noqa: RUF005
    return accs


@gluon.jit
def _finish_adding(accs: gl.tuple, n: gl.tensor) -> gl.tuple:
    """Else the next product would start while the last one still holds its registers, and two waves have none to spare.

    LLVM moves no sum below the wait, which has nothing to wait for. ptxas moves no product above the branch.
    """
    last = warpgroup_mma_wait(0, deps=[accs[1]])
    gl.inline_asm_elementwise(_BRANCH_NEVER_TAKEN, "=r,r", [n], gl.int32, False, 1)
    return accs[0], last


@gluon.jit
def _operands(stages: Stages, n: gl.tensor, TURN: gl.constexpr, RANK: gl.constexpr, C: HopperConstants) -> gl.tuple:
    """A stage has a turn for each wave of each step."""
    FIRST: gl.constexpr = first_of_wave(RANK, C.WAVES, TURN)
    index = step_index(stages, n, TURN // C.WAVES, C)
    weights, inputs = stages.weights.data.index(index), stages.inputs.data
    if C.SWAP_AB:
        a, b = weights.slice(FIRST, WAVE), inputs.index(index)
    else:
        a, b = inputs.index(index * C.BOXES + FIRST // WAVE), weights
    if a.dtype != b.dtype:  # only the first operand can come from registers
        a = widen(a.load(gl.DotOperandLayout(0, mma_layout(C.MMA_COLUMNS, b.dtype), 2)), b.dtype)
    return a, b.permute((1, 0))


@gluon.jit
def _factors(
    stages: Stages,
    n: gl.tensor,
    TURN: gl.constexpr,
    has_block_scales: gl.tensor,
    RANK: gl.constexpr,
    C: HopperConstants,
) -> gl.tensor:
    """One for each token. A tile lies within one row of blocks, so the weight has one scale for the whole step."""
    FIRST: gl.constexpr = first_of_wave(RANK, C.WAVES, TURN)
    index = step_index(stages, n, TURN // C.WAVES, C)
    ROW_AXIS: gl.constexpr = 0 if C.SWAP_AB else 1
    BY_TOKEN: gl.constexpr = gl.SliceLayout(ROW_AXIS, mma_layout(C.MMA_COLUMNS, stages.inputs.data.dtype))
    factors = gl.where(has_block_scales, step_scales(stages.block_scales, index, C).load(BY_TOKEN), 1.0)
    if C.FP8_INPUTS:
        scales = step_scales(stages.input_scales, index, C)
        factors = factors * (scales if C.SWAP_AB else scales.slice(FIRST, WAVE)).load(BY_TOKEN)
    return gl.expand_dims(factors, ROW_AXIS)
