"""Attention for servers: size once, plan once a step, call once a layer."""

from functools import partial

import torch

from surefoot import checks
from surefoot.devices import DeviceLike, resolve
from surefoot.errors import InputError
from surefoot.ops.attention.api import custom_ops
from surefoot.ops.attention.api.cache import KVCache
from surefoot.ops.attention.api.engine import choose_backend, engine_for
from surefoot.ops.attention.backends.base import Call
from surefoot.ops.attention.batch import Batch, require_key_stops_for, tensors_of
from surefoot.ops.attention.spec import AttentionSpec
from surefoot.ops.attention.tuning.subjects import subjects_for
from surefoot.ops.limits import Limits
from surefoot.runtime.finder import check_start_up
from surefoot.runtime.workspace import take_workspace
from surefoot.tuning.search import choose_after_tuning


class PagedAttention:
    """Paged attention for one spec within fixed limits. Its kernels are loaded and its memory is taken here.

    ``workspace`` is a uint8 tensor of at least `workspace_bytes`, which need not be zeroed; without one, the instance
    allocates its own. An instance serves one stream at a time. On the GPU backends, `plan` and the call never wait
    for the GPU and can be captured in a CUDA graph. With ``SUREFOOT_AUTOTUNE=on``, this is also where it is tuned.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        limits: Limits,
        *,
        device: DeviceLike = "cuda",
        workspace: torch.Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        checks.instance("spec", spec, AttentionSpec)
        checks.instance("limits", limits, Limits)
        check_start_up()
        self.spec, self.limits, self.device = spec, limits, resolve(device)
        choose, subjects = partial(choose_backend, backend, spec, self.device), partial(subjects_for, spec)
        self._choice = choose_after_tuning(choose, subjects, self.device)
        self._engine = engine_for(self._choice.name, spec, limits, self.device)
        self.backend, self.workspace_bytes = self._choice.name, self._engine.workspace_bytes
        need = (
            f"this spec and these limits need {self.workspace_bytes}. "
            "Allocate workspace_bytes(spec, limits), or set max_workspace_bytes to split less."
        )
        self._workspace = take_workspace(workspace, self.workspace_bytes, self.device, need)
        self._wanted_q = spec.q_heads, spec.head_dim, spec.dtype, self.device
        self._wanted_out = spec.dtype, self.device
        self._wanted_cache = spec.kv_heads, spec.head_dim, spec.value_dim, spec.cache_dtype, self.device
        self._batch: Batch | None = None

    def plan(self, batch: Batch) -> None:
        """Schedule a step. The batch's int32 tensors are borrowed, and must not change, until the next `plan`."""
        self._batch = None  # after a refused batch, no call may run on the plan before it
        checks.instance("batch", batch, Batch)
        if self.spec.page_size is None and batch.block_table.shape[1] > 1:
            raise InputError(
                f"block_table has {batch.block_table.shape[1]} columns, but with page_size=None a request has one "
                "page. Give the spec the cache's page size."
            )
        if batch.seq_lens.shape[0] > self.limits.max_requests:
            raise InputError(
                f"batch has {batch.seq_lens.shape[0]} requests, and max_requests is {self.limits.max_requests}. "
                "Split the batch or raise the limit."
            )
        for name, tensor in tensors_of(batch).items():
            if tensor.dtype != torch.int32 or tensor.device != self.device or tensor.stride(-1) != 1:
                checks.tensor(name, tensor, tensor.shape, (torch.int32,), self.device)
                checks.unit_stride(name, tensor)
        if torch.compiler.is_compiling():
            tensors = batch.cu_seqlens_q, batch.seq_lens, batch.block_table, batch.kv_starts, batch.key_stops
            custom_ops.plan(self._engine.key, self._workspace, *tensors)
        else:
            self._engine.plan(self._workspace, batch)
        self._batch = batch

    def _use_pages_of(self, batch: Batch) -> None:
        """For a batch with the planned one's lengths and another block table. The plan does not depend on that."""
        self._batch = batch

    def __call__(
        self,
        q: torch.Tensor,
        cache: KVCache,
        *,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        scale: float | None = None,
        sinks: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Attend for one layer of the planned step. With ``out`` given, the GPU backends allocate nothing.

        q, out:              ``[tokens, q_heads, head_dim]``; out has V's head size
        lse:                 float32 ``[tokens, q_heads]``; filled with the natural log of the softmax's denominator
        sinks, alibi_slopes: float32 ``[q_heads]``; required exactly when the spec has them
        """
        spec, batch = self.spec, self._batch
        if batch is None:
            raise InputError("There is no plan yet; call plan(batch) before the attention.")
        shape = self._check_inputs(q, cache)
        if batch.key_stops is not None:
            require_key_stops_for(shape[0], batch.key_stops)
        if out is None:
            out = torch.empty(shape, dtype=spec.dtype, device=self.device)
        elif not isinstance(out, torch.Tensor) or out.shape != shape or (out.dtype, out.device) != self._wanted_out:
            checks.tensor("out", out, shape, (q.dtype,), self.device)
        if lse is not None:
            checks.tensor("lse", lse, q.shape[:2], (torch.float32,), self.device)
            checks.unit_stride("lse", lse)
        if spec.sinks or sinks is not None:
            self._check_per_head("sinks", sinks, "sinks", spec.sinks)
        if spec.alibi or alibi_slopes is not None:
            self._check_per_head("alibi_slopes", alibi_slopes, "alibi", spec.alibi)
        scale = spec.head_dim**-0.5 if scale is None else checks.number("scale", scale)

        if torch.compiler.is_compiling():
            step = batch.cu_seqlens_q, batch.seq_lens, batch.block_table, batch.kv_starts, batch.key_stops
            operands = *step, batch.max_query_len, q, *cache._keys, *cache._values, out, lse, scale, sinks, alibi_slopes
            with torch.no_grad():
                custom_ops.attend(self._engine.key, self._workspace, *operands)
        else:
            call = Call(q, cache._keys, cache._values, out, lse, scale, sinks, alibi_slopes)
            self._engine.attend(self._workspace, batch, call)
        return out

    def explain(self) -> str:
        """The backend and tiles that were chosen, and why the other backends were not."""
        details = [*self._engine.backend.describe(), *self._engine.notes, f"workspace: {self.workspace_bytes:,} bytes"]
        return self._choice.explain(details)

    def _check_inputs(self, q: torch.Tensor, cache: KVCache) -> tuple[int, ...]:
        """Returns out's shape. It runs for every layer, so quick comparisons guard the checks that word the errors."""
        spec, device = self.spec, self.device
        shape = q.shape if isinstance(q, torch.Tensor) else ()
        if len(shape) != 3 or (shape[1], shape[2], q.dtype, q.device) != self._wanted_q:
            checks.tensor("q", q, ("tokens", spec.q_heads, spec.head_dim), (spec.dtype,), device)
        if shape[0] > self.limits.max_tokens:
            raise InputError(
                f"q has {shape[0]} tokens, and max_tokens is {self.limits.max_tokens}. "
                "Split the batch or raise the limit."
            )
        if not isinstance(cache, KVCache):
            checks.instance("cache", cache, KVCache)
        k, v = cache._keys.stored, cache._values.stored
        (_, page_size, heads, k_dim), v_dim = k.shape, v.shape[3]
        if (heads, k_dim, v_dim, k.dtype, k.device) != self._wanted_cache or page_size != (spec.page_size or page_size):
            wanted = "pages", spec.page_size or "page_size", spec.kv_heads
            checks.tensor("cache.k", k, (*wanted, spec.head_dim), (spec.cache_dtype,), device)
            checks.tensor("cache.v", v, (*wanted, spec.value_dim), (spec.cache_dtype,), device)
        return shape[0], shape[1], v_dim

    def _check_per_head(self, name: str, values: torch.Tensor | None, field: str, declared: bool) -> None:
        if values is None or not declared:
            state = "missing" if values is None else "given"
            raise InputError(f"{name} is {state}, but the spec has {field}={declared}; make the two agree.")
        checks.tensor(name, values, (self.spec.q_heads,), (torch.float32,), self.device)
        checks.unit_stride(name, values)
