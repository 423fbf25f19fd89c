"""The sm90 backend."""

import functools
from collections.abc import Sequence
from typing import cast

from surefoot.devices import Gpu
from surefoot.ops.linear.backends import hopper_backend as linear
from surefoot.ops.linear.backends.base import row_stride
from surefoot.ops.linear.backends.hopper_tiles import step_columns, step_elements
from surefoot.ops.linear.backends.variants import as_tma_reads, decoder_constants, element_of
from surefoot.ops.moe.backends.base import Layer, Mix
from surefoot.ops.moe.backends.hopper_tiles import HopperTile, tiles_for
from surefoot.ops.moe.backends.kernel_backend import KernelBackend
from surefoot.ops.moe.backends.kernel_call import Kernels, Launch
from surefoot.ops.moe.backends.plans import Load, Plan, by_fit
from surefoot.ops.moe.backends.variants import KERNELS, gemm_parameters
from surefoot.ops.moe.kernels.arguments import GROUP_ROWS, HALF_ROWS, Stack
from surefoot.ops.moe.kernels.hopper.arguments import HopperConstants, Maps
from surefoot.ops.moe.spec import ExpertsSpec
from surefoot.runtime.backends import Fit
from surefoot.runtime.tensor_map import encode_tensor_map
from surefoot.runtime.variant import Variant, ceil_div, parameters, tensor_map

_KEPT_MAPS = 4096
_IDLE_ROWS = 40  # a step takes as long as this many more rows would, on an H100


class HopperBackend(KernelBackend):
    name = "hopper"

    @classmethod
    def fit(cls, spec: ExpertsSpec, gpu: Gpu) -> Fit:
        return linear.HopperBackend.fit(spec.projections[0], gpu)

    @classmethod
    def tiles(cls, spec: ExpertsSpec, gpu: Gpu) -> Sequence[HopperTile]:
        return tiles_for(spec.projections[0])

    @classmethod
    def gemm_variant(cls, spec: ExpertsSpec, tile: HopperTile, gpu: Gpu) -> Variant:
        projection = spec.projections[0]
        constants = HopperConstants(
            CHUNKS="+".join(map(str, tile.chunks)),
            BLOCK_N=tile.block_n,
            BLOCK_K=step_columns(projection),
            FP8_WEIGHTS=projection.is_fp8,
            FP8_INPUTS=projection.fp8_inputs,
            CONSUMERS=tile.consumers,
            STEPS=tile.steps,
            STAGES=tile.stages,
            IN_FLIGHT=tile.in_flight,
            RECORDS=tile.records,
            CONSUMER_REGISTERS=tile.registers,
            GATHERER_REGISTERS=tile.gatherer_registers,
            WARP_MMA=tile.warp_mma,
            **decoder_constants(projection),
        )
        element, width = element_of(projection), step_elements(projection)
        maps = Maps(tensor_map(element, _box(tile.block_n, width), width * element.itemsize))
        declared, registers = gemm_parameters(projection, gpu) + parameters(maps=maps), tile.mean_registers
        return Variant(f"{KERNELS}.hopper.gemm", "gemm", declared, constants, registers=registers, strict=True)

    @classmethod
    def plans(cls, spec: ExpertsSpec, gpu: Gpu, load: Load) -> list[Plan]:
        plans = [Plan(tile, gpu.sms) for tile in by_fit(cls.tiles(spec, gpu), load)]
        if spec.packing:
            alike = (plan for plan in plans if plan.tile.capacity == plans[0].tile.capacity)
            return list(dict.fromkeys((min(alike, key=lambda plan: _decoding(plan, spec, gpu, load)), *plans)))
        return plans

    def bind(self, layer: Layer) -> Mix:
        return _HopperKernels(self, layer)


def _decoding(plan: Plan, spec: ExpertsSpec, gpu: Gpu, load: Load) -> int:
    """In proportion to its time, which bounds a 4-bit tile even if it is lowered."""
    tiles, rows = plan.likely_tiles(load), plan.tile.block_n
    columns = sum(ceil_div(tiles * ceil_div(each.n, rows), gpu.sms) * each.k for each in spec.projections)
    return columns * (rows + _IDLE_ROWS)


class _HopperKernels(Kernels):
    def __init__(self, backend: KernelBackend, layer: Layer) -> None:
        super().__init__(backend, layer)
        projection = backend.spec.projections[0]
        self._width = step_elements(projection)
        self._stacks = [as_tma_reads(each.weight.values, projection) for each in (layer.first, layer.second)]

    def _maps(self, index: int, launch: Launch) -> tuple[bytes, ...]:
        values, weight = self._stacks[index], cast(Stack, self._projections[index]["weight"])
        box = _box(launch.schedules[index].rows, self._width)
        return (_map(values.device.index, weight, values.shape, row_stride(values), values.itemsize, box),)


def _box(rows: int, width: int) -> tuple[int, ...]:
    return 1, rows // GROUP_ROWS, 2, HALF_ROWS, width


@functools.lru_cache(_KEPT_MAPS)
def _map(
    device: int, weight: Stack, shape: tuple[int, int, int], stride: int, itemsize: int, box: tuple[int, ...]
) -> bytes:
    """One copy brings a tile's rows in the order that `weight_rows` describes."""
    (matrices, n, k), steps = shape, (weight.group_step, weight.half_step, weight.row_step)
    sizes, strides = (matrices, n // GROUP_ROWS, 2, HALF_ROWS, k), [step * weight.row_stride for step in steps]
    return encode_tensor_map(device, weight.base, itemsize, sizes, [stride, *strides], box)
