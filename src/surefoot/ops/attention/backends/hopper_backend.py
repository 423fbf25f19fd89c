"""The sm90 backend. One launch serves both queues, so that a mixed batch's decodes run beside its prefill."""

import torch

from surefoot.devices import Gpu
from surefoot.ops.attention.backends.hopper_tiles import (
    HopperTilings,
    choose_hopper_tilings,
    plan_tilings,
    why_no_tilings,
)
from surefoot.ops.attention.backends.hopper_variants import box_of, has_tall_boxes, hopper_variants
from surefoot.ops.attention.backends.tensors import Scaled, alignment, cache_tensor
from surefoot.ops.attention.backends.tiles import Tilings
from surefoot.ops.attention.backends.variants import AttentionVariants
from surefoot.ops.attention.backends.worklist_backend import Arguments, WorkListBackend
from surefoot.ops.attention.backends.workspace import Layout
from surefoot.ops.attention.kernels.arguments import CacheTensor, QueueChoice
from surefoot.ops.attention.kernels.hopper.arguments import BOX_SLOTS, TALL_BOX_SLOTS
from surefoot.ops.attention.spec import AttentionSpec
from surefoot.runtime.backends import Fit
from surefoot.runtime.fits import hopper_fit
from surefoot.runtime.tensor_map import encode_tensor_map

_DECODERS = 0.33  # the share of the SMs that begin on a mixed batch's decodes: about what it takes to saturate memory


class HopperBackend(WorkListBackend[HopperTilings]):
    name = "hopper"

    @classmethod
    def fit(cls, spec: AttentionSpec, gpu: Gpu) -> Fit:
        if (fit := hopper_fit(gpu)).unsupported_reason:
            return fit
        if spec.dtype == torch.float32:
            return Fit("the tensor cores have no true float32")
        if reason := why_no_tilings(spec):
            return Fit(reason)
        if min(alignment(dim, spec.cache_dtype) for dim in (spec.head_dim, spec.value_dim)) < 16:
            return Fit("it copies 16 bytes at a time, so in fp8 a head dim must be a multiple of 16")
        return fit

    @classmethod
    def default_tilings(cls, spec: AttentionSpec, gpu: Gpu) -> HopperTilings:
        return choose_hopper_tilings(spec)

    @classmethod
    def declare(cls, spec: AttentionSpec, tilings: HopperTilings, gpu: Gpu) -> AttentionVariants:
        return hopper_variants(spec, tilings, gpu)

    def __init__(self, layout: Layout, device: torch.device, tilings: HopperTilings | None = None) -> None:
        super().__init__(layout, device, tilings)
        # Stands in for an empty cache. No item has keys then, but TMA touches the base even to read zeros outside it.
        self._no_cache = torch.empty(layout.spec.head_dim, dtype=layout.spec.cache_dtype, device=device)
        self._choice = QueueChoice(1, 1, round(_DECODERS * layout.sms))
        fills_a_box = (layout.spec.page_size or 0) % TALL_BOX_SLOTS == 0
        self._takes_tall_boxes = fills_a_box and any(has_tall_boxes(layout.spec, tiling) for tiling in self._tilings)

    def describe(self) -> list[str]:
        steps = f"a step with query lengths up to {self._longest_decode}", "any other step"
        return [
            f"{step}: {tile.block_m} rows by {tile.block_n} keys, {tile.stages} stages, "
            f"{self._layout.sms * tile.programs} workers of {tile.tiling.warps} warps"
            for step, tile in zip(steps, self._tilings, strict=True)
        ]

    def _planned_tilings(self, gpu: Gpu) -> Tilings:
        return plan_tilings(self._spec, self._tilings, gpu)

    def _cache_arguments(self, k: Scaled, v: Scaled) -> Arguments:
        keys, values = cache_tensor("cache.k", k), cache_tensor("cache.v", v)
        both = (CacheTensor(*keys[:4]), k.stored.shape), (CacheTensor(*values[:4]), v.stored.shape)
        maps = tall_maps = [self._tensor_map(*each, BOX_SLOTS) for each in both]
        if self._takes_tall_boxes:
            tall_maps = [self._tensor_map(*each, TALL_BOX_SLOTS) for each in both]
        return *maps, *tall_maps, int(self._spec.cache_dtype == torch.float8_e5m2), *keys, *values

    def _launch(self, arguments: Arguments, decodes_only: bool) -> None:
        if decodes_only:
            self._decode_and_combine(self._decode_grids, arguments + self._choice)
        else:
            self._prefill_and_combine(self._prefill_grids, arguments + self._choice)

    def _tensor_map(self, cache: CacheTensor, shape: torch.Size, slots: int) -> bytes:
        address, (pages, page_size, heads, head_dim) = cache.base, shape
        if not pages or not page_size:
            address, pages, heads, page_size = self._no_cache.data_ptr(), 1, 1, 1
        sizes, strides = (pages, heads, page_size, head_dim), (cache.page_stride, cache.head_stride, cache.slot_stride)
        used = [stride if length > 1 else 0 for length, stride in zip(sizes, strides, strict=False)]
        itemsize = self._spec.cache_dtype.itemsize
        return encode_tensor_map(self._device.index, address, itemsize, sizes, used, box_of(head_dim, itemsize, slots))
