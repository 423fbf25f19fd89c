"""The portable backend: plain Triton, for every GPU from sm80 on, and for the interpreter."""

from typing import NamedTuple

from surefoot.devices import Gpu
from surefoot.ops.linear.backends import triton_backend as linear
from surefoot.ops.moe.backends.kernel_backend import KernelBackend
from surefoot.ops.moe.backends.plans import Load, Plan, by_fit
from surefoot.ops.moe.backends.variants import KERNELS, gemm_parameters
from surefoot.ops.moe.spec import ExpertsSpec
from surefoot.runtime.backends import Fit
from surefoot.runtime.variant import Variant


class PortableTile(NamedTuple):
    """One of the linear layers'."""

    capacity: int
    block_n: int
    block_k: int
    warps: int


class TritonBackend(KernelBackend):
    name = "triton"

    @classmethod
    def fit(cls, spec: ExpertsSpec, gpu: Gpu) -> Fit:
        return linear.TritonBackend.fit(spec.projections[0], gpu)

    @classmethod
    def tiles(cls, spec: ExpertsSpec, gpu: Gpu) -> list[PortableTile]:
        """With a scale for each row and token, the largest would spill registers."""
        tiles = [PortableTile(*tile[:4]) for tile in linear.TritonBackend.tiles(spec.projections[0], gpu)]
        return tiles[:2] if spec.projections[0].is_fp8 else tiles

    @classmethod
    def gemm_variant(cls, spec: ExpertsSpec, tile: PortableTile, gpu: Gpu) -> Variant:
        theirs = linear.TritonBackend.gemm_variant(spec.projections[0], linear.PortableTile(*tile), gpu)
        declared = gemm_parameters(spec.projections[0], gpu)
        return Variant(f"{KERNELS}.gemm", "gemm", declared, theirs.constants, theirs.warps, theirs.stages, strict=True)

    @classmethod
    def plans(cls, spec: ExpertsSpec, gpu: Gpu, load: Load) -> list[Plan]:
        return [Plan(tile) for tile in by_fit(cls.tiles(spec, gpu), load)]
