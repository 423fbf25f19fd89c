"""The upcaster's warpgroup: it turns blocks of an fp8 cache into the query's type, which holds them exactly."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from surefoot.ops.attention.kernels.hopper.arguments import HopperConstants
from surefoot.ops.attention.kernels.hopper.items import span_of, take_item
from surefoot.runtime.kernels.fp8 import widen
from surefoot.runtime.kernels.gluon_compat import barrier
from surefoot.runtime.kernels.pipeline import Pipeline, consumer_release, consumer_wait, producer_acquire, stage_buffer

_AT_ONCE = gl.constexpr(8192)  # elements: 64 for each thread


@gluon.jit
def upcast(
    items: Pipeline, stored_k: Pipeline, stored_v: Pipeline, keys: Pipeline, values: Pipeline, C: HopperConstants
) -> None:
    taken, n = gl.to_tensor(0), gl.to_tensor(0)
    item = take_item(items, taken)
    while item.partials > 0:
        for _ in range(span_of(item.tile, C).blocks):
            _upcast_block(stored_k, keys, n, C)
            _upcast_block(stored_v, values, n, C)
            n += 1
        taken += 1
        item = take_item(items, taken)


@gluon.jit
def _upcast_block(stored: Pipeline, upcasted: Pipeline, n: gl.tensor, C: HopperConstants) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // C.BLOCK_D, C.BLOCK_D // 8], [4, 1], [1, 0])
    BLOCK_M: gl.constexpr = _AT_ONCE // C.BLOCK_D
    consumer_wait(stored, n)
    full = producer_acquire(upcasted, n)
    for first in gl.static_range(0, C.BLOCK_N, BLOCK_M):
        elements = widen(stage_buffer(stored, n).slice(first, BLOCK_M).load(LAYOUT), upcasted.data.dtype)
        stage_buffer(upcasted, n).slice(first, BLOCK_M).store(elements)
    fence_async_shared()
    barrier()
    mbarrier.arrive(full)
    consumer_release(stored, n)
