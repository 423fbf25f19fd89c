"""The consumer for a wide head with only 16 rows, as MLA's decode has on each of eight GPUs.

A warpgroup's product has 64 rows, but as few columns as one likes. So A and B are swapped, and the queries are columns:

    scores [keys, rows] = K Q'        sums [V's columns, rows] += V' P'

One warpgroup then holds all the sums, and keeps up with memory without overlapping its steps. The program leaves half
of its SM's registers free, so `combine` can start beside it, and the next launch beside that.

Blocks come in parts, as in `wide`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from surefoot.ops.attention.kernels.arguments import BlockTable, CacheTensor, MaskArgs
from surefoot.ops.attention.kernels.hopper.arguments import HopperConstants
from surefoot.ops.attention.kernels.hopper.consumer import Progress, first_item, params_of
from surefoot.ops.attention.kernels.hopper.epilogue import EpilogueArgs, epilogue
from surefoot.ops.attention.kernels.hopper.items import peek_item
from surefoot.ops.attention.kernels.hopper.products import new_accumulator, release_if, take_queries
from surefoot.ops.attention.kernels.hopper.softmax import (
    as_state,
    empty_stats,
    masked_scores,
    next_row_max,
    next_softmax,
)
from surefoot.ops.attention.kernels.hopper.wide import WidePipelines, products_with_keys, take_values
from surefoot.ops.attention.kernels.paging import scale_of
from surefoot.runtime.kernels.gluon_compat import barrier
from surefoot.runtime.kernels.pipeline import consumer_release
from surefoot.runtime.kernels.wgmma import wait_for_products

# For the softmax and the results, the rows are rows again. Eight threads share each.
_SCORES = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))
_RESULTS = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def consume_swapped(
    inputs: WidePipelines,
    uses: gl.tensor,
    k: CacheTensor,
    v: CacheTensor,
    scales: gl.tuple,
    table: BlockTable,
    mask_args: MaskArgs,
    to: EpilogueArgs,
    C: HopperConstants,
) -> None:
    """``uses`` are those of each block."""
    done, item = first_item(inputs.items, k, v, table, True, C)
    k_scale, v_scale = scale_of(scales[0]), scale_of(scales[1])
    while item.partials > 0:
        consumer_release(inputs.items, done.items)
        span, params = item.span, params_of(item, k_scale, mask_args, to, _SCORES, C)
        queries = take_queries(inputs.queries, done.items, 0, C)
        stats = empty_stats(gl.zeros([C.BLOCK_M, C.BLOCK_N], gl.float32, _SCORES))
        accs = [new_accumulator(C.BLOCK_M, part.data[0].shape[2]) for part in inputs.parts]
        for block in range(span.blocks):
            n = (done.blocks + block) * uses
            qk = gl.convert_layout(products_with_keys(queries, inputs.parts, n, uses > 1, C).permute((1, 0)), _SCORES)
            release_if(inputs.queries, done.items, block == span.blocks - 1)

            raw = masked_scores(qk, params, span.origin - item.tile.kv_start + block * C.BLOCK_N, C)
            stats, factors, rescale = next_row_max(raw, params.factor, stats)
            p, stats = next_softmax(raw, factors, stats)
            values = take_values(inputs.parts, n + uses - 1, span, block, C)
            accs = _add_values(accs, rescale, p, values, inputs.weights.index(0))
            for index in gl.static_range(len(inputs.parts)):
                consumer_release(inputs.parts[index], n + uses - 1)
        accs = [gl.convert_layout(acc.permute((1, 0)), _RESULTS) for acc in accs]
        epilogue(as_state(accs, stats, params.factor), 0, v_scale, item, 0, to, C)
        done = Progress(done.items + 1, done.blocks + span.blocks)
        item = peek_item(inputs.items, done.items)


@gluon.jit
def _add_values(
    accs: gl.tuple, rescale: gl.tensor, p: gl.tensor, values: gl.tuple, weights: gl.shared_memory_descriptor
) -> gl.tuple:
    """B must be in shared memory, so P passes through ``weights``."""
    weights.store(p.to(weights.dtype))
    fence_async_shared()
    barrier()
    rescale = gl.convert_layout(rescale, gl.SliceLayout(0, accs[0].type.layout))[None, :]
    accs = [acc * rescale for acc in accs]
    for piece in gl.static_range(len(accs)):
        started = warpgroup_mma(values[piece].permute((1, 0)), weights.permute((1, 0)), accs[0], is_async=True)
        accs = accs[1:] + (started,)  # noqa: RUF005
    accs = wait_for_products(accs)
    barrier()  # no warp reads the values or P any more
    return accs
