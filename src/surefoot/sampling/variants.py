"""Declares the sampling kernels. The vocabulary, the logits' type and the GPU decide the whole list."""

from typing import NamedTuple

import torch

from surefoot.devices import Gpu
from surefoot.runtime.variant import F32, I32, I64, Variant, ceil_div, next_power_of_2, pointer, stride
from surefoot.sampling.kernels import arguments as args

_KERNELS = "surefoot.sampling.kernels"
_LEAST_BLOCK = 128
_LEAST_BLOCKS = 256  # one for each thread of a row's program, as `row.list_blocks` needs
_MOST_BLOCKS = 2048  # a row's summaries live in one program's registers
_SHORTLIST = 2048  # tokens, likewise
MAX_VOCAB = 1 << 22


class _Shape(NamedTuple):
    tokens: int  # loaded at once
    warps: int
    registers: int | None = None
    in_teams: bool = False


# Measured on an H100 80GB HBM3 with the cases of `surefoot bench`.
_STREAMING = _Shape(tokens=2048, warps=4)
_PER_ROW = _Shape(tokens=8192, warps=8, registers=128)
_IN_TEAMS = _PER_ROW._replace(in_teams=True)
#: Programs of the per-row shape on one SM, which has 65,536 registers.
RESIDENT = 2

_FLOATS, _INTS, _LONGS = pointer(torch.float32), pointer(torch.int32), pointer(torch.int64)
_FLOAT, _INT, _LONG = (
    args.PerRow(values, stride(), kind) for values, kind in ((_FLOATS, F32), (_INTS, I32), (_LONGS, I64))
)
_FILTERS = (_FLOAT, _INT, _FLOAT, _FLOAT)  # temperature, top_k, top_p, min_p
_SCRATCH = args.Scratch(*(pointer(dtype, 16) for dtype in (torch.float32, torch.float32, torch.int32, torch.int32)))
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


def padded_blocks(vocab: int) -> int:
    return max(_LEAST_BLOCKS, next_power_of_2(ceil_div(vocab, block_size(vocab))))


def scratch_bytes(vocab: int, rows: int) -> int:
    """`args.Scratch`."""
    return 4 * rows * (3 * padded_blocks(vocab) + _SHORTLIST)


def sampling_variants(vocab: int, dtype: torch.dtype, gpu: Gpu) -> SamplingVariants:
    block, blocks = block_size(vocab), padded_blocks(vocab)
    logits = args.Logits(pointer(dtype), stride(), I32)

    def declare(module: str, function: str, shape: _Shape, *parameters: tuple[object, ...]) -> Variant:
        constants = args.Constants(
            BLOCK=block,
            BLOCKS=blocks,
            RAGGED=vocab % block > 0,
            CHUNK=shape.tokens // block,
            SHORTLIST=_SHORTLIST,
            THREADS=32 * shape.warps,
            PDL=gpu.has_pdl,
            CLUSTERS=shape.in_teams and gpu.has_pdl,  # both came with sm90
        )
        parameters = (logits, *parameters)
        return Variant(f"{_KERNELS}.{module}", function, parameters, constants, shape.warps, registers=shape.registers)

    drafted = _CHAINS, _DRAFTS, _DRAFT_PROBS
    a_row_to_a_thread = args.ChainConstants(ROWS=128, PDL=gpu.has_pdl)
    return SamplingVariants(
        declare("summarise", "summarise", _STREAMING, _SCRATCH, _FLOAT),
        declare("draw", "draw", _IN_TEAMS, _SCRATCH, *_FILTERS, _LONG, _LONG, args.Output(_LONGS, stride())),
        declare("keep", "find_marks", _PER_ROW, *_FILTERS, _SCRATCH, _MARKS),
        declare("keep", "write_kept", _STREAMING, _FLOAT, _MARKS, args.Output(_FLOATS, stride())),
        declare("logprobs", "summarise_and_count", _STREAMING, _LONG, _SCRATCH),
        declare("logprobs", "report", _PER_ROW, _LONG, _SCRATCH, _REPORTS),
        declare("verify", "summarise_slots", _STREAMING, _CHAINS, _FLOAT, _SCRATCH),
        declare("verify", "judge", _PER_ROW, *drafted, *_FILTERS, _LONG, _LONG, _SCRATCH, _VERDICTS),
        Variant(f"{_KERNELS}.verify", "cut_chains", (_CHAINS, _DRAFTS, _VERDICTS), a_row_to_a_thread),
    )
