"""`PagedAttention`'s two calls as torch.compile sees them: on tensors and numbers alone."""

from torch import Tensor

from surefoot.ops.attention.api.engine import ENGINES
from surefoot.ops.attention.backends.base import Call
from surefoot.ops.attention.backends.tensors import Scaled
from surefoot.ops.attention.batch import Batch
from surefoot.runtime.opaque import opaque


@opaque("plan", mutates=["workspace"])
def plan(
    engine: str,
    workspace: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    kv_starts: Tensor | None,
    key_stops: Tensor | None,
) -> None:
    ENGINES[engine].plan(
        workspace, Batch(cu_seqlens_q, seq_lens, block_table, kv_starts=kv_starts, key_stops=key_stops)
    )


@opaque("attend", mutates=["workspace", "out", "lse"])
def attend(
    engine: str,
    workspace: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    kv_starts: Tensor | None,
    key_stops: Tensor | None,
    max_query_len: int | None,
    q: Tensor,
    k: Tensor,
    k_scale: float,
    k_scale_tensor: Tensor | None,
    v: Tensor,
    v_scale: float,
    v_scale_tensor: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    scale: float,
    sinks: Tensor | None,
    slopes: Tensor | None,
) -> None:
    batch = Batch(
        cu_seqlens_q, seq_lens, block_table, kv_starts=kv_starts, key_stops=key_stops, max_query_len=max_query_len
    )
    keys, values = Scaled(k, k_scale, k_scale_tensor), Scaled(v, v_scale, v_scale_tensor)
    ENGINES[engine].attend(workspace, batch, Call(q, keys, values, out, lse, scale, sinks, slopes))
