"""The last kernel of a product whose k was split."""

import triton
import triton.language as tl

from surefoot.ops.linear.kernels.arguments import Channels, CombineConstants, Output, Schedule, Sizes
from surefoot.ops.linear.kernels.epilogue import load_affine, partials_at, results_at
from surefoot.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait


@triton.jit
def combine(sizes: Sizes, out: Output, schedule: Schedule, channels: Channels, C: CombineConstants) -> None:
    """Adds the partial sums in the order of k, and writes the result. Grid: (tokens, runs of its columns)."""
    pdl_launch_dependents(C.PDL)
    token, rows = tl.program_id(0), tl.program_id(1) * C.COLUMNS + tl.arange(0, C.COLUMNS)
    affine = load_affine(channels, rows, sizes.n)
    pdl_wait(C.PDL)
    total = tl.zeros([C.COLUMNS], tl.float32)
    for split in tl.static_range(C.SPLITS):  # unrolled, so that all the loads are in flight together
        valid = rows < tl.where(split < schedule.splits, sizes.n, 0)
        total += tl.load(partials_at(out, sizes, split, token, rows), valid, 0.0)
    tl.store(results_at(out, token, rows), tl.fma(total, affine.scale, affine.bias), rows < sizes.n)
