"""Heads in shared memory. Gluon's shapes are powers of two, so a head is a tuple of *pieces*:

    head dim   64   72      96      128   192      256   576
    pieces     64   64 16   64 32   128   128 64   256   128 128 128 128 64

A piece is stored in whole boxes, and the columns past the head's end are zeros. The products skip what they can.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.ops.attention.kernels.hopper.arguments import CONSUMER_ROWS, head_pieces
from surefoot.runtime.kernels.gluon_compat import async_load
from surefoot.runtime.kernels.pipeline import Pipeline, stage_of
from surefoot.runtime.kernels.swizzle import box, box_width, new_matrices

_pieces = gluon.constexpr_function(head_pieces)


@gluon.constexpr_function
def row_tiles(block_m: int) -> int:
    """The matrices that hold an item's queries."""
    return int(max(1, block_m // CONSUMER_ROWS))


@gluon.constexpr_function
def piece_count(dim: int) -> int:
    return len(_pieces(dim))


@gluon.constexpr_function
def piece_start(dim: int, piece: int) -> int:
    return int(piece * _pieces(dim)[0])


@gluon.constexpr_function
def piece_width(dim: int, piece: int) -> int:
    return int(_pieces(dim)[piece])


@gluon.constexpr_function
def _stored_width(dim: int, piece: int, dtype: gl.dtype) -> int:
    return int(max(piece_width(dim, piece), box_width(piece_width(dim, 0), dtype)))


@gluon.jit
def new_heads(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, DIM: gl.constexpr) -> gl.tuple:
    pieces: gl.tuple = ()
    for piece in gl.static_range(piece_count(DIM)):
        pieces = pieces + (new_matrices(dtype, COUNT, ROWS, _stored_width(DIM, piece, dtype)),)  # noqa: RUF005
    return pieces


@gluon.jit
def gather_rows(
    pieces: gl.tuple,
    FIRST: gl.constexpr,
    index: gl.tensor,
    row: gl.tensor,
    starts: gl.tensor,
    valid: gl.tensor,
    DIM: gl.constexpr,
) -> None:
    """Starts a `cp.async` from each address into this row of boxes, of a head's pieces from the FIRST on.

    Rows that are not valid are zeros.
    """
    WIDTH: gl.constexpr = box_width(pieces[0].shape[2], pieces[0].dtype)
    dims = gl.arange(0, WIDTH, gl.SliceLayout(0, starts.type.layout.parent))[None, :]
    for piece in gl.static_range(len(pieces)):
        for column in gl.static_range(pieces[piece].shape[2] // WIDTH):
            columns = piece_start(DIM, FIRST + piece) + column * WIDTH + dims
            target = box(pieces[piece], index, row, column, starts.shape[0], 2)
            async_load(target, starts[:, None] + columns, valid[:, None] & (columns < DIM))


@gluon.jit
def operands(heads: gl.tuple, index: gl.tensor, DIM: gl.constexpr) -> gl.tuple:
    """The pieces of one of the matrices, as the tensor cores read them."""
    pieces: gl.tuple = ()
    for piece in gl.static_range(piece_count(DIM)):
        pieces = pieces + (first_columns(heads[piece].index(index), piece_width(DIM, piece)),)  # noqa: RUF005
    return pieces


@gluon.jit
def block_operands(blocks: Pipeline, n: gl.tensor, DIM: gl.constexpr) -> gl.tuple:
    return operands(blocks.data, stage_of(blocks, n), DIM)


@gluon.jit
def first_columns(matrix: gl.shared_memory_descriptor, COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    return matrix if matrix.shape[1] == COLUMNS else matrix.slice(0, COLUMNS, 1)
