"""A plan: how a product with some number of tokens is cut up, and on which tile."""

from typing import Any, NamedTuple, Protocol

from surefoot.ops.linear.backends.workspace import MAX_PARTIALS
from surefoot.ops.linear.kernels.arguments import EVICT_FIRST, EVICT_NORMAL, MAX_SPLITS, Schedule
from surefoot.ops.linear.spec import LinearSpec
from surefoot.runtime.variant import ceil_div, round_up

_BAND_TOKENS = 2048


class Tile(Protocol):
    """One variant of a backend's `gemm`."""

    @property
    def block_m(self) -> int: ...

    @property
    def block_n(self) -> int: ...

    @property
    def quantizes(self) -> bool:
        """Whether it rounds x itself."""

    @property
    def cluster(self) -> int:
        """How many programs take an item together. Each has a tile of its own, and they share the tokens."""

    def box_tokens(self, tokens: int) -> int:
        """For `Schedule`."""

    def stage_columns(self, spec: LinearSpec) -> int:
        """A split of k is a multiple of it."""


class Plan(NamedTuple):
    tile: Tile
    rows: int  # of the weight in a tile
    splits: int = 1  # of k, at most
    programs: int | None = None  # if they are persistent

    @property
    def name(self) -> str:
        tile: Any = self.tile  # a named tuple
        return f"tile={'/'.join(str(int(field)) for field in tile)}, rows={self.rows}, splits={self.splits}"

    def schedule(self, spec: LinearSpec, tokens: int) -> Schedule:
        columns = round_up(ceil_div(spec.k, self.splits), self.tile.stage_columns(spec))
        tiles = ceil_div(tokens, self.tile.block_m), ceil_div(spec.n, self.rows * self.tile.cluster)
        # A weight that is read only once would push the activations, the cache and the kernels' code out of the L2.
        band, policy = _BAND_TOKENS // self.tile.block_m, EVICT_FIRST if tiles[0] == 1 else EVICT_NORMAL
        splits = ceil_div(spec.k, columns)
        return Schedule(self.rows, self.tile.box_tokens(tokens), *tiles, splits, columns, band, policy)

    def describe(self) -> str:
        split = f", k split {self.splits} ways" if self.splits > 1 else ""
        return f"tiles of {self.tile.block_m} tokens by {self.rows} rows{split}{', rounding x' * self.tile.quantizes}"


def most_splits(spec: LinearSpec, tokens: int) -> int:
    """Splitting k changes the order of a sum."""
    return 1 if spec.batch_invariant else max(1, min(MAX_SPLITS, MAX_PARTIALS // (tokens * spec.n)))
