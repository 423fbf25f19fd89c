"""The scheduler's warps: they claim items, announce them, and fetch their queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from surefoot.ops.attention.kernels.arguments import BlockTable, GqaSizes, HeadTensor, MaskArgs, WorkList
from surefoot.ops.attention.kernels.hopper.arguments import CONSUMER_ROWS, HopperConstants
from surefoot.ops.attention.kernels.hopper.heads import gather_rows, row_tiles
from surefoot.ops.attention.kernels.hopper.items import BOX, send_end, send_item, span_of
from surefoot.ops.attention.kernels.packing import row_starts, unpack
from surefoot.ops.attention.kernels.scheduler import NO_WORK, Queues, WorkItem, first_work, load_item, next_work
from surefoot.runtime.kernels.pdl import pdl_sync
from surefoot.runtime.kernels.pipeline import Pipeline, producer_acquire, stage_of

SCHEDULER_WARPS = gl.constexpr(2)
_WG_ROWS = gl.constexpr(CONSUMER_ROWS)


@gluon.jit
def schedule(
    items: Pipeline,
    queries: Pipeline,
    wanted: gl.shared_memory_descriptor,
    q: HeadTensor,
    table: BlockTable,
    mask_args: MaskArgs,
    sizes: GqaSizes,
    work: WorkList,
    queues: Queues,
    C: HopperConstants,
) -> None:
    """It claims an item only when ``wanted`` says that the last is nearly loaded: claiming early would unbalance."""
    work_id, n = first_work(queues), gl.to_tensor(0)
    while work_id != NO_WORK:
        item = load_item(work, queues, work_id, table, mask_args, sizes, C)
        send_item(items, n, item, span_of(item.tile, table, C))
        pdl_sync(C.PDL)
        _fetch_queries(queries, n, q, item, sizes, C)
        mbarrier.wait(wanted, n & 1)
        work_id = next_work(work, queues, work_id)
        n += 1
    send_end(items, n)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _fetch_queries(
    queries: Pipeline, n: gl.tensor, q: HeadTensor, item: WorkItem, sizes: GqaSizes, C: HopperConstants
) -> None:
    """A gather, since packed rows are no box of q. Boxes with no valid row keep old data, which reaches no result."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [SCHEDULER_WARPS, 1], [1, 0])
    full = producer_acquire(queries, n)
    for first in range(0, item.tile.row_stop - item.tile.row_start, BOX):
        row = item.tile.row_start + first + gl.arange(0, BOX, gl.SliceLayout(1, LAYOUT))
        rows = unpack(row, item.tile, item.kv_head, sizes)
        starts = row_starts(q, rows)
        consumer = stage_of(queries, n) * row_tiles(C.BLOCK_M) + first // _WG_ROWS
        gather_rows(queries.data, 0, consumer, first % _WG_ROWS // BOX, starts, rows.valid, C.HEAD_DIM)
    async_copy.mbarrier_arrive(full, increment_count=False)
