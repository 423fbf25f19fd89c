"""GQA packing: from a tile's rows to tokens and heads, and from those to addresses."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.arguments import AttendConstants, GqaSizes, HeadTensor, Lse
from surefoot.ops.attention.kernels.worklist import Tile
from surefoot.runtime.kernels.common import LN_2, fast_div, is_given


class PackedRows(NamedTuple):
    """What each row of a tile stands for."""

    token: tl.tensor
    head: tl.tensor
    valid: tl.tensor


@triton.jit
def token_of(row: tl.tensor, sizes: GqaSizes) -> tl.tensor:
    """Of a packed row, counted within its request."""
    return fast_div(row, sizes.group_multiplier, sizes.group_shift)


@triton.jit
def unpack(row: tl.tensor, tile: Tile, kv_head: tl.tensor, sizes: GqaSizes) -> PackedRows:
    offset = token_of(row, sizes)
    token, head = tile.first_token + offset, (kv_head - offset) * sizes.group + row
    return PackedRows(token, head, (row < tile.row_stop) & (token < sizes.tokens))


@triton.jit
def load_vectors(starts: tl.tensor, valid: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A vector of DIM from each address, cut or padded with zeros to BLOCK. Invalid rows are all zeros."""
    pointers, mask = at_columns(starts, valid, tl.arange(0, BLOCK), DIM)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_vectors(starts: tl.tensor, values: tl.tensor, valid: tl.tensor, DIM: tl.constexpr) -> None:
    pointers, mask = at_columns(starts, valid, tl.arange(0, values.shape[-1]), DIM)
    tl.store(pointers, values, mask=mask)


@triton.jit
def at_columns(
    starts: tl.tensor, valid: tl.tensor, columns: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers into vectors of DIM, and their mask. The columns are a block that begins at a multiple of its size."""
    mask = tl.expand_dims(valid, -1)
    if DIM % columns.shape[0]:
        mask = mask & (columns < DIM)
    return tl.expand_dims(starts, -1) + columns, mask


@triton.jit
def row_starts(tensor: HeadTensor, rows: PackedRows) -> tl.tensor:
    return tensor.base + rows.token * tensor.token_stride + rows.head * tensor.head_stride


@triton.jit
def store_result(
    out: HeadTensor, lse: Lse, rows: PackedRows, values: tl.tensor, lse2: tl.tensor, C: AttendConstants
) -> None:
    store_vectors(row_starts(out, rows), values, rows.valid, C.HEAD_DIM_V)
    if is_given(lse.base):
        store_lse(lse, rows, lse2)


@triton.jit
def store_lse(lse: Lse, rows: PackedRows, lse2: tl.tensor) -> None:
    tl.store(lse.base + rows.token * lse.token_stride + rows.head, lse2 * LN_2, mask=rows.valid)
