"""Consumers for a V of 512 columns, whose sums are too many for one warpgroup. Three share an item's 64 rows:

    scorer ---- P, rescale ----+---> accumulator 0    V's pieces 0 and 2
    QK and the softmax         '---> accumulator 1    1 and 3

No product is computed twice, and one block's softmax runs beside another's products.

Shared memory has room for only two blocks of MLA's latent. So each *part* of a block, a piece of V with any of K's
after it, has a pipeline of its own: it is refilled as soon as it is free, and multiplied as soon as it is there.
K and V take a pipeline's uses in turn, unless V is a view of K. Then a block has one use, and is read once.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from surefoot.ops.attention.kernels.arguments import BlockTable, CacheTensor, MaskArgs, Scale
from surefoot.ops.attention.kernels.hopper.arguments import ACCUMULATORS, HopperConstants
from surefoot.ops.attention.kernels.hopper.consumer import Progress, first_item, params_of
from surefoot.ops.attention.kernels.hopper.epilogue import EpilogueArgs, epilogue
from surefoot.ops.attention.kernels.hopper.heads import new_heads, operands
from surefoot.ops.attention.kernels.hopper.items import Span, peek_item, take_item
from surefoot.ops.attention.kernels.hopper.products import (
    new_accumulator,
    release_if,
    start_pv,
    take_queries,
    wait_for_block,
    zero_out_of_range_rows,
)
from surefoot.ops.attention.kernels.hopper.softmax import (
    accumulator_layout,
    empty_stats,
    masked_scores,
    next_row_max,
    next_softmax,
    rescaled,
    totals,
)
from surefoot.ops.attention.kernels.paging import scale_of
from surefoot.ops.attention.kernels.softmax import SoftmaxState
from surefoot.runtime.kernels.gluon_compat import barrier
from surefoot.runtime.kernels.pdl import pdl_wait
from surefoot.runtime.kernels.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    new_pipeline,
    producer_acquire,
    stage_of,
)
from surefoot.runtime.kernels.swizzle import new_matrices

_ACCUMULATORS = gl.constexpr(ACCUMULATORS)


class WidePipelines(NamedTuple):
    items: Pipeline
    queries: Pipeline
    parts: gl.tuple
    # A use for each block, with P and the rows' rescale; then one with their sums and maxima. With SWAP_AB, room for P.
    weights: Pipeline | gl.shared_memory_descriptor


@gluon.jit
def new_part_pipelines(dtype: gl.constexpr, C: HopperConstants) -> gl.tuple:
    pieces = new_heads(dtype, C.STAGES, C.BLOCK_N, C.HEAD_DIM)
    return [new_pipeline(part, C.STAGES, 1, 1) for part in (pieces[0:1], pieces[1:2], pieces[2:3], pieces[3:])]


@gluon.jit
def new_weights_pipeline(dtype: gl.constexpr, C: HopperConstants) -> Pipeline:
    """One stage is enough: the accumulators move it to their registers."""
    by_row = gl.allocate_shared_memory(gl.float32, [2, C.BLOCK_M], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return new_pipeline((new_matrices(dtype, 1, C.BLOCK_M, C.BLOCK_N), by_row), 1, 1, _ACCUMULATORS)


@gluon.jit
def score(
    inputs: WidePipelines,
    uses: gl.tensor,
    k: CacheTensor,
    v: CacheTensor,
    k_scale: Scale,
    table: BlockTable,
    mask_args: MaskArgs,
    to: EpilogueArgs,
    C: HopperConstants,
) -> None:
    """``uses`` are those of each block."""
    done, item = first_item(inputs.items, k, v, table, True, C)
    scale = scale_of(k_scale)
    matrices, by_row = inputs.weights.data
    while item.partials > 0:
        consumer_release(inputs.items, done.items)
        span, params = item.span, params_of(item, scale, mask_args, to, accumulator_layout(C.BLOCK_N), C)
        queries, stats = take_queries(inputs.queries, done.items, 0, C), empty_stats(new_accumulator(C.BLOCK_N))
        for block in range(span.blocks):
            n = done.blocks + block
            qk = products_with_keys(queries, inputs.parts, n * uses, uses > 1, C)
            release_if(inputs.queries, done.items, block == span.blocks - 1)

            raw = masked_scores(qk, params, span.origin - item.tile.kv_start + block * C.BLOCK_N, C)
            stats, factors, rescale = next_row_max(raw, params.factor, stats)
            p, stats = next_softmax(raw, factors, stats)
            _send(inputs.weights, n + done.items, (matrices.index(0), by_row.index(0)), (p.to(matrices.dtype), rescale))
        done = Progress(done.items + 1, done.blocks + span.blocks)
        sent = done.blocks + done.items - 1
        _send(inputs.weights, sent, (by_row.index(0), by_row.index(1)), totals(stats, params.factor))
        item = peek_item(inputs.items, done.items)


@gluon.jit
def products_with_keys(
    queries: gl.tuple, parts: gl.tuple, n: gl.tensor, releases: gl.tensor, C: HopperConstants
) -> gl.tensor:
    """Each part is multiplied as soon as it is there. With SWAP_AB the result is transposed."""
    qk = new_accumulator(C.BLOCK_M if C.SWAP_AB else C.BLOCK_N)
    keys = operands(parts[0].data + parts[1].data + parts[2].data + parts[3].data, stage_of(parts[0], n), C.HEAD_DIM)
    for piece in gl.static_range(len(keys)):
        if piece < len(parts):
            wait_for_block(parts[piece], n, C)
        a, b = (keys[piece], queries[piece]) if C.SWAP_AB else (queries[piece], keys[piece])
        qk = warpgroup_mma(a, b.permute((1, 0)), qk, use_acc=piece > 0, is_async=True)
    qk = warpgroup_mma_wait(0, deps=[qk])
    if releases:
        for part in gl.static_range(len(parts)):
            consumer_release(parts[part], n)
    return qk


@gluon.jit
def accumulate(
    inputs: WidePipelines, uses: gl.tensor, v_scale: Scale, to: EpilogueArgs, RANK: gl.constexpr, C: HopperConstants
) -> None:
    parts = inputs.parts[RANK], inputs.parts[RANK + _ACCUMULATORS]
    COLUMNS: gl.constexpr = parts[0].data[0].shape[2]
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(COLUMNS), 2)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(COLUMNS))
    matrices, by_row = inputs.weights.data
    done = Progress(gl.to_tensor(0), gl.to_tensor(0))
    item = peek_item(inputs.items, done.items)  # and taken for the epilogue: the loop has no registers for it
    pdl_wait(C.PDL)
    while item.partials > 0:
        span, accs = item.span, (new_accumulator(COLUMNS), new_accumulator(COLUMNS))
        for block in range(span.blocks):
            n = done.blocks + block
            p, rescale = _receive(inputs.weights, n + done.items, matrices.index(0), OPERAND, by_row.index(0), BY_ROW)
            accs = _add_values([rescaled(acc, rescale) for acc in accs], p, parts, (n + 1) * uses - 1, span, block, C)
        item = take_item(inputs.items, done.items)
        done = Progress(done.items + 1, done.blocks + span.blocks)
        sent = done.blocks + done.items - 1
        row_sum, row_max = _receive(inputs.weights, sent, by_row.index(0), BY_ROW, by_row.index(1), BY_ROW)
        for own in gl.static_range(len(accs)):  # one by one, since they are not neighbours
            state = SoftmaxState((accs[own],), row_sum, row_max)
            epilogue(state, (RANK + own * _ACCUMULATORS) * COLUMNS, scale_of(v_scale), item, 0, to, C)
        item = peek_item(inputs.items, done.items)


@gluon.jit
def _add_values(
    accs: gl.tuple, p: gl.tensor, parts: gl.tuple, n: gl.tensor, span: Span, block: gl.tensor, C: HopperConstants
) -> gl.tuple:
    first, second = start_pv(p, take_values(parts, n, span, block, C), accs, True)
    first = warpgroup_mma_wait(1, deps=[first])
    consumer_release(parts[0], n)
    second = warpgroup_mma_wait(0, deps=[second])
    consumer_release(parts[1], n)
    return first, second


@gluon.jit
def take_values(parts: gl.tuple, n: gl.tensor, span: Span, block: gl.tensor, C: HopperConstants) -> gl.tuple:
    start, stop = span.start - span.origin, span.stop - span.origin
    for own in gl.static_range(len(parts)):
        wait_for_block(parts[own], n, C)
        if block == 0:
            zero_out_of_range_rows(parts[own], n, start, start, stop, C)
        if block == span.blocks - 1:
            zero_out_of_range_rows(parts[own], n, stop, 0, stop, C)
    return [part.data[0].index(stage_of(part, n)) for part in parts]


@gluon.jit
def _send(weights: Pipeline, n: gl.tensor, targets: gl.tuple, values: gl.tuple) -> None:
    full = producer_acquire(weights, n)
    targets[0].store(values[0])
    targets[1].store(values[1])
    barrier()
    mbarrier.arrive(full)


@gluon.jit
def _receive(
    weights: Pipeline,
    n: gl.tensor,
    first: gl.shared_memory_descriptor,
    FIRST_LAYOUT: gl.constexpr,
    second: gl.shared_memory_descriptor,
    SECOND_LAYOUT: gl.constexpr,
) -> gl.tuple:
    consumer_wait(weights, n)
    values = first.load(FIRST_LAYOUT), second.load(SECOND_LAYOUT)
    barrier()
    consumer_release(weights, n)
    return values
