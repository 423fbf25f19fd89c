"""The kernels' parameters, and the numbers that host and kernels agree on. It imports nothing heavy."""

from typing import Any, NamedTuple

MAX_EXPERTS, MAX_TOP_K = 1024, 64
MAX_ROUTER_WIDTH = 8192
#: Of a tile's record, in int32, before its slots.
RECORD_HEADER = 4
#: Slots that a program of `plan` takes at a time, and the most programs that it has.
PLAN_SLOTS, MAX_PLANNERS = 512, 64
#: Columns that a program rounds beside `route` or `plan`, and that one of `combine` adds up.
ROUNDED_COLUMNS, COMBINE_COLUMNS = 2048, 1024
#: A tile's rows of the weight come in groups of two halves: the gate's rows, and the same rows of the up projection.
HALF_ROWS, GROUP_ROWS = 8, 16
FLOAT16, BFLOAT16, FLOAT32 = range(3)
IDENTITY, RELU2, GATED = range(3)


class Floats(NamedTuple):
    """A matrix or a vector, whose type makes no variant. It is optional."""

    base: Any
    kind: Any
    stride: Any  # of a row


class Rule(NamedTuple):
    """How experts are chosen."""

    is_softmax: Any  # else sigmoid
    renormalizes: Any
    group_size: Any
    top_groups: Any
    scale: Any


class Padding(NamedTuple):
    base: Any  # optional: a byte for each token, which is set if it is to have no experts


class Routing(NamedTuple):
    ids: Any  # int32 [tokens, top_k]
    ids_stride: Any
    weights: Any  # float32, likewise
    weights_stride: Any
    tokens: Any
    top_k: Any
    choices: Any  # how many experts the ids range over
    expert_map: Any  # optional: each of those's place among this layer's
    experts: Any  # this layer's


class Tiles(NamedTuple):
    """See `tiles`."""

    records: Any
    capacity: Any  # slots in a tile
    count: Any  # where `plan` writes how many there are. Null if each slot is a tile of its own


class Counters(NamedTuple):
    counts: Any  # [planners, experts]: how many of each program's slots chose each expert
    ranks: Any  # [slots]: each one's place among those
    planners: Any


class Schedule(NamedTuple):
    """How one projection's product is cut into items."""

    rows: Any  # of the weight in a tile, up to BLOCK_N
    row_tiles: Any
    most_tiles: Any  # of slots
    band: Any  # tiles of slots that pass over the weight together
    is_planned: Any  # before the kernel ahead of this one began
    multiplier: Any  # with which `fast_div` turns a slot into its row of x
    shift: Any


class Stack(NamedTuple):
    """All the experts' matrices of one projection. See `epilogue.weight_rows`."""

    base: Any
    expert_stride: Any
    row_stride: Any
    group_step: Any  # in rows, like the next two
    half_step: Any
    row_step: Any


class Scales(NamedTuple):
    base: Any
    expert_stride: Any
    row_stride: Any
    column_stride: Any  # for each 128 columns
    row_shift: Any  # 7 where 128 rows share a scale
    by_row: Any  # optional: float32 [experts, n], which multiply the sums of an fp4 weight


class Activation(NamedTuple):
    """A gated one is ``g * sigmoid(g * (slope + cubic * g^2)) * (u + offset)``, with g and |u| at most ``limit``."""

    kind: Any
    slope: Any
    cubic: Any
    limit: Any
    offset: Any


class RouteConstants(NamedTuple):
    EXPERTS: int
    ROUNDS: bool  # x, in further programs
    PDL: bool


class PlanConstants(NamedTuple):
    EXPERTS: int
    COUNTS: bool
    PLACES: bool
    ROUNDS: bool
    PDL: bool


class PlainConstants(NamedTuple):
    PDL: bool
