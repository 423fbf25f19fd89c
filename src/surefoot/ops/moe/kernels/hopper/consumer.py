"""A consumer's warpgroup: 64 rows of the weight by all of a tile's slots, from the products to the results."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.ops.linear.kernels.arguments import Matrix
from surefoot.ops.linear.kernels.decoders import is_fp4
from surefoot.ops.linear.kernels.hopper.products import add_stage
from surefoot.ops.linear.kernels.hopper.waves import WAVE, in_pieces, new_accumulators
from surefoot.ops.moe.kernels.arguments import Activation
from surefoot.ops.moe.kernels.epilogue import GATED, gated, ungated, weight_rows
from surefoot.ops.moe.kernels.floats import load_floats
from surefoot.ops.moe.kernels.hopper.arguments import HopperConstants
from surefoot.ops.moe.kernels.hopper.chunks import chunk_start
from surefoot.ops.moe.kernels.hopper.records import Records, chunk_slots, own_factors, release_record, take_record
from surefoot.ops.moe.kernels.tiles import item_of, wait_for_tiles

_PIECE = gl.constexpr(64)  # slots whose results are transposed at a time
_BY_ROW = gl.constexpr(gl.SliceLayout(1, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16])))


class Target(NamedTuple):
    """Where a consumer's share of an item goes."""

    results: Matrix
    activation: Activation
    first: gl.tensor  # of its rows, in the tiles' order
    stop: gl.tensor
    bias: gl.tensor


@gluon.jit
def consume(
    chunks: gl.tuple,
    records: Records,
    arguments: gl.tuple,
    RANK: gl.constexpr,
    C: HopperConstants,
) -> None:
    """It writes only once x has arrived, and so need not itself wait for the kernel before this one."""
    sizes, tiles, schedule, results, weight, bias, activation = arguments
    tile_count, taken, n = wait_for_tiles(tiles, schedule, C.PDL), gl.to_tensor(0), gl.to_tensor(0)
    for item in range(gl.program_id(0), tile_count * schedule.row_tiles, gl.num_programs(0)):
        first_row = item_of(item, tile_count, schedule)[1]
        first, stop = first_row + RANK * WAVE, gl.minimum(first_row + schedule.rows, sizes.n)
        expert, count = take_record(records, taken, C)
        rows = weight_rows(weight, gl.minimum(first + gl.arange(0, WAVE, _BY_ROW), sizes.n - 1))
        biases = load_floats(bias, expert, rows, sizes.n)
        to, stage_count = Target(results, activation, first, stop, biases), gl.cdiv(sizes.k, C.STEPS * C.BLOCK_K)
        if count > 0:
            accs = _multiply(chunks, n, stage_count, count, 1, RANK, C)
            if is_fp4(C.DECODER):
                factors = own_factors(records, taken).slice(RANK * WAVE, WAVE)
                accs = [acc * factors.load(gl.SliceLayout(1, acc.type.layout))[:, None] for acc in accs]
            for index in gl.static_range(len(accs)):
                _write_chunk(accs[index], chunk_slots(records, taken, index), count - chunk_start(C.CHUNKS, index), to)
            n += stage_count
        release_record(records, taken)
        taken += 1


@gluon.jit
def _multiply(
    chunks: gl.tuple,
    n: gl.tensor,
    stage_count: gl.tensor,
    count: gl.tensor,
    USED: gl.constexpr,
    RANK: gl.constexpr,
    C: HopperConstants,
) -> gl.tuple:
    """On the fewest chunks, from USED up, that hold the slots. Each number has its own loop: WGMMAs under a branch
    would wait for each other.
    """
    if len(chunks) == USED:
        accs = _multiply_chunks(chunks, n, stage_count, USED, RANK, C)
    elif count > chunk_start(C.CHUNKS, USED):
        accs = _multiply(chunks, n, stage_count, count, USED + 1, RANK, C)
    else:
        accs = _multiply_chunks(chunks, n, stage_count, USED, RANK, C)
    return accs


@gluon.jit
def _multiply_chunks(
    chunks: gl.tuple, n: gl.tensor, stage_count: gl.tensor, USED: gl.constexpr, RANK: gl.constexpr, C: HopperConstants
) -> gl.tuple:
    zeros = [new_accumulators(each.inputs.data.dtype, each.inputs.data.shape[1], C)[0] for each in chunks]
    accs = zeros[:USED]
    for stage in range(stage_count):  # not from n: Triton 3.6 takes a counter that only bounds a loop for unused
        accs = add_stage(accs, chunks[:USED], n + stage, True, RANK, C)
    return accs + zeros[USED:]


@gluon.jit
def _write_chunk(acc: gl.tensor, slots: gl.shared_memory_descriptor, count: gl.tensor, to: Target) -> None:
    pieces = in_pieces(acc + gl.convert_layout(to.bias, gl.SliceLayout(1, acc.type.layout))[:, None], _PIECE)
    for piece in gl.static_range(len(pieces)):
        own, left = slots.slice(piece * _PIECE, pieces[piece].shape[1]), count - piece * _PIECE
        if left > 0:
            if to.activation.kind == GATED:
                _scatter(to.results, gated(pieces[piece], to.activation), own, left, to.first // 2, to.stop // 2)
            else:
                _scatter(to.results, ungated(pieces[piece], to.activation), own, left, to.first, to.stop)


@gluon.jit
def _scatter(
    results: Matrix,
    values: gl.tensor,
    slots: gl.shared_memory_descriptor,
    count: gl.tensor,
    first: gl.tensor,
    stop: gl.tensor,
) -> None:
    """Through shared memory, so that a warp stores along the slots' rows, and each thread 16 bytes at once."""
    COLUMNS: gl.constexpr = values.shape[0]
    LAYOUT: gl.constexpr = gl.BlockedLayout([8, 1], [COLUMNS // 8, 256 // COLUMNS], [1, 4], [0, 1])
    columns = gl.multiple_of(first + 0, 8) + gl.arange(0, COLUMNS, gl.SliceLayout(1, LAYOUT))[:, None]
    has_slot = gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :] < count
    targets = results.base + slots.load(gl.SliceLayout(0, LAYOUT))[None, :] * results.stride + columns
    values = gl.convert_layout(values.to(results.base.dtype.element_ty), LAYOUT)
    targets = gl.max_contiguous(gl.multiple_of(targets, [16, 1]), [8, 1])
    gl.store(targets, values, gl.max_constancy(has_slot & (columns < stop), [8, 1]))
