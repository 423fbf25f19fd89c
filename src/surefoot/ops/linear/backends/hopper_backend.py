"""The sm90 backend."""

import functools
from typing import cast

import torch

from surefoot import checks
from surefoot.devices import Gpu
from surefoot.ops.linear.backends.base import Layer, Multiply, row_stride
from surefoot.ops.linear.backends.hopper_plans import ranked_plans
from surefoot.ops.linear.backends.hopper_tiles import HopperTile, step_columns, step_elements, tiles_for
from surefoot.ops.linear.backends.kernel_backend import KernelBackend
from surefoot.ops.linear.backends.kernel_call import Kernels, Launch, Rows
from surefoot.ops.linear.backends.plans import Plan
from surefoot.ops.linear.backends.variants import KERNELS, as_tma_reads, decoder_constants, element_of, gemm_parameters
from surefoot.ops.linear.kernels.hopper.arguments import MMA_ROWS, STORE_COLUMNS, HopperConstants, Maps
from surefoot.ops.linear.spec import E4M3, LinearSpec
from surefoot.runtime.backends import Fit
from surefoot.runtime.fits import hopper_fit
from surefoot.runtime.tensor_map import encode_tensor_map
from surefoot.runtime.variant import Type, Variant, next_power_of_2, parameters, tensor_map

_WIDEST_SWIZZLE = 128  # bytes
_KEPT_MAPS = 4096


class HopperBackend(KernelBackend):
    name = "hopper"

    @classmethod
    def fit(cls, spec: LinearSpec, gpu: Gpu) -> Fit:
        if (fit := hopper_fit(gpu)).unsupported_reason:
            return fit
        if spec.dtype == torch.float32:
            return Fit("the tensor cores have no true float32")
        if not spec.dtype_holds_weights:
            weights, inputs = spec.packing or checks.dtype_name(spec.weight_dtype), checks.dtype_name(spec.dtype)
            return Fit(f"the weight is {weights} and x is {inputs}, and the tensor cores cannot mix them")
        return fit

    @classmethod
    def tiles(cls, spec: LinearSpec, gpu: Gpu) -> tuple[HopperTile, ...]:
        return tuple(tiles_for(spec))

    @classmethod
    def gemm_variant(cls, spec: LinearSpec, tile: HopperTile, gpu: Gpu) -> Variant:
        block_k = step_columns(spec)
        maps = Maps(
            _map_type(element_of(spec), tile.block_n, step_elements(spec)),
            _map_type(spec.dtype, tile.box_m, block_k // 2)
            if tile.quantizes
            else _map_type(E4M3 if spec.fp8_inputs else spec.dtype, tile.box_m, block_k),
            _map_type(spec.dtype, MMA_ROWS, min(tile.block_n, STORE_COLUMNS)),
        )
        constants = HopperConstants(
            BLOCK_M=tile.block_m,
            BLOCK_N=tile.block_n,
            BOX_M=tile.box_m,
            BOXES=tile.boxes,
            PADDED_M=next_power_of_2(tile.block_m),
            BLOCK_K=block_k,
            FP8_WEIGHTS=spec.is_fp8,
            FP8_INPUTS=spec.fp8_inputs,
            PDL=True,
            SWAP_AB=tile.swap_ab,
            QUANTIZE=tile.quantizes,
            PACED=tile.paced,
            CLUSTERS=tile.cluster > 1,
            CONSUMERS=tile.consumers,
            WAVES=tile.waves,
            MMA_COLUMNS=tile.block_m if tile.swap_ab else tile.block_n,
            STEPS=tile.steps,
            STAGES=tile.stages,
            IN_FLIGHT=tile.in_flight,
            PREFETCHED=tile.prefetched,
            STORE_STAGES=tile.store_stages,
            CONSUMER_REGISTERS=tile.registers,
            PINGPONG=tile.pingpong,
            WARP_MMA=tile.warp_mma,
            **decoder_constants(spec),
        )
        declared = gemm_parameters(spec, gpu) + parameters(maps=maps)
        return Variant(
            f"{KERNELS}.hopper.gemm", "gemm", declared, constants, registers=tile.mean_registers, strict=True
        )

    @classmethod
    def plans(cls, spec: LinearSpec, gpu: Gpu, tokens: int, aligned: bool = True) -> list[Plan]:
        return list(ranked_plans(spec, gpu.sms, tokens, aligned))

    def bind(self, layer: Layer) -> Multiply:
        return _HopperKernels(self, layer)


class _HopperKernels(Kernels):
    def __init__(self, backend: KernelBackend, layer: Layer) -> None:
        super().__init__(backend, layer)
        spec, self._device = backend.spec, backend.device.index
        values = as_tma_reads(layer.weight.values, spec)
        rows, columns = values.shape
        self._matrix = (values.data_ptr(), row_stride(values)), values.itemsize, rows, columns
        self._step = step_elements(spec)

    def _maps(self, launch: Launch, x: Rows, codes: int, out: Rows) -> tuple[bytes, ...]:
        tile, (tokens, n, k), device = cast(HopperTile, launch.plan.tile), launch.sizes, self._device
        weight = results = _map(device, *self._matrix, launch.plan.rows, self._step)
        source, itemsize = ((codes, k), 1) if self._rounds and not tile.quantizes else (x, 2)
        height = min(launch.schedule.box_tokens, tokens)
        inputs = _map(device, source, itemsize, tokens, k, height)
        if not tile.swap_ab:
            results = _map(device, out, 2, tokens, n, height, tile.block_n)
        return weight, inputs, results


def _map_type(dtype: torch.dtype, rows: int, columns: int) -> Type:
    return tensor_map(dtype, (rows, columns), min(columns * dtype.itemsize, _WIDEST_SWIZZLE))


@functools.lru_cache(_KEPT_MAPS)  # PyTorch's allocator brings the same addresses round again
def _map(
    device: int, matrix: tuple[int, int], itemsize: int, rows: int, columns: int, height: int, width: int = 256
) -> bytes:
    """Triton copies a wider tile as several boxes of 128 bytes."""
    box = height, min(width, _WIDEST_SWIZZLE // itemsize)
    return encode_tensor_map(device, matrix[0], itemsize, (rows, columns), matrix[1:], box)
