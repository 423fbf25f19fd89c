"""From dot products to base-2 scores: scale, softcap, ALiBi, and the mask."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import AttendConstants, Scoring, Visibility
from surefoot.attention.kernels.packing import Packed
from surefoot.attention.kernels.worklist import Tile
from surefoot.runtime.kernels.common import INF, LOG2_E


class Band(NamedTuple):
    """The keys that a query sees."""

    start: tl.tensor
    stop: tl.tensor


class View(NamedTuple):
    """How each row of a tile looks at the keys."""

    band: Band
    position: tl.tensor
    slope: tl.tensor


class Scores(NamedTuple):
    """``raw * factor``. The factor is positive and kept apart, so that it fuses with subtracting the peak."""

    raw: tl.tensor
    factor: tl.tensor


@triton.jit
def view_of(tile: Tile, rows: Packed, scoring: Scoring, visibility: Visibility, C: AttendConstants) -> View:
    position = tile.first_position + (rows.token - tile.first_token)
    if C.ALIBI:
        slope = tl.load(scoring.slopes + rows.head) * LOG2_E
    else:
        slope = tl.cast(0.0, tl.float32)
    return View(_band_of(position, tile, visibility), position, slope)


@triton.jit
def common_band(tile: Tile, visibility: Visibility, C: AttendConstants) -> Band:
    """The keys that every row sees: from the start of the last row's band to the end of the first row's."""
    first, last = tile.first_position + tile.row_start // C.GROUP, tile.first_position + (tile.row_stop - 1) // C.GROUP
    return Band(_band_of(last, tile, visibility).start, _band_of(first, tile, visibility).stop)


@triton.jit
def to_scores(
    products: tl.tensor,
    scale: tl.tensor,
    scoring: Scoring,
    view: View,
    keys: tl.tensor,
    at_edge: tl.tensor,
    C: AttendConstants,
) -> Scores:
    """``at_edge`` is whether any of the keys lies outside the common band."""
    raw, factor = products, scale * LOG2_E
    if C.SOFTCAP:
        raw, factor = _tanh(products * (scale / scoring.softcap)), scoring.softcap * LOG2_E
    if C.ALIBI:
        distance = tl.abs(view.position[:, None] - keys[None, :]).to(tl.float32)
        raw, factor = raw * factor - view.slope[:, None] * distance, tl.cast(1.0, tl.float32)
    if at_edge | (factor <= 0):
        seen = (keys[None, :] >= view.band.start[:, None]) & (keys[None, :] < view.band.stop[:, None])
        raw, factor = tl.where(seen, raw * factor, -INF), tl.cast(1.0, tl.float32)
    return Scores(raw, factor)


@triton.jit
def _band_of(position: tl.tensor, tile: Tile, visibility: Visibility) -> Band:
    stop = tl.where(visibility.causal != 0, tl.minimum(position + 1, tile.key_stop), tile.key_stop)
    return Band(tl.maximum(position + 1 - visibility.window, tile.key_start), stop)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential form cancels, and the cap would magnify the error; there the series is exact."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 25, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
