"""From dot products to base-2 scores: scale, softcap, ALiBi, and the mask."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import AttendConstants, Scoring, Visibility
from surefoot.runtime.kernels.common import INF, LOG2_E


class Band(NamedTuple):
    """The keys that a query sees."""

    start: tl.tensor
    stop: tl.tensor


@triton.jit
def band_of(position: tl.tensor, stop: tl.tensor, visibility: Visibility) -> Band:
    causal_stop = tl.minimum(position + 1, stop)
    return Band(position + 1 - visibility.window, tl.where(visibility.causal != 0, causal_stop, stop))


@triton.jit
def hide_outside(scores: tl.tensor, band: Band, keys: tl.tensor) -> tl.tensor:
    return tl.where((keys[None, :] >= band.start[:, None]) & (keys[None, :] < band.stop[:, None]), scores, -INF)


@triton.jit
def to_scores(products: tl.tensor, scale: tl.tensor, scoring: Scoring, C: AttendConstants) -> tl.tensor:
    if C.SOFTCAP:
        scores = _tanh(products * (scale / scoring.softcap)) * (scoring.softcap * LOG2_E)
    else:
        scores = products * (scale * LOG2_E)
    return scores


@triton.jit
def alibi_bias(slopes: tl.tensor, positions: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return (slopes * -LOG2_E)[:, None] * tl.abs(positions[:, None] - keys[None, :]).to(tl.float32)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential form cancels, and the cap would magnify the error; there the series is exact."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 25, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
