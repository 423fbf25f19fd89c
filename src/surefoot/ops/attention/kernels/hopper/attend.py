"""The Hopper attention kernel: persistent programs whose warps each keep to one job.

    scheduler   2 warps        claims items and tells the others; gathers their queries
    loaders     1 warp each    stream K and V from their pages: by TMA, or if those are small by cp.async
    upcaster    4 warps        turns an fp8 cache into 16 bits
    consumers   4 warps each   products, softmax and results, for 64 rows each. For a V of 512, see `wide` and `swapped`

    scheduler --- items, queries ------------------------.
    loaders ----- blocks ---> [upcaster --- blocks] -----+---> consumers

The producers run ahead across items, so the tensor cores and memory stay busy while a consumer writes its results.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from surefoot.ops.attention.kernels.arguments import (
    BlockTable,
    CacheTensor,
    GqaSizes,
    HeadTensor,
    Lse,
    MaskArgs,
    QueueChoice,
    Scale,
    ScoreArgs,
    WorkList,
)
from surefoot.ops.attention.kernels.hopper.arguments import ACCUMULATORS, Codes, HopperConstants, Maps
from surefoot.ops.attention.kernels.hopper.consumer import Pipelines, consume
from surefoot.ops.attention.kernels.hopper.epilogue import EpilogueArgs
from surefoot.ops.attention.kernels.hopper.heads import new_heads, row_tiles
from surefoot.ops.attention.kernels.hopper.items import new_item_pipeline
from surefoot.ops.attention.kernels.hopper.loader import load_blocks
from surefoot.ops.attention.kernels.hopper.scheduler import SCHEDULER_WARPS, schedule
from surefoot.ops.attention.kernels.hopper.shared_state import new_shared_states
from surefoot.ops.attention.kernels.hopper.swapped import consume_swapped
from surefoot.ops.attention.kernels.hopper.upcast import upcast
from surefoot.ops.attention.kernels.hopper.wide import (
    WidePipelines,
    accumulate,
    new_part_pipelines,
    new_weights_pipeline,
    score,
)
from surefoot.ops.attention.kernels.paging import is_view
from surefoot.ops.attention.kernels.scheduler import NO_WORK, first_work, open_queues
from surefoot.runtime.kernels.own_code import prefetch_own_code
from surefoot.runtime.kernels.pdl import pdl_sync
from surefoot.runtime.kernels.pipeline import Pipeline, new_barriers, new_pipeline
from surefoot.runtime.kernels.swizzle import new_matrices

_ACCUMULATORS = gl.constexpr(ACCUMULATORS)


@gluon.jit
def attend(
    maps: Maps,
    codes: Codes,
    k: CacheTensor,
    k_scale: Scale,
    v: CacheTensor,
    v_scale: Scale,
    q: HeadTensor,
    table: BlockTable,
    mask_args: MaskArgs,
    out: HeadTensor,
    lse: Lse,
    sizes: GqaSizes,
    work: WorkList,
    score_args: ScoreArgs,
    choice: QueueChoice,
    C: HopperConstants,
) -> None:
    """Computes and writes what the portable `attend` does. Grid: the persistent workers."""
    prefetch_own_code()
    queues = open_queues(work, choice, sizes, C)
    dtype: gl.constexpr = q.base.dtype.element_ty
    TILES: gl.constexpr = row_tiles(C.BLOCK_M)
    CONSUMERS: gl.constexpr = 1 + _ACCUMULATORS if C.WIDE and not C.SWAP_AB else TILES
    queries = new_heads(dtype, C.Q_STAGES * TILES, C.BLOCK_M // TILES, C.HEAD_DIM)
    # The pingpong barriers, then `wanted`. If they were allocated apart, unused ones would have their bytes given to
    # other data, which is undefined for a barrier, and does hang.
    signals = new_barriers(TILES + 1, 1)
    items = new_item_pipeline(_roles(CONSUMERS, C.FP8_STAGES) - 1)
    queries = new_pipeline(queries, C.Q_STAGES, 32 * SCHEDULER_WARPS, TILES)
    if C.WIDE:
        weights = new_matrices(dtype, 1, C.BLOCK_M, C.BLOCK_N) if C.SWAP_AB else new_weights_pipeline(dtype, C)
        inputs = WidePipelines(items, queries, new_part_pipelines(dtype, C), weights)
        blocks = inputs.parts, inputs.parts
    else:
        # fp8 becomes float16 in one instruction, and bfloat16 in four. K must have q's type, but P can take V's.
        keys = _new_block_pipeline(dtype, C.STAGES, TILES, C.HEAD_DIM, C)
        values = _new_block_pipeline(gl.float16 if C.FP8_STAGES else dtype, C.STAGES, TILES, C.HEAD_DIM_V, C)
        inputs = Pipelines(items, queries, keys, values, signals)  # type: ignore[assignment]
        blocks = (keys,), (values,)
    stored = _new_stored_pipelines(k.base.dtype.element_ty, C) if C.FP8_STAGES else blocks
    fence_async_shared()

    if first_work(queues) == NO_WORK:
        if gl.program_id(0) == 0:  # a kernel must not end before the one it follows
            pdl_sync(C.PDL)
    else:
        pipelines = (inputs, blocks, stored, signals.index(TILES))
        scales = (k_scale, v_scale)
        arguments = (maps, codes, q, k, v, scales, table, score_args, mask_args, out, lse, sizes, work, queues)
        gl.warp_specialize(
            [
                (_run_role, (role, CONSUMERS, pipelines, arguments, C))
                for role in (0, 1, 2, 3, 4, 5, 6, 7)[: _roles(CONSUMERS, C.FP8_STAGES)]
            ],
            _by_role(CONSUMERS, C.FP8_STAGES, 4, 4, SCHEDULER_WARPS, 1),
            _by_role(
                CONSUMERS,
                C.FP8_STAGES,
                C.CONSUMER_REGISTERS,
                C.UPCAST_REGISTERS,
                C.PRODUCER_REGISTERS,
                C.PRODUCER_REGISTERS,
            ),
        )


@gluon.jit
def _run_role(
    ROLE: gl.constexpr, CONSUMERS: gl.constexpr, pipelines: gl.tuple, arguments: gl.tuple, C: HopperConstants
) -> None:
    """The consumers come first, and the scheduler and the loaders last."""
    inputs, blocks, stored, wanted = pipelines
    maps, codes, q, k, v, scales, table, score_args, mask_args, out, lse, sizes, work, queues = arguments
    FROM_END: gl.constexpr = _roles(CONSUMERS, C.FP8_STAGES) - ROLE
    uses = gl.where(is_view(v, k), 1, 2) if C.WIDE else 1
    if ROLE < CONSUMERS:
        to = EpilogueArgs(out, lse, sizes, work, score_args, new_shared_states(C) if C.INVARIANT else ())
        if not C.WIDE:
            consume(inputs, k, v, scales, table, mask_args, to, ROLE, C)
        elif C.SWAP_AB:
            consume_swapped(inputs, uses, k, v, scales, table, mask_args, to, C)
        elif ROLE == 0:
            score(inputs, uses, k, v, scales[0], table, mask_args, to, C)
        else:
            accumulate(inputs, uses, scales[1], to, ROLE - 1, C)
    elif FROM_END == 4:
        if codes.are_e5m2:
            upcast(inputs.items, stored, blocks, uses, gl.float8e5, C)
        else:
            upcast(inputs.items, stored, blocks, uses, gl.float8e4nv, C)
    elif FROM_END == 3:
        schedule(inputs.items, inputs.queries, wanted, q, table, mask_args, sizes, work, queues, C)
    elif FROM_END == 2:
        load_blocks(inputs.items, stored[0], uses, wanted, (maps.k, maps.tall_k), k, table, True, C)
    else:
        load_blocks(inputs.items, stored[1], uses, wanted, (maps.v, maps.tall_v), v, table, False, C)


@gluon.constexpr_function
def _roles(consumers: int, fp8_stages: int) -> int:
    return consumers + bool(fp8_stages) + 3


@gluon.constexpr_function
def _by_role(consumers: int, fp8_stages: int, consumer: int, upcaster: int, scheduler: int, loader: int) -> list[int]:
    """Gluon takes no entry for the first role, which runs on the warps that were launched, with the registers left."""
    return [consumer] * (consumers - 1) + [upcaster] * bool(fp8_stages) + [scheduler, loader, loader]


@gluon.jit
def _new_block_pipeline(
    dtype: gl.constexpr, STAGES: gl.constexpr, CONSUMERS: gl.constexpr, DIM: gl.constexpr, C: HopperConstants
) -> Pipeline:
    return new_pipeline(new_heads(dtype, STAGES, C.BLOCK_N, DIM), STAGES, 1, CONSUMERS)


@gluon.jit
def _new_stored_pipelines(dtype: gl.constexpr, C: HopperConstants) -> gl.tuple:
    """From the loaders of K and V to the upcaster. Each has one part."""
    keys = _new_block_pipeline(dtype, C.FP8_STAGES, 1, C.HEAD_DIM, C)
    values = keys if C.WIDE else _new_block_pipeline(dtype, C.FP8_STAGES, 1, C.HEAD_DIM_V, C)
    return (keys,), (values,)
