"""The Hopper product: persistent programs whose warps each keep to one job.

    weights' loader   1 warp         streams the weight and its block scales, from before the last kernel has ended
    x's loader        1 warp         streams x, or its codes and scales
    or quantiser      4 warps        rounds x to e4m3 on its way in
    consumers         4 warps each   products, scales and results

For few tokens the weight is the first operand, since a WGMMA must have 64 rows of that one. For many tokens x is the
first, and the results leave by TMA. A program takes nearly all of its SM's shared memory: a deep pipeline gains more
than room for the next layer's program would.

Either way, an element of the result is the same sums in the same order, unless k is split.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from surefoot.ops.linear.kernels.arguments import BlockScales, Channels, Matrix, Output, Quantized, Schedule, Sizes
from surefoot.ops.linear.kernels.hopper.arguments import LOADER_REGISTERS, QUANTIZER_REGISTERS, HopperConstants, Maps
from surefoot.ops.linear.kernels.hopper.consumer import consume
from surefoot.ops.linear.kernels.hopper.epilogue import EpilogueArgs
from surefoot.ops.linear.kernels.hopper.loaders import load_inputs, load_weights, prefetch_first_weights
from surefoot.ops.linear.kernels.hopper.quantizer import load_unrounded, new_unrounded, quantize_inputs
from surefoot.ops.linear.kernels.hopper.stages import Stages, new_stages
from surefoot.runtime.kernels.multicast import sync_pair
from surefoot.runtime.kernels.pipeline import Pipeline

_LOADER_REGISTERS, _QUANTIZER_REGISTERS = gl.constexpr(LOADER_REGISTERS), gl.constexpr(QUANTIZER_REGISTERS)


@gluon.jit
def gemm(
    x: Matrix,
    quantized: Quantized,
    sizes: Sizes,
    out: Output,
    schedule: Schedule,
    weight: Matrix,
    block_scales: BlockScales,
    channels: Channels,
    maps: Maps,
    C: HopperConstants,
) -> None:
    """Computes and writes what the portable `gemm` does. Grid: the persistent programs, which take items in turn."""
    prefetch_first_weights(weight, sizes, schedule, C)
    stages = new_stages(maps.weight.dtype, maps.weight.dtype if C.FP8_INPUTS else maps.x.dtype, C)
    unrounded = new_unrounded(maps.x.dtype, C) if C.QUANTIZE else ()
    fence_async_shared()
    arguments = (x, quantized, sizes, out, schedule, block_scales, channels, maps)
    ROLES: gl.constexpr = C.CONSUMERS + C.QUANTIZE + 2 + C.CLUSTERS
    gl.warp_specialize(
        [(_run_role, (role, stages, unrounded, arguments, C)) for role in (0, 1, 2, 3, 4, 5)[:ROLES]],
        _by_role(C.CONSUMERS, C.QUANTIZE, C.CLUSTERS, 4, 4, 1, 2),
        _by_role(
            C.CONSUMERS,
            C.QUANTIZE,
            C.CLUSTERS,
            C.CONSUMER_REGISTERS,
            _QUANTIZER_REGISTERS,
            _LOADER_REGISTERS,
            _LOADER_REGISTERS,
        ),
    )


@gluon.jit
def _run_role(ROLE: gl.constexpr, stages: Stages, unrounded: Pipeline, arguments: gl.tuple, C: HopperConstants) -> None:
    x, quantized, sizes, out, schedule, block_scales, channels, maps = arguments
    LOADERS: gl.constexpr = C.CONSUMERS + C.QUANTIZE
    if C.CLUSTERS:
        sync_pair()
    if ROLE < C.CONSUMERS:
        consume(stages, block_scales, EpilogueArgs(out, maps.out, channels, sizes, schedule), ROLE, C)
    elif ROLE < LOADERS:
        quantize_inputs(unrounded, stages, x, quantized, sizes, schedule, C)
    elif ROLE == LOADERS:
        load_weights(stages, maps.weight, block_scales, sizes, schedule, C)
    elif C.QUANTIZE:
        load_unrounded(unrounded, maps.x, sizes, schedule, C)
    elif ROLE == LOADERS + 1:
        load_inputs(stages, maps.x, quantized, sizes, schedule, C)


@gluon.constexpr_function
def _by_role(
    consumers: int, quantizes: bool, clusters: bool, consumer: int, quantizer: int, loader: int, idle: int
) -> list[int]:
    """Gluon takes no entry for the first role, which runs on the warps that were launched."""
    return [consumer] * (consumers - 1) + [quantizer] * quantizes + [loader, loader] + [idle] * clusters
