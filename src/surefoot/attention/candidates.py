"""The tiles that tuning tries: the neighbours of the default.

None changes a tile's height in the plan's eyes, except to raise it, so none needs another workspace.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from surefoot.attention.hopper.kernels.arguments import BOX_SLOTS
from surefoot.attention.hopper.tiles import Shape, Shapes, choose_shapes, hopper_obstacle
from surefoot.attention.hopper.variants import hopper_variants
from surefoot.attention.spec import AttentionSpec
from surefoot.attention.tiles import SMALLEST, Tiling, Tilings, choose_tilings, shared_bytes
from surefoot.attention.variants import AttentionVariants, attention_variants
from surefoot.devices import Gpu
from surefoot.tuning.subject import Candidate

DEFAULT = "default"
LANES = ("decode", "prefill")

Tiles = Tilings | Shapes  # one for each lane
Changes = dict[str, Any]

_MOST_WARPS = 16  # 1,024 threads, where a warp has 64
_REGISTERS = 65_536  # of an SM


def backends_for(spec: AttentionSpec, gpu: Gpu) -> list[str]:
    return ["triton"] if hopper_obstacle(spec, gpu) else ["hopper", "triton"]


def default_tiles(backend: str, spec: AttentionSpec, gpu: Gpu) -> Tiles:
    return choose_shapes(spec) if backend == "hopper" else choose_tilings(spec, gpu)


def variants_of(spec: AttentionSpec, tiles: Tiles, gpu: Gpu) -> AttentionVariants:
    return hopper_variants(spec, tiles, gpu) if isinstance(tiles, Shapes) else attention_variants(spec, tiles, gpu)


def with_tile(tiles: Tiles, lane: str, tile: Any) -> Tiles:
    return tiles._replace(**{tiles._fields[LANES.index(lane)]: tile})


@functools.cache
def lane_candidates(backend: str, lane: str, spec: AttentionSpec, gpu: Gpu) -> dict[Candidate, Tiling | Shape]:
    tiles, found = default_tiles(backend, spec, gpu), {}
    default = tiles[LANES.index(lane)]
    neighbours = _shape_changes(default, lane) if isinstance(default, Shape) else _tiling_changes(default, lane)
    for changes in ({}, *neighbours):
        tile = replace(default, **changes)
        name = ", ".join(f"{field}={value}" for field, value in changes.items()) or DEFAULT
        if obstacle := _obstacle(tile, tiles):
            found[Candidate(name, obstacle=obstacle)] = tile
        else:
            variants = variants_of(spec, with_tile(tiles, lane, tile), gpu)
            # The default brings the kernels that all share, so that no trial has to compile them.
            kernels = (getattr(variants, lane),) if changes else variants
            bound = shared_bytes(tile, spec, gpu) if isinstance(tile, Tiling) else 0
            found[Candidate(name, kernels, None, _drawback(tile, default, spec), bound)] = tile
    return found


def _tiling_changes(tiling: Tiling, lane: str) -> Iterator[Changes]:
    yield {"keys": tiling.keys // 2}
    yield {"keys": tiling.keys // 2, "stages": tiling.stages + 1}
    yield {"keys": tiling.keys // 2, "programs": tiling.programs * 2}
    yield {"keys": tiling.keys * 2, "stages": min(tiling.stages, 2), "programs": max(1, tiling.programs // 2)}
    yield from ({"stages": stages} for stages in (tiling.stages - 1, tiling.stages + 1))
    yield from ({"warps": warps} for warps in (tiling.warps // 2, tiling.warps * 2))
    if lane == "decode":
        yield {"rows": tiling.rows * 2}


def _shape_changes(shape: Shape, lane: str) -> Iterator[Changes]:
    yield {"stages": shape.stages + 1}
    yield from ({"keys": shape.keys // 2, "stages": stages} for stages in (shape.stages + 1, shape.stages * 2))
    yield {"hold_q": not shape.hold_q}
    if lane == "decode":
        yield {"keys": shape.keys // 2, "programs": shape.programs * 2}
        yield {"warm_keys": shape.warm_keys * 2}
    else:
        yield {"overlaps": not shape.overlaps}
        if shape.consumers > 1:
            yield {"turns": not shape.turns}


def _obstacle(tile: Tiling | Shape, defaults: Tiles) -> str | None:
    if isinstance(tile, Shape):
        return f"a block must hold at least two copies of {BOX_SLOTS} slots" if tile.keys < 2 * BOX_SLOTS else None
    if tile.keys < SMALLEST:
        return f"a matrix product needs at least {SMALLEST} keys"
    if tile.stages < 1 or not 1 <= tile.warps <= _MOST_WARPS:
        return f"a program needs at least one stage, and from 1 to {_MOST_WARPS} warps"
    if tile.rows > defaults[1].rows:
        return f"a decode tile must divide a prefill tile, which has {defaults[1].rows} rows"
    return None


def _drawback(tile: Tiling | Shape, default: Tiling | Shape, spec: AttentionSpec) -> str | None:
    if tile.rows > default.rows and spec.group <= default.rows:
        return f"a decode fills only {spec.group} of its {tile.rows} rows"
    if isinstance(tile, Shape) and tile.programs * tile.tiling.warps * 32 * tile.mean_registers > _REGISTERS:
        return f"an SM has too few registers to run {tile.programs} of its programs at once"
    return None
