"""A loader's warp: it streams blocks of K, or of V, from their pages into a pipeline."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, tma

from surefoot.ops.attention.kernels.arguments import BlockTable, CacheTensor
from surefoot.ops.attention.kernels.hopper.arguments import CONSUMER_ROWS, TALL_BOX_SLOTS, HopperConstants
from surefoot.ops.attention.kernels.hopper.heads import gather_rows, piece_count, piece_start
from surefoot.ops.attention.kernels.hopper.items import BOX, Item, Span, is_one_page, take_item
from surefoot.ops.attention.kernels.paging import column_of, locate, slot_in_page
from surefoot.runtime.kernels.gluon_compat import barrier, tma_load
from surefoot.runtime.kernels.pdl import pdl_wait
from surefoot.runtime.kernels.pipeline import Pipeline, producer_acquire, stage_of
from surefoot.runtime.kernels.swizzle import box, box_width

_NOTICE = gl.constexpr(2)  # blocks left to load when the next item is asked for
_TALL_BOX = gl.constexpr(TALL_BOX_SLOTS)
_NO_PAGE = gl.constexpr(-1)
_LANES = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [1, 1], [1, 0]))
_WG_ROWS = gl.constexpr(CONSUMER_ROWS)


@gluon.jit
def load_blocks(
    items: Pipeline,
    parts: gl.tuple,
    uses: gl.tensor,
    wanted: gl.shared_memory_descriptor,
    maps: gl.tuple,
    cache: CacheTensor,
    table: BlockTable,
    IS_K: gl.constexpr,
    C: HopperConstants,
) -> None:
    """``maps`` are for boxes and for tall boxes.

    Only in `wide` are ``parts`` more than one pipeline, and a block's ``uses`` of them more than one.
    """
    DIM: gl.constexpr = C.HEAD_DIM if IS_K else C.HEAD_DIM_V
    SECOND: gl.constexpr = C.WIDE and not IS_K
    taken, n = gl.to_tensor(0), gl.to_tensor(1 if SECOND else 0)
    item = take_item(items, taken)
    while item.partials > 0:
        span = item.span
        for block in range(span.blocks * (uses - 1) if SECOND else span.blocks):
            if IS_K:
                mbarrier.arrive(wanted, pred=block == gl.maximum(span.blocks - _NOTICE, 0))
            first = span.origin + block * C.BLOCK_N
            if C.GATHERS or (C.INVARIANT and ~is_one_page(table) & (span.origin % BOX != 0)):
                _gather_block(parts, n, cache, table, item, first, DIM, C)
            elif C.TALL_BOXES and _has_tall_boxes(table, span, first, C):
                _copy_block(parts, n, maps[1], table, item, first, DIM, _TALL_BOX, C)
            else:
                _copy_block(parts, n, maps[0], table, item, first, DIM, BOX, C)
            n += uses
        taken += 1
        item = take_item(items, taken)
    if C.GATHERS:
        _wait_for_copies()


@gluon.jit
def _has_tall_boxes(table: BlockTable, span: Span, first_slot: gl.tensor, C: HopperConstants) -> gl.tensor:
    """None may straddle two pages, or take in a box that lies outside the item."""
    is_aligned = is_one_page(table) | ((table.page_size | first_slot) % _TALL_BOX == 0)
    return is_aligned & (first_slot + BOX > span.start) & (first_slot + C.BLOCK_N - BOX < span.stop)


@gluon.jit
def _copy_block(
    parts: gl.tuple,
    n: gl.tensor,
    descriptor: tma.tensor_descriptor,
    table: BlockTable,
    item: Item,
    first_slot: gl.tensor,
    DIM: gl.constexpr,
    HEIGHT: gl.constexpr,
    C: HopperConstants,
) -> None:
    """TMA reads zeros outside the cache. That makes a junk page id harmless, and fills the boxes outside the item."""
    WIDTH: gl.constexpr = box_width(parts[0].data[0].shape[2], parts[0].data[0].dtype)
    # An fp8 cache's blocks pass so quickly in decode that the loader sets the pace, and a wide head's wait for it. Then
    # it looks up a whole warp's worth of pages, from which one REDUX picks, and unrolls its loop.
    SETS_THE_PACE: gl.constexpr = C.WIDE or (C.FP8_STAGES > 0 and C.BLOCK_M == _WG_ROWS)
    boxes = gl.arange(0, 32 if SETS_THE_PACE else C.BLOCK_N // HEIGHT, gl.BlockedLayout([1], [32], [1], [0]))
    pages = _pages_of(table, item.tile.request, first_slot + boxes * HEIGHT, item.span)
    pdl_wait(C.PDL)

    for part in gl.static_range(len(parts)):
        pieces, slot = parts[part].data[: piece_count(DIM) - part], slot_in_page(table, first_slot)
        full = producer_acquire(parts[part], n)
        _expect(full, pieces)
        # Unrolled, this loop crowds two consumers' out of the instruction cache. Adding n >> 31, or 0, prevents it.
        for index in range(C.BLOCK_N // HEIGHT + (0 if SETS_THE_PACE else n >> 31)):
            page = gl.sum(gl.where(boxes == index, pages, 0), 0)
            for piece in gl.static_range(len(pieces)):
                for column in gl.static_range(pieces[piece].shape[2] // WIDTH):
                    target = box(pieces[piece], stage_of(parts[part], n), index, column, HEIGHT, 4)
                    place = [page, item.kv_head, slot, piece_start(DIM, part + piece) + column * WIDTH]
                    tma_load(descriptor, place, full, target)
            slot = gl.where(slot + HEIGHT == table.page_size, 0, slot + HEIGHT)


@gluon.jit
def _expect(full: gl.shared_memory_descriptor, pieces: gl.tuple) -> None:
    COLUMNS: gl.constexpr = (len(pieces) - 1) * pieces[0].shape[2] + pieces[len(pieces) - 1].shape[2]
    mbarrier.expect(full, pieces[0].shape[1] * COLUMNS * pieces[0].dtype.primitive_bitwidth // 8)


@gluon.jit
def _gather_block(
    parts: gl.tuple,
    n: gl.tensor,
    cache: CacheTensor,
    table: BlockTable,
    item: Item,
    first_slot: gl.tensor,
    DIM: gl.constexpr,
    C: HopperConstants,
) -> None:
    """Key by key, where a box can straddle pages: if they are small, or with batch invariance if a request starts
    inside a box. A lane finds one key of each 32, and then neighbouring lanes copy a key's line together.

    The second case is rare, and has no registers to find all of a block's keys ahead.
    """
    GROUPS: gl.constexpr = C.BLOCK_N // 32
    ELEMENTS: gl.constexpr = 128 // parts[0].data[0].dtype.primitive_bitwidth
    ACROSS: gl.constexpr = box_width(parts[0].data[0].shape[2], parts[0].data[0].dtype) // ELEMENTS
    BY_KEY: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, ELEMENTS], [32 // ACROSS, ACROSS], [1, 1], [1, 0]))
    if C.GATHERS:
        offsets = _find_keys(cache, table, item, first_slot, GROUPS)
    pdl_wait(C.PDL)

    valid = gl.full([32], True, gl.int1, BY_KEY) & (item.span.start < item.span.stop)
    for part in gl.static_range(len(parts)):
        full, pieces = producer_acquire(parts[part], n), parts[part].data[: piece_count(DIM) - part]
        for group in range(GROUPS + (0 if C.GATHERS else n >> 31)):
            if C.GATHERS:
                found = gl.where(_groups(GROUPS) == group, offsets, 0)
            else:
                found = _find_keys(cache, table, item, first_slot + 32 * group, 1)
            own = gl.multiple_of(gl.convert_layout(gl.sum(found, 0), BY_KEY), ELEMENTS)
            starts = cache.base + item.kv_head * cache.head_stride + own
            gather_rows(pieces, part, stage_of(parts[part], n), group, starts, valid, DIM)
        if C.GATHERS:
            async_copy.mbarrier_arrive(full)
        else:
            _wait_for_copies()
            fence_async_shared()
        barrier()
        mbarrier.arrive(full)


@gluon.jit
def _find_keys(
    cache: CacheTensor, table: BlockTable, item: Item, first_slot: gl.tensor, GROUPS: gl.constexpr
) -> gl.tensor:
    """``[GROUPS, 32]`` offsets into a head of the cache."""
    span, slots = item.span, first_slot + 32 * _groups(GROUPS) + gl.arange(0, 32, gl.SliceLayout(0, _LANES))[None, :]
    # A key of the item's stands in for each that is not. Its weight is 0, and that is cheaper than a mask.
    slots = gl.maximum(gl.minimum(slots, span.stop - 1), span.start)
    entries = table.base + item.tile.request * table.stride + column_of(table, slots)
    pages = gl.load(entries, mask=span.start < span.stop, other=0, cache_modifier=".cg")
    pages, slots = locate(table, item.tile, slots - item.tile.kv_start, pages)
    return slots * cache.slot_stride + pages * cache.page_stride


@gluon.jit
def _groups(COUNT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(1, _LANES))[:, None]


@gluon.jit
def _wait_for_copies() -> None:
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _pages_of(table: BlockTable, request: gl.tensor, slots: gl.tensor, span: Span) -> gl.tensor:
    """Of the boxes that begin at these slots."""
    entries = table.base + request * table.stride + column_of(table, slots)
    return gl.load(entries, mask=(slots < span.stop) & (slots + BOX > span.start), other=_NO_PAGE, cache_modifier=".cg")
