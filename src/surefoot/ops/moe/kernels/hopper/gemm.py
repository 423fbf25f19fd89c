"""The Hopper product: persistent programs whose warps each keep to one job.

    scheduler         1 warp         copies each item's record, for all the others
    weights' loader   1 warp         streams the expert's rows and their scales
    gatherer          4 warps        gathers the slots' rows of x, or their codes and scales
    consumers         4 warps each   products, activation and results

The pipelines and the products are the linear layers', with the weight as the first operand. k is never split, and every
tile sums in the same order, so a slot's bits depend on no other slot.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from surefoot.ops.linear.kernels.arguments import Matrix, Quantized, Sizes
from surefoot.ops.linear.kernels.decoders import STEP_WORDS
from surefoot.ops.linear.kernels.hopper.stages import Stages, new_scales, new_weight_scales
from surefoot.ops.moe.kernels.arguments import Activation, Floats, Scales, Schedule, Stack, Tiles
from surefoot.ops.moe.kernels.hopper.arguments import LOADER_REGISTERS, HopperConstants, Maps
from surefoot.ops.moe.kernels.hopper.chunks import chunk_count, chunk_size
from surefoot.ops.moe.kernels.hopper.consumer import consume
from surefoot.ops.moe.kernels.hopper.loaders import GATHERER_WARPS, gather_inputs, load_weights
from surefoot.ops.moe.kernels.hopper.records import Records, new_records, send_records
from surefoot.runtime.kernels.pipeline import Pipeline, new_pipeline
from surefoot.runtime.kernels.swizzle import new_matrices

_LOADER_REGISTERS = gl.constexpr(LOADER_REGISTERS)


@gluon.jit
def gemm(
    x: Matrix,
    quantized: Quantized,
    sizes: Sizes,
    tiles: Tiles,
    schedule: Schedule,
    results: Matrix,
    weight: Stack,
    scales: Scales,
    bias: Floats,
    activation: Activation,
    maps: Maps,
    C: HopperConstants,
) -> None:
    """Computes and writes what the portable `gemm` does. Grid: the persistent programs, which take items in turn."""
    chunks = _new_chunks(maps.weight.dtype, maps.weight.dtype if C.FP8_INPUTS else x.base.dtype.element_ty, C)
    records = new_records(C)
    fence_async_shared()
    arguments = (x, quantized, sizes, tiles, schedule, results, weight, scales, bias, activation, maps)
    gl.warp_specialize(
        [(_run_role, (role, chunks, records, arguments, C)) for role in (0, 1, 2, 3, 4, 5, 6)[: C.CONSUMERS + 3]],
        _by_role(C.CONSUMERS, 4, GATHERER_WARPS, 1),
        _by_role(C.CONSUMERS, C.CONSUMER_REGISTERS, C.GATHERER_REGISTERS, _LOADER_REGISTERS),
    )


@gluon.jit
def _run_role(ROLE: gl.constexpr, chunks: gl.tuple, records: Records, arguments: gl.tuple, C: HopperConstants) -> None:
    x, quantized, sizes, tiles, schedule, results, weight, scales, bias, activation, maps = arguments
    if ROLE < C.CONSUMERS:
        consume(chunks, records, (sizes, tiles, schedule, results, weight, bias, activation), ROLE, C)
    elif ROLE == C.CONSUMERS:
        gather_inputs(chunks, records, (x, quantized, sizes, tiles, schedule), C)
    elif ROLE == C.CONSUMERS + 1:
        load_weights(chunks[0], records, maps.weight, (sizes, tiles, schedule, weight, scales), C)
    else:
        send_records(records, tiles, schedule, C)


@gluon.jit
def _new_chunks(weight_dtype: gl.constexpr, input_dtype: gl.constexpr, C: HopperConstants) -> gl.tuple:
    """A stage is full once the weights' loader and each of the gatherer's threads have arrived."""
    steps = new_matrices(weight_dtype, C.STAGES * C.STEPS, C.BLOCK_N, STEP_WORDS if C.SCALE_WORDS else C.BLOCK_K)
    weights = new_pipeline(steps, C.STAGES, 1 + 32 * GATHERER_WARPS, C.CONSUMERS)
    scales = new_weight_scales(C.BLOCK_N, C)
    return [
        _new_chunk(weights, scales, input_dtype, chunk_size(C.CHUNKS, each), C)
        for each in (0, 1, 2, 3)[: chunk_count(C.CHUNKS)]
    ]


@gluon.jit
def _new_chunk(
    weights: Pipeline, scales: gl.shared_memory_descriptor, dtype: gl.constexpr, SLOTS: gl.constexpr, C: HopperConstants
) -> Stages:
    inputs = Pipeline(new_matrices(dtype, C.STAGES * C.STEPS, SLOTS, C.BLOCK_K), weights.full, weights.empty)
    return Stages(weights, inputs, scales, new_scales(SLOTS, C) if C.FP8_INPUTS else ())


@gluon.constexpr_function
def _by_role(consumers: int, consumer: int, gatherer: int, loader: int) -> list[int]:
    """Gluon takes no entry for the first role, which runs on the warps that were launched."""
    return [consumer] * (consumers - 1) + [gatherer, loader, loader]
