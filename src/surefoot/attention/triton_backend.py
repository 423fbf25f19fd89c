"""The portable backend: `plan` once a step, then `attend` for each lane and `finish` once a layer."""

import functools
from typing import NamedTuple

import torch

from surefoot.attention.backend import Call
from surefoot.attention.batch import Batch
from surefoot.attention.kernels import arguments as args
from surefoot.attention.layouts import address_of, lse_of, pool_of, rows_of
from surefoot.attention.spec import AttentionSpec, Limits
from surefoot.attention.tiles import Tilings
from surefoot.attention.variants import attention_variants
from surefoot.attention.workspace import Layout
from surefoot.devices import gpu_of
from surefoot.runtime.loader import load

_FINISH_PROGRAMS_PER_SM = 4
_NO_STRAYS = args.Strays(0, 0, 0)


class _Placed(NamedTuple):
    """The arguments that follow from a workspace's address."""

    decode: args.Lane
    decode_recipe: args.Recipe
    prefill: args.Lane
    prefill_recipe: args.Recipe
    skipped_prefill: args.Lane
    strays: args.Strays


class TritonBackend:
    def __init__(self, spec: AttentionSpec, limits: Limits, layout: Layout, device: torch.device) -> None:
        self._spec, self._limits, self._layout = spec, limits, layout
        gpu = gpu_of(device)
        variants = attention_variants(spec, Tilings(layout.decode.tiling, layout.prefill.tiling), gpu)
        self._plan, self._decode, self._prefill, self._finish, _ = load(variants, device)
        self._finish_grid = (gpu.sms * _FINISH_PROGRAMS_PER_SM, 1)
        self._visibility = args.Visibility(int(spec.causal), min(spec.window or args.LONGEST, args.LONGEST))
        self._longest_decode = layout.decode_rows // spec.group
        self._placed = functools.lru_cache(maxsize=64)(self._place)

    def plan(self, workspace: torch.Tensor, batch: Batch) -> None:
        requests = args.Requests(
            batch.cu_seqlens_q.data_ptr(),
            batch.seq_lens.data_ptr(),
            address_of(batch.kv_starts),
            batch.seq_lens.shape[0],
            self._limits.max_tokens,
            self._spec.group,
            self._layout.decode_rows,
        )
        at = self._placed(workspace.data_ptr())
        self._plan((2, 1), requests, self._visibility, at.decode, at.decode_recipe, at.prefill, at.prefill_recipe)

    def attend(self, workspace: torch.Tensor, batch: Batch, call: Call) -> None:
        spec, at = self._spec, self._placed(workspace.data_ptr())
        tokens, heads = call.q.shape[0], spec.kv_heads
        inputs = (
            rows_of("q", call.q),
            pool_of("cache.k", call.k),
            pool_of("cache.v", call.v),
            _table_of(batch.block_table, call.k.stored),
            args.Scoring(call.scale, spec.softcap or 0.0, address_of(call.sinks), address_of(call.slopes)),
            self._visibility,
        )
        results = (rows_of("out", call.out), lse_of(call.lse), args.Extent(tokens, heads))

        longest = tokens if batch.max_query_len is None else min(tokens, batch.max_query_len)
        if longest <= self._longest_decode:
            prefill, strays = at.skipped_prefill, at.strays
        else:
            prefill, strays = at.prefill, _NO_STRAYS
            self._prefill((heads, prefill.workers), *inputs, *results, prefill, _NO_STRAYS)
        self._decode((heads, at.decode.workers), *inputs, *results, at.decode, strays)
        self._finish(self._finish_grid, *results, at.decode, prefill)

    def describe(self) -> list[str]:
        lanes = {
            f"decode (query length up to {self._longest_decode})": self._layout.decode,
            "prefill": self._layout.prefill,
        }
        return [
            f"{name}: tiles of {lane.tiling.rows} rows by {lane.tiling.keys} keys, {lane.tiling.warps} warps, "
            f"{lane.tiling.stages} stages; {lane.workers} workers per KV head, at most {lane.splitting_cuts} cuts"
            for name, lane in lanes.items()
        ]

    def _place(self, address: int) -> _Placed:
        layout = self._layout
        decode, decode_recipe = layout.decode.place(address)
        prefill, prefill_recipe = layout.prefill.place(address + layout.decode.size)
        strays = args.Strays(prefill.counts, prefill.tiles, prefill_recipe.rows // decode_recipe.rows)
        return _Placed(decode, decode_recipe, prefill, prefill_recipe, prefill._replace(partial_out=0), strays)


def _table_of(block_table: torch.Tensor, keys: torch.Tensor) -> args.Table:
    (requests, width), (pages, page_size, _, _) = block_table.shape, keys.shape
    capacity = min(width * page_size, args.LONGEST) if pages else 0
    return args.Table(block_table.data_ptr(), block_table.stride(0), requests, min(pages, 2**31 - 1), capacity)
