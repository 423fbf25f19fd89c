"""GQA packing: from a tile's rows to tokens and heads, and from those to addresses."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import AttendConstants, Extent, Lse, Rows
from surefoot.attention.kernels.worklist import Tile
from surefoot.runtime.kernels.common import LN_2, is_given


class Packed(NamedTuple):
    """What each row of a tile stands for."""

    token: tl.tensor
    head: tl.tensor
    live: tl.tensor


@triton.jit
def unpack(row: tl.tensor, tile: Tile, kv_head: tl.tensor, extent: Extent, C: AttendConstants) -> Packed:
    token = tile.first_token + row // C.GROUP
    return Packed(token, kv_head * C.GROUP + row % C.GROUP, (row < tile.row_stop) & (token < extent.tokens))


@triton.jit
def load_vectors(starts: tl.tensor, live: tl.tensor, C: AttendConstants) -> tl.tensor:
    """One head's vector from each address, padded with zeros to DIMS. Dead rows are zeros, whatever memory holds."""
    pointers, mask = _vectors(starts, live, C)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_vectors(starts: tl.tensor, values: tl.tensor, live: tl.tensor, C: AttendConstants) -> None:
    pointers, mask = _vectors(starts, live, C)
    tl.store(pointers, values, mask=mask)


@triton.jit
def _vectors(starts: tl.tensor, live: tl.tensor, C: AttendConstants) -> tuple[tl.tensor, tl.tensor]:
    dims = tl.arange(0, C.DIMS)
    mask = tl.expand_dims(live, -1)
    if C.HEAD_DIM < C.DIMS:
        mask = mask & (dims < C.HEAD_DIM)
    return tl.expand_dims(starts, -1) + dims, mask


@triton.jit
def load_rows(tensor: Rows, rows: Packed, C: AttendConstants) -> tl.tensor:
    return load_vectors(tensor.base + rows.token * tensor.token_stride + rows.head * tensor.head_stride, rows.live, C)


@triton.jit
def store_result(out: Rows, lse: Lse, rows: Packed, values: tl.tensor, log2_sum: tl.tensor, C: AttendConstants) -> None:
    store_vectors(out.base + rows.token * out.token_stride + rows.head * out.head_stride, values, rows.live, C)
    if is_given(lse.base):
        store_lse(lse, rows, log2_sum)


@triton.jit
def store_lse(lse: Lse, rows: Packed, log2_sum: tl.tensor) -> None:
    tl.store(lse.base + rows.token * lse.token_stride + rows.head, log2_sum * LN_2, mask=rows.live)
