"""The tensor cores' work on one stage, for linear layers and for experts.

A consumer has several accumulators if it has two waves of the first operand, or if the tokens, as the second, come in
*chunks*: each is a `Stages` of its own, over the same weights and barriers. A stage has a *turn* for each accumulator
of each step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from surefoot.ops.linear.kernels.hopper.arguments import HopperConstants
from surefoot.ops.linear.kernels.hopper.four_bit import add_decoded_products
from surefoot.ops.linear.kernels.hopper.stages import Stages, release_stage, step_index, step_scales, wait_for_stage
from surefoot.ops.linear.kernels.hopper.waves import WAVE, first_of_wave, mma_layout
from surefoot.runtime.kernels.fp8 import widen
from surefoot.runtime.kernels.wgmma import wait_for_products

_BRANCH_NEVER_TAKEN = gl.constexpr("""{
    .reg .pred p;
    setp.lt.s32 p, $1, 0;
    again: mov.u32 $0, %clock;
    setp.ne.and.u32 p, $0, 0, p;
    @p bra.uni again;
}""")


@gluon.jit
def add_stage(
    accs: gl.tuple, chunks: gl.tuple, n: gl.tensor, has_weight_scales: gl.tensor, RANK: gl.constexpr, C: HopperConstants
) -> gl.tuple:
    """Waits for the pipeline's use ``n``, adds its products, and releases it."""
    wait_for_stage(chunks[0], n, C)
    if C.SCALE_WORDS:
        return add_decoded_products(accs, chunks, n, RANK, C)
    elif C.FP8_WEIGHTS:
        return _add_scaled_products(accs, chunks, n, has_weight_scales, RANK, C)
    else:
        return _add_products(accs, chunks, n, RANK, C)


@gluon.jit
def _add_products(accs: gl.tuple, chunks: gl.tuple, n: gl.tensor, RANK: gl.constexpr, C: HopperConstants) -> gl.tuple:
    """16-bit products add up in the tensor cores."""
    for turn in gl.static_range(C.STEPS * len(accs)):
        a, b = _operands(chunks[turn % len(chunks)], n, turn // len(accs), turn, RANK, C)
        accs = accs[1:] + (warpgroup_mma(a, b, accs[0], is_async=True),)  # noqa: RUF005
    accs = wait_for_products(accs)
    release_stage(chunks[0], n, C)
    return accs


@gluon.jit
def _add_scaled_products(
    accs: gl.tuple, chunks: gl.tuple, n: gl.tensor, has_weight_scales: gl.tensor, RANK: gl.constexpr, C: HopperConstants
) -> gl.tuple:
    """``acc += product * (input scale * weight scale)``, at each turn.

    Other scales would allow one long sum, but the tensor cores keep only 14 bits of a sum of fp8 products. While one
    product is added, they work on this consumer's next ones, or on the other consumer's.
    """
    TURNS: gl.constexpr = C.STEPS * len(accs)
    LAG: gl.constexpr = C.IN_FLIGHT - 1
    unused = [gl.zeros_like(acc) for acc in accs]
    started: gl.tuple = ()
    for turn in gl.static_range(TURNS + LAG):
        if turn < TURNS:
            a, b = _operands(chunks[turn % len(chunks)], n, turn // len(accs), turn, RANK, C)
            if turn and C.WAVES > 1:
                accs = _finish_adding(accs, n)
            product = warpgroup_mma(a, b, unused[turn % len(accs)], use_acc=False, is_async=True)
            started = started + (product,)  # noqa: RUF005
        if turn >= LAG:
            stages = chunks[(turn - LAG) % len(chunks)]
            factors = _factors(stages, n, (turn - LAG) // len(accs), turn - LAG, has_weight_scales, accs[0], RANK, C)
            product, started = warpgroup_mma_wait(len(started) - 1, deps=[started[0]]), started[1:]
            if turn == TURNS + LAG - 1:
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
def _operands(
    stages: Stages, n: gl.tensor, STEP: gl.constexpr, TURN: gl.constexpr, RANK: gl.constexpr, C: HopperConstants
) -> gl.tuple:
    FIRST: gl.constexpr = first_of_wave(RANK, C.WAVES, TURN)
    index = step_index(stages, n, STEP, C)
    weights, inputs = stages.weights.data.index(index), stages.inputs.data
    if C.SWAP_AB:
        a, b = weights.slice(FIRST, WAVE), inputs.index(index)
    else:
        a, b = inputs.index(index * C.BOXES + FIRST // WAVE), weights
    if a.dtype != b.dtype:  # only the first operand can come from registers
        a = widen(a.load(gl.DotOperandLayout(0, mma_layout(b.shape[0], b.dtype), 2)), b.dtype)
    return a, b.permute((1, 0))


@gluon.jit
def _factors(
    stages: Stages,
    n: gl.tensor,
    STEP: gl.constexpr,
    TURN: gl.constexpr,
    has_weight_scales: gl.tensor,
    acc: gl.tensor,
    RANK: gl.constexpr,
    C: HopperConstants,
) -> gl.tensor:
    """In a step the weight has a scale for each row, or just one where the tile lies within one row of blocks."""
    FIRST: gl.constexpr = first_of_wave(RANK, C.WAVES, TURN)
    ROW_AXIS: gl.constexpr = 0 if C.SWAP_AB else 1
    BY_TOKEN: gl.constexpr = gl.SliceLayout(ROW_AXIS, acc.type.layout)
    index = step_index(stages, n, STEP, C)
    scales = step_scales(stages.weight_scales, index, C)
    if scales.shape[0] > 1:
        factors = scales.slice(FIRST, WAVE).load(gl.SliceLayout(1, acc.type.layout))[:, None]
    else:
        factors = gl.expand_dims(gl.where(has_weight_scales, scales.load(BY_TOKEN), 1.0), ROW_AXIS)
    if C.FP8_INPUTS:
        scales = step_scales(stages.input_scales, index, C)
        factors = factors * gl.expand_dims(
            (scales if C.SWAP_AB else scales.slice(FIRST, WAVE)).load(BY_TOKEN), ROW_AXIS
        )
    return factors
