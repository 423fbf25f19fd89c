"""`plan` and the call as opaque operators on tensors. Only torch.compile goes through them: dispatch takes time."""

import torch
from torch import Tensor

from surefoot.attention.backend import Call
from surefoot.attention.batch import Batch
from surefoot.attention.engine import ENGINES
from surefoot.attention.layouts import Scaled


@torch.library.custom_op("surefoot::plan", mutates_args=("workspace",))
def plan(
    engine: str,
    workspace: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    kv_starts: Tensor | None,
) -> None:
    ENGINES[engine].plan(workspace, Batch(cu_seqlens_q, seq_lens, block_table, kv_starts=kv_starts))


@torch.library.custom_op("surefoot::attend", mutates_args=("workspace", "out", "lse"))
def attend(
    engine: str,
    workspace: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    kv_starts: Tensor | None,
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
    batch = Batch(cu_seqlens_q, seq_lens, block_table, kv_starts=kv_starts, max_query_len=max_query_len)
    keys, values = Scaled(k, k_scale, k_scale_tensor), Scaled(v, v_scale, v_scale_tensor)
    ENGINES[engine].attend(workspace, batch, Call(q, keys, values, out, lse, scale, sinks, slopes))
