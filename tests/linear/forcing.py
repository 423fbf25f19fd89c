"""Runs a layer on a plan of the test's choice, and says which plans a backend must serve."""

from surefoot.ops.linear.backends.plans import Plan, most_splits
from tests.support import HAS_GPU


def run(linear, plan, x, out):
    launch = linear._engine.backend.launch_of(plan, len(x))
    linear._multiply.launch(launch, (x.data_ptr(), x.stride(0)), (out.data_ptr(), out.stride(0)))
    return out


def is_flexible(backend, tile):
    """Whether it can split k, and write rows that are not aligned."""
    return backend != "hopper" or tile.swap_ab


def takes(tile, tokens):
    return not tile.quantizes or tokens <= tile.block_m


def heights(backend, spec, tile):
    """The `rows` that a tile allows. With block scales, no tile may straddle two blocks."""
    if backend != "hopper" or not tile.swap_ab:
        return [tile.block_n]
    every = [tile.block_n // 8 * eighths for eighths in range(8, 0, -1)]
    return [rows for rows in every if not spec.block_scales or rows.bit_count() == 1]


def plans_of(backend, spec, tile, tokens, sms):
    """Each height whole and split. Hopper's programs are persistent, and three of them must take many items each."""
    most = most_splits(spec, tokens) if is_flexible(backend, tile) else 1
    return [
        Plan(tile, rows, splits, programs)
        for rows in heights(backend, spec, tile)
        for splits in sorted({1, min(3, most), most if rows == tile.block_n and HAS_GPU else 1})
        for programs in ((sms, 3) if backend == "hopper" else (None,))
    ]
