"""The quantiser's warpgroup, which takes the place of x's loader for a few tokens, and saves the launch of `quantize`.

Every program rounds all of x for itself, to the same bits as that kernel. A stage is one tensor, with a row for each
step of each token.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from surefoot.ops.linear.kernels.arguments import Matrix, Quantized, Schedule, Sizes
from surefoot.ops.linear.kernels.hopper.arguments import HopperConstants
from surefoot.ops.linear.kernels.hopper.loaders import admit_next_kernel, wait_for_inputs
from surefoot.ops.linear.kernels.hopper.stages import Stages
from surefoot.ops.linear.kernels.quantize import GROUP, amax_of, codes_of, scale_for, scales_by_group, scales_by_token
from surefoot.ops.linear.kernels.schedule import item_count, work_of
from surefoot.runtime.kernels.common import load_or
from surefoot.runtime.kernels.gluon_compat import barrier, reinterpret
from surefoot.runtime.kernels.pipeline import producer_acquire, stage_of

_SCANNED = gl.constexpr(16384)  # elements at a time, in the search for the tokens' maxima


@gluon.jit
def quantize_inputs(
    stages: Stages, x: Matrix, quantized: Quantized, sizes: Sizes, schedule: Schedule, C: HopperConstants
) -> None:
    ROWS: gl.constexpr = C.STEPS * C.BLOCK_M
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [ROWS // 4, 128 // ROWS], [4, 1], [1, 0])
    places = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    tokens = places % C.BLOCK_M
    columns = (places // C.BLOCK_M * GROUP)[:, None] + gl.arange(0, GROUP, gl.SliceLayout(0, LAYOUT))[None, :]
    starts, has_token = (x.base + tokens * x.stride)[:, None], (tokens < sizes.tokens)[:, None]
    codes = reinterpret(stages.inputs, stages.inputs.dtype, [C.STAGES, ROWS, GROUP], stages.inputs.layout)
    n, item = gl.to_tensor(0), gl.program_id(0)
    work = work_of(item, schedule, sizes, C.BLOCK_M)

    wait_for_inputs(schedule, C)
    values = _load(starts, has_token, work.k_start + columns, sizes)
    scales = gl.zeros_like(places).to(gl.float32) + load_or(quantized.static_scale, 0, 1.0)
    if scales_by_token(quantized):
        scales = scale_for(gl.gather(gl.convert_layout(_amax_of_tokens(x, sizes, C), tokens.type.layout), tokens, 0))
    while item < item_count(schedule):
        item += gl.num_programs(0)
        following = work_of(item, schedule, sizes, C.BLOCK_M)
        for first in range(work.k_start, work.k_stop, C.STEPS * GROUP):
            ahead = gl.where(first + C.STEPS * GROUP < work.k_stop, first + C.STEPS * GROUP, following.k_start)
            next_values = _load(starts, has_token, gl.multiple_of(ahead, GROUP) + columns, sizes)
            if scales_by_group(quantized):
                scales = scale_for(amax_of(values, 1))
            rounded = codes_of(values, scales, codes.dtype)
            full = producer_acquire(stages.weights, n)
            codes.index(stage_of(stages.weights, n)).store(rounded)
            stages.input_scales.index(stage_of(stages.weights, n)).store(scales)
            fence_async_shared()
            barrier()
            mbarrier.arrive(full)
            values, n = next_values, n + 1
        work = following
    admit_next_kernel(stages, n, schedule, C)


@gluon.jit
def _load(starts: gl.tensor, has_token: gl.tensor, columns: gl.tensor, sizes: Sizes) -> gl.tensor:
    return gl.load(starts + columns, has_token & (columns < sizes.k), 0.0)


@gluon.jit
def _amax_of_tokens(x: Matrix, sizes: Sizes, C: HopperConstants) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [C.BLOCK_M // 4, 128 // C.BLOCK_M], [4, 1], [1, 0])
    COLUMNS: gl.constexpr = _SCANNED // C.BLOCK_M
    tokens = gl.arange(0, C.BLOCK_M, gl.SliceLayout(1, LAYOUT))
    starts, has_token = (x.base + tokens * x.stride)[:, None], (tokens < sizes.tokens)[:, None]
    amax = gl.zeros_like(tokens).to(gl.float32)
    for first in range(0, sizes.k, COLUMNS):
        columns = first + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
        amax = gl.maximum(amax, amax_of(_load(starts, has_token, columns, sizes), 1))
    return amax
