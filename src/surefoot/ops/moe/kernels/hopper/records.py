"""The scheduler's warp copies the tiles' records into shared memory, well ahead of the warps that need them.

While memory is saturated a load takes several microseconds, which is longer than a small item.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from surefoot.ops.linear.kernels.decoders import is_fp4
from surefoot.ops.moe.kernels.arguments import Schedule, Tiles
from surefoot.ops.moe.kernels.hopper.arguments import HopperConstants
from surefoot.ops.moe.kernels.hopper.chunks import chunk_count, chunk_size, chunk_start
from surefoot.ops.moe.kernels.tiles import HEADER, item_of, record_of, wait_for_tiles
from surefoot.runtime.kernels.gluon_compat import async_load, barrier, reinterpret
from surefoot.runtime.kernels.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    new_pipeline,
    producer_acquire,
    stage_buffer,
    stage_of,
)

_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_COPIED = gl.constexpr(gl.BlockedLayout([4], [32], [1], [0]))  # 16 bytes at a time bypass the L1, which may be stale


class Records(NamedTuple):
    headers: Pipeline
    slots: gl.tuple  # for each chunk, [RECORDS, its size]
    factors: gl.shared_memory_descriptor | tuple[()]  # [RECORDS, BLOCK_N] with fp4, which come with the first weights


@gluon.jit
def new_records(C: HopperConstants) -> Records:
    """The consumers, the gatherer and the weights' loader each release a record."""
    headers = gl.allocate_shared_memory(gl.int32, [C.RECORDS, HEADER], _PLAIN)
    slots = [
        gl.allocate_shared_memory(gl.int32, [C.RECORDS, chunk_size(C.CHUNKS, index)], _PLAIN)
        for index in (0, 1, 2, 3)[: chunk_count(C.CHUNKS)]
    ]
    factors = gl.allocate_shared_memory(gl.float32, [C.RECORDS, C.BLOCK_N], _PLAIN) if is_fp4(C.DECODER) else ()
    return Records(new_pipeline(headers, C.RECORDS, 32, C.CONSUMERS + 2), slots, factors)


@gluon.jit
def send_records(records: Records, tiles: Tiles, schedule: Schedule, C: HopperConstants) -> None:
    tile_count, taken = wait_for_tiles(tiles, schedule, C.PDL), gl.to_tensor(0)
    for item in range(gl.program_id(0), tile_count * schedule.row_tiles, gl.num_programs(0)):
        record = record_of(tiles, item_of(item, tile_count, schedule)[0])
        full = producer_acquire(records.headers, taken)
        _copy(stage_buffer(records.headers, taken), record)
        for index in gl.static_range(len(records.slots)):
            _copy(chunk_slots(records, taken, index), record + HEADER + chunk_start(C.CHUNKS, index))
        async_copy.mbarrier_arrive(full, increment_count=False)
        taken += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def take_record(records: Records, taken: gl.tensor, C: HopperConstants) -> tuple[gl.tensor, gl.tensor]:
    """Its expert and its count. The sum of one element is how a tensor becomes a scalar."""
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    consumer_wait(records.headers, taken)
    words = reinterpret(records.headers.data, gl.int32, [C.RECORDS * HEADER, 1], _PLAIN)
    first = stage_of(records.headers, taken) * HEADER
    return gl.sum(words.index(first).load(ONE), 0), gl.sum(words.index(first + 1).load(ONE), 0)


@gluon.jit
def chunk_slots(records: Records, taken: gl.tensor, INDEX: gl.constexpr) -> gl.shared_memory_descriptor:
    return records.slots[INDEX].index(stage_of(records.headers, taken))


@gluon.jit
def own_factors(records: Records, taken: gl.tensor) -> gl.shared_memory_descriptor:
    return records.factors.index(stage_of(records.headers, taken))


@gluon.jit
def release_record(records: Records, taken: gl.tensor) -> None:
    barrier()
    consumer_release(records.headers, taken)


@gluon.jit
def _copy(target: gl.shared_memory_descriptor, source: gl.tensor) -> None:
    async_load(target, source + gl.arange(0, target.shape[0], _COPIED), cache_modifier=".cg")
