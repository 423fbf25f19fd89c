"""Sampling on the Triton kernels. Each call is a pass that summarises the logits, then work on each row."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from surefoot.devices import gpu_of
from surefoot.runtime.loader import load, load_pair
from surefoot.runtime.variant import Kernel, ceil_div
from surefoot.sampling.kernels import arguments as args
from surefoot.sampling.parameters import READY, Drafts, Parameters
from surefoot.sampling.results import Logprobs, Verified
from surefoot.sampling.seeds import Consecutive
from surefoot.sampling.variants import RESIDENT, block_size, padded_blocks, sampling_variants, scratch_bytes

Arguments = tuple[float, ...]  # plain tuples: named ones take longer to build

_TEMPERATURE = slice(len(args.PerRow._fields))  # the first of the filters


class TritonBackend:
    """The kernels of `sample` are loaded at once, and those of the other calls when each is first made."""

    def __init__(self, vocab: int, dtype: torch.dtype, device: torch.device) -> None:
        self._vocab, self._device = vocab, device
        self._variants = sampling_variants(vocab, dtype, gpu_of(device))
        self._blocks = ceil_div(vocab, block_size(vocab))
        self._chunks = ceil_div(self._blocks, self._variants.summarise.constants.CHUNK)
        self._resident = RESIDENT * gpu_of(device).sms if self._variants.draw.constants.CLUSTERS else 0
        self._array_bytes = 4 * padded_blocks(vocab)
        self._summarise_and_draw = load_pair(self._variants.summarise, self._variants.draw, device)

    def scratch_bytes(self, rows: int) -> int:
        return scratch_bytes(self._vocab, rows)

    def describe(self) -> list[str]:
        return [f"{self._blocks} blocks of {block_size(self._vocab)} tokens in a row"]

    def sample(self, logits: Tensor, parameters: Parameters, scratch: Tensor, out: Tensor) -> None:
        launched = self.sample_if_ready(logits, logits.shape[0], parameters, scratch.data_ptr(), out)
        assert launched

    def sample_if_ready(self, logits: Tensor, rows: int, parameters: Sequence[Any], scratch: int, out: Tensor) -> bool:
        """Launches, unless a parameter needs converting or refusing.

        At batch 1 the host takes longer than the GPU, so this tests and packs each value in one visit. It packs
        what `_source`, `_lay_out` and `_per_row` would, without the calls.
        """
        shape, device, array = (rows,), self._device, self._array_bytes * rows
        values: list[float] = [logits.data_ptr(), logits.stride()[0], self._vocab]
        values += scratch, scratch + array, scratch + 2 * array, scratch + 3 * array
        for value, (dtype, number, least, most) in zip(parameters, READY):  # noqa: B905  a keyword is slow
            if type(value) is number and least <= value <= most:
                values += 0, 0, value
            elif isinstance(value, Tensor):
                if value.dtype is not dtype or value.shape != shape or value.device != device:
                    return False
                values += value.data_ptr(), value.stride()[0], 0
            elif type(value) is Consecutive:
                values += 0, 1, value
            else:
                return False
        values += out.data_ptr(), out.stride()[0]
        team = self._team(rows, parameters[1], parameters[2])
        self._summarise_and_draw((rows * self._chunks, 1), (rows, team), values)
        return True

    def filter(self, logits: Tensor, parameters: Parameters, scratch: Tensor, out: Tensor) -> None:
        rows = logits.shape[0]
        summarise, find_marks, write_kept = self._filter_kernels
        room = torch.empty(2, rows, dtype=torch.int32, device=self._device)
        marks, kept = args.Marks(room[0].data_ptr(), room[1].data_ptr()), args.Output(out.data_ptr(), out.stride(0))
        source, per_row, summaries = self._source(logits), _per_row(parameters), self._lay_out(scratch, rows)
        summarise((rows * self._chunks, 1), source, summaries, per_row[_TEMPERATURE])
        find_marks((rows, 1), source, per_row, summaries, marks)
        write_kept((rows * self._chunks, 1), source, per_row[_TEMPERATURE], marks, kept)

    def logprobs(self, logits: Tensor, tokens: Tensor, scratch: Tensor, out: Logprobs) -> None:
        rows = logits.shape[0]
        summarise_and_count, report = self._logprobs_kernels
        inputs = self._source(logits), _per_row([tokens]), self._lay_out(scratch, rows)
        summarise_and_count((rows * self._chunks, 1), *inputs)
        report((rows, 1), *inputs, (*(tensor.data_ptr() for tensor in out), out.top_ids.shape[1]))

    def verify(self, logits: Tensor, drafts: Drafts, parameters: Parameters, scratch: Tensor, out: Verified) -> None:
        rows, slots, _ = logits.shape
        summarise_slots, judge, cut_chains = self._verify_kernels
        source, chains = self._source(logits), args.Chains(rows, slots, logits.stride(1))
        per_row, summaries = _per_row(parameters), self._lay_out(scratch, rows * slots)
        tokens, probs = map(_by_slot, drafts)
        verdicts = args.Verdicts(out.tokens.data_ptr(), out.accepted.data_ptr())
        summarise_slots((rows * slots * self._chunks, 1), source, chains, per_row[_TEMPERATURE], summaries)
        judge((rows * slots, 1), source, chains, tokens, probs, per_row, summaries, verdicts)
        cut_chains((ceil_div(rows, self._variants.cut_chains.constants.ROWS), 1), chains, tokens, verdicts)

    @functools.cached_property
    def _filter_kernels(self) -> list[Kernel]:
        return load([self._variants.summarise, self._variants.find_marks, self._variants.write_kept], self._device)

    @functools.cached_property
    def _logprobs_kernels(self) -> list[Kernel]:
        return load([self._variants.summarise_and_count, self._variants.report], self._device)

    @functools.cached_property
    def _verify_kernels(self) -> list[Kernel]:
        return load([self._variants.summarise_slots, self._variants.judge, self._variants.cut_chains], self._device)

    def _team(self, rows: int, top_k: int | Tensor, top_p: float | Tensor) -> int:
        """The programs for each row. Any that a row does not need leave at once, but still take time to start.

        The kernel decides which rows need them, in `draw._may_have_team`. This foresees it as far as numbers allow.
        """
        if type(top_k) is not int:  # most rows that have a k have a small one
            room = self._resident
        elif (top_k > args.SMALL_K) if 0 < top_k < self._vocab else (type(top_p) is not float or top_p < 1):
            room = 2 * self._resident  # a second wave costs less than a pass by one SM
        else:
            return 1
        fitting = room // rows or 1
        return args.LARGEST_TEAM if fitting >= args.LARGEST_TEAM else 1 << (fitting.bit_length() - 1)

    def _source(self, logits: Tensor) -> Arguments:
        """`args.Logits`."""
        return logits.data_ptr(), logits.stride()[0], self._vocab

    def _lay_out(self, scratch: Tensor, rows: int) -> Arguments:
        """`args.Scratch`."""
        base, array = scratch.data_ptr(), self._array_bytes * rows
        return base, base + array, base + 2 * array, base + 3 * array


def _per_row(values: Iterable[float | Tensor]) -> Arguments:
    """An `args.PerRow` for each, end to end."""
    joined: list[float] = []
    for value in values:
        if isinstance(value, Tensor):
            joined += value.data_ptr(), value.stride()[0], 0
        else:
            joined += 0, type(value) is Consecutive, value
    return tuple(joined)


def _by_slot(values: Tensor | None) -> args.BySlot:
    return (
        args.BySlot(0, 0, 0) if values is None else args.BySlot(values.data_ptr(), values.stride(0), values.stride(1))
    )
