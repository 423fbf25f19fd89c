"""Sampling in PyTorch, for any device. It allocates and may sort, but never waits for the GPU."""

import math

import torch
from torch import Tensor

from surefoot.sampling.kernels.arguments import GREEDY_BELOW, HOTTEST
from surefoot.sampling.parameters import Filters, Stream


class TorchBackend:
    def scratch_bytes(self, rows: int) -> int:
        return 0

    def describe(self) -> list[str]:
        return ["sorts the vocabulary when top_k or top_p may be on"]

    def sample(self, logits: Tensor, filters: Filters, stream: Stream, scratch: Tensor, out: Tensor) -> None:
        logits, temperature, greedy = _prepare(logits, filters)
        weights = _weigh(logits, temperature)
        reached = (weights * _kept(logits, weights, greedy, filters)).cumsum(-1)
        # The first token whose running sum reaches a point in (0, total] is one that added to it.
        point = _uniform(*(_column(value, logits, torch.int64) for value in stream)) * reached[:, -1:]
        tokens = (reached >= point).to(torch.uint8).argmax(-1)
        out.copy_(torch.where(reached[:, -1] > 0, tokens, -1))

    def filter(self, logits: Tensor, filters: Filters, scratch: Tensor, out: Tensor) -> None:
        logits, temperature, greedy = _prepare(logits, filters)
        kept = _kept(logits, _weigh(logits, temperature), greedy, filters)
        out.copy_(torch.where(kept, logits / temperature, -math.inf))


def _prepare(logits: Tensor, filters: Filters) -> tuple[Tensor, Tensor, Tensor]:
    """The logits as float32 with NaN as -inf, each row's temperature (1 if it is greedy), and whether it is."""
    temperature = _clamped(filters.temperature, logits, HOTTEST, if_nan=1)
    greedy = temperature < GREEDY_BELOW
    return logits.float().nan_to_num(-math.inf, math.inf, -math.inf), temperature.masked_fill(greedy, 1), greedy


def _weigh(logits: Tensor, temperature: Tensor) -> Tensor:
    """Each token's probability over the best one's, in float64."""
    top = logits.amax(-1, keepdim=True)
    gaps = torch.where(logits == top, 0, logits.double() - top)
    return (gaps / temperature).exp().masked_fill(top == -math.inf, 0)


def _kept(logits: Tensor, weights: Tensor, greedy: Tensor, filters: Filters) -> Tensor:
    top, best = logits.max(-1, keepdim=True)
    places = torch.arange(logits.shape[1], device=logits.device)
    kept = (logits > -math.inf) & ((top < math.inf) | (logits == top)) & (~greedy | (places == best))
    kept &= weights >= _clamped(filters.min_p, logits, 1, if_nan=0)
    if _is_number(filters.top_k, 0) and _is_number(filters.top_p, 1):
        return kept

    order = logits.argsort(dim=-1, descending=True, stable=True)
    top_k, top_p = _column(filters.top_k, logits, torch.int32), _clamped(filters.top_p, logits, 1, if_nan=1)
    ranked = kept.gather(-1, order) & ((top_k <= 0) | (places < top_k))
    masses = weights.gather(-1, order) * ranked
    reached = masses.cumsum(-1)
    ranked &= (reached - masses < top_p * reached[:, -1:]) | (top_p >= 1) | (places == 0)
    return kept.scatter(-1, order, ranked)


def _is_number(value: float | Tensor, number: float) -> bool:
    return not isinstance(value, Tensor) and value == number


def _column(value: float | Tensor, logits: Tensor, dtype: torch.dtype) -> Tensor:
    return value[:, None] if isinstance(value, Tensor) else logits.new_full((1, 1), value, dtype=dtype)


def _clamped(value: float | Tensor, logits: Tensor, most: float, if_nan: float) -> Tensor:
    return _column(value, logits, torch.float32).nan_to_num(if_nan).clamp(0, most)


def _uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """A float64 in (0, 1] for each seed and position: that place in the seed's SplitMix64 sequence."""
    bits = _mix(_mix(seeds) + (positions + 1) * (0x9E3779B97F4A7C15 - 2**64))
    return (_shift_right(bits, 11) + 1).double() * 2.0**-53


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift_right(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shift_right(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return bits ^ _shift_right(bits, 31)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """As if ``bits`` were unsigned."""
    return (bits >> count) & ((1 << (64 - count)) - 1)
