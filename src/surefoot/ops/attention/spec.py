"""What a model's attention computes."""

from dataclasses import dataclass
from typing import Any

import torch

from surefoot import checks
from surefoot.errors import InputError
from surefoot.ops.attention.kernels.arguments import MAX_SEQ_LEN

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
MAX_HEADS = 4096
MAX_HEAD_DIM = 512
#: Of q and K, if V is narrower: MLA's latent, and its 64 rotated columns.
MAX_QK_DIM = 576


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One kind of attention layer. With the device, it alone decides the kernels.

    ``page_size=None`` is dense or ragged K/V: each request lies in one page, of any size. ``kv_dtype`` defaults to
    ``dtype``, and ``v_head_dim``, the head size of V and of the output, to ``head_dim``. ``window=W`` lets a query see
    W keys, its own included. ``sinks`` and ``alibi`` say whether calls will pass sinks and slopes. With
    ``batch_invariant``, a token's bits depend only on its query and its keys.
    """

    q_heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int | None = None
    page_size: int | None = 16
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        checks.integer_field(self, "q_heads", 1, MAX_HEADS)
        checks.integer_field(self, "kv_heads", 1, MAX_HEADS)
        if self.q_heads % self.kv_heads:
            raise InputError(f"q_heads is {self.q_heads}; it must be a multiple of kv_heads, {self.kv_heads}.")
        if self.v_head_dim is None:
            self._check_head_size("head_dim", MAX_HEAD_DIM)
        else:
            self._check_head_size("v_head_dim", MAX_HEAD_DIM)
            self._check_head_size("head_dim", MAX_QK_DIM)
        if self.page_size is not None:
            checks.integer_field(self, "page_size", 1, MAX_SEQ_LEN)
        checks.dtype("dtype", self.dtype, checks.FLOATS)
        checks.dtype("kv_dtype, the cache's type,", self.cache_dtype, (self.dtype, *FP8))
        for name in ("causal", "sinks", "alibi", "batch_invariant"):
            object.__setattr__(self, name, checks.switch(name, getattr(self, name)))
        if self.window is not None:
            checks.integer_field(self, "window", 1, 2**63 - 1)
            if not self.causal:
                raise InputError(f"window is {self.window} and causal is False; a window needs causal=True.")
        if self.softcap is not None:
            object.__setattr__(self, "softcap", checks.number("softcap", self.softcap, least=0))

    def _check_head_size(self, name: str, most: int) -> None:
        checks.integer_field(self, name, 8, most)
        if (size := getattr(self, name)) % 8:
            raise InputError(f"{name} is {size}; it must be a multiple of 8. Pad the heads with zeros.")

    @property
    def value_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.q_heads // self.kv_heads

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.dtype if self.kv_dtype is None else self.kv_dtype


def are_head_sizes(head_dim: int, v_head_dim: int) -> bool:
    """Whether a spec can have them."""
    return not (head_dim % 8 or v_head_dim % 8) and 0 < head_dim <= MAX_QK_DIM and 0 < v_head_dim <= MAX_HEAD_DIM


def head_sizes(head_dim: int, v_head_dim: int) -> dict[str, Any]:
    """As a spec's arguments. Sizes that are alike give the spec that names only one, and so share its engine."""
    return {"head_dim": head_dim, "v_head_dim": None if v_head_dim == head_dim else v_head_dim}


def describe_heads(spec: AttentionSpec) -> str:
    own_v = f" ({spec.value_dim} in V)" if spec.value_dim != spec.head_dim else ""
    return f"{spec.q_heads}/{spec.kv_heads} heads of {spec.head_dim}{own_v}"
