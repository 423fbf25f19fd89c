"""A plan: the tile on which a call with some number of tokens runs, and how its products are cut into items."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from surefoot.ops.moe.backends.workspace import LEAST_CAPACITY, MOST_LONE_SLOTS
from surefoot.ops.moe.kernels.arguments import GROUP_ROWS
from surefoot.runtime.variant import ceil_div, round_up

_BAND_TILES = 8
_FEW_ROUNDS = 6  # of items. With more, an uneven last one matters little


class Load(NamedTuple):
    """All that the host knows of a call's routing."""

    tokens: int
    top_k: int
    experts: int
    choices: int  # the experts that the ids range over, this layer's among them

    @property
    def slots(self) -> int:
        return self.tokens * self.top_k

    @property
    def mean_slots(self) -> float:
        """Of an expert."""
        return self.slots / self.choices

    @property
    def likely_experts(self) -> float:
        """How many have a slot, if tokens choose at random."""
        return self.experts * (1 - (1 - min(1, self.top_k / self.choices)) ** self.tokens)

    @property
    def seldom_shares(self) -> bool:
        """Whether grouping would spare under a twentieth of the reading."""
        return self.slots <= MOST_LONE_SLOTS and self.likely_experts > 0.95 * self.mean_slots * self.experts


class Tile(Protocol):
    """One variant of a backend's `gemm`."""

    @property
    def capacity(self) -> int:
        """In slots."""

    @property
    def block_n(self) -> int: ...


class Plan(NamedTuple):
    tile: Tile
    programs: int | None = None  # if they are persistent

    @property
    def name(self) -> str:
        """As a tuning table stores it, and as `explain` shows it."""
        return f"tiles of {self.tile.capacity} slots by {self.tile.block_n} rows"

    def is_lone(self, load: Load) -> bool:
        return load.seldom_shares and self.tile.capacity == LEAST_CAPACITY

    def most_tiles(self, load: Load) -> int:
        full, last = load.slots // self.tile.capacity, min(load.slots, load.experts)
        return load.slots if self.is_lone(load) else min(load.slots, full + last)

    def likely_tiles(self, load: Load) -> int:
        """If no expert needs several."""
        return load.slots if self.is_lone(load) else round(load.likely_experts + 0.5)

    def rows(self, load: Load, n: int) -> int:
        """Of a weight in a tile. Persistent programs take the lowest that need no more rounds of items."""
        tiles, most = self.likely_tiles(load), self.tile.block_n
        if not self.programs or load.tokens > self.tile.capacity:
            return most
        rounds = ceil_div(tiles * ceil_div(n, most), self.programs)
        return most if rounds > _FEW_ROUNDS else round_up(ceil_div(n, rounds * self.programs // tiles), GROUP_ROWS)

    def band(self, load: Load) -> int:
        return 1 if load.tokens <= self.tile.capacity else _BAND_TILES


def by_fit(tiles: Sequence[Tile], load: Load) -> list[Tile]:
    """First the smallest that holds twice an expert's mean, since routing is never even. Then those nearest to it.

    Of two that hold as many, the narrower suits a single token, whose few items must cover the GPU.
    """
    wanted = min(load.tokens, 2 * load.mean_slots)
    capacity = next((tile.capacity for tile in tiles if wanted <= tile.capacity), tiles[-1].capacity)
    places = [place for place, tile in enumerate(tiles) if tile.capacity == capacity]
    place = places[0 if load.tokens == 1 else -1]
    return [tile for _, tile in sorted(enumerate(tiles), key=lambda each: abs(each[0] - place))]
