"""The tiles that tuning tries: the neighbours of the default.

None changes a tile's height in the plan's eyes, except to raise it, so none needs another workspace.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from surefoot.devices import Gpu
from surefoot.ops.attention.backends.hopper_tiles import HopperTiling, HopperTilings
from surefoot.ops.attention.backends.tiles import SMALLEST, Tiling, Tilings, shared_bytes
from surefoot.ops.attention.backends.worklist_backend import WorkListBackend
from surefoot.ops.attention.kernels.hopper.arguments import BOX_SLOTS
from surefoot.ops.attention.spec import AttentionSpec
from surefoot.tuning.subject import Candidate

DEFAULT = "default"
QUEUES = Tilings._fields

AnyTilings = Tilings | HopperTilings
Changes = dict[str, Any]

_MOST_WARPS = 16  # 1,024 threads, where a warp has 64
_REGISTERS = 65_536  # of an SM


def with_tile(tilings: AnyTilings, queue: str, tile: Any) -> AnyTilings:
    return tilings._replace(**{queue: tile})


@functools.cache
def tile_candidates(
    backend: type[WorkListBackend[Any]], queue: str, spec: AttentionSpec, gpu: Gpu
) -> dict[Candidate, Tiling | HopperTiling]:
    tilings, found = backend.default_tilings(spec, gpu), {}
    default = getattr(tilings, queue)
    neighbours = (
        _hopper_changes(default, queue) if isinstance(default, HopperTiling) else _tiling_changes(default, queue)
    )
    for changes in ({}, *neighbours):
        tile = replace(default, **changes)
        name = ", ".join(f"{field}={value}" for field, value in changes.items()) or DEFAULT
        if reason := _unsupported_reason(tile, tilings):
            found[Candidate(name, unsupported_reason=reason)] = tile
        else:
            variants = backend.declare(spec, with_tile(tilings, queue, tile), gpu)
            # The default brings the kernels that all share, so that no trial has to compile them.
            kernels = (getattr(variants, queue),) if changes else backend.loaded_by_default(spec, gpu)
            bound = shared_bytes(tile, spec, gpu) if isinstance(tile, Tiling) else 0
            found[Candidate(name, kernels, None, _drawback(tile, default, spec), bound)] = tile
    return found


def _tiling_changes(tiling: Tiling, queue: str) -> Iterator[Changes]:
    yield {"block_n": tiling.block_n // 2}
    yield {"block_n": tiling.block_n // 2, "stages": tiling.stages + 1}
    yield {"block_n": tiling.block_n // 2, "programs": tiling.programs * 2}
    yield {"block_n": tiling.block_n * 2, "stages": min(tiling.stages, 2), "programs": max(1, tiling.programs // 2)}
    yield from ({"stages": stages} for stages in (tiling.stages - 1, tiling.stages + 1))
    yield from ({"warps": warps} for warps in (tiling.warps // 2, tiling.warps * 2))
    if queue == "decode":
        yield {"block_m": tiling.block_m * 2}


def _hopper_changes(tiling: HopperTiling, queue: str) -> Iterator[Changes]:
    if tiling.swap_ab:  # a block's keys are the 64 rows of a product
        yield {"prefetch_n": tiling.block_n}
        return
    if tiling.is_wide:  # K and V take its stages in turn, so their number must stay even
        yield {"block_n": tiling.block_n // 2, "stages": tiling.stages * 2}
        return
    yield {"stages": 2 if tiling.stages == 3 else tiling.stages + 1}
    yield from ({"block_n": tiling.block_n // 2, "stages": stages} for stages in (tiling.stages + 1, tiling.stages * 2))
    yield {"q_in_regs": not tiling.q_in_regs}
    if queue == "decode":
        yield {"block_n": tiling.block_n // 2, "programs": tiling.programs * 2}
        yield {"prefetch_n": tiling.prefetch_n * 2}
    else:
        yield {"intra_wg_overlap": not tiling.intra_wg_overlap}
        if tiling.consumers > 1:
            yield {"pingpong": not tiling.pingpong}


def _unsupported_reason(tile: Tiling | HopperTiling, defaults: AnyTilings) -> str | None:
    if isinstance(tile, HopperTiling):
        return f"a block must hold at least two copies of {BOX_SLOTS} slots" if tile.block_n < 2 * BOX_SLOTS else None
    if tile.block_n < SMALLEST:
        return f"a matrix product needs at least {SMALLEST} keys"
    if tile.stages < 1 or not 1 <= tile.warps <= _MOST_WARPS:
        return f"a program needs at least one stage, and from 1 to {_MOST_WARPS} warps"
    if tile.block_m > defaults.prefill.block_m:
        return f"a decode tile must divide a prefill tile, which has {defaults.prefill.block_m} rows"
    return None


def _drawback(tile: Tiling | HopperTiling, default: Tiling | HopperTiling, spec: AttentionSpec) -> str | None:
    if tile.block_m > default.block_m and spec.group <= default.block_m:
        return f"a decode fills only {spec.group} of its {tile.block_m} rows"
    if isinstance(tile, HopperTiling) and tile.programs * tile.tiling.warps * 32 * tile.mean_registers > _REGISTERS:
        return f"an SM has too few registers to run {tile.programs} of its programs at once"
    return None
