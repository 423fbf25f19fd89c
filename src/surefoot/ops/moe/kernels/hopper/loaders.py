"""The two producers. Weights come by TMA. Rows of x, which TMA cannot gather, and all scales come by `cp.async`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from surefoot.ops.linear.kernels.arguments import EVICT_FIRST, Quantized
from surefoot.ops.linear.kernels.decoders import is_fp4
from surefoot.ops.linear.kernels.gemm import inputs_of
from surefoot.ops.linear.kernels.hopper.loaders import copy_scale_words, copy_scales, expect_weights, tile_rows
from surefoot.ops.linear.kernels.hopper.stages import Stages, stage_scales, step_index
from surefoot.ops.linear.kernels.quantize import GROUP
from surefoot.ops.moe.kernels.arguments import Schedule
from surefoot.ops.moe.kernels.epilogue import GROUP_ROWS, HALF_ROWS, first_scales, row_factors, weight_rows
from surefoot.ops.moe.kernels.hopper.arguments import HopperConstants
from surefoot.ops.moe.kernels.hopper.chunks import chunk_count, chunk_start
from surefoot.ops.moe.kernels.hopper.records import Records, chunk_slots, own_factors, release_record, take_record
from surefoot.ops.moe.kernels.tiles import item_of, wait_for_tiles
from surefoot.runtime.kernels.amendments import hint_next_load
from surefoot.runtime.kernels.common import fast_div
from surefoot.runtime.kernels.gluon_compat import async_load, reinterpret, tma_load
from surefoot.runtime.kernels.pdl import pdl_sync
from surefoot.runtime.kernels.pipeline import producer_acquire

_WEIGHT_POLICY = gl.constexpr(EVICT_FIRST)  # or the weights would push x and the kernels' code out of the L2
GATHERER_WARPS = gl.constexpr(4)


@gluon.jit
def load_weights(
    stages: Stages,
    records: Records,
    descriptor: tma.tensor_descriptor,
    arguments: gl.tuple,
    C: HopperConstants,
) -> None:
    """A tile's rows may lie in several blocks, so each brings its own scale."""
    sizes, tiles, schedule, weight, scales = arguments
    SHAPE: gl.constexpr = [C.STAGES * C.STEPS, 1, C.BLOCK_N // GROUP_ROWS, 2, HALF_ROWS, stages.weights.data.shape[2]]
    boxes = reinterpret(stages.weights.data, descriptor.dtype, SHAPE, descriptor.layout)
    places = tile_rows(C) if C.SCALE_WORDS else gl.arange(0, C.STEPS * C.BLOCK_N, gl.BlockedLayout([1], [32], [1], [0]))
    tile_count, taken, n = wait_for_tiles(tiles, schedule, C.PDL), gl.to_tensor(0), gl.to_tensor(0)
    for item in range(gl.program_id(0), tile_count * schedule.row_tiles, gl.num_programs(0)):
        first_row = item_of(item, tile_count, schedule)[1]
        rows = weight_rows(weight, gl.minimum(first_row + places % C.BLOCK_N, sizes.n - 1))
        expert, count = take_record(records, taken, C)
        release_record(records, taken)
        own_scales = scales.base + first_scales(scales, expert, rows)
        if is_fp4(C.DECODER) and count > 0:
            async_load(own_factors(records, taken), row_factors(scales, expert, rows, sizes.n))
        for first in range(0, gl.where(count > 0, sizes.k, 0), C.STEPS * C.BLOCK_K):
            full = producer_acquire(stages.weights, n)
            if C.FP8_WEIGHTS:
                blocks, target = first // GROUP + places // C.BLOCK_N, stage_scales(stages.weight_scales, stages, n)
                copy_scales(target, own_scales + blocks * scales.column_stride, blocks * GROUP < sizes.k, full)
            if C.SCALE_WORDS:
                start = scales.base + (expert * scales.expert_stride + first // GROUP * scales.column_stride)
                copy_scale_words(stages, n, start, rows, places < schedule.rows, first, sizes, full, C)
            expect_weights(stages, full, schedule.rows, C)
            for step in gl.static_range(C.STEPS):
                target = boxes.index(step_index(stages, n, step, C))
                matrix, column = expert, first + step * C.BLOCK_K
                if C.SCALE_WORDS:  # each step is a matrix of its own
                    matrix, column = expert * gl.cdiv(sizes.k, GROUP) + column // GROUP, 0
                hint_next_load(_WEIGHT_POLICY)
                tma_load(descriptor, [matrix, first_row // GROUP_ROWS, 0, 0, column], full, target)
            n += 1
        taken += 1


@gluon.jit
def gather_inputs(chunks: gl.tuple, records: Records, arguments: gl.tuple, C: HopperConstants) -> None:
    """A chunk that is skipped keeps old data, which reaches no result."""
    x, quantized, sizes, tiles, schedule = arguments
    VECTOR: gl.constexpr = 128 // chunks[0].inputs.data.dtype.primitive_bitwidth
    BY_ROW: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, VECTOR], [4, 8], [GATHERER_WARPS, 1], [1, 0]))
    pdl_sync(C.PDL)
    tile_count, taken, n = wait_for_tiles(tiles, schedule, False), gl.to_tensor(0), gl.to_tensor(0)
    for _ in range(gl.program_id(0), tile_count * schedule.row_tiles, gl.num_programs(0)):
        count = take_record(records, taken, C)[1]
        inputs = [
            inputs_of(x, quantized, *_rows_of(records, taken, count, schedule, index, BY_ROW, C), sizes.k, C)
            for index in (0, 1, 2, 3)[: chunk_count(C.CHUNKS)]
        ]
        scaled = [
            _rows_of(records, taken, count, schedule, index, None, C) for index in (0, 1, 2, 3)[: chunk_count(C.CHUNKS)]
        ]
        release_record(records, taken)
        for first in range(0, gl.where(count > 0, sizes.k, 0), C.STEPS * C.BLOCK_K):
            full = producer_acquire(chunks[0].inputs, n)
            for index in gl.static_range(len(chunks)):
                if count > chunk_start(C.CHUNKS, index):
                    _gather_rows(chunks[index], n, inputs[index].starts, inputs[index].valid, first, sizes.k, C)
                    if C.FP8_INPUTS:
                        _gather_scales(chunks[index], n, quantized, scaled[index], first, sizes.k, C)
            async_copy.mbarrier_arrive(full, increment_count=False)
            n += 1
        taken += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _rows_of(
    records: Records,
    taken: gl.tensor,
    count: gl.tensor,
    schedule: Schedule,
    INDEX: gl.constexpr,
    LAYOUT: gl.constexpr,
    C: HopperConstants,
) -> tuple[gl.tensor, gl.tensor]:
    """Of x, for a chunk's slots, and which are valid. With no layout, a thread has one for one step."""
    slots = chunk_slots(records, taken, INDEX)
    OWN: gl.constexpr = gl.SliceLayout(0, _scales_layout(slots.shape[0])) if LAYOUT is None else LAYOUT
    valid = gl.arange(0, slots.shape[0], OWN) < count - chunk_start(C.CHUNKS, INDEX)
    return fast_div(slots.load(OWN), schedule.multiplier, schedule.shift), valid


@gluon.jit
def _gather_rows(
    stages: Stages,
    n: gl.tensor,
    starts: gl.tensor,
    valid: gl.tensor,
    first: gl.tensor,
    k: gl.tensor,
    C: HopperConstants,
) -> None:
    for step in gl.static_range(C.STEPS):
        columns = gl.arange(0, C.BLOCK_K, gl.SliceLayout(0, starts.type.layout.parent))[None, :]
        columns += gl.multiple_of(first + step * C.BLOCK_K, C.BLOCK_K)
        target = stages.inputs.data.index(step_index(stages, n, step, C))
        async_load(target, starts[:, None] + columns, valid[:, None] & (columns < k), cache_modifier=".cg")


@gluon.jit
def _gather_scales(
    stages: Stages,
    n: gl.tensor,
    quantized: Quantized,
    rows: gl.tuple,
    first: gl.tensor,
    k: gl.tensor,
    C: HopperConstants,
) -> None:
    tokens, valid = rows
    groups = first // GROUP + gl.arange(0, C.STEPS, gl.SliceLayout(1, tokens.type.layout.parent))[:, None]
    scales = quantized.scales + groups * quantized.group_stride + tokens[None, :]
    valid = valid[None, :] & (groups * GROUP < k)
    async_load(
        stage_scales(stages.input_scales, stages, n), scales.reshape([scales.numel]), valid.reshape([valid.numel])
    )


@gluon.constexpr_function
def _scales_layout(slots: int) -> gl.BlockedLayout:
    """Over ``[steps, slots]``."""
    lanes, warps = min(slots, 32), min(max(slots // 32, 1), 4)
    return gl.BlockedLayout([1, 1], [32 // lanes, lanes], [4 // warps, warps], [1, 0])
