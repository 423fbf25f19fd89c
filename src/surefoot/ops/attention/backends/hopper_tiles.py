"""The Hopper kernel's tilings."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from surefoot.devices import Gpu
from surefoot.ops.attention.backends.tiles import Costs, Tiling, Tilings, choose_tilings
from surefoot.ops.attention.kernels.hopper.arguments import ACCUMULATORS, BOX_SLOTS, CONSUMER_ROWS, SWAPPED_ROWS
from surefoot.ops.attention.spec import AttentionSpec, describe_heads
from surefoot.runtime.variant import round_up


class Registers(NamedTuple):
    """For each thread of a warpgroup. An SM has 512 to share among the warpgroups of its programs."""

    consumer: int
    producer: int
    upcaster: int = 0
    scorer: int = 0  # only for a wide head, whose accumulators take the consumer's share


@dataclass(frozen=True)
class HopperTiling:
    consumers: int
    block_n: int  # keys in a block
    stages: int
    registers: Registers
    costs: Costs
    fp8_stages: int = 0
    q_stages: int = 1
    q_in_regs: bool = False
    q_first_in_regs: bool = False
    pingpong: bool = False
    intra_wg_overlap: bool = True
    prefetch_n: int = 128
    programs: int = 1  # resident on one SM
    swap_ab: bool = False
    tall_boxes: bool = False  # where the pages allow them. Their code costs the others 2%

    @property
    def block_m(self) -> int:
        return SWAPPED_ROWS if self.swap_ab else self.consumers * CONSUMER_ROWS

    @property
    def is_wide(self) -> bool:
        return self.swap_ab or self.registers.scorer > 0

    @property
    def tiling(self) -> Tiling:
        warps = 4 * len(self._shares)
        return Tiling(self.block_m, self.block_n, warps, self.stages, self.programs, self.costs, self.prefetch_n)

    @property
    def mean_registers(self) -> int:
        """What each thread is launched with, before the warpgroups trade."""
        return sum(self._shares) // len(self._shares)

    @property
    def _shares(self) -> list[int]:
        consumer, *others = self.registers
        return [consumer] * (ACCUMULATORS if self.registers.scorer else self.consumers) + [
            count for count in others if count
        ]


class HopperTilings(NamedTuple):
    decode: HopperTiling  # for a step of decodes
    prefill: HopperTiling  # for any other


_STREAMING = Costs(item=32, merge=48, saturation=0.9, jitter=0.06, vector=1.0, stagger=0.2)
_MULTIPLYING = Costs(item=96, merge=384, saturation=0.92, vector=4.0, stagger=0.2)
_DECODE_FP8, _PREFILL_FP8 = Registers(216, 40, 80), Registers(208, 40, 56)
# ptxas wants the launch to have room for a product's 256 columns, which raises the mean for a head dim of 256.
_D256_FP8 = HopperTiling(1, 64, 2, Registers(256, 96, 128), _STREAMING, fp8_stages=2)

_WIDE_COSTS = _STREAMING._replace(jitter=0.02)
_WIDE = HopperTiling(
    1, 64, 2, Registers(176, 40, scorer=120), _WIDE_COSTS, q_first_in_regs=True, prefetch_n=0, tall_boxes=True
)
_SWAPPED = HopperTiling(1, 64, 2, Registers(200, 56), _WIDE_COSTS, prefetch_n=0, swap_ab=True, tall_boxes=True)
_WIDE_FP8 = HopperTiling(1, 32, 2, Registers(168, 32, 40, 72), _WIDE_COSTS, fp8_stages=3, prefetch_n=64)


def _for_both(tiling: HopperTiling) -> HopperTilings:
    return HopperTilings(tiling, replace(tiling, costs=_MULTIPLYING))


# By the columns that K and V take in shared memory, and the bytes of a cached element. Measured on an H100 80GB HBM3
# with the cases of `surefoot bench`, which leave out decode at 192, and fp8 prefill except at 128. Decode is slower
# with more stages: the SMs then get unequal shares of the memory's bandwidth.
_NARROW = {
    (64, 64, 2): HopperTilings(
        HopperTiling(1, 64, 2, Registers(152, 40), _STREAMING, q_stages=2, q_in_regs=True, programs=2),
        HopperTiling(4, 64, 4, Registers(112, 32), _MULTIPLYING, q_stages=2, pingpong=True, intra_wg_overlap=False),
    ),
    (128, 128, 2): HopperTilings(
        HopperTiling(1, 128, 2, Registers(216, 40), _STREAMING, q_stages=2),
        HopperTiling(2, 128, 3, Registers(232, 40), _MULTIPLYING, q_in_regs=True),
    ),
    (192, 128, 2): HopperTilings(
        HopperTiling(1, 64, 3, Registers(216, 40), _STREAMING, q_stages=2),
        HopperTiling(2, 128, 2, Registers(232, 40), _MULTIPLYING, q_first_in_regs=True, tall_boxes=True),
    ),
    (192, 192, 2): HopperTilings(
        HopperTiling(1, 64, 3, Registers(216, 40), _STREAMING, q_stages=2),
        HopperTiling(2, 64, 3, Registers(232, 40), _MULTIPLYING, q_in_regs=True),
    ),
    (256, 256, 2): HopperTilings(
        HopperTiling(1, 64, 2, Registers(256, 64), _STREAMING),
        HopperTiling(2, 64, 2, Registers(232, 40), _MULTIPLYING),
    ),
    (64, 64, 1): HopperTilings(
        HopperTiling(1, 128, 2, _DECODE_FP8, _STREAMING, fp8_stages=4, q_stages=2, q_in_regs=True),
        HopperTiling(2, 128, 2, _PREFILL_FP8, _MULTIPLYING, fp8_stages=4, q_in_regs=True),
    ),
    (128, 128, 1): HopperTilings(
        HopperTiling(1, 128, 2, _DECODE_FP8, _STREAMING, fp8_stages=2, q_stages=2),
        HopperTiling(2, 128, 2, _PREFILL_FP8, _MULTIPLYING, fp8_stages=2),
    ),
    **dict.fromkeys([(192, 128, 1), (192, 192, 1), (256, 256, 1)], _for_both(_D256_FP8)),
}


def _with_prefill(key: tuple[int, int, int], **changes: Any) -> HopperTilings:
    decode, prefill = _NARROW[key]
    return HopperTilings(decode, replace(prefill, **changes))


_WITH_WIDE = _NARROW | {
    (columns, 512, itemsize): _for_both(tiling)
    for columns in (512, 576)
    for itemsize, tiling in ((2, _WIDE), (1, _WIDE_FP8))
}
# Loaders that copy by TMA can give registers to the queries.
_COPYING = _WITH_WIDE | {(128, 128, 1): _with_prefill((128, 128, 1), registers=Registers(224, 24, 40), q_in_regs=True)}
# With heads as narrow as a vision tower's, the PV product is too short to hide the exponentials.
_TOWER_DIMS, _TOWER = range(72, 81), _with_prefill((128, 128, 2), pingpong=True, intra_wg_overlap=False)
# With batch invariance a consumer's `SharedState` takes shared memory too, and a wide head leaves no room for it. Both
# tilings must have one block_n.
_INVARIANT = _NARROW | {
    (128, 128, 2): HopperTilings(
        HopperTiling(1, 128, 2, Registers(208, 48), _STREAMING, q_stages=2),
        HopperTiling(2, 128, 2, Registers(232, 40), _MULTIPLYING, q_in_regs=True),
    ),
    (192, 128, 2): HopperTilings(
        *(replace(tiling, block_n=64, stages=2, q_first_in_regs=False) for tiling in _NARROW[192, 128, 2])
    ),
    **dict.fromkeys([(192, 192, 2), (256, 256, 2)], _for_both(_NARROW[256, 256, 2].decode)),
    (128, 128, 1): HopperTilings(*(replace(tiling, block_n=64, fp8_stages=4) for tiling in _NARROW[128, 128, 1])),
    **dict.fromkeys(
        [(192, 128, 1), (192, 192, 1), (256, 256, 1)], _for_both(replace(_D256_FP8, block_n=32, fp8_stages=4))
    ),
}


def gathers(spec: AttentionSpec) -> bool:
    return (spec.page_size or 0) % BOX_SLOTS > 0


def why_no_tilings(spec: AttentionSpec) -> str | None:
    key = _key_of(spec)
    if not 64 <= spec.value_dim <= spec.head_dim or key not in _WITH_WIDE:
        return f"it has no tiles for {describe_heads(spec)}"
    if spec.batch_invariant and key not in _INVARIANT:
        return f"with batch invariance, its shared memory has no room for {describe_heads(spec)}"
    return None


def choose_hopper_tilings(spec: AttentionSpec) -> HopperTilings:
    tilings = (_INVARIANT if spec.batch_invariant else _WITH_WIDE if gathers(spec) else _COPYING)[_key_of(spec)]
    if tilings == _NARROW[128, 128, 2] and spec.head_dim in _TOWER_DIMS:
        return _TOWER
    return tilings._replace(decode=_SWAPPED) if tilings.decode == _WIDE and spec.group <= SWAPPED_ROWS else tilings


def _key_of(spec: AttentionSpec) -> tuple[int, int, int]:
    return round_up(spec.head_dim, 64), round_up(spec.value_dim, 64), spec.cache_dtype.itemsize


def plan_tilings(spec: AttentionSpec, tilings: HopperTilings, gpu: Gpu) -> Tilings:
    """What the plan is made for. The workspace is sized for the portable kernels' rows, so no tile may have fewer."""
    decode, prefill = tilings
    prefill_rows = max(prefill.block_m, choose_tilings(spec, gpu).prefill.block_m)
    return Tilings(decode.tiling, replace(prefill.tiling, block_m=prefill_rows))
