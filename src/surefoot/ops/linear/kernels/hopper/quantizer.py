"""Rounding x inside the product, which for a few tokens is quicker than a kernel of its own.

Every program rounds all of x for itself, to the same bits as `quantize`. x's loader feeds the quantiser's warpgroup
through a short pipeline, in which a stage is one matrix, with a row for each step of each token.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from surefoot.ops.linear.kernels.arguments import Matrix, Quantized, Schedule, Sizes
from surefoot.ops.linear.kernels.hopper.arguments import HopperConstants
from surefoot.ops.linear.kernels.hopper.stages import Stages, stage_scales
from surefoot.ops.linear.kernels.quantize import GROUP, amax_of, codes_of, scale_for, scales_by_group, scales_by_token
from surefoot.ops.linear.kernels.schedule import item_count, work_of
from surefoot.runtime.kernels.amendments import expect_bytes
from surefoot.runtime.kernels.common import load_or
from surefoot.runtime.kernels.gluon_compat import barrier, reinterpret, tma_load
from surefoot.runtime.kernels.pdl import pdl_sync, pdl_wait
from surefoot.runtime.kernels.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    new_pipeline,
    producer_acquire,
    stage_buffer,
    stage_of,
)
from surefoot.runtime.kernels.swizzle import box, new_matrices

_STAGES = gl.constexpr(3)
_SCANNED = gl.constexpr(16384)  # elements at a time, in the search for the tokens' maxima


@gluon.jit
def new_unrounded(dtype: gl.constexpr, C: HopperConstants) -> Pipeline:
    return new_pipeline(new_matrices(dtype, _STAGES, C.STEPS * C.BLOCK_M, GROUP), _STAGES, 1, 1)


@gluon.jit
def load_unrounded(
    unrounded: Pipeline, descriptor: tma.tensor_descriptor, sizes: Sizes, schedule: Schedule, C: HopperConstants
) -> None:
    """The quantiser cannot load ahead for itself: its fence would wait for those loads."""
    n = gl.to_tensor(0)
    for item in range(gl.program_id(0), item_count(schedule), gl.num_programs(0)):
        work = work_of(item, schedule, sizes, C.BOXES)
        pdl_sync(C.PDL)
        for first in range(work.k_start, work.k_stop, C.STEPS * GROUP):
            full = producer_acquire(unrounded, n)
            expect_bytes(full, C.STEPS * GROUP * 2 * sizes.tokens)
            for half in gl.static_range(2 * C.STEPS):
                target = box(unrounded.data, stage_of(unrounded, n), half // 2, half % 2, C.BLOCK_M, 2)
                tma_load(descriptor, [0, first + half * GROUP // 2], full, target)
            n += 1


@gluon.jit
def quantize_inputs(
    unrounded: Pipeline,
    stages: Stages,
    x: Matrix,
    quantized: Quantized,
    sizes: Sizes,
    schedule: Schedule,
    C: HopperConstants,
) -> None:
    ROWS: gl.constexpr = C.STEPS * C.BLOCK_M
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [ROWS // 4, 128 // ROWS], [4, 1], [1, 0])
    tokens, steps = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)) % C.BLOCK_M, stages.inputs.data
    codes = reinterpret(steps, steps.dtype, [C.STAGES, ROWS, GROUP], steps.layout)
    pdl_wait(C.PDL)
    scales = gl.zeros_like(tokens).to(gl.float32) + load_or(quantized.static_scale, 0, 1.0)
    if scales_by_token(quantized):
        scales = scale_for(_amax_of_tokens(x, tokens, sizes, C))
    n = gl.to_tensor(0)
    for item in range(gl.program_id(0), item_count(schedule), gl.num_programs(0)):
        work = work_of(item, schedule, sizes, C.BOXES)
        for _ in range(work.k_start, work.k_stop, C.STEPS * GROUP):
            consumer_wait(unrounded, n)
            values = stage_buffer(unrounded, n).load(LAYOUT)
            if scales_by_group(quantized):
                scales = scale_for(amax_of(values, 1))
            rounded = codes_of(values, scales, codes.dtype)
            full = producer_acquire(stages.inputs, n)
            codes.index(stage_of(stages.inputs, n)).store(rounded)
            stage_scales(stages.input_scales, stages, n).store(scales)
            fence_async_shared()
            barrier()
            mbarrier.arrive(full)
            consumer_release(unrounded, n)
            n += 1


@gluon.jit
def _amax_of_tokens(x: Matrix, wanted: gl.tensor, sizes: Sizes, C: HopperConstants) -> gl.tensor:
    """BLOCK_M teams of threads search. With fewer tokens, several teams share one's columns."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [C.BLOCK_M // 4, 128 // C.BLOCK_M], [4, 1], [1, 0])
    COLUMNS: gl.constexpr = _SCANNED // C.BLOCK_M
    teams, sharing = gl.arange(0, C.BLOCK_M, gl.SliceLayout(1, LAYOUT)), C.BLOCK_M // sizes.tokens
    tokens = gl.minimum(teams // sharing, sizes.tokens - 1)
    starts = (x.base + tokens * x.stride)[:, None]
    columns = (teams % sharing * COLUMNS)[:, None] + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    amax = gl.zeros_like(teams).to(gl.float32)
    for first in range(0, sizes.k, sharing * COLUMNS):
        amax = gl.maximum(amax, amax_of(gl.load(starts + first + columns, first + columns < sizes.k, 0.0), 1))
    amax, found = gl.convert_layout(amax, wanted.type.layout), gl.zeros_like(wanted).to(gl.float32)
    for turn in range(sharing):
        found = gl.maximum(found, gl.gather(amax, gl.minimum(wanted, sizes.tokens - 1) * sharing + turn, 0))
    return found
