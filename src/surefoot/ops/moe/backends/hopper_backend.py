"""The sm90 backend."""

import functools
from collections.abc import Sequence
from typing import cast

from surefoot.devices import Gpu
from surefoot.ops.linear.backends import hopper_backend as linear
from surefoot.ops.linear.backends.hopper_tiles import step_columns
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
from surefoot.runtime.variant import Variant, parameters, tensor_map

_SWIZZLE = 128  # bytes
_KEPT_MAPS = 4096


class HopperBackend(KernelBackend):
    name = "hopper"

    @classmethod
    def fit(cls, spec: ExpertsSpec, gpu: Gpu) -> Fit:
        return linear.HopperBackend.fit(spec.sides[0], gpu)

    @classmethod
    def tiles(cls, spec: ExpertsSpec, gpu: Gpu) -> Sequence[HopperTile]:
        return tiles_for(spec.sides[0])

    @classmethod
    def gemm_variant(cls, spec: ExpertsSpec, tile: HopperTile, gpu: Gpu) -> Variant:
        side = spec.sides[0]
        constants = HopperConstants(
            CHUNKS="+".join(map(str, tile.chunks)),
            BLOCK_N=tile.block_n,
            BLOCK_K=step_columns(side),
            FP8_WEIGHTS=side.is_fp8,
            FP8_INPUTS=side.fp8_inputs,
            CONSUMERS=tile.consumers,
            STEPS=tile.steps,
            STAGES=tile.stages,
            IN_FLIGHT=tile.in_flight,
            RECORDS=tile.records,
            CONSUMER_REGISTERS=tile.registers,
            GATHERER_REGISTERS=tile.gatherer_registers,
        )
        maps = Maps(tensor_map(spec.weight_dtype, _box(tile.block_n, spec.weight_dtype.itemsize), _SWIZZLE))
        declared, registers = gemm_parameters(side, gpu) + parameters(maps=maps), tile.mean_registers
        return Variant(f"{KERNELS}.hopper.gemm", "gemm", declared, constants, registers=registers, strict=True)

    @classmethod
    def plans(cls, spec: ExpertsSpec, gpu: Gpu, load: Load) -> list[Plan]:
        return [Plan(tile, gpu.sms) for tile in by_fit(cls.tiles(spec, gpu), load)]

    def bind(self, layer: Layer) -> Mix:
        return _HopperKernels(self, layer)


class _HopperKernels(Kernels):
    def _maps(self, side: int, launch: Launch) -> tuple[bytes, ...]:
        values, weight = self._layer[:2][side].weight.values, cast(Stack, self._sides[side]["weight"])
        return (_map(values.device.index, weight, values.shape, values.itemsize, launch.schedules[side].rows),)


def _box(rows: int, itemsize: int) -> tuple[int, ...]:
    return 1, rows // GROUP_ROWS, 2, HALF_ROWS, _SWIZZLE // itemsize


@functools.lru_cache(_KEPT_MAPS)
def _map(device: int, weight: Stack, shape: tuple[int, int, int], itemsize: int, rows: int) -> bytes:
    """One copy brings a tile's rows in the order that `weight_rows` describes."""
    (experts, n, k), steps = shape, (weight.group_step, weight.half_step, weight.row_step)
    sizes, strides = (experts, n // GROUP_ROWS, 2, HALF_ROWS, k), [step * weight.row_stride for step in steps]
    return encode_tensor_map(
        device, weight.base, itemsize, sizes, [weight.expert_stride, *strides], _box(rows, itemsize)
    )
