"""The pipeline between the producers and the consumers. A stage holds STEPS steps, and a step BLOCK_K columns."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.ops.linear.kernels.hopper.arguments import HopperConstants
from surefoot.runtime.kernels.gluon_compat import reinterpret
from surefoot.runtime.kernels.pipeline import Pipeline, new_pipeline, stage_of
from surefoot.runtime.kernels.swizzle import new_matrices

_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_PRODUCERS = gl.constexpr(2)  # of the weights and of x


class Stages(NamedTuple):
    """The weights' barriers guard all four."""

    weights: Pipeline  # [steps, BLOCK_N, BLOCK_K]
    inputs: gl.shared_memory_descriptor  # [steps, BLOCK_M, BLOCK_K]
    block_scales: gl.shared_memory_descriptor | tuple[()]  # [STAGES, STEPS], with fp8 weights
    input_scales: gl.shared_memory_descriptor | tuple[()]  # [STAGES, STEPS * BLOCK_M], with fp8 inputs


@gluon.jit
def new_stages(weight_dtype: gl.constexpr, input_dtype: gl.constexpr, C: HopperConstants) -> Stages:
    weights = new_matrices(weight_dtype, C.STAGES * C.STEPS, C.BLOCK_N, C.BLOCK_K)
    inputs = new_matrices(input_dtype, C.STAGES * C.STEPS, C.BLOCK_M, C.BLOCK_K)
    block_scales = gl.allocate_shared_memory(gl.float32, [C.STAGES, C.STEPS], _PLAIN) if C.FP8_WEIGHTS else ()
    scales = gl.allocate_shared_memory(gl.float32, [C.STAGES, C.STEPS * C.BLOCK_M], _PLAIN) if C.FP8_INPUTS else ()
    return Stages(new_pipeline(weights, C.STAGES, _PRODUCERS, C.CONSUMERS), inputs, block_scales, scales)


@gluon.jit
def step_index(stages: Stages, n: gl.tensor, step: gl.constexpr, C: HopperConstants) -> gl.tensor:
    """Of a step of the pipeline's use ``n``, among all its steps."""
    return stage_of(stages.weights, n) * C.STEPS + step


@gluon.jit
def step_scales(
    scales: gl.shared_memory_descriptor, index: gl.tensor, C: HopperConstants
) -> gl.shared_memory_descriptor:
    return reinterpret(scales, gl.float32, [C.STAGES * C.STEPS, scales.shape[1] // C.STEPS], _PLAIN).index(index)
