"""Declares the sampling kernels. The vocabulary, the logits' type and the GPU decide the whole list."""

from typing import NamedTuple

import torch

from surefoot.devices import Gpu
from surefoot.runtime.variant import F32, I32, I64, Variant, ceil_div, next_power_of_2, pointer, stride
from surefoot.sampling.kernels import arguments as args

_KERNELS = "surefoot.sampling.kernels"
_LEAST_BLOCK = 128
_MOST_BLOCKS = 2048  # a row's summaries live in one program's registers
MAX_VOCAB = 1 << 22


class _Shape(NamedTuple):
    tokens: int  # loaded at once
    warps: int


_STREAMING = _Shape(tokens=2048, warps=4)
_PER_ROW = _Shape(tokens=8192, warps=8)
_REPORTING = _Shape(tokens=4096, warps=8)  # it stores a load's tokens one by one, which takes an address for each

_FLOATS, _INTS, _LONGS = pointer(torch.float32), pointer(torch.int32), pointer(torch.int64)
_FLOAT, _INT, _LONG = (
    args.PerRow(values, stride(), kind) for values, kind in ((_FLOATS, F32), (_INTS, I32), (_LONGS, I64))
)
_FILTERS = (_FLOAT, _INT, _FLOAT, _FLOAT)  # temperature, top_k, top_p, min_p
_SCRATCH = args.Scratch(_FLOATS, _FLOATS, _INTS)
_MARKS = args.Marks(_FLOATS, _INTS)
_REPORTS = args.Reports(_FLOATS, _LONGS, _LONGS, _FLOATS, I32)
_CHAINS = args.Chains(I32, I32, stride())
_DRAFTS, _DRAFT_PROBS = (args.BySlot(values, stride(), stride()) for values in (_LONGS, _FLOATS))
_VERDICTS = args.Verdicts(_LONGS, _LONGS)


class SamplingVariants(NamedTuple):
    summarise: Variant
    draw: Variant
    find_marks: Variant
    write_kept: Variant
    summarise_and_count: Variant
    report: Variant
    summarise_slots: Variant
    judge: Variant
    cut_chains: Variant


def block_size(vocab: int) -> int:
    return max(_LEAST_BLOCK, next_power_of_2(ceil_div(vocab, _MOST_BLOCKS)))


def scratch_bytes(vocab: int, rows: int) -> int:
    """`args.Scratch`: three arrays of four bytes for each block of each row."""
    return 3 * 4 * rows * ceil_div(vocab, block_size(vocab))


def sampling_variants(vocab: int, dtype: torch.dtype, gpu: Gpu) -> SamplingVariants:
    block = block_size(vocab)
    blocks = max(256, next_power_of_2(ceil_div(vocab, block)))
    logits = args.Logits(pointer(dtype), stride(), I32)

    def declare(module: str, function: str, shape: _Shape, *parameters: tuple[object, ...]) -> Variant:
        held = 0 if shape is _STREAMING else blocks
        constants = args.Constants(BLOCK=block, BLOCKS=held, CHUNK=shape.tokens // block, PDL=gpu.has_pdl)
        return Variant(f"{_KERNELS}.{module}", function, (logits, *parameters), constants, shape.warps)

    drafted = _CHAINS, _DRAFTS, _DRAFT_PROBS
    a_row_to_a_thread = args.Constants(BLOCK=128, BLOCKS=0, CHUNK=0, PDL=gpu.has_pdl)
    return SamplingVariants(
        declare("summarise", "summarise", _STREAMING, _FLOAT, _SCRATCH),
        declare("draw", "draw", _PER_ROW, *_FILTERS, _LONG, _LONG, _SCRATCH, args.Output(_LONGS, stride())),
        declare("keep", "find_marks", _PER_ROW, *_FILTERS, _SCRATCH, _MARKS),
        declare("keep", "write_kept", _STREAMING, _FLOAT, _MARKS, args.Output(_FLOATS, stride())),
        declare("logprobs", "summarise_and_count", _STREAMING, _LONG, _SCRATCH),
        declare("logprobs", "report", _REPORTING, _LONG, _SCRATCH, _REPORTS),
        declare("verify", "summarise_slots", _STREAMING, _CHAINS, _FLOAT, _SCRATCH),
        declare("verify", "judge", _PER_ROW, *drafted, *_FILTERS, _LONG, _LONG, _SCRATCH, _VERDICTS),
        Variant(f"{_KERNELS}.verify", "cut_chains", (_CHAINS, _DRAFTS, _VERDICTS), a_row_to_a_thread),
    )
