"""The two matrix products, a piece of the head at a time, and what must be done to their operands first."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma

from surefoot.ops.attention.kernels.hopper.arguments import CONSUMER_ROWS, HopperConstants
from surefoot.ops.attention.kernels.hopper.heads import block_operands, operands, piece_count, piece_width, row_tiles
from surefoot.ops.attention.kernels.hopper.items import BOX
from surefoot.ops.attention.kernels.hopper.softmax import accumulator_layout
from surefoot.runtime.kernels.gluon_compat import barrier
from surefoot.runtime.kernels.pipeline import Pipeline, consumer_release, consumer_wait, stage_of
from surefoot.runtime.kernels.swizzle import box, box_width

_WG_ROWS = gl.constexpr(CONSUMER_ROWS)


@gluon.jit
def take_queries(pipeline: Pipeline, n: gl.tensor, RANK: gl.constexpr, C: HopperConstants) -> gl.tuple:
    consumer_wait(pipeline, n)
    queries = operands(pipeline.data, stage_of(pipeline, n) * row_tiles(C.BLOCK_M) + RANK, C.HEAD_DIM)
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(C.BLOCK_N), 2)
    if C.Q_IN_REGS:
        queries = [piece.load(LAYOUT) for piece in queries]
        barrier()
        consumer_release(pipeline, n)
    else:
        fence_async_shared()
        if C.Q_FIRST_IN_REGS:
            queries = (queries[0].load(LAYOUT),) + queries[1:]  # noqa: RUF005
    return queries


@gluon.jit
def release_if(pipeline: Pipeline, n: gl.tensor, is_done: gl.tensor) -> None:
    """With no branch."""
    mbarrier.arrive(pipeline.empty.index(stage_of(pipeline, n)), pred=is_done)


@gluon.jit
def wait_for_block(blocks: Pipeline, n: gl.tensor, C: HopperConstants) -> None:
    """Only what TMA wrote is visible to the tensor cores without a fence."""
    consumer_wait(blocks, n)
    if C.GATHERS and not C.FP8_STAGES:
        fence_async_shared()


@gluon.jit
def new_accumulators(DIM: gl.constexpr) -> gl.tuple:
    accs: gl.tuple = ()
    for piece in gl.static_range(piece_count(DIM)):
        accs = accs + (new_accumulator(piece_width(DIM, piece)),)  # noqa: RUF005
    return accs


@gluon.jit
def new_accumulator(COLUMNS: gl.constexpr, ROWS: gl.constexpr = _WG_ROWS) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, accumulator_layout(COLUMNS))


@gluon.jit
def start_qk(queries: gl.tuple, keys: Pipeline, n: gl.tensor, C: HopperConstants) -> gl.tensor:
    qk, pieces = new_accumulator(C.BLOCK_N), block_operands(keys, n, C.HEAD_DIM)
    for piece in gl.static_range(len(pieces)):
        qk = warpgroup_mma(queries[piece], pieces[piece].permute((1, 0)), qk, use_acc=piece > 0, is_async=True)
    return qk


@gluon.jit
def start_pv(p: gl.tensor, values: gl.tuple, accs: gl.tuple, continues: gl.tensor) -> gl.tuple:
    for piece in gl.static_range(len(accs)):
        operand = gl.convert_layout(p, gl.DotOperandLayout(0, accs[0].type.layout, 2), assert_trivial=True)
        started = warpgroup_mma(operand, values[piece], accs[0], use_acc=continues, is_async=True)
        accs = accs[1:] + (started,)  # noqa: RUF005
    return accs


@gluon.jit
def zero_out_of_range_rows(
    values: Pipeline, n: gl.tensor, edge: gl.tensor, start: gl.tensor, stop: gl.tensor, C: HopperConstants
) -> None:
    """If an end of the span falls inside a box, zero the rows outside it: their weight is 0, but 0 * NaN is NaN.

    Slots count from the span's origin. Every consumer writes the same bytes, so none need wait for another. A gather
    leaves nothing to do.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    if not C.GATHERS and edge % BOX != 0:
        slots = (edge & -BOX) + gl.arange(0, BOX, gl.SliceLayout(1, LAYOUT))
        own = (slots >= start) & (slots < stop)
        consumer_wait(values, n)
        for piece in gl.static_range(len(values.data)):
            matrices = values.data[piece]
            for column in gl.static_range(matrices.shape[2] // box_width(matrices.shape[2], matrices.dtype)):
                target = box(matrices, stage_of(values, n), edge % C.BLOCK_N // BOX, column, BOX, 2)
                elements = target.load(LAYOUT)
                target.store(gl.where(own[:, None], elements, gl.zeros_like(elements)))
        fence_async_shared()
        barrier()
