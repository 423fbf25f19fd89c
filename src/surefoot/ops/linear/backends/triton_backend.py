"""The portable backend: plain Triton, for every GPU from sm80 on, and for the interpreter."""

from typing import NamedTuple

import torch

from surefoot.devices import Gpu
from surefoot.ops.linear.backends.kernel_backend import KernelBackend
from surefoot.ops.linear.backends.plans import Plan, most_splits
from surefoot.ops.linear.backends.variants import KERNELS, decoder_constants, gemm_parameters, rounds_inputs
from surefoot.ops.linear.kernels.arguments import PACKED_COLUMNS, SCALE_BLOCK, GemmConstants
from surefoot.ops.linear.spec import LinearSpec
from surefoot.runtime.backends import Fit
from surefoot.runtime.fits import triton_fit
from surefoot.runtime.variant import Variant, ceil_div

_MOST_STAGES = 5
_LEAST_SPLIT = 512  # columns


class PortableTile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int = 4
    quantizes: bool = False
    cluster: int = 1

    def box_tokens(self, tokens: int) -> int:
        return self.block_m

    def stage_columns(self, spec: LinearSpec) -> int:
        return self.block_k


class TritonBackend(KernelBackend):
    name = "triton"

    @classmethod
    def fit(cls, spec: LinearSpec, gpu: Gpu) -> Fit:
        return triton_fit(gpu, spec.dtype, spec.weight_dtype)

    @classmethod
    def tiles(cls, spec: LinearSpec, gpu: Gpu) -> list[PortableTile]:
        """By their tokens. All sum in one order on NVIDIA's GPUs; AMD's choose their instruction by the tile."""
        if _in_float32(spec):  # without tensor cores
            return [PortableTile(16, 64, PACKED_COLUMNS if spec.packed else 32)]
        block_k = PACKED_COLUMNS if spec.packed else SCALE_BLOCK if spec.is_fp8 else 64
        tiles = [PortableTile(16, 64, block_k), PortableTile(64, 64, block_k), PortableTile(128, 128, block_k, 8)]
        if gpu.has_tensor_memory and spec.packed:
            return tiles[:2]  # a step is four products, and it cannot hold four of the largest tile's
        return tiles[1:2] if spec.batch_invariant and gpu.is_real and not gpu.capability else tiles

    @classmethod
    def gemm_variant(cls, spec: LinearSpec, tile: PortableTile, gpu: Gpu) -> Variant:
        rounds = rounds_inputs(spec, gpu)
        row_bytes = round(tile.block_n * spec.bytes_per_weight) + tile.block_m * (1 if rounds else spec.dtype.itemsize)
        stages = min(_MOST_STAGES, gpu.shared_bytes * 3 // 4 // (row_bytes * tile.block_k))
        constants = GemmConstants(
            tile.block_m, tile.block_n, tile.block_k, spec.is_fp8, rounds, gpu.has_pdl, **decoder_constants(spec)
        )
        declared = gemm_parameters(spec, gpu)
        return Variant(f"{KERNELS}.gemm", "gemm", declared, constants, tile.warps, max(stages, 1), strict=True)

    @classmethod
    def plans(cls, spec: LinearSpec, gpu: Gpu, tokens: int, aligned: bool = True) -> list[Plan]:
        """The smallest tile that holds the tokens, with k split until every SM has an item.

        Then that tile with more and with fewer splits, and the tiles beside it.
        """
        tiles = cls.tiles(spec, gpu)
        place = next((place for place, each in enumerate(tiles) if tokens <= each.block_m), len(tiles) - 1)

        def filling(tile: PortableTile, waves: float) -> Plan:
            items = ceil_div(tokens, tile.block_m) * ceil_div(spec.n, tile.block_n)
            splits = min(int(waves * gpu.sms) // items, spec.k // _LEAST_SPLIT, most_splits(spec, tokens))
            return Plan(tile, tile.block_n, max(1, splits))

        own = (filling(tiles[place], waves) for waves in (1, 2, 4, 0.5))
        return list(dict.fromkeys((*own, *(filling(tile, 1) for tile in tiles[max(0, place - 1) : place + 2]))))


def _in_float32(spec: LinearSpec) -> bool:
    return spec.dtype == torch.float32 or not spec.dtype_holds_weights
