"""The two loaders' warps. Tiles come by TMA, which reads zeros outside a matrix, and scales by `cp.async`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from surefoot.ops.linear.kernels.arguments import BlockScales, Matrix, Quantized, Schedule, Sizes
from surefoot.ops.linear.kernels.decoders import STEP_WORDS
from surefoot.ops.linear.kernels.hopper.arguments import HopperConstants
from surefoot.ops.linear.kernels.hopper.stages import Stages, scale_words, stage_scales, step_index
from surefoot.ops.linear.kernels.quantize import GROUP, scales_by_group
from surefoot.ops.linear.kernels.schedule import item_count, work_of
from surefoot.runtime.kernels.amendments import expect_bytes, hint_next_load
from surefoot.runtime.kernels.common import is_given, prefetch
from surefoot.runtime.kernels.gluon_compat import async_load, barrier, tma_load
from surefoot.runtime.kernels.multicast import tma_load_to_pair
from surefoot.runtime.kernels.pdl import pdl_sync
from surefoot.runtime.kernels.pipeline import consumer_wait, producer_acquire

_BOX_BYTES = gl.constexpr(128)


@gluon.jit
def load_weights(
    stages: Stages,
    descriptor: tma.tensor_descriptor,
    block_scales: BlockScales,
    sizes: Sizes,
    schedule: Schedule,
    C: HopperConstants,
) -> None:
    """It does not wait for the kernel before this one, so there are weights in the pipeline when x arrives.

    An SM's loads return in order, and the first of x would queue behind a whole pipeline of weights. So a paced tile
    fills its pipeline with only ``lead`` stages in flight: one more if they are light.
    """
    n, lead = gl.to_tensor(0), 3 if C.BLOCK_M <= 16 and schedule.rows < C.BLOCK_N else 2
    for item in range(gl.program_id(0), item_count(schedule), gl.num_programs(0)):
        work = work_of(item, schedule, sizes, C.BOXES)
        for first in range(work.k_start, work.k_stop, C.STEPS * C.BLOCK_K):
            if C.PACED and n >= lead and n < C.STAGES:
                consumer_wait(stages.weights, n - lead)
            full = producer_acquire(stages.weights, n)
            if C.FP8_WEIGHTS and is_given(block_scales.base):
                blocks = first // GROUP + gl.arange(0, C.STEPS, gl.BlockedLayout([1], [32], [1], [0]))
                row = block_scales.base + gl.minimum(work.row, sizes.n - 1) // GROUP * block_scales.row_stride
                target = stage_scales(stages.weight_scales, stages, n)
                copy_scales(target, row + blocks * block_scales.column_stride, blocks * GROUP < sizes.k, full)
            if C.SCALE_WORDS:
                rows = tile_rows(C)
                valid = rows < gl.minimum(schedule.rows, sizes.n - work.row)
                start = block_scales.base + (first // GROUP * block_scales.column_stride + work.row * C.SCALE_WORDS)
                copy_scale_words(stages, n, start, rows, valid, first, sizes, full, C)
            expect_weights(stages, full, schedule.rows, C)
            for step in gl.static_range(C.STEPS):
                target = stages.weights.data.index(step_index(stages, n, step, C))
                column = first + step * C.BLOCK_K
                place = (column // GROUP * sizes.n + work.row, 0) if C.SCALE_WORDS else (work.row, column)
                hint_next_load(schedule.weight_policy)
                tma_load(descriptor, place, full, target)
            n += 1


@gluon.jit
def load_inputs(
    stages: Stages,
    descriptor: tma.tensor_descriptor,
    quantized: Quantized,
    sizes: Sizes,
    schedule: Schedule,
    C: HopperConstants,
) -> None:
    ROW_BYTES: gl.constexpr = C.BLOCK_K * stages.inputs.data.dtype.primitive_bitwidth // 8
    SCALES: gl.constexpr = C.STEPS * C.PADDED_M
    gl.static_assert(not C.CLUSTERS or ROW_BYTES == _BOX_BYTES, "a shared load must be one TMA copy")
    places = gl.arange(0, SCALES, gl.BlockedLayout([4 if SCALES > 64 else 1], [32], [1], [0]))
    in_tile = places // C.BOX_M % (C.PADDED_M // C.BOX_M) * schedule.box_tokens + places % C.BOX_M
    n = gl.to_tensor(0)
    for item in range(gl.program_id(0), item_count(schedule), gl.num_programs(0)):
        work = work_of(item, schedule, sizes, C.BOXES)
        pdl_sync(C.PDL)
        for first in range(work.k_start, work.k_stop, C.STEPS * C.BLOCK_K):
            full = producer_acquire(stages.inputs, n)
            # A token's one scale stays in each stage. Every SM reading it over and over would jam the L2.
            is_new = scales_by_group(quantized) | (first - work.k_start < C.STAGES * C.STEPS * C.BLOCK_K)
            if C.FP8_INPUTS and is_new:
                groups, tokens = first // GROUP + places // C.PADDED_M, work.token + in_tile
                scales = quantized.scales + groups * quantized.group_stride + tokens
                copy_scales(stage_scales(stages.input_scales, stages, n), scales, groups * GROUP < sizes.k, full)
            expect_bytes(full, C.STEPS * C.BOXES * ROW_BYTES * gl.minimum(schedule.box_tokens, sizes.tokens))
            for box in gl.static_range(C.STEPS * C.BOXES):
                target = stages.inputs.data.index(step_index(stages, n, 0, C) * C.BOXES + box)
                place = work.token + box % C.BOXES * schedule.box_tokens, first + box // C.BOXES * C.BLOCK_K
                if C.CLUSTERS:
                    tma_load_to_pair(descriptor, place, full, target, (n + box) % 2 == gl.program_id(1))
                else:
                    tma_load(descriptor, place, full, target)
            n += 1
    if C.CLUSTERS:  # the other program's last releases must find this one still here
        for later in range(n, n + C.STAGES):
            producer_acquire(stages.inputs, later)


@gluon.jit
def prefetch_first_weights(weight: Matrix, sizes: Sizes, schedule: Schedule, C: HopperConstants) -> None:
    """Into the L2, while the pipelines are being set up."""
    work = work_of(gl.program_id(0), schedule, sizes, C.BOXES)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    rows = gl.minimum(gl.arange(0, C.BLOCK_N, gl.SliceLayout(1, LAYOUT)), schedule.rows - 1)
    columns = gl.arange(0, 8, gl.SliceLayout(0, LAYOUT)) * (C.PREFETCHED * C.BLOCK_K // 8)
    rows, columns = gl.minimum(work.row + rows, sizes.n - 1), gl.minimum(work.k_start + columns, sizes.k - 1)
    if C.SCALE_WORDS:
        columns = (columns // GROUP).to(gl.int64) * sizes.n * STEP_WORDS
    prefetch(weight.base + rows[:, None] * weight.stride + columns[None, :])


@gluon.jit
def expect_weights(stages: Stages, full: gl.shared_memory_descriptor, rows: gl.tensor, C: HopperConstants) -> None:
    steps = stages.weights.data
    expect_bytes(full, C.STEPS * steps.shape[2] * steps.dtype.primitive_bitwidth // 8 * rows)


@gluon.jit
def tile_rows(C: HopperConstants) -> gl.tensor:
    """For `copy_scale_words`. A thread copies a row's words together."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, C.SCALE_WORDS], [32, 1], [1, 1], [1, 0])
    return gl.arange(0, C.BLOCK_N, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def copy_scale_words(
    stages: Stages,
    n: gl.tensor,
    start: gl.tensor,
    rows: gl.tensor,
    valid: gl.tensor,
    first: gl.tensor,
    sizes: Sizes,
    full: gl.shared_memory_descriptor,
    C: HopperConstants,
) -> None:
    """Of a stage of a 4-bit weight, from the column ``first``. The ``rows`` count from ``start``."""
    words = gl.arange(0, C.SCALE_WORDS, gl.SliceLayout(0, rows.type.layout.parent))[None, :]
    for step in gl.static_range(C.STEPS):
        sources = start + step * sizes.n * C.SCALE_WORDS + (rows[:, None] * C.SCALE_WORDS + words)
        sources = gl.max_contiguous(gl.multiple_of(sources, [1, 4 * C.SCALE_WORDS]), [1, C.SCALE_WORDS])
        target = scale_words(stages, step_index(stages, n, step, C), C)
        async_load(target, sources, valid[:, None] & (first + step * C.BLOCK_K < sizes.k))
    _fill_on_arrival(full)


@gluon.jit
def copy_scales(
    target: gl.shared_memory_descriptor, scales: gl.tensor, valid: gl.tensor, full: gl.shared_memory_descriptor
) -> None:
    """Those past the last column are 0."""
    async_load(target, scales, valid)
    _fill_on_arrival(full)


@gluon.jit
def _fill_on_arrival(full: gl.shared_memory_descriptor) -> None:
    """The stage is not full until this warp's copies have arrived."""
    async_copy.mbarrier_arrive(full)
    barrier()
