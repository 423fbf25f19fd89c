"""What the backends with kernels share: `plan` once a step, then `attend` and `combine` once a layer."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

import torch

from surefoot.devices import Gpu, gpu_of
from surefoot.ops.attention.backends.base import AttentionBackend, Call
from surefoot.ops.attention.backends.tensors import Scaled, block_table_of, head_tensor, lse_of
from surefoot.ops.attention.backends.tiles import Tilings
from surefoot.ops.attention.backends.variants import (
    AttentionVariants,
    append_variants,
    merge_variant,
    projection_variants,
)
from surefoot.ops.attention.backends.workspace import Layout
from surefoot.ops.attention.batch import Batch
from surefoot.ops.attention.kernels import arguments as args
from surefoot.ops.attention.spec import AttentionSpec
from surefoot.runtime.loader import load
from surefoot.runtime.variant import Variant, address_of, fast_divisor

Arguments = tuple[object, ...]
Own = TypeVar("Own")  # the backend's kind of tilings

_REMEMBERED_CACHES = 1024  # a model has one for each layer
_COMBINE_PROGRAMS_PER_SM = 2
_PLAN_GRIDS = ((2, 1),)  # a program for each queue


class WorkListBackend(AttentionBackend, Generic[Own]):
    """A subclass brings an `attend` kernel: its tiles, its view of the cache, and which launches serve a step."""

    @classmethod
    @abstractmethod
    def default_tilings(cls, spec: AttentionSpec, gpu: Gpu) -> Own: ...

    @classmethod
    @abstractmethod
    def declare(cls, spec: AttentionSpec, tilings: Own, gpu: Gpu) -> AttentionVariants: ...

    @classmethod
    def loaded_by_default(cls, spec: AttentionSpec, gpu: Gpu) -> tuple[Variant, ...]:
        return *cls.declare(spec, cls.default_tilings(spec, gpu), gpu), *append_variants(spec, gpu)

    @classmethod
    def variants(cls, spec: AttentionSpec, gpu: Gpu) -> Sequence[Variant]:
        merge = merge_variant(spec.value_dim, spec.dtype, gpu)
        return *cls.loaded_by_default(spec, gpu), merge, *projection_variants(spec, gpu)

    def __init__(self, layout: Layout, device: torch.device, tilings: Own | None = None) -> None:
        super().__init__(layout, device)
        spec, gpu = layout.spec, gpu_of(device)
        self._tilings = tilings or self.default_tilings(spec, gpu)
        plan, decode, prefill, combine = self.declare(spec, self._tilings, gpu)
        appends = ([append] for append in append_variants(spec, gpu))
        self._plan, self._decode_and_combine, self._prefill_and_combine, self._prefill, *_ = load(
            device, [plan], [decode, combine], [prefill, combine], [prefill], *appends
        )
        planned, combining = self._planned_tilings(gpu), (gpu.sms * _COMBINE_PROGRAMS_PER_SM, 1)
        self._decode_grids, self._prefill_grids = (((gpu.sms * tiling.programs, 1), combining) for tiling in planned)
        self._softcap = spec.softcap or 0.0
        self._mask = int(spec.causal), min(spec.window or args.MAX_SEQ_LEN, args.MAX_SEQ_LEN)  # `MaskArgs`' first two
        self._paging_and_mask = fast_divisor(spec.page_size or args.MAX_SEQ_LEN) + self._mask
        self._heads = spec.kv_heads, *fast_divisor(spec.group)
        self._decode_rows = max(layout.decode_rows, planned.decode.block_m)  # so drafts that fit a tile are decodes
        self._longest_decode = self._decode_rows // spec.group
        self._caches: dict[Arguments, Arguments] = {}
        self._placed = functools.lru_cache(maxsize=64)(functools.partial(layout.place, tilings=planned))

    @abstractmethod
    def _planned_tilings(self, gpu: Gpu) -> Tilings:
        """The tiles that the plan cuts the work into."""

    @abstractmethod
    def _cache_arguments(self, k: Scaled, v: Scaled) -> Arguments:
        """The kernel's first. They are remembered for each cache."""

    @abstractmethod
    def _launch(self, arguments: Arguments, decodes_only: bool) -> None:
        """``arguments`` lack only the `QueueChoice`."""

    def plan_and_attend(
        self, workspace: torch.Tensor, batch: Batch, call: Call, key_offsets: torch.Tensor | None
    ) -> None:
        self.plan(workspace, batch, key_offsets, is_pending=True)
        self.attend(workspace, batch, call, is_pending=True)

    def plan(
        self, workspace: torch.Tensor, batch: Batch, key_offsets: torch.Tensor | None = None, is_pending: bool = False
    ) -> None:
        key_stops, max_tokens = batch.key_stops, self._layout.limits.max_tokens
        requests = args.Requests(
            batch.cu_seqlens_q.data_ptr(),
            batch.seq_lens.data_ptr(),
            address_of(batch.kv_starts),
            address_of(key_offsets),
            batch.seq_lens.shape[0],
            max_tokens if key_stops is None else min(max_tokens, key_stops.shape[0]),
            self._spec.kv_heads,
            self._spec.group,
            self._decode_rows,
        )
        work, decode, prefill = self._placed(workspace.data_ptr(), is_pending)
        self._plan(_PLAN_GRIDS, requests + args.MaskArgs(*self._mask, address_of(key_stops)) + work + decode + prefill)

    def attend(self, workspace: torch.Tensor, batch: Batch, call: Call, is_pending: bool = False) -> None:
        q, k, v = call.q, call.k, call.v
        (keys, k_scale, k_tensor), (values, v_scale, v_tensor) = k, v
        tokens, hint, shape = q.shape[0], batch.max_query_len, keys.shape

        scales = k_scale, v_scale, k_tensor is None or k_tensor.data_ptr(), v_tensor is None or v_tensor.data_ptr()
        identity = keys.data_ptr(), values.data_ptr(), keys.stride(), values.stride(), shape, scales
        if (cache := self._caches.get(identity)) is None:
            if len(self._caches) >= _REMEMBERED_CACHES:
                self._caches.clear()
            cache = self._caches[identity] = self._cache_arguments(k, v)

        inputs = head_tensor("q", q) + block_table_of(batch.block_table, shape) + self._paging_and_mask
        outputs = head_tensor("out", call.out) + lse_of(call.lse) + (tokens, *self._heads)
        work = self._placed(workspace.data_ptr(), is_pending).work
        score_args = call.scale, self._softcap, address_of(call.sinks), address_of(call.slopes)
        decodes_only = tokens <= self._longest_decode or (hint is not None and hint <= self._longest_decode)
        key_stops = address_of(batch.key_stops) if tokens else 0  # rows past the end of q read its last row's
        self._launch(cache + inputs + (key_stops,) + outputs + work + score_args, decodes_only)
