"""The Hopper attention kernel: persistent programs whose warps each keep to one job.

    scheduler   2 warps        claims items and tells the others; gathers their queries
    loaders     1 warp each    stream K and V from their pages, by TMA
    upcaster    4 warps        turns an fp8 cache into 16 bits
    consumers   4 warps each   products, softmax and results, for 64 rows each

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
from surefoot.ops.attention.kernels.hopper.arguments import CONSUMER_ROWS, HopperConstants, Maps
from surefoot.ops.attention.kernels.hopper.consumer import Pipelines, consume
from surefoot.ops.attention.kernels.hopper.epilogue import EpilogueArgs
from surefoot.ops.attention.kernels.hopper.items import new_item_pipeline
from surefoot.ops.attention.kernels.hopper.loader import load_blocks
from surefoot.ops.attention.kernels.hopper.scheduler import SCHEDULER_WARPS, schedule
from surefoot.ops.attention.kernels.hopper.shared_state import new_shared_state
from surefoot.ops.attention.kernels.hopper.upcast import upcast
from surefoot.ops.attention.kernels.scheduler import NO_WORK, first_work, open_queues
from surefoot.runtime.kernels.own_code import prefetch_own_code
from surefoot.runtime.kernels.pdl import pdl_sync
from surefoot.runtime.kernels.pipeline import Pipeline, new_barriers, new_pipeline
from surefoot.runtime.kernels.swizzle import new_matrices

_WG_ROWS = gl.constexpr(CONSUMER_ROWS)


@gluon.jit
def attend(
    maps: Maps,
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
    CONSUMERS: gl.constexpr = C.BLOCK_M // _WG_ROWS
    dtype: gl.constexpr = q.base.dtype.element_ty
    queries = new_matrices(dtype, C.Q_STAGES * CONSUMERS, _WG_ROWS, C.BLOCK_D)
    # The pingpong barriers, then `wanted`. If they were allocated apart, unused ones would have their bytes given to
    # other data, which is undefined for a barrier, and does hang.
    signals = new_barriers(CONSUMERS + 1, 1)
    inputs = Pipelines(
        new_item_pipeline(_roles(C.BLOCK_M, C.FP8_STAGES) - 1),
        new_pipeline(queries, C.Q_STAGES, 32 * SCHEDULER_WARPS, CONSUMERS),
        _new_block_pipeline(dtype, C.STAGES, CONSUMERS, C),
        _new_block_pipeline(dtype, C.STAGES, CONSUMERS, C),
        signals,
    )
    if C.FP8_STAGES:
        stored_k = _new_block_pipeline(k.base.dtype.element_ty, C.FP8_STAGES, 1, C)
        stored_v = _new_block_pipeline(k.base.dtype.element_ty, C.FP8_STAGES, 1, C)
    else:
        stored_k, stored_v = inputs.k, inputs.v
    fence_async_shared()

    if first_work(queues) == NO_WORK:
        if gl.program_id(0) == 0:  # a kernel must not end before the one it follows
            pdl_sync(C.PDL)
    else:
        pipelines = (inputs, stored_k, stored_v, signals.index(CONSUMERS))
        scales = (k_scale, v_scale)
        arguments = (maps, q, k, v, scales, table, score_args, mask_args, out, lse, sizes, work, queues)
        gl.warp_specialize(
            [
                (_run_role, (role, pipelines, arguments, C))
                for role in (0, 1, 2, 3, 4, 5, 6, 7)[: _roles(C.BLOCK_M, C.FP8_STAGES)]
            ],
            _by_role(C.BLOCK_M, C.FP8_STAGES, 4, 4, SCHEDULER_WARPS, 1),
            _by_role(
                C.BLOCK_M,
                C.FP8_STAGES,
                C.CONSUMER_REGISTERS,
                C.UPCAST_REGISTERS,
                C.PRODUCER_REGISTERS,
                C.PRODUCER_REGISTERS,
            ),
        )


@gluon.jit
def _run_role(ROLE: gl.constexpr, pipelines: gl.tuple, arguments: gl.tuple, C: HopperConstants) -> None:
    """The consumers come first, and the scheduler and the loaders last."""
    inputs, stored_k, stored_v, wanted = pipelines
    maps, q, k, v, scales, table, score_args, mask_args, out, lse, sizes, work, queues = arguments
    FROM_END: gl.constexpr = _roles(C.BLOCK_M, C.FP8_STAGES) - ROLE
    if ROLE < C.BLOCK_M // _WG_ROWS:
        to = EpilogueArgs(out, lse, sizes, work, score_args, new_shared_state(C) if C.INVARIANT else ())
        consume(inputs, k, v, scales, table, mask_args, to, ROLE, C)
    elif FROM_END == 4:
        upcast(inputs.items, stored_k, stored_v, inputs.k, inputs.v, C)
    elif FROM_END == 3:
        schedule(inputs.items, inputs.queries, wanted, q, table, mask_args, sizes, work, queues, C)
    elif FROM_END == 2:
        load_blocks(inputs.items, stored_k, wanted, maps.k, k, table, True, C)
    else:
        load_blocks(inputs.items, stored_v, wanted, maps.v, v, table, False, C)


@gluon.constexpr_function
def _roles(rows: int, fp8_stages: int) -> int:
    return rows // CONSUMER_ROWS + bool(fp8_stages) + 3


@gluon.constexpr_function
def _by_role(rows: int, fp8_stages: int, consumer: int, upcaster: int, scheduler: int, loader: int) -> list[int]:
    """Gluon takes no entry for the first role, which runs on the warps that were launched."""
    return [consumer] * (rows // CONSUMER_ROWS - 1) + [upcaster] * bool(fp8_stages) + [scheduler, loader, loader]


@gluon.jit
def _new_block_pipeline(
    dtype: gl.constexpr, STAGES: gl.constexpr, CONSUMERS: gl.constexpr, C: HopperConstants
) -> Pipeline:
    return new_pipeline(new_matrices(dtype, STAGES, C.BLOCK_N, C.BLOCK_D), STAGES, 1, CONSUMERS)
