"""The workspace's size and layout: the work list, the plan's scratch, and room for partial results."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from surefoot import checks, settings
from surefoot.devices import DeviceLike, Gpu, find_gpu
from surefoot.errors import InputError, WorkspaceError
from surefoot.ops.attention.backends.tiles import Tiling, Tilings, choose_tilings, head_blocks
from surefoot.ops.attention.kernels.arguments import (
    CLASSES,
    COUNTS_FIELDS,
    MAX_SEQ_LEN,
    TILE_FIELDS,
    QueueParams,
    WorkList,
)
from surefoot.ops.attention.spec import AttentionSpec
from surefoot.ops.limits import Limits
from surefoot.runtime.variant import ceil_div, round_up
from surefoot.runtime.workspace import REGION_ALIGNMENT

_MOST_ROWS = MAX_SEQ_LEN // 2  # of q, by token and head: a work id for each fits in 32 bits
# Room for partial results, in portable tiles for each SM. With more items, whole tiles balance well enough.
_DECODE_SPLITS, _PREFILL_SPLITS = 4, 3
# The least for each SM where a backend's tiles for MLA are taller than the portable ones: two of its tiles.
_LATENT_VECTORS = {"sm90": 128}


class Capacity(NamedTuple):
    """What one queue can hold."""

    tiles: int
    vectors: int  # of partial results


class Placed(NamedTuple):
    """The kernels' view of a workspace."""

    work: WorkList
    decode: QueueParams
    prefill: QueueParams


