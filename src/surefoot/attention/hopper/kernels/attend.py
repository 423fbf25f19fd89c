"""The Hopper attention kernel: persistent programs whose warps each keep to one job.

    scheduler   2 warps        claims items and tells the others; gathers their queries
    loaders     1 warp each    stream K and V from their pages, by TMA
    widener     4 warps        turns an fp8 cache into 16 bits
    consumers   4 warps each   products, softmax and results, for 64 rows each

    scheduler --- items, queries ------------------------.
    loaders ----- blocks ---> [widener --- blocks] ------+---> consumers

The producers run ahead across items, so the tensor cores and memory stay busy while a consumer writes its results.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from surefoot.attention.hopper.kernels.arguments import CONSUMER_ROWS, HopperConstants, Maps
from surefoot.attention.hopper.kernels.consume import Feeds, consume
from surefoot.attention.hopper.kernels.items import new_item_pipe
from surefoot.attention.hopper.kernels.pipes import Pipe, new_barriers, new_matrices, new_pipe
from surefoot.attention.hopper.kernels.results import Destination
from surefoot.attention.hopper.kernels.schedule import SCHEDULER_WARPS, schedule
from surefoot.attention.hopper.kernels.stash import new_stash
from surefoot.attention.hopper.kernels.stream import stream
from surefoot.attention.hopper.kernels.widen import widen
from surefoot.attention.kernels.arguments import Crew, Extent, Lse, Pool, Rows, Scoring, Table, Visibility, Work
from surefoot.attention.kernels.tickets import NO_TICKET, first_ticket, open_queues
from surefoot.runtime.kernels.common import follow_previous_kernel

_ROWS = gl.constexpr(CONSUMER_ROWS)


@gluon.jit
def attend(
    maps: Maps,
    k: Pool,
    v: Pool,
    q: Rows,
    table: Table,
    visibility: Visibility,
    out: Rows,
    lse: Lse,
    extent: Extent,
    work: Work,
    scoring: Scoring,
    crew: Crew,
    C: HopperConstants,
) -> None:
    """Computes and writes what the portable `attend` does. Grid: the persistent workers."""
    queues = open_queues(work, crew, extent, C)
    CONSUMERS: gl.constexpr = C.ROWS // _ROWS
    dtype: gl.constexpr = q.base.dtype.element_ty
    queries = new_matrices(dtype, C.Q_STAGES * CONSUMERS, _ROWS, C.DIMS)
    # The consumers' turns, then `wanted`. Apart, unused turns would have their bytes given to other data, which is
    # undefined for a barrier, and does hang.
    signals = new_barriers(CONSUMERS + 1, 1)
    feeds = Feeds(
        new_item_pipe(_roles(C.ROWS, C.FP8_STAGES) - 1),
        new_pipe(queries, C.Q_STAGES, 32 * SCHEDULER_WARPS, CONSUMERS),
        _new_block_pipe(dtype, C.STAGES, CONSUMERS, C),
        _new_block_pipe(dtype, C.STAGES, CONSUMERS, C),
        signals,
    )
    if C.FP8_STAGES:
        stored_k = _new_block_pipe(k.base.dtype.element_ty, C.FP8_STAGES, 1, C)
        stored_v = _new_block_pipe(k.base.dtype.element_ty, C.FP8_STAGES, 1, C)
    else:
        stored_k, stored_v = feeds.k, feeds.v
    fence_async_shared()

    if first_ticket(queues) == NO_TICKET:
        if gl.program_id(0) == 0:  # a kernel must not end before the one it follows
            follow_previous_kernel(C.PDL)
    else:
        pipes = (feeds, stored_k, stored_v, signals.index(CONSUMERS))
        arguments = (maps, q, k, v, table, scoring, visibility, out, lse, extent, work, queues)
        gl.warp_specialize(
            [(_play, (role, pipes, arguments, C)) for role in (0, 1, 2, 3, 4, 5, 6, 7)[: _roles(C.ROWS, C.FP8_STAGES)]],
            _by_role(C.ROWS, C.FP8_STAGES, 4, 4, SCHEDULER_WARPS, 1),
            _by_role(
                C.ROWS,
                C.FP8_STAGES,
                C.CONSUMER_REGISTERS,
                C.WIDENER_REGISTERS,
                C.PRODUCER_REGISTERS,
                C.PRODUCER_REGISTERS,
            ),
        )


@gluon.jit
def _play(ROLE: gl.constexpr, pipes: gl.tuple, arguments: gl.tuple, C: HopperConstants) -> None:
    """The consumers come first, and the scheduler and the loaders last."""
    feeds, stored_k, stored_v, wanted = pipes
    maps, q, k, v, table, scoring, visibility, out, lse, extent, work, queues = arguments
    FROM_END: gl.constexpr = _roles(C.ROWS, C.FP8_STAGES) - ROLE
    if ROLE < C.ROWS // _ROWS:
        to = Destination(out, lse, extent, work, scoring, new_stash(C) if C.INVARIANT else ())
        consume(feeds, k, v, table, visibility, to, ROLE, C)
    elif FROM_END == 4:
        widen(feeds.items, stored_k, stored_v, feeds.k, feeds.v, C)
    elif FROM_END == 3:
        schedule(feeds.items, feeds.queries, wanted, q, table, visibility, extent, work, queues, C)
    elif FROM_END == 2:
        stream(feeds.items, stored_k, wanted, maps.k, k, table, True, C)
    else:
        stream(feeds.items, stored_v, wanted, maps.v, v, table, False, C)


@gluon.constexpr_function
def _roles(rows: int, fp8_stages: int) -> int:
    return rows // CONSUMER_ROWS + bool(fp8_stages) + 3


@gluon.constexpr_function
def _by_role(rows: int, fp8_stages: int, consumer: int, widener: int, scheduler: int, loader: int) -> list[int]:
    """Gluon takes no entry for the first role, which runs on the warps that were launched."""
    return [consumer] * (rows // CONSUMER_ROWS - 1) + [widener] * bool(fp8_stages) + [scheduler, loader, loader]


@gluon.jit
def _new_block_pipe(dtype: gl.constexpr, STAGES: gl.constexpr, READERS: gl.constexpr, C: HopperConstants) -> Pipe:
    return new_pipe(new_matrices(dtype, STAGES, C.KEYS, C.DIMS), STAGES, 1, READERS)
