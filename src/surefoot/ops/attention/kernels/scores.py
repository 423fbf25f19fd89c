"""From dot products to base-2 scores: scale, softcap, ALiBi, and the mask."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.arguments import AttendConstants, GqaSizes, MaskArgs, ScoreArgs
from surefoot.ops.attention.kernels.packing import PackedRows, token_of
from surefoot.ops.attention.kernels.worklist import Tile
from surefoot.runtime.kernels.common import INF, LOG2_E, load_or

#: From here on, rounding a score to float32 can move it by more than 2, and so its weight by more than 4 times.
_COARSE = tl.constexpr(2.0**26)
_MANTISSA = tl.constexpr((1 << 23) - 1)


class KeyRange(NamedTuple):
    """The keys that a query sees."""

    start: tl.tensor
    stop: tl.tensor


class Factor(NamedTuple):
    """A score is a raw score times a positive factor. They are kept apart, so that one FMA multiplies them and
    subtracts the row's maximum.

    The FMA does not round the product, so the best key's exponent is the maximum's rounding error. That cancels in the
    softmax, unless it is so large that the weight overflows or vanishes. So *coarse* scores use the next power of two,
    whose products are exact. That keeps the keys' order, and only those within a few roundings of the best have weight.
    """

    usual: tl.tensor
    exact: tl.tensor
    coarse_from: tl.tensor  # a raw score's magnitude


class ScoreParams(NamedTuple):
    """All that turns a tile's products into scores."""

    scale: tl.tensor
    softcap: tl.tensor
    factor: Factor
    flip: tl.tensor  # 1; or a scale that is not positive, which then goes into the raw scores
    position: tl.tensor  # by row, like the next two
    slope: tl.tensor
    visible: KeyRange
    common: KeyRange  # what every row sees: from the last row's first key to the first row's last


@triton.jit
def score_params(
    tile: Tile,
    rows: PackedRows,
    sizes: GqaSizes,
    k_scale: tl.tensor,
    score_args: ScoreArgs,
    mask_args: MaskArgs,
    C: AttendConstants,
) -> ScoreParams:
    position = tile.first_position + (rows.token - tile.first_token)
    if C.ALIBI:
        slope = tl.load(score_args.slopes + rows.head) * LOG2_E
    else:
        slope = tl.cast(0.0, tl.float32)
    first = tile.first_position + token_of(tile.row_start, sizes)
    last = tile.first_position + token_of(tile.row_stop - 1, sizes)
    common = KeyRange(_visible_keys(last, tile, mask_args).start, _visible_keys(first, tile, mask_args).stop)
    scale = score_args.scale * k_scale
    if C.ALIBI:
        factor = tl.cast(1.0, tl.float32)
    else:
        factor = (score_args.softcap if C.SOFTCAP else scale) * LOG2_E
    flip, factor = tl.where(factor > 0, 1.0, factor), _factor(tl.where(factor > 0, factor, 1.0))
    key_stops = mask_args.key_stops + 0 * rows.token  # by row, since the interpreter cannot broadcast the mask
    stop = load_or(key_stops, tl.minimum(rows.token, sizes.tokens - 1), 0)
    visible = _visible_keys(position, tile, mask_args)
    visible = KeyRange(visible.start, tl.maximum(visible.stop, tl.minimum(stop, tile.key_stop)))
    return ScoreParams(scale, score_args.softcap, factor, flip, position, slope, visible, common)


@triton.jit
def raw_scores(
    qk: tl.tensor, params: ScoreParams, first: tl.tensor, offsets: tl.tensor, C: AttendConstants
) -> tl.tensor:
    """The products' keys are ``first + offsets``."""
    raw, unit = qk, params.scale
    if C.SOFTCAP:
        raw, unit = _tanh(qk * (params.scale / params.softcap)), params.softcap
    if C.ALIBI:
        distance = tl.abs((params.position - first)[:, None] - offsets[None, :]).to(tl.float32)
        raw = raw * (unit * LOG2_E) - params.slope[:, None] * distance
    return raw


@triton.jit
def is_unmasked(params: ScoreParams, first: tl.tensor, C: AttendConstants) -> tl.tensor:
    """Whether the block needs no mask: every row sees every key, and the raw scores are in order."""
    return (first >= params.common.start) & (first + C.BLOCK_N <= params.common.stop) & (params.flip > 0)


@triton.jit
def apply_mask(raw: tl.tensor, params: ScoreParams, keys: tl.tensor) -> tl.tensor:
    seen = (keys[None, :] >= params.visible.start[:, None]) & (keys[None, :] < params.visible.stop[:, None])
    return tl.where(seen, raw * params.flip, -INF)


@triton.jit
def row_factors(factor: Factor, raw_max: tl.tensor) -> tl.tensor:
    """For a block whose rows have these greatest raw scores."""
    return tl.where(tl.abs(raw_max) >= factor.coarse_from, factor.exact, factor.usual)


@triton.jit
def exp_scores(raw: tl.tensor, factors: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.fma(raw, factors[:, None], -row_max[:, None]))


@triton.jit
def true_scores(scores: tl.tensor, factor: Factor) -> tl.tensor:
    """Undoes `row_factors`."""
    return tl.where(tl.abs(scores) >= _COARSE, scores * (factor.usual / factor.exact), scores)


@triton.jit
def _factor(usual: tl.tensor) -> Factor:
    exact = (usual.to(tl.int32, bitcast=True) + _MANTISSA & ~_MANTISSA).to(tl.float32, bitcast=True)
    return Factor(usual, exact, _COARSE / exact)


@triton.jit
def _visible_keys(position: tl.tensor, tile: Tile, mask_args: MaskArgs) -> KeyRange:
    stop = tl.where(mask_args.causal != 0, tl.minimum(position + 1, tile.key_stop), tile.key_stop)
    return KeyRange(tl.maximum(position + 1 - mask_args.window, tile.key_start), stop)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential form cancels, and the cap would magnify the error; there the series is exact."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 25, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