@dataclass(frozen=True)
class Layout:
    """It suits any tilings whose tiles are at least as tall as the portable ones, so every backend has one size."""

    spec: AttentionSpec
    limits: Limits
    sms: int
    decode_rows: int  # a request with at most this many packed rows goes to the decode queue, on every backend
    decode: Capacity
    prefill: Capacity

    def regions(self) -> dict[str, int]:
        """The bytes of each region, in order."""
        capacities = self.decode, self.prefill
        tiles, vectors = (
            max(capacity.tiles for capacity in capacities),
            sum(capacity.vectors for capacity in capacities),
        )
        words = {
            "counts": 2 * COUNTS_FIELDS,
            "claims": 2,
            "tiles": 2 * tiles * TILE_FIELDS,
            "items": 2 * (tiles + vectors // self.spec.kv_heads),  # a split tile has one more entry than splits
            "split_tiles": 2 * tiles,
            "partial_out": vectors * self.spec.value_dim,
            "partial_sums": 2 * vectors,
            "tile_ends": 2 * self.limits.max_requests,
            "tile_blocks": 2 * tiles,
            "tile_rows": 2 * tiles,
            "tile_segments": 2 * tiles,
            "tile_places": 2 * tiles,
            "class_sizes": 2 * CLASSES,
        }
        return {name: round_up(4 * count, REGION_ALIGNMENT) for name, count in words.items()}

    @property
    def size(self) -> int:
        return sum(self.regions().values())

    def place(self, address: int, is_pending: bool, tilings: Tilings) -> Placed:
        regions = self.regions()
        starts = dict(zip(regions, accumulate(regions.values(), initial=address), strict=False))

        def queue_params(queue: int, capacity: Capacity, tiling: Tiling) -> QueueParams:
            scratch = [starts[name] + queue * regions[name] // 2 for name in QueueParams._fields if name in regions]
            shape = tiling.block_m, tiling.block_n, self.sms * tiling.programs
            item, merge, saturation, jitter, vector, stagger = tiling.costs
            costs = *(keys / tiling.block_n for keys in (item, merge, vector)), saturation, jitter, stagger
            return QueueParams._make((*scratch, *capacity, *shape, *costs))

        work = WorkList._make((*(starts[name] for name in WorkList._fields[:-1]), int(is_pending)))
        return Placed(
            work, queue_params(0, self.decode, tilings.decode), queue_params(1, self.prefill, tilings.prefill)
        )


class Ceiling(NamedTuple):
    size: int | None
    source: str  # the argument or setting that it came from


NO_CEILING = Ceiling(None, "")


def workspace_bytes(spec: AttentionSpec, limits: Limits, *, device: DeviceLike = "cuda") -> int:
    """The exact size of the workspace that serves every batch within ``limits``, on any backend.

    ``device`` is a torch device or, on a host without one, a GPU's name such as ``"h100"``.
    """
    checks.instance("spec", spec, AttentionSpec)
    checks.instance("limits", limits, Limits)
    settings.validate()
    return lay_out(spec, limits, find_gpu(device), ceiling_of(limits)).size


def ceiling_of(limits: Limits) -> Ceiling:
    if limits.max_workspace_bytes is not None:
        return Ceiling(limits.max_workspace_bytes, "max_workspace_bytes")
    source = settings.WORKSPACE_BYTES.source()
    return Ceiling(settings.WORKSPACE_BYTES.get(), source) if source else NO_CEILING


def for_short_queries(spec: AttentionSpec, limits: Limits, device: DeviceLike, query_len: int) -> Limits:
    """With a ceiling that leaves out prefill's room, if no request of up to this many queries is a prefill."""
    layout = lay_out(spec, limits, find_gpu(device), ceiling_of(limits))
    if query_len * spec.group > layout.decode_rows or spec.batch_invariant:  # whose decodes borrow that room
        return limits
    return replace(limits, max_workspace_bytes=_with_vectors(layout, layout.decode.vectors).size)


def lay_out(spec: AttentionSpec, limits: Limits, gpu: Gpu, ceiling: Ceiling = NO_CEILING) -> Layout:
    """The layout with the most room for splits that fits under the ceiling."""
    if limits.max_tokens * spec.q_heads > _MOST_ROWS:
        raise InputError(
            f"max_tokens is {limits.max_tokens:,}; with {spec.q_heads} query heads it must be at most "
            f"{_MOST_ROWS // spec.q_heads:,}."
        )
    layout = _unconstrained(spec, limits, gpu)
    if ceiling.size is None:
        return layout
    counts = range(layout.decode.vectors + layout.prefill.vectors + 1)
    fitting = bisect_right(counts, ceiling.size, key=lambda vectors: _with_vectors(layout, vectors).size)
    if not fitting:
        least = _with_vectors(layout, 0).size
        raise WorkspaceError(
            f"{ceiling.source} is {ceiling.size} bytes, but the least workspace for {limits.max_requests} requests and "
            f"{limits.max_tokens} tokens is {least} bytes. Raise it to that, or lower the limits."
        )
    return _with_vectors(layout, fitting - 1)


def _unconstrained(spec: AttentionSpec, limits: Limits, gpu: Gpu) -> Layout:
    decode, prefill = choose_tilings(spec, gpu)
    decode_rows = max(decode.block_m, spec.group)
    decode_tiles = min(limits.max_requests, limits.max_tokens) * ceil_div(decode_rows, decode.block_m)
    # Each prefill request may end in a tile that is not full.
    prefill_requests = min(limits.max_requests, limits.max_tokens // (decode_rows // spec.group + 1))
    prefill_tiles = ceil_div(limits.max_tokens * spec.group, prefill.block_m) + prefill_requests
    shares = gpu.sms * (2 if spec.batch_invariant else 1)  # then a split stores a result for each of its segments
    least = _LATENT_VECTORS.get(gpu.arch, 0) if head_blocks(spec).is_latent and not spec.batch_invariant else 0
    capacities = (
        Capacity(decode_tiles, shares * max(_DECODE_SPLITS * decode.block_m, least)),
        Capacity(prefill_tiles, shares * max(_PREFILL_SPLITS * prefill.block_m, least) if prefill_requests else 0),
    )
    return Layout(spec, limits, gpu.sms, decode_rows, *capacities)


def _with_vectors(layout: Layout, vectors: int) -> Layout:
    """Prefill gives up its room first: its splits are the larger, and it needs them less."""
    decode = layout.decode._replace(vectors=min(vectors, layout.decode.vectors))
    return replace(layout, decode=decode, prefill=layout.prefill._replace(vectors=vectors - decode.vectors))
