"""The tensor cores' work on a stage of a 4-bit weight, which is decoded in registers a quarter of a step at a time."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from surefoot.ops.linear.kernels.decoders import (
    BOTH,
    INT4,
    QUARTER_COLUMNS,
    QUARTERS,
    STEP_WORDS,
    e2m1_pairs,
    int4_places,
    int4_scale,
    scale_field,
)
from surefoot.ops.linear.kernels.hopper.arguments import MMA_ROWS, HopperConstants
from surefoot.ops.linear.kernels.hopper.stages import Stages, release_stage, scale_words, step_index
from surefoot.ops.linear.kernels.hopper.waves import WAVE, in_pieces
from surefoot.runtime.kernels.amendments import emit
from surefoot.runtime.kernels.wgmma import wait_for_products

#: A thread's words are its pairs of the first operand.
_WORDS = gl.constexpr(gl.DotOperandLayout(0, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 8]), 1))
_BY_WARP = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))


class Step(NamedTuple):
    """A consumer's rows, in registers."""

    words: gl.tensor
    swapped: gl.tensor  # for `e2m1_pairs`
    scales: gl.tensor | gl.tuple  # int4 has a tensor for each word


@gluon.jit
def add_decoded_products(
    accs: gl.tuple, chunks: gl.tuple, n: gl.tensor, RANK: gl.constexpr, C: HopperConstants
) -> gl.tuple:
    """A *turn* is a quarter of a step. One is decoded while the last is multiplied.

    fp4's products add up in the tensor cores. int4's do so only within a group, and are then scaled and added.
    """
    gl.static_assert(C.WAVES == 1)
    TURNS: gl.constexpr = C.STEPS * QUARTERS
    RUN: gl.constexpr = C.GROUP // QUARTER_COLUMNS if C.DECODER == INT4 else QUARTERS  # turns with no wait between
    dtype: gl.constexpr = chunks[0].inputs.data.dtype
    first = _as_given(step_index(chunks[0], n, 0, C))
    step, sums = _load_step(chunks[0], first, RANK, C), accs
    weights = _decode(step, 0, dtype, C)
    for turn in gl.static_range(TURNS):
        if C.PINGPONG and turn % RUN == 0:
            _take_tensor_cores((n == 0) & (turn == 0), RANK)
        sums, scales = (
            _multiply(sums, weights, chunks, first, turn, C.DECODER != INT4 or turn % RUN > 0, C),
            step.scales,
        )
        if C.PINGPONG and (turn + 1) % RUN == 0:
            _pass_tensor_cores(RANK)
        if turn + 1 < TURNS:
            if (turn + 1) % QUARTERS == 0:
                step = _load_step(chunks[0], first + (turn + 1) // QUARTERS, RANK, C)
            weights = _decode(step, (turn + 1) % QUARTERS, dtype, C)
        if C.DECODER == INT4 and (turn + 1) % RUN == 0:
            sums = _wait(0, sums, C)
            accs = _add_group(accs, sums, scales, turn % QUARTERS, C)
        else:  # a turn's weights keep their registers until its products are done
            sums = _wait(len(chunks) * (QUARTERS - 1 if C.PINGPONG else 1), sums, C)
    if C.DECODER != INT4:
        accs = _wait(0, sums, C)
    release_stage(chunks[0], n, C)  # Triton makes it wait for the other warps' loads
    return accs


@gluon.jit
def _add_group(accs: gl.tuple, sums: gl.tuple, words: gl.tuple, QUARTER: gl.constexpr, C: HopperConstants) -> gl.tuple:
    scales = int4_scale(words[int4_places(QUARTER, C.GROUP, C.SCALE_WORDS)[0]], C.GROUP, C.SCALE_WORDS)
    for chunk in gl.static_range(len(sums)):
        accs = accs[1:] + (gl.fma(sums[chunk], _laid_out(scales, accs[0]), accs[0]),)  # noqa: RUF005
    return accs


@gluon.jit
def _multiply(
    sums: gl.tuple,
    weights: gl.tensor,
    chunks: gl.tuple,
    first: gl.tensor,
    TURN: gl.constexpr,
    GOES_ON: gl.constexpr,
    C: HopperConstants,
) -> gl.tuple:
    for chunk in gl.static_range(len(chunks)):
        step = chunks[chunk].inputs.data.index(first + TURN // QUARTERS)
        inputs = step.slice(TURN % QUARTERS * QUARTER_COLUMNS, QUARTER_COLUMNS, 1).permute((1, 0))
        if C.WARP_MMA:
            product = _warp_mma(weights, inputs, sums[0] if GOES_ON else gl.zeros_like(sums[0]))
        else:
            operand = gl.convert_layout(weights, gl.DotOperandLayout(0, sums[0].type.layout, 2), assert_trivial=True)
            product = warpgroup_mma(operand, inputs, sums[0], use_acc=GOES_ON, is_async=True)
        sums = sums[1:] + (product,)  # noqa: RUF005
    return sums


@gluon.jit
def _take_tensor_cores(is_first: gl.tensor, RANK: gl.constexpr) -> None:
    """Left alone, two consumers multiply together and then decode together, while the tensor cores idle.

    Triton's own barriers have lower numbers.
    """
    if RANK:
        emit("bar.sync 11, 256;")
    else:
        emit("{ .reg .pred p; setp.eq.s32 p, $1, 0; @p bar.sync 10, 256; }", is_first.to(gl.int32))


@gluon.jit
def _pass_tensor_cores(RANK: gl.constexpr) -> None:
    emit("bar.arrive 10, 256;" if RANK else "bar.arrive 11, 256;")


@gluon.jit
def _warp_mma(weights: gl.tensor, inputs: gl.shared_memory_descriptor, acc: gl.tensor) -> gl.tensor:
    """For a few tokens this is quicker than a WGMMA, and it gives the same bits."""
    a = gl.convert_layout(weights, gl.DotOperandLayout(0, _BY_WARP, 2), assert_trivial=True)
    b = inputs.load(gl.DotOperandLayout(1, _BY_WARP, 2))
    return _laid_out(mma_v2(a, b, gl.convert_layout(acc, _BY_WARP, assert_trivial=True)), acc)


@gluon.jit
def _wait(LEFT: gl.constexpr, sums: gl.tuple, C: HopperConstants) -> gl.tuple:
    return sums if C.WARP_MMA else wait_for_products(sums, LEFT)


@gluon.jit
def _load_step(stages: Stages, index: gl.tensor, RANK: gl.constexpr, C: HopperConstants) -> Step:
    words = stages.weights.data.index(index).slice(RANK * WAVE, WAVE).load(_WORDS).to(gl.uint32, bitcast=True)
    scales = scale_words(stages, index, C).slice(RANK * WAVE, WAVE)
    if C.DECODER == INT4:
        columns = in_pieces(scales.load(_whole_rows(C.SCALE_WORDS)).to(gl.uint32, bitcast=True), 1)
        return Step(words, words, columns)
    else:
        words = words.reshape([WAVE, C.SCALE_WORDS, STEP_WORDS // C.SCALE_WORDS])
        swapped = gl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x2301;", "=r,r", [words], gl.uint32, True, 1)
        return Step(words, swapped, scales.load(gl.SliceLayout(2, words.type.layout)).to(gl.uint32, bitcast=True))


@gluon.jit
def _decode(step: Step, QUARTER: gl.constexpr, dtype: gl.constexpr, C: HopperConstants) -> gl.tensor:
    """``[64, 32]``"""
    if C.DECODER == INT4:  # beside this exponent, a code is the low bits of a float
        EXPONENT: gl.constexpr = 0x4300 if dtype == gl.bfloat16 else 0x6400
        zeros = _mask_and_set(step.scales[int4_places(QUARTER, C.GROUP, C.SCALE_WORDS)[1]], 0xFF, EXPONENT)
        codes = _mask_and_set(step.words >> 4 * QUARTER, 0xF, EXPONENT)
        return _with_half("sub", codes, _laid_out(zeros, codes), 0, dtype)
    else:
        FIELD: gl.constexpr = scale_field(C.DECODER, dtype)
        scales = step.scales >> 8 - FIELD[0] if QUARTER % 2 else step.scales << FIELD[0]  # and the quarter two from it
        codes = e2m1_pairs(step.words, step.swapped, QUARTER)
        if dtype == gl.float16:  # whose exponent has three bits fewer
            codes = codes * 9 & 0x8E00 * BOTH
        scales = _mask_and_set(scales, 0xFF << FIELD[0], FIELD[1])
        return _with_half("mul", codes, scales[:, :, None], QUARTER // 2, dtype)


@gluon.jit
def _mask_and_set(pairs: gl.tensor, MASK: gl.constexpr, BITS: gl.constexpr) -> gl.tensor:
    """Of both halves. With two constants, ptxas would take two instructions."""
    operands = [pairs, MASK * BOTH, BITS * BOTH]
    return gl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, gl.uint32, True, 1)


@gluon.constexpr_function
def _whole_rows(columns: int) -> gl.DistributedLinearLayout:
    """Each thread has all of the two rows that it holds for the tensor cores."""
    registers = [[0, 1 << bit] for bit in range(columns.bit_length() - 1)] + [[8, 0]]
    lanes, warps = [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [MMA_ROWS, columns])


@gluon.jit
def _as_given(index: gl.tensor) -> gl.tensor:
    """Else LLVM takes its remainder apart, and works out each address from it anew."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [index], gl.int32, True, 1)


@gluon.jit
def _laid_out(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, like.type.layout, assert_trivial=True)


@gluon.jit
def _with_half(
    OPERATION: gl.constexpr, pairs: gl.tensor, others: gl.tensor, HALF: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    """Both of a pair, with one half of the other word. It takes one instruction."""
    even, odd = gl.inline_asm_elementwise(
        _paired(OPERATION, HALF, dtype), "=h,=h,r,r", [pairs, others], (gl.int16, gl.int16), True, 1
    )
    return gl.join(even, odd).reshape([WAVE, QUARTER_COLUMNS]).to(dtype, bitcast=True)


@gluon.constexpr_function
def _paired(operation: str, half: int, dtype: gl.dtype) -> str:
    return f"""{{
        .reg .b16 half<2>;
        .reg .b32 both;
        mov.b32 {{half0, half1}}, $3;
        mov.b32 both, {{half{half}, half{half}}};
        {operation}.rn.{"bf16" if dtype == gl.bfloat16 else "f16"}x2 both, $2, both;
        mov.b32 {{$0, $1}}, both;
    }}"""
