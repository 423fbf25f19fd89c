"""FlashInfer's options, as a spec and a scale."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot import checks
from surefoot.compat.arguments import plain, refuse
from surefoot.errors import InputError
from surefoot.ops.attention.exports import FP8, AttentionSpec, head_sizes

DType = torch.dtype | str | None

#: FlashInfer's LSE is in base 2: ours over this.
LN_2 = math.log(2)

_HINTS = {
    # They choose among its kernels, or allow them less precision.
    *("backend", "enable_pdl", "non_blocking", "use_fp16_softmax", "is_deterministic", "top_k_max"),
    # They repeat what other arguments say.
    *("block_tables", "max_token_per_sequence", "max_sequence_kv", "uniform_q_len", "has_sinks"),
    *("qo_indptr_cpu", "kv_indptr_cpu"),
}
#: They are off at False or 0. Any other keyword is off only at None: a temperature of 0 means something.
_SWITCHES = {
    *("batch_invariant", "return_logprob", "return_kept_logprob", "token_pos_in_items_len"),
    *("use_token_head_sf", "uses_spcompress", "v_sf_swizzled"),
}


def screen(others: Mapping[str, object]) -> None:
    """Of the keywords that a call does not name, accept the hints and refuse the rest."""
    for name, value in others.items():
        if name not in _HINTS:
            refuse(**{name: value if name in _SWITCHES else value is not None})


class Scoring(NamedTuple):
    causal: bool
    pos_encoding_mode: str
    window_left: int
    logits_soft_cap: float | None
    sm_scale: float | None

    def applied_to(self, spec: AttentionSpec, most_keys: Callable[[], float]) -> AttentionSpec:
        """``most_keys`` may wait for the GPU. It is asked only about a window that is not causal."""
        if self.pos_encoding_mode not in ("NONE", "ALIBI"):
            raise InputError(
                f"pos_encoding_mode is {self.pos_encoding_mode!r}; it must be 'NONE' or 'ALIBI'. Surefoot has no fused "
                "RoPE: rotate q and k first."
            )
        left = checks.integer("window_left", plain(self.window_left), -(2**63), 2**62)
        if left >= 0 and not self.causal:
            if left < most_keys() - 1:
                raise InputError(
                    f"window_left is {left} and causal is False; the window must be causal, or reach every key."
                )
            left = -1
        softcap = None if self.logits_soft_cap is None else checks.number("logits_soft_cap", self.logits_soft_cap, 0)
        window, alibi = left + 1 if left >= 0 else None, self.pos_encoding_mode == "ALIBI"
        if alibi and (softcap or not self.causal):
            refuse_alibi()
        return replace(spec, causal=bool(self.causal), window=window, softcap=softcap or None, alibi=alibi)

    def scale(self, head_dim: int, q_scale: float | None) -> float:
        scale = head_dim**-0.5 if self.sm_scale is None else checks.number("sm_scale", self.sm_scale)
        return scale if q_scale is None else scale * checks.number("q_scale", q_scale)


def refuse_alibi() -> None:
    """FlashInfer's bias is signed and counts from another origin. It differs from ours by a constant in each row."""
    raise InputError("pos_encoding_mode is 'ALIBI'; Surefoot supports that only causal, with no softcap, sinks or LSE.")


def alibi_slopes(spec: AttentionSpec, device: torch.device) -> Tensor | None:
    """A geometric series for the largest power of two among the heads, then the terms that lie between."""
    if not spec.alibi:
        return None
    power = 1 << spec.q_heads.bit_length() - 1
    heads = torch.arange(spec.q_heads, dtype=torch.float32, device=device)  # a graph forbids a copy from the host
    steps = torch.where(heads < power, heads + 1, heads - power + 0.5)
    return torch.exp2(steps * (-8 / power))


def spec_of(
    heads: tuple[int, int],
    head_dims: tuple[int, int | None],
    page_size: int | None,
    dtypes: tuple[DType, DType, DType],
    batch_invariant: bool = False,
) -> AttentionSpec:
    """The heads of q and K, the head dims of K and V, and the types of q, the cache and the output."""
    q, kv, out = map(_dtype, dtypes)
    checks.dtype("q_data_type", q, checks.FLOATS)
    checks.dtype("kv_data_type", kv or q, (q, *FP8))
    checks.dtype("o_data_type, the output's type,", out or q, (q,))
    shape: Any = {"q_heads": heads[0], "kv_heads": heads[1], "page_size": page_size}
    shape |= head_sizes(head_dims[0], head_dims[0] if head_dims[1] is None else head_dims[1])
    return AttentionSpec(**shape, dtype=q, kv_dtype=kv or q, batch_invariant=batch_invariant)


def _dtype(kind: DType) -> Any:
    return getattr(torch, kind, kind) if isinstance(kind, str) else kind
