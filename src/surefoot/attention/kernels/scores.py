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


class Lens(NamedTuple):
    """All that turns a tile's products into scores."""

    scale: tl.tensor
    softcap: tl.tensor
    position: tl.tensor  # by row, like the next two
    slope: tl.tensor
    band: Band
    common: Band  # what every row sees: from the start of the last row's band to the end of the first row's


class Scores(NamedTuple):
    """``raw * factor``. The factor is kept apart, so that it fuses with subtracting the peak."""

    raw: tl.tensor
    factor: tl.tensor


@triton.jit
def lens_of(
    tile: Tile, rows: Packed, k_scale: tl.tensor, scoring: Scoring, visibility: Visibility, C: AttendConstants
) -> Lens:
    position = tile.first_position + (rows.token - tile.first_token)
    if C.ALIBI:
        slope = tl.load(scoring.slopes + rows.head) * LOG2_E
    else:
        slope = tl.cast(0.0, tl.float32)
    first, last = tile.first_position + tile.row_start // C.GROUP, tile.first_position + (tile.row_stop - 1) // C.GROUP
    common = Band(_band_of(last, tile, visibility).start, _band_of(first, tile, visibility).stop)
    return Lens(scoring.scale * k_scale, scoring.softcap, position, slope, _band_of(position, tile, visibility), common)


@triton.jit
def to_scores(products: tl.tensor, lens: Lens, first: tl.tensor, offsets: tl.tensor, C: AttendConstants) -> Scores:
    """The products' keys are ``first + offsets``."""
    raw, factor, softcap = products, lens.scale * LOG2_E, lens.softcap
    if C.SOFTCAP:
        raw, factor = _tanh(products * (lens.scale / softcap)), softcap * LOG2_E
    if C.ALIBI:
        distance = tl.abs((lens.position - first)[:, None] - offsets[None, :]).to(tl.float32)
        raw, factor = raw * factor - lens.slope[:, None] * distance, tl.cast(1.0, tl.float32)
    return Scores(raw, factor)


@triton.jit
def weights_of(scores: Scores, peak: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.fma(scores.raw, scores.factor, -peak[:, None]))


@triton.jit
def is_plain(scores: Scores, lens: Lens, first: tl.tensor, C: AttendConstants) -> tl.tensor:
    """Whether the block can be folded as it is: every row sees every key, and the factor keeps the order."""
    return (first >= lens.common.start) & (first + C.KEYS <= lens.common.stop) & (scores.factor > 0)


@triton.jit
def hide_unseen(scores: Scores, lens: Lens, keys: tl.tensor) -> Scores:
    """A positive factor stays apart, so that a score has the same bits as in a plain block."""
    seen = (keys[None, :] >= lens.band.start[:, None]) & (keys[None, :] < lens.band.stop[:, None])
    now, later = tl.where(scores.factor > 0, 1.0, scores.factor), tl.where(scores.factor > 0, scores.factor, 1.0)
    return Scores(tl.where(seen, scores.raw * now, -INF), later)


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
