"""The tile scheduler: how persistent workers share out the work list.

A *work id* names a queue, one of its items, and a KV head. Each worker is dealt its first, and then claims the next of
the same queue from a counter. When that queue runs out it moves to the other. So in a launch that serves both, a few
workers keep memory busy with decodes while the rest keep the tensor cores busy with prefill. But if the decodes are
few, they come last, and fill the gaps that the prefill's long items leave.

Who does an item never changes its result.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.arguments import (
    AttendConstants,
    BlockTable,
    GqaSizes,
    MaskArgs,
    QueueChoice,
    WorkList,
)
from surefoot.ops.attention.kernels.segments import segment_index, splits_origin
from surefoot.ops.attention.kernels.worklist import (
    DECODE,
    PREFILL,
    Tile,
    entry,
    load_counts,
    load_splits,
    load_tile,
    read,
    vector_of,
    with_keys,
    with_rows,
)
from surefoot.runtime.kernels.pdl import pdl_wait

NO_WORK = tl.constexpr(-1)
#: A worker's share of the decodes, in the longest prefill items. On an H200, running the queues side by side loses up
#: to 45% where that is a half or less, and gains about 5% from 1 on.
_LONG_QUEUE = tl.constexpr(0.75)


class Queues(NamedTuple):
    decode: tl.tensor  # work ids in each queue
    prefill: tl.tensor
    decoders: tl.tensor  # workers that are dealt a decode work id
    prefillers: tl.tensor  # the others. Worked out in `_claim`, it would make the Hopper kernel spill
    section: tl.tensor  # of the prefill queue


class WorkItem(NamedTuple):
    tile: Tile  # narrowed to this worker's rows and keys
    kv_head: tl.tensor
    partials: tl.tensor  # for each row of the whole tile; 1 unless that is split
    first_vector: tl.tensor  # of its first row's first partial result


@triton.jit
def open_queues(work: WorkList, choice: QueueChoice, sizes: GqaSizes, C: AttendConstants) -> Queues:
    """It must come before any other read of the plan or the block table."""
    if work.is_pending:
        pdl_wait(C.PDL)
    decodes, prefills, workers = load_counts(work, DECODE), load_counts(work, PREFILL), tl.num_programs(0)
    decode = decodes.items * sizes.heads * choice.decode
    prefill = prefills.items * sizes.heads * choice.prefill * C.PARTS
    is_long = decodes.keys >= _LONG_QUEUE * workers * prefills.longest
    decoders = tl.minimum(decode, tl.maximum(tl.where(is_long, choice.decoders, 0), workers - prefill))
    return Queues(decode, prefill, decoders, workers - decoders, prefills.section)


@triton.jit
def first_work(queues: Queues) -> tl.tensor:
    worker = tl.program_id(0)
    index = worker - queues.decoders
    in_prefill = tl.where(index < queues.prefill, entry(PREFILL, index), NO_WORK)
    return tl.where(index < 0, entry(DECODE, worker), in_prefill)


@triton.jit
def next_work(work: WorkList, queues: Queues, work_id: tl.tensor) -> tl.tensor:
    """Only after waiting for the previous kernel: the `combine` before this launch resets the counters."""
    queue = work_id & 1
    work_id = _claim(work, queues, queue)
    if work_id == NO_WORK:
        work_id = _claim(work, queues, 1 - queue)
    return work_id


@triton.jit
def _claim(work: WorkList, queues: Queues, queue: tl.tensor) -> tl.tensor:
    count = tl.where(queue == DECODE, queues.decode, queues.prefill)
    index = tl.where(queue == DECODE, queues.decoders, queues.prefillers)
    if index < count:
        index += tl.atomic_add(work.claims + queue, 1, sem="relaxed")
    return tl.where(index < count, entry(queue, index), NO_WORK)


@triton.jit
def reachable_stop(tile: Tile, table: BlockTable) -> tl.tensor:
    """Keys that the request's row of the table cannot address are left out."""
    return tl.minimum(tile.key_stop, tl.where(tile.request < table.requests, table.capacity - tile.kv_start, 0))


@triton.jit
def load_item(
    work: WorkList,
    queues: Queues,
    work_id: tl.tensor,
    table: BlockTable,
    mask_args: MaskArgs,
    sizes: GqaSizes,
    C: AttendConstants,
) -> WorkItem:
    """A kernel with short tiles takes a prefill item in PARTS parts: a wrong hint costs time, not correctness."""
    queue = work_id & 1
    section = tl.where(queue == PREFILL, queues.section, sizes.heads)
    kv_head, index = (work_id >> 1) % section, (work_id >> 1) // section
    if section < sizes.heads:
        each = queues.prefill // sizes.heads
        kv_head, index = kv_head + index // each * section, index % each
    part = tl.where(queue == PREFILL, index % C.PARTS, 0)
    index = tl.where(queue == PREFILL, index // C.PARTS, index)
    record = read(work.items + entry(queue, index))
    whole, splits = load_tile(work, record), load_splits(work, record)
    split = index - splits.first_item

    row_start = whole.row_start + part * C.BLOCK_M
    row_stop = tl.minimum(row_start + C.BLOCK_M, whole.row_stop)
    if C.INVARIANT:
        origin = splits_origin(whole, mask_args) + split * splits.keys
        key_start = tl.maximum(origin, whole.key_start)
        partial = segment_index(key_start, mask_args) - segment_index(whole.key_start, mask_args)
    else:
        origin = whole.key_start + split * splits.keys
        key_start, partial = origin, split
    key_stop = tl.where(row_start < row_stop, reachable_stop(whole, table), 0)
    key_stop = tl.maximum(origin + tl.minimum(key_stop - origin, splits.keys), key_start)

    tile = with_keys(with_rows(whole, row_start, row_stop), key_start, key_stop)
    return WorkItem(tile, kv_head, splits.partials, vector_of(whole, splits, kv_head, row_start) + partial)
