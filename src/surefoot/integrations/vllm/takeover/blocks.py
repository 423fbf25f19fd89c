"""Forward passes that span several of vLLM's modules. `recognition` says which modules may have them.

They still call the linear layers as modules, so all-reduces and LoRA work as before.
"""

import functools
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context, unified_attention_with_output

from surefoot.integrations.vllm.takeover import linear, small
from surefoot.ops.elementwise.exports import Add, Rope
from surefoot.ops.linear.exports import Rounded


class Block(ABC):
    """It gives its input to one linear layer and to nothing else, so that input may be `Rounded`."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @property
    @abstractmethod
    def first(self) -> Any:
        """That layer."""


class GatedMlp(Block):
    def __init__(self, module: Any, activation: small.Activation, hands_over: bool) -> None:
        super().__init__(module)
        self._activate = activation
        self.feeds = module.down_proj if hands_over and linear.rounds(module.down_proj) else None

    @property
    def first(self) -> Any:
        return self.module.gate_up_proj

    def __call__(self, x: Tensor | Rounded) -> Tensor:
        return product(self.module.down_proj, self._activate(product(self.first, x), self.feeds))


class Attention(Block):
    """From the QKV product to the output's, with one launch between the first and attention."""

    def __init__(self, module: Any, interleaved: bool = False) -> None:
        super().__init__(module)
        attn = self._attn = module.attn
        self._heads, self._interleaved = [attn.num_heads, attn.num_kv_heads, attn.num_kv_heads], interleaved
        self._norms = [small.ours(getattr(module, name, None)) for name in ("q_norm", "k_norm")]
        self._rope: tuple[list[Any], Rope] | None = None

    @property
    def first(self) -> Any:
        return self.module.qkv_proj

    def _attend(self, x: Tensor | Rounded, cos: Tensor, sin: Tensor, positions: Tensor | None) -> Tensor:
        attn = self._attn
        q, k, v = product(self.first, x).view(-1, sum(self._heads), attn.head_size).split(self._heads, 1)
        _, _, kv_cache, slots = get_attention_context(attn.layer_name)
        if slots is None or not kv_cache.numel():  # vLLM is measuring memory
            self._rope_for(q)(q, k, cos, sin, positions)
        else:
            self._rope_for(q)(q, k, cos, sin, positions, v=v, cache=attn.impl.cache_of(attn, kv_cache), slots=slots)
        out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
        unified_attention_with_output(q, k, v, out, attn.layer_name)
        return product(self.module.o_proj, out.flatten(1))

    def _rope_for(self, q: Tensor) -> Rope:
        """Built at the first call, and again if a norm has been."""
        q_norm, k_norm = norms = [norm and norm.bound(q.dtype) for norm in self._norms]
        if self._rope is None or self._rope[0] != norms:
            spec = self._attn.impl.planner.attention.spec
            types = {"dtype": spec.dtype, "kv_dtype": spec.kv_dtype, "device": q.device}
            self._rope = (
                norms,
                Rope(spec.head_dim, interleaved=self._interleaved, q_norm=q_norm, k_norm=k_norm, **types),
            )
        return self._rope[1]


class NativeAttention(Attention):
    def __init__(self, module: Any) -> None:
        rope = module.rotary_emb
        super().__init__(module, interleaved=not rope.is_neox_style)
        rope.cos_sin_cache = rope.cos_sin_cache.to(module.attn.dtype)  # as Transformers rounds gpt-oss's angles

    def __call__(self, positions: Tensor, hidden_states: Tensor | Rounded, **ignored: Any) -> Tensor:
        cos, sin = self.module.rotary_emb.cos_sin_cache.chunk(2, 1)
        return self._attend(hidden_states, cos, sin, positions)


class StatesFirstAttention(NativeAttention):
    """gpt-oss's arguments come in the other order."""

    def __call__(self, hidden_states: Tensor | Rounded, positions: Tensor) -> Tensor:  # type: ignore[override]
        return super().__call__(positions, hidden_states)


class TransformersAttention(Attention):
    """Its tensors have a batch of one. Each token comes with its angles, and they are written twice."""

    def __call__(
        self, hidden_states: Tensor | Rounded, position_embeddings: Any, **ignored: Any
    ) -> tuple[Tensor, None]:
        dtype, pairs = self._attn.dtype, position_embeddings[0].shape[-1] // 2
        cos, sin = (each[0, :, :pairs].to(dtype) for each in position_embeddings)
        return self._attend(hidden_states, cos, sin, None)[None], None


class TransformersLayer:
    """vLLM's own layers leave each residual add to the next norm. Transformers' do not."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __call__(self, hidden_states: Tensor, *others: Any, **options: Any) -> Tensor:
        layer, x = self._module, hidden_states[0]
        attended, _ = layer.self_attn(hidden_states=layer.input_layernorm(x), **options)
        x, residual = layer.post_attention_layernorm(attended[0], x)
        return _add(residual.dtype, residual.device)(layer.mlp(x), residual)[None]


def product(layer: Any, x: Tensor | Rounded) -> Tensor:
    """A layer may return its bias too."""
    result = layer(x)
    tensor: Tensor = result[0] if isinstance(result, tuple) else result
    return tensor


_add = functools.cache(Add)
