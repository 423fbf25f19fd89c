"""The upcaster's warpgroup: it turns blocks of an fp8 cache into the query's type, which holds them exactly."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from surefoot.ops.attention.kernels.hopper.arguments import HopperConstants
from surefoot.ops.attention.kernels.hopper.heads import first_columns
from surefoot.ops.attention.kernels.hopper.items import take_item
from surefoot.runtime.kernels.fp8 import widen
from surefoot.runtime.kernels.gluon_compat import barrier
from surefoot.runtime.kernels.pipeline import Pipeline, consumer_release, consumer_wait, producer_acquire, stage_of

_AT_ONCE = gl.constexpr(8192)  # elements: 64 for each thread


@gluon.jit
def upcast(
    items: Pipeline, stored: gl.tuple, upcasted: gl.tuple, uses: gl.tensor, FP8: gl.constexpr, C: HopperConstants
) -> None:
    """The tuples have the parts of K's pipeline, and of V's."""
    taken, n = gl.to_tensor(0), gl.to_tensor(0)
    item = take_item(items, taken)
    while item.partials > 0:
        for _ in range(item.span.blocks * uses):
            _upcast_block(stored[0][0], upcasted[0], n, FP8)
            if not C.WIDE:
                _upcast_block(stored[1][0], upcasted[1], n, FP8)
            n += 1
        taken += 1
        item = take_item(items, taken)


@gluon.jit
def _upcast_block(stored: Pipeline, parts: gl.tuple, n: gl.tensor, FP8: gl.constexpr) -> None:
    consumer_wait(stored, n)
    for part in gl.static_range(len(parts)):
        producer_acquire(parts[part], n)
        for piece in gl.static_range(len(parts[part].data)):
            target = parts[part].data[piece].index(stage_of(parts[part], n))
            source = first_columns(stored.data[part + piece].index(stage_of(stored, n)), target.shape[1])
            _upcast_piece(source, target, FP8)
    fence_async_shared()
    barrier()
    for part in gl.static_range(len(parts)):
        mbarrier.arrive(parts[part].full.index(stage_of(parts[part], n)))
    consumer_release(stored, n)


@gluon.jit
def _upcast_piece(source: gl.shared_memory_descriptor, target: gl.shared_memory_descriptor, FP8: gl.constexpr) -> None:
    BLOCK_N: gl.constexpr = target.shape[0]
    COLUMNS: gl.constexpr = target.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // COLUMNS, COLUMNS // 8], [4, 1], [1, 0])
    ROWS: gl.constexpr = min(_AT_ONCE // COLUMNS, BLOCK_N)
    for first in gl.static_range(0, BLOCK_N, ROWS):
        codes = source.slice(first, ROWS).load(LAYOUT).to(FP8, bitcast=True)
        target.slice(first, ROWS).store(widen(codes, target.dtype))
