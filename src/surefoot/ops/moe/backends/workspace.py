"""The workspace of a layer of experts. Its size depends on neither the GPU, nor the backend, nor the routing.

    tile_count, counts, ranks, records   what `plan` writes
    ids, weights                         [tokens, top_k], for a call that is given logits
    x_scales, x_codes                    x in e4m3, with `fp8_inputs`
    activated                            [slots, width]
    activated_scales, activated_codes    likewise
    results                              [slots, hidden]. Also x and the sums, on their way if they are not aligned

Each is written by a call before that call uses it, so layers can share it. No region shrinks as the tokens grow.
"""

from itertools import accumulate
from typing import NamedTuple

from surefoot.ops.linear.kernels.arguments import SCALE_BLOCK
from surefoot.ops.moe.kernels.arguments import MAX_PLANNERS, PLAN_SLOTS, RECORD_HEADER
from surefoot.ops.moe.spec import ExpertsSpec
from surefoot.runtime.variant import ceil_div, round_up
from surefoot.runtime.workspace import REGION_ALIGNMENT

#: Of a tile, on any backend.
LEAST_CAPACITY, MOST_CAPACITY = 16, 320
#: Up to this many slots, each may be a tile of its own, of the least capacity.
MOST_LONE_SLOTS = 32


class Layout(NamedTuple):
    """Where each region starts, in bytes."""

    tile_count: int
    counts: int
    ranks: int
    records: int
    ids: int
    weights: int
    x_scales: int
    x_codes: int
    activated: int
    activated_scales: int
    activated_codes: int
    results: int
    size: int


def lay_out(spec: ExpertsSpec, tokens: int) -> Layout:
    slots, itemsize = tokens * spec.top_k, spec.dtype.itemsize

    def rounded(rows: int, k: int) -> tuple[int, int]:
        groups = ceil_div(k, SCALE_BLOCK) if spec.block_scales else 1
        return 4 * groups * scales_stride(rows) * spec.fp8_inputs, rows * k * spec.fp8_inputs

    full_records = (slots // LEAST_CAPACITY + MOST_LONE_SLOTS) * (LEAST_CAPACITY + RECORD_HEADER)
    sizes = (
        4,
        4 * planners_for(slots) * spec.experts,
        4 * slots,
        4 * (full_records + min(slots, spec.experts) * (MOST_CAPACITY + RECORD_HEADER)),  # and each expert's last
        4 * slots,
        4 * slots,
        *rounded(tokens, spec.hidden),
        slots * spec.width * itemsize,
        *rounded(slots, spec.width),
        slots * spec.hidden * itemsize,
    )
    return Layout(0, *accumulate(round_up(each, REGION_ALIGNMENT) for each in sizes))


def planners_for(slots: int) -> int:
    return min(ceil_div(slots, PLAN_SLOTS), MAX_PLANNERS)


def scales_stride(rows: int) -> int:
    return round_up(rows, 16)
