"""The portable backend: `plan` once a step, then `attend` for each lane and `finish` once a layer."""

import functools
from typing import Any

import torch

from surefoot.attention.backend import Call
from surefoot.attention.batch import Batch
from surefoot.attention.kernels import arguments as args
from surefoot.attention.layouts import Scaled, address_of, lse_of, pool_of, rows_of, table_of
from surefoot.attention.spec import AttentionSpec, Limits
from surefoot.attention.tiles import Tilings, choose_tilings
from surefoot.attention.variants import AttentionVariants, attention_variants
from surefoot.attention.workspace import Layout
from surefoot.devices import Gpu, gpu_of
from surefoot.runtime.loader import load

Arguments = tuple[object, ...]

_REMEMBERED_CACHES = 1024  # a model has one for each layer
_FINISH_PROGRAMS_PER_SM = 2
_POOL_FIELDS = len(args.Pool._fields)
_DECODE_ONLY, _PREFILL_ONLY, _BOTH_LANES = args.Crew(1, 0, 0), args.Crew(0, 1, 0), args.Crew(1, 1, 0)


class TritonBackend:
    def __init__(
        self, spec: AttentionSpec, limits: Limits, layout: Layout, device: torch.device, tiles: Any = None
    ) -> None:
        """``tiles`` are `Tilings` from tuning, in place of the default ones."""
        self._spec, self._limits, self._layout, self._device = spec, limits, layout, device
        gpu = gpu_of(device)
        self._tilings, variants = self._choose(gpu, tiles)
        self._plan, self._decode, self._prefill, self._finish, _ = load(variants, device)
        self._decode_grid, self._prefill_grid = ((gpu.sms * tiling.programs, 1) for tiling in self._tilings)
        self._finish_grid = (gpu.sms * _FINISH_PROGRAMS_PER_SM, 1)
        self._softcap = spec.softcap or 0.0
        self._visibility = args.Visibility(int(spec.causal), min(spec.window or args.LONGEST, args.LONGEST))
        self._longest_decode = layout.decode_rows // spec.group
        self._caches: dict[Arguments, Arguments] = {}
        self._placed = functools.lru_cache(maxsize=64)(functools.partial(layout.place, tilings=self._tilings))

    def _choose(self, gpu: Gpu, tiles: Any) -> tuple[Tilings, AttentionVariants]:
        tilings = tiles or choose_tilings(self._spec, gpu)
        return tilings, attention_variants(self._spec, tilings, gpu)

    def plan_and_attend(
        self, workspace: torch.Tensor, batch: Batch, call: Call, key_offsets: torch.Tensor | None
    ) -> None:
        self.plan(workspace, batch, key_offsets, is_pending=True)
        self.attend(workspace, batch, call, is_pending=True)

    def plan(
        self, workspace: torch.Tensor, batch: Batch, key_offsets: torch.Tensor | None = None, is_pending: bool = False
    ) -> None:
        requests = args.Requests(
            batch.cu_seqlens_q.data_ptr(),
            batch.seq_lens.data_ptr(),
            address_of(batch.kv_starts),
            address_of(key_offsets),
            batch.seq_lens.shape[0],
            self._limits.max_tokens,
            self._spec.kv_heads,
            self._spec.group,
            self._layout.decode_rows,
        )
        self._plan((2, 1), requests, self._visibility, *self._placed(workspace.data_ptr(), is_pending))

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

        scoring = call.scale, self._softcap, address_of(call.sinks), address_of(call.slopes)
        work = self._placed(workspace.data_ptr(), is_pending).work
        results = rows_of("out", call.out) + lse_of(call.lse) + (tokens, self._spec.kv_heads)
        shared = table_of(batch.block_table, shape) + self._visibility + results + work + scoring
        decodes_only = tokens <= self._longest_decode or (hint is not None and hint <= self._longest_decode)
        self._launch(cache + rows_of("q", q) + shared, decodes_only)
        self._finish(self._finish_grid, cache[-_POOL_FIELDS:], shared)

    def _cache_arguments(self, k: Scaled, v: Scaled) -> Arguments:
        """They end with V's pool."""
        return pool_of("cache.k", k) + pool_of("cache.v", v)

    def _launch(self, arguments: Arguments, decodes_only: bool) -> None:
        if decodes_only:
            self._decode(self._decode_grid, arguments, _BOTH_LANES)
        else:
            self._prefill(self._prefill_grid, arguments, _PREFILL_ONLY)
            self._decode(self._decode_grid, arguments, _DECODE_ONLY)

    def describe(self) -> list[str]:
        names = f"decode (query length up to {self._longest_decode})", "prefill"
        rooms = self._layout.decode, self._layout.prefill
        return [
            f"{name}: tiles of {tiling.rows} rows by {tiling.keys} keys, {tiling.warps} warps, {tiling.stages} stages; "
            f"{self._layout.sms * tiling.programs} workers, room for {room.vectors:,} partial results"
            for name, tiling, room in zip(names, self._tilings, rooms, strict=True)
        ]
