"""Sampling in PyTorch, for any device. It allocates, but never sorts the vocabulary or waits for the GPU."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot.sampling.kernels.arguments import GREEDY_BELOW, HOTTEST
from surefoot.sampling.parameters import Filters, Stream
from surefoot.sampling.selection import keep_best

_CPU_CHUNK = 1 << 20  # logits
_SHORT = 8  # a shortlist pays if the vocabulary is at least this many times k


class TorchBackend:
    def scratch_bytes(self, rows: int) -> int:
        return 0

    def describe(self) -> list[str]:
        return ["top_k and top_p by radix selection; on the CPU, among a shortlist if every row has a small k"]

    def sample(self, logits: Tensor, filters: Filters, stream: Stream, scratch: Tensor, out: Tensor) -> None:
        for rows in _chunks(logits):
            out[rows] = _sample(logits[rows], Filters(*_of_rows(filters, rows)), Stream(*_of_rows(stream, rows)))

    def filter(self, logits: Tensor, filters: Filters, scratch: Tensor, out: Tensor) -> None:
        for rows in _chunks(logits):
            _filter(logits[rows], Filters(*_of_rows(filters, rows)), out[rows])


def _chunks(logits: Tensor) -> list[slice]:
    """A CPU takes a few rows at a time, so that the temporaries stay in its caches."""
    rows, vocab = logits.shape
    step = max(1, _CPU_CHUNK // vocab if logits.device.type == "cpu" else rows)
    return [slice(first, first + step) for first in range(0, rows, step)]


def _of_rows(parameters: Filters | Stream, rows: slice) -> list[Any]:
    return [value[rows] if isinstance(value, Tensor) else value for value in parameters]


class _Candidates(NamedTuple):
    """The whole rows or their shortlist, and what the filters make of them."""

    logits: Tensor
    ids: Tensor | None  # None for whole rows
    temperature: Tensor
    weights: Tensor
    kept: Tensor


def _candidates(logits: Tensor, filters: Filters) -> _Candidates:
    vocab = logits.shape[1]
    logits, temperature, greedy = _prepare(logits, filters)
    logits, ids = _shortlist(logits, greedy, filters)
    weights = _weigh(logits, temperature)
    return _Candidates(logits, ids, temperature, weights, _kept(logits, weights, greedy, filters, vocab))


def _sample(logits: Tensor, filters: Filters, stream: Stream) -> Tensor:
    found = _candidates(logits, filters)
    reached = (found.weights * found.kept).cumsum(-1)
    # The first token whose running sum reaches a point in (0, total] is one that added to it.
    point = _uniform(*(_column(value, logits, torch.int64) for value in stream)) * reached[:, -1:]
    places = (reached >= point).to(torch.uint8).argmax(-1, keepdim=True)
    tokens = places if found.ids is None else found.ids.gather(1, places)
    return torch.where(reached[:, -1] > 0, tokens[:, 0], -1)


def _filter(logits: Tensor, filters: Filters, out: Tensor) -> None:
    found = _candidates(logits, filters)
    scaled = torch.where(found.kept, found.logits / found.temperature, -math.inf)
    if found.ids is None:
        out.copy_(scaled)
    else:
        out.fill_(-math.inf).scatter_reduce_(1, found.ids, scaled, "amax")


def _prepare(logits: Tensor, filters: Filters) -> tuple[Tensor, Tensor, Tensor]:
    """The logits as float32 with NaN as -inf, each row's temperature (1 if it is greedy), and whether it is."""
    temperature = _clamped(filters.temperature, logits, HOTTEST, if_nan=1)
    greedy = temperature < GREEDY_BELOW
    return logits.float().nan_to_num(-math.inf, math.inf, -math.inf), temperature.masked_fill(greedy, 1), greedy


def _shortlist(logits: Tensor, greedy: Tensor, filters: Filters) -> tuple[Tensor, Tensor | None]:
    """Logits that include all that top-k keeps, in their order and padded with -inf, and their ids; or all, and None.

    Only on the CPU, where reading k waits for nothing. It changes no result, only the time.
    """
    if logits.device.type != "cpu":
        return logits, None
    least, most = map(int, torch.where(greedy, 1, _column(filters.top_k, logits, torch.int32)).aminmax())
    if least <= 0 or most > logits.shape[1] // _SHORT:
        return logits, None
    floor = logits.topk(most, sorted=False).values.amin(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
    rows, tokens = (logits >= floor).nonzero(as_tuple=True)  # more than k where the k-th is tied
    counts = rows.bincount(minlength=len(logits))
    listed = torch.arange(max(1, int(counts.max())), device=logits.device) < counts[:, None]
    ids = tokens.new_zeros(listed.shape).masked_scatter_(listed, tokens)
    return logits.gather(1, ids).masked_fill(~listed, -math.inf), ids


def _weigh(logits: Tensor, temperature: Tensor) -> Tensor:
    """Each token's probability over the best one's, in float64."""
    top = logits.amax(-1, keepdim=True)
    gaps = torch.where(logits == top, 0, logits.double() - top)
    return (gaps / temperature).exp().masked_fill(top == -math.inf, 0)


def _kept(logits: Tensor, weights: Tensor, greedy: Tensor, filters: Filters, vocab: int) -> Tensor:
    top, best = logits.max(-1, keepdim=True)
    places = torch.arange(logits.shape[1], device=logits.device)
    kept = (logits > -math.inf) & ((top < math.inf) | (logits == top)) & (~greedy | (places == best))
    kept &= weights >= _clamped(filters.min_p, logits, 1, if_nan=0)
    if not _is_number(filters.top_k, 0):
        top_k = _column(filters.top_k, logits, torch.int32).long().expand(len(logits), 1)
        kept &= keep_best(logits, kept.long(), top_k) | (top_k <= 0)
    if not _is_number(filters.top_p, 1):
        top_p = _clamped(filters.top_p, logits, 1, if_nan=1)
        units = 2.0 ** (62 - vocab.bit_length())  # as fine as lets a whole row's sum fit
        masses = (weights * kept * units).round().long()
        limit = (top_p.double() * masses.sum(-1, keepdim=True)).ceil().long().clamp(min=1)  # the best always stays
        kept &= keep_best(logits, masses, limit) | (top_p >= 1)
    return kept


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
