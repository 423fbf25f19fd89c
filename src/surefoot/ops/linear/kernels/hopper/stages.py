"""The pipelines between the producers and the consumers. A stage holds STEPS steps, and a step BLOCK_K columns."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.ops.linear.kernels.decoders import STEP_WORDS
from surefoot.ops.linear.kernels.hopper.arguments import HopperConstants
from surefoot.runtime.kernels.gluon_compat import reinterpret
from surefoot.runtime.kernels.multicast import arrive_in_pair
from surefoot.runtime.kernels.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    new_barriers,
    new_pipeline,
    stage_of,
)
from surefoot.runtime.kernels.swizzle import new_matrices

_PLAIN, _PLAIN_ROWS = (gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, order)) for order in ([0], [1, 0]))


class Stages(NamedTuple):
    """Scales travel with their operand. One release frees a stage of both pipelines."""

    weights: Pipeline  # [steps, BLOCK_N, BLOCK_K or its words]
    inputs: Pipeline  # [steps * boxes, BOX_M, BLOCK_K]
    weight_scales: gl.shared_memory_descriptor | tuple[()]  # [STAGES, STEPS * those of a step], unless it is dense
    input_scales: gl.shared_memory_descriptor | tuple[()]  # [STAGES, STEPS * PADDED_M], with fp8 inputs


@gluon.jit
def new_stages(weight_dtype: gl.constexpr, input_dtype: gl.constexpr, C: HopperConstants) -> Stages:
    weight_steps = new_matrices(weight_dtype, C.STAGES * C.STEPS, C.BLOCK_N, STEP_WORDS if C.SCALE_WORDS else C.BLOCK_K)
    input_steps = new_matrices(input_dtype, C.STAGES * C.STEPS * C.BOXES, C.BOX_M, C.BLOCK_K)
    block_scales = new_weight_scales(1, C)
    scales = new_scales(C.PADDED_M, C) if C.FP8_INPUTS else ()
    weights = new_pipeline(weight_steps, C.STAGES, 1 if C.PACED else 2, C.CONSUMERS * (1 + C.CLUSTERS))
    inputs = Pipeline(input_steps, new_barriers(C.STAGES, 1) if C.PACED else weights.full, weights.empty)
    return Stages(weights, inputs, block_scales, scales)


@gluon.jit
def new_weight_scales(OF_FP8: gl.constexpr, C: HopperConstants) -> gl.shared_memory_descriptor:
    if C.SCALE_WORDS:
        return new_scales(C.BLOCK_N * C.SCALE_WORDS, C)
    else:
        return new_scales(OF_FP8, C) if C.FP8_WEIGHTS else ()


@gluon.jit
def new_scales(EACH_STEP: gl.constexpr, C: HopperConstants) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, [C.STAGES, C.STEPS * EACH_STEP], _PLAIN)


@gluon.jit
def wait_for_stage(stages: Stages, n: gl.tensor, C: HopperConstants) -> None:
    consumer_wait(stages.inputs, n)
    if C.PACED:
        consumer_wait(stages.weights, n)


@gluon.jit
def release_stage(stages: Stages, n: gl.tensor, C: HopperConstants) -> None:
    """In a pair, the other program writes to it too."""
    if C.CLUSTERS:
        arrive_in_pair(stages.weights.empty.index(stage_of(stages.weights, n)))
    else:
        consumer_release(stages.weights, n)


@gluon.jit
def step_index(stages: Stages, n: gl.tensor, step: gl.constexpr, C: HopperConstants) -> gl.tensor:
    """Of a step of the pipeline's use ``n``, among all its steps."""
    return stage_of(stages.weights, n) * C.STEPS + step


@gluon.jit
def stage_scales(scales: gl.shared_memory_descriptor, stages: Stages, n: gl.tensor) -> gl.shared_memory_descriptor:
    return scales.index(stage_of(stages.weights, n))


@gluon.jit
def step_scales(
    scales: gl.shared_memory_descriptor, index: gl.tensor, C: HopperConstants
) -> gl.shared_memory_descriptor:
    return reinterpret(scales, gl.float32, [C.STAGES * C.STEPS, scales.shape[1] // C.STEPS], _PLAIN).index(index)


@gluon.jit
def scale_words(stages: Stages, index: gl.tensor, C: HopperConstants) -> gl.shared_memory_descriptor:
    """Of a step of a 4-bit weight."""
    SHAPE: gl.constexpr = [C.STAGES * C.STEPS, C.BLOCK_N, C.SCALE_WORDS]
    return reinterpret(stages.weight_scales, gl.float32, SHAPE, _PLAIN_ROWS).index(index)
