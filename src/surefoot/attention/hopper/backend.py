"""One launch serves both lanes, so that a mixed batch's decodes run beside its prefill."""

import torch

from surefoot.attention.hopper.tiles import Shapes, choose_shapes, plan_tilings
from surefoot.attention.hopper.variants import box_of, hopper_variants
from surefoot.attention.kernels.arguments import Crew, Pool
from surefoot.attention.layouts import Scaled, pool_of
from surefoot.attention.spec import AttentionSpec, Limits
from surefoot.attention.tiles import Tilings
from surefoot.attention.triton_backend import Arguments, TritonBackend
from surefoot.attention.variants import AttentionVariants
from surefoot.attention.workspace import Layout
from surefoot.devices import Gpu
from surefoot.runtime.tensor_map import encode_tensor_map

_DECODERS = 0.33  # the share of the SMs that begin on a mixed batch's decodes: about what it takes to saturate memory


class HopperBackend(TritonBackend):
    def __init__(
        self, spec: AttentionSpec, limits: Limits, layout: Layout, device: torch.device, tiles: Shapes | None = None
    ) -> None:
        super().__init__(spec, limits, layout, device, tiles)
        # Stands in for an empty cache. No item has keys then, but TMA touches the base even to read zeros outside it.
        self._no_cache = torch.empty(spec.head_dim, dtype=spec.cache_dtype, device=device)
        self._crew = Crew(1, 1, round(_DECODERS * layout.sms))

    def _choose(self, gpu: Gpu, tiles: Shapes | None) -> tuple[Tilings, AttentionVariants]:
        self._shapes = tiles or choose_shapes(self._spec)
        return plan_tilings(self._spec, self._shapes, gpu), hopper_variants(self._spec, self._shapes, gpu)

    def describe(self) -> list[str]:
        steps = f"a step with query lengths up to {self._longest_decode}", "any other step"
        return [
            f"{step}: {shape.rows} rows by {shape.keys} keys, {shape.stages} stages, "
            f"{self._layout.sms * shape.programs} workers of {shape.tiling.warps} warps"
            for step, shape in zip(steps, self._shapes, strict=True)
        ]

    def _cache_arguments(self, k: Scaled, v: Scaled) -> Arguments:
        pools = Pool(*pool_of("cache.k", k)), Pool(*pool_of("cache.v", v))
        return (*(self._tensor_map(pool, k.stored.shape) for pool in pools), *pools[0], *pools[1])

    def _launch(self, arguments: Arguments, decodes_only: bool) -> None:
        if decodes_only:
            self._decode(self._decode_grid, arguments, self._crew)
        else:
            self._prefill(self._prefill_grid, arguments, self._crew)

    def _tensor_map(self, pool: Pool, shape: torch.Size) -> bytes:
        address, (pages, page_size, heads, head_dim) = pool.base, shape
        if not pages or not page_size:
            address, pages, heads, page_size = self._no_cache.data_ptr(), 1, 1, 1
        extent, strides = (pages, heads, page_size, head_dim), (pool.page_stride, pool.head_stride, pool.slot_stride)
        used = [stride if length > 1 else 0 for length, stride in zip(extent, strides, strict=False)]
        itemsize = self._spec.cache_dtype.itemsize
        return encode_tensor_map(self._device.index, address, itemsize, extent, used, box_of(self._spec))
