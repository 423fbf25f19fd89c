"""Sampling on the Triton kernels: `summarise`, then `draw`, or `find_marks` and `write_kept`."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.devices import gpu_of
from surefoot.runtime.loader import load
from surefoot.runtime.variant import Kernel, ceil_div
from surefoot.sampling.kernels import arguments as args
from surefoot.sampling.parameters import Filters, Stream
from surefoot.sampling.variants import block_size, sampling_variants


class _Summaries(NamedTuple):
    logits: args.Logits
    filters: list[args.PerRow]
    scratch: args.Scratch


class TritonBackend:
    """Its scratch is three arrays of four bytes for each block of each row."""

    def __init__(self, vocab: int, dtype: torch.dtype, device: torch.device) -> None:
        self._vocab, self._device = vocab, device
        self._variants = sampling_variants(vocab, dtype, gpu_of(device))
        self._blocks = ceil_div(vocab, block_size(vocab))
        self._chunks = ceil_div(self._blocks, self._variants.summarise.constants.CHUNK)
        self._summarise, self._draw = load(self._variants[:2], device)

    def scratch_bytes(self, rows: int) -> int:
        return 3 * 4 * self._blocks * rows

    def describe(self) -> list[str]:
        return [f"{self._blocks} blocks of {block_size(self._vocab)} tokens in a row"]

    def sample(self, logits: Tensor, filters: Filters, stream: Stream, scratch: Tensor, out: Tensor) -> None:
        source, parameters, summaries = self._summaries(logits, filters, scratch)
        tokens = args.Output(out.data_ptr(), out.stride(0))
        self._draw((logits.shape[0], 1), source, *parameters, *map(_per_row, stream), summaries, tokens)

    def filter(self, logits: Tensor, filters: Filters, scratch: Tensor, out: Tensor) -> None:
        rows = logits.shape[0]
        find_marks, write_kept = self._filter_kernels
        room = torch.empty(2, rows, dtype=torch.int32, device=self._device)
        marks = args.Marks(room[0].data_ptr(), room[1].data_ptr())
        source, parameters, summaries = self._summaries(logits, filters, scratch)
        find_marks((rows, 1), source, *parameters, summaries, marks)
        write_kept((rows * self._chunks, 1), source, parameters[0], marks, args.Output(out.data_ptr(), out.stride(0)))

    @functools.cached_property
    def _filter_kernels(self) -> list[Kernel]:
        return load(self._variants[2:], self._device)

    def _summaries(self, logits: Tensor, filters: Filters, scratch: Tensor) -> _Summaries:
        rows, base = logits.shape[0], scratch.data_ptr()
        array = 4 * self._blocks * rows
        source = args.Logits(logits.data_ptr(), logits.stride(0), self._vocab)
        parameters = [_per_row(value) for value in filters]
        summaries = args.Scratch(base, base + array, base + 2 * array)
        self._summarise((rows * self._chunks, 1), source, parameters[0], summaries)
        return _Summaries(source, parameters, summaries)


def _per_row(value: float | Tensor) -> args.PerRow:
    return args.PerRow(value.data_ptr(), value.stride(0), 0) if isinstance(value, Tensor) else args.PerRow(0, 0, value)
