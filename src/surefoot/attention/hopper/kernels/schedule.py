"""The scheduler's warps: they claim items, announce them, and fetch their queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from surefoot.attention.hopper.kernels.arguments import CONSUMER_ROWS, HopperConstants
from surefoot.attention.hopper.kernels.compat import async_load
from surefoot.attention.hopper.kernels.items import send_end, send_item
from surefoot.attention.hopper.kernels.pipes import BOX, Pipe, acquire, box, box_width, stage_of
from surefoot.attention.kernels.arguments import Extent, Rows, Table, Visibility, Work
from surefoot.attention.kernels.packing import unpack
from surefoot.attention.kernels.tickets import NO_TICKET, Item, Queues, first_ticket, load_item, next_ticket
from surefoot.runtime.kernels.common import follow_previous_kernel

SCHEDULER_WARPS = gl.constexpr(2)
_ROWS = gl.constexpr(CONSUMER_ROWS)


@gluon.jit
def schedule(
    items: Pipe,
    queries: Pipe,
    wanted: gl.shared_memory_descriptor,
    q: Rows,
    table: Table,
    visibility: Visibility,
    extent: Extent,
    work: Work,
    queues: Queues,
    C: HopperConstants,
) -> None:
    """It claims an item only when ``wanted`` says that the last is nearly loaded: claiming early would unbalance."""
    ticket, n = first_ticket(queues), gl.to_tensor(0)
    while ticket != NO_TICKET:
        item = load_item(work, ticket, table, visibility, extent, C)
        send_item(items, n, item)
        follow_previous_kernel(C.PDL)
        _fetch_queries(queries, n, q, item, extent, C)
        mbarrier.wait(wanted, n & 1)
        ticket = next_ticket(work, queues, ticket)
        n += 1
    send_end(items, n)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _fetch_queries(queries: Pipe, n: gl.tensor, q: Rows, item: Item, extent: Extent, C: HopperConstants) -> None:
    """A gather, since packed rows are no box of q. Boxes with no live row keep what they held: it reaches no result."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [SCHEDULER_WARPS, 1], [1, 0])
    WIDTH: gl.constexpr = box_width(C.DIMS, queries.data.dtype)
    dims = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    full = acquire(queries, n)
    for first in range(0, item.tile.row_stop - item.tile.row_start, BOX):
        row = item.tile.row_start + first + gl.arange(0, BOX, gl.SliceLayout(1, LAYOUT))
        rows = unpack(row, item.tile, item.kv_head, extent, C)
        starts = q.base + rows.token * q.token_stride + rows.head * q.head_stride
        consumer = stage_of(queries, n) * (C.ROWS // _ROWS) + first // _ROWS
        for column in gl.static_range(C.DIMS // WIDTH):
            target = box(queries.data, consumer, first % _ROWS // BOX, column, 2)
            async_load(target, starts[:, None] + (column * WIDTH + dims)[None, :], rows.live[:, None])
    async_copy.mbarrier_arrive(full, increment_count=False)
