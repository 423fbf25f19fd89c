"""The workspace's size and layout. Each lane has its work list, the plan's scratch, and slots for partial results."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from surefoot import settings
from surefoot.attention.kernels.arguments import (
    COUNTS_FIELDS,
    CUT_FIELDS,
    LONGEST,
    SPLIT_FIELDS,
    TILE_FIELDS,
    Lane,
    Recipe,
)
from surefoot.attention.spec import AttentionSpec, Limits, require_spec_and_limits
from surefoot.attention.tiles import Tiling, choose_tilings
from surefoot.devices import DeviceLike, Gpu, find_gpu
from surefoot.errors import InputError, WorkspaceError
from surefoot.runtime.variant import ceil_div

ALIGNMENT = 16
_REGION_ALIGNMENT = 128  # a cache line


@dataclass(frozen=True)
class LaneLayout:
    spec: AttentionSpec
    tiling: Tiling
    max_requests: int
    max_tiles: int
    workers: int  # for each KV head
    split_every: int = 1

    @property
    def splitting_cuts(self) -> int:
        return (self.workers - 1) // self.split_every

    def regions(self) -> dict[str, int]:
        """The bytes of each region, in order."""
        partial_rows = 2 * self.splitting_cuts * self.spec.kv_heads * self.tiling.rows
        sizes = {
            "counts": 4 * COUNTS_FIELDS,
            "cuts": 4 * CUT_FIELDS * (self.workers + 1),
            "tiles": 4 * TILE_FIELDS * self.max_tiles,
            "splits": 4 * SPLIT_FIELDS * self.splitting_cuts,
            "partial_out": 4 * partial_rows * self.spec.head_dim,
            "partial_lse": 4 * partial_rows,
            "tile_ends": 8 * self.max_requests,
            "cost_ends": 8 * self.max_tiles,
        }
        return {name: ceil_div(size, _REGION_ALIGNMENT) * _REGION_ALIGNMENT for name, size in sizes.items()}

    @property
    def size(self) -> int:
        return sum(self.regions().values())

    def place(self, address: int) -> tuple[Lane, Recipe]:
        """The kernels' view of this lane when it lies at ``address``."""
        starts = []
        for size in self.regions().values():
            starts.append(address)
            address += size
        counts, cuts, tiles, splits, partial_out, partial_lse, tile_ends, cost_ends = starts
        tiling = self.tiling
        return (
            Lane(counts, cuts, tiles, splits, partial_out, partial_lse, self.workers, self.split_every),
            Recipe(
                tile_ends, cost_ends, self.max_tiles, tiling.rows, tiling.keys, tiling.tile_cost, tiling.least_piece
            ),
        )


class Layout(NamedTuple):
    decode: LaneLayout
    prefill: LaneLayout
    decode_rows: int  # a request with at most this many packed rows goes to the decode lane

    @property
    def size(self) -> int:
        return self.decode.size + self.prefill.size


class Ceiling(NamedTuple):
    size: int | None
    source: str  # the argument or setting that it came from


NO_CEILING = Ceiling(None, "")


def workspace_bytes(spec: AttentionSpec, limits: Limits, *, device: DeviceLike = "cuda") -> int:
    """The exact size of the workspace that serves every batch within ``limits``, on any backend.

    ``device`` is a torch device or, on a host without one, a GPU's name such as ``"h100"``.
    """
    require_spec_and_limits(spec, limits)
    settings.validate()
    return lay_out(spec, limits, find_gpu(device), ceiling_of(limits)).size


def ceiling_of(limits: Limits) -> Ceiling:
    if limits.max_workspace_bytes is not None:
        return Ceiling(limits.max_workspace_bytes, "max_workspace_bytes")
    source = settings.WORKSPACE_BYTES.source()
    return Ceiling(settings.WORKSPACE_BYTES.get(), source) if source else NO_CEILING


def lay_out(spec: AttentionSpec, limits: Limits, gpu: Gpu, ceiling: Ceiling = NO_CEILING) -> Layout:
    """The layout that splits the most and still fits under the ceiling."""
    if limits.max_tokens * spec.group > LONGEST:
        raise InputError(
            f"max_tokens is {limits.max_tokens:,}; with {spec.group} query heads per KV head it must be at most "
            f"{LONGEST // spec.group:,}."
        )
    for layout in _ever_smaller(_unconstrained(spec, limits, gpu)):
        if ceiling.size is None or layout.size <= ceiling.size:
            return layout
    raise WorkspaceError(
        f"{ceiling.source} is {ceiling.size} bytes, but the least workspace for {limits.max_requests} requests and "
        f"{limits.max_tokens} tokens is {layout.size} bytes. Raise it to that, or lower the limits."
    )


def _unconstrained(spec: AttentionSpec, limits: Limits, gpu: Gpu) -> Layout:
    decode, prefill = choose_tilings(spec, gpu)
    decode_rows = max(decode.rows, spec.group)
    decode_tiles = min(limits.max_requests, limits.max_tokens) * ceil_div(decode_rows, decode.rows)
    # Each prefill request may end in a tile that is not full.
    prefill_requests = min(limits.max_requests, limits.max_tokens // (decode_rows // spec.group + 1))
    prefill_tiles = ceil_div(limits.max_tokens * spec.group, prefill.rows) + prefill_requests

    def lane(tiling: Tiling, max_tiles: int) -> LaneLayout:
        workers = max(1, gpu.sms * tiling.programs // spec.kv_heads)
        return LaneLayout(spec, tiling, limits.max_requests, max_tiles, workers)

    return Layout(lane(decode, decode_tiles), lane(prefill, prefill_tiles), decode_rows)


def _ever_smaller(layout: Layout) -> Iterator[Layout]:
    """Prefill gives up its splits first: its slots are the larger, and it needs them less."""
    for every in range(1, layout.prefill.workers + 1):
        layout = layout._replace(prefill=replace(layout.prefill, split_every=every))
        yield layout
    for every in range(2, layout.decode.workers + 1):
        yield layout._replace(decode=replace(layout.decode, split_every=every))
