"""Which keys a mask function shows to each query, in a form that can be compared with what the kernels compute."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_PAIRS_AT_ONCE = 1 << 24  # of queries and keys; bounds the memory of a long prompt


class Visibility(NamedTuple):
    """Each is ``[requests, queries]``. Positions count from a request's first real key, as `Batch.key_stops` do.

    keys          pad pad  0   1   2   3   4   5
    a query at 2   .   .   .   x   x   x   x   .      first 1, stop 5, count 4
    """

    positions: Tensor
    firsts: Tensor
    stops: Tensor
    counts: Tensor
    is_right_padding: Tensor

    @classmethod
    def of(cls, evaluate: Callable[[int, int], Tensor], real: Tensor, starts: Tensor, slots: Tensor) -> "Visibility":
        """``evaluate(first, count)`` gives ``[requests, count, slots]`` bools for some of the queries.

        ``real`` marks the slots that are not padding, ``starts`` is each row's first, and ``slots`` are the queries'.
        """
        (requests, width), queries = real.shape, slots.shape[0]
        if torch.compiler.is_compiling():  # a loop would tie the graph to these lengths
            firsts, stops, counts = _summarised(evaluate(0, queries) & real[:, None])
        else:
            step = max(1, _PAIRS_AT_ONCE // (requests * width))
            chunks = (evaluate(first, min(step, queries - first)) & real[:, None] for first in range(0, queries, step))
            firsts, stops, counts = torch.cat([_summarised(chunk) for chunk in chunks], dim=2)
        origin = starts[:, None]
        positions = slots - origin
        firsts, stops = ((each - origin).where(counts > 0, 0) for each in (firsts, stops))
        return cls(positions, firsts, stops, counts, (positions >= real.sum(1, keepdim=True)) & (slots < width))

    def of_last(self, queries: int) -> "Visibility":
        return Visibility(*(each[:, -queries:] for each in self))

    def is_served_by(self, window: int | None) -> Tensor:
        """Whether causal attention with this window and these stops shows every query the same keys.

        Padding on the right is exempt: it sees the padding before it, and nothing real sees it.
        """
        own_stops = self.positions + 1
        firsts = (own_stops - window).clamp(min=0) if window else torch.zeros_like(own_stops)
        stops = self.stops.maximum(own_stops)
        is_same = (self.firsts == firsts) & (self.counts == stops - firsts) & (stops <= own_stops[:, -1:].clamp(min=0))
        return (is_same | self.is_right_padding).all()


def _summarised(visible: Tensor) -> Tensor:
    """The first visible slot, the one after the last, and their number, stacked. `argmax` gives the first of a tie."""
    ones = visible.to(torch.uint8)
    return torch.stack([ones.argmax(2), ones.shape[2] - ones.flip(2).argmax(2), ones.sum(2)])
