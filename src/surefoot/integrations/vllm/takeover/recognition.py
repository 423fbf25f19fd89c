"""Which modules compute what one of `blocks` does. Each formula here is a block's forward pass with nothing fused."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.activations import SiLUActivation
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from surefoot.integrations.vllm.layer import SurefootImpl
from surefoot.integrations.vllm.takeover import blocks, probe, small
from surefoot.integrations.vllm.takeover.blocks import product
from surefoot.integrations.vllm.takeover.probe import TOKENS, noise

_POSITIONS = 5, 70_000, 3_000_000  # some models scale q only far into a context
_SILUS = torch.nn.SiLU, SiLUActivation
_WIDTH = 16  # of the hidden states, which no stand-in minds


def has_attention(module: Any) -> bool:
    """Ours, and with a cache."""
    impl = getattr(getattr(module, "attn", None), "impl", None)
    return isinstance(impl, SurefootImpl) and not impl.is_encoder


def takes_positions(module: Any) -> bool:
    return any(name.startswith("position") for name in _parameters(module.forward))


def attention_block(module: Any) -> blocks.Attention | None:
    attn, norms = module.attn, [getattr(module, name, None) for name in ("q_norm", "k_norm")]
    is_plain = type(attn).forward is Attention.forward and attn.kv_sharing_target_layer_name is None
    has_head_norms = all(each is None or (small.ours(each) and len(each.weight) == attn.head_size) for each in norms)
    if not (is_plain and has_head_norms and _has_linears(module, "qkv_proj", "o_proj")):
        return None
    stand_ins = _linears(module, "qkv_proj", "o_proj") | {attn: probe.mixing("attn", attn.num_heads * attn.head_size)}
    stand_ins |= {each: probe.norm(f"norm {place}", each) for place, each in enumerate(norms) if each is not None}
    names = _parameters(module.forward)
    if sorted(names) == ["hidden_states", "positions"] and _is_native_attention(module, stand_ins):
        return (blocks.NativeAttention if names[0] == "positions" else blocks.StatesFirstAttention)(module)
    if names[:2] == ["hidden_states", "position_embeddings"] and _is_transformers_attention(module, stand_ins):
        return blocks.TransformersAttention(module)
    return None


def _is_native_attention(module: Any, stand_ins: dict[Any, Any]) -> bool:
    rope: Any = getattr(module, "rotary_emb", None)
    is_plain = small.computes_as(rope, RotaryEmbedding) and type(rope).forward is RotaryEmbedding.forward
    types = module.attn.dtype, torch.float32
    if not is_plain or rope.head_size != module.attn.head_size or rope.cos_sin_cache.dtype not in types:
        return False
    x, positions = noise("x", TOKENS, _WIDTH), torch.tensor(_POSITIONS, device="cpu")

    def rotate(positions: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
        rotated = (each.flatten(1) for each in (q, k))
        return tuple(each * noise("rope", each.shape[1]) + positions[:, None].double().sin() for each in rotated)

    def formula() -> Tensor:
        return _attention(module, x, lambda q, k: rotate(positions, q, k))

    arguments = {"positions": positions, "hidden_states": x}
    return probe.agree(module, stand_ins | {rope: rotate}, lambda: module.forward(**arguments), formula)


def _is_transformers_attention(module: Any, stand_ins: dict[Any, Any]) -> bool:
    x, half = noise("x", TOKENS, _WIDTH), module.attn.head_size // 2
    cos, sin = (noise(name, TOKENS, half).repeat(1, 2) for name in ("cos", "sin"))
    options = {"position_embeddings": (cos[None], sin[None]), **_transformers_options()}

    def rotate(*both: Tensor) -> tuple[Tensor, ...]:
        return tuple(x * cos[:, None] + torch.cat((-x[..., half:], x[..., :half]), -1) * sin[:, None] for x in both)

    return probe.agree(
        module, stand_ins, lambda: module.forward(x[None], **options)[0], lambda: _attention(module, x, rotate)[None]
    )


def _attention(module: Any, x: Tensor, rotate: Callable[[Tensor, Tensor], tuple[Tensor, ...]]) -> Tensor:
    attn = module.attn
    heads = product(module.qkv_proj, x).view(TOKENS, -1, attn.head_size)
    q, k, v = heads.split([attn.num_heads, attn.num_kv_heads, attn.num_kv_heads], 1)
    q_norm, k_norm = (getattr(module, name, None) or torch.clone for name in ("q_norm", "k_norm"))
    return product(module.o_proj, attn(*(each.flatten(1) for each in (*rotate(q_norm(q), k_norm(k)), v))))


def activation_of_gated_mlp(module: Any) -> small.Activation | None:
    """It is one of vLLM's gated activations, or as in Phi-3 a plain SiLU that the module itself multiplies."""
    if not _has_linears(module, "gate_up_proj", "down_proj") or len(_parameters(module.forward)) != 1:
        return None
    x, stand_ins = noise("x", TOKENS, _WIDTH), _linears(module, "gate_up_proj", "down_proj")
    if gated := [each for each in module.modules() if isinstance(small.ours(each), small.Activation)]:
        activate, ours = probe.mixing("activation", module.down_proj.input_size_per_partition), small.ours(gated[0])
        stand_ins[gated[0]] = activate
    else:
        activate, ours = _silu_and_mul, small.Activation("silu")
        stand_ins |= {each: torch.sin for each in module.children() if isinstance(each, _SILUS)}

    def formula() -> Tensor:
        return product(module.down_proj, activate(product(module.gate_up_proj, x)))

    return ours if probe.agree(module, stand_ins, lambda: module.forward(x), formula) else None


def _silu_and_mul(x: Tensor) -> Tensor:
    """With a sine standing in for SiLU."""
    gate, up = x.chunk(2, -1)
    return gate.sin() * up


def is_transformers_layer(module: Any) -> bool:
    attention, mlp = getattr(module, "self_attn", None), getattr(module, "mlp", None)
    before, after = (getattr(module, name, None) for name in ("input_layernorm", "post_attention_layernorm"))
    kinds = blocks.TransformersAttention, blocks.GatedMlp
    has_blocks = all(
        isinstance(getattr(each, "forward", None), kind) for each, kind in zip((attention, mlp), kinds, strict=True)
    )
    if not has_blocks or before is None or after is None or not (small.ours(before) and small.ours(after)):
        return False
    width = len(before.weight)
    x, attend, feed = noise("x", 1, TOKENS, width), probe.mixing("attention", width), probe.mixing("mlp", width)
    options = {
        "position_embeddings": (noise("cos", 1, TOKENS, 2), noise("sin", 1, TOKENS, 2)),
        **_transformers_options(),
    }
    stand_ins: dict[Any, Any] = {
        attention: lambda hidden_states, position_embeddings, **_: (attend(hidden_states, *position_embeddings), None),
        mlp: feed,
        before: probe.norm("before", before),
        after: probe.norm("after", after),
    }

    def formula() -> Tensor:
        residual = x + attend(before(x), *options["position_embeddings"])
        return residual + feed(after(residual))

    return probe.agree(module, stand_ins, lambda: module.forward(x, **options), formula)


def norms_that_only_feed_a_block(module: Any) -> list[tuple[Any, blocks.Block]]:
    """Each norm in turn returns something that is no tensor. Only a block can take that without failing."""
    norms = [child for child in module.children() if isinstance(small.ours(child), small.Norm)]
    found = ((norm, _readers_of(norm, module)) for norm in norms)
    return [(norm, readers[0]) for norm, readers in found if len(readers) == 1]


def _readers_of(norm: Any, module: Any) -> list[blocks.Block]:
    """Empty if the layer fails, or lets the result go anywhere else."""
    marker, readers, x = object(), [], noise("x", TOKENS, len(norm.weight))

    def stand_in(child: Any) -> Callable[..., Any]:
        block = child.forward if isinstance(child.forward, blocks.Block) else None

        def forward(*arguments: Any, **options: Any) -> Any:
            if any(each is marker for each in (*arguments, *options.values())):
                readers.append(block)
            result = marker if child is norm else x.clone()
            if isinstance(small.ours(child), small.Norm):
                return (result, x.clone()) if len(arguments) + len(options) > 1 else result
            return (result, None) if isinstance(block, blocks.TransformersAttention) else result

        return forward

    names = _parameters(module.forward)
    if names[:3] == ["positions", "hidden_states", "residual"]:
        calls: list[dict[str, Any]] = [
            {"positions": torch.tensor(_POSITIONS, device="cpu"), "residual": each} for each in (None, x)
        ]
    else:
        calls = [{"position_embeddings": (x, x), **_transformers_options()}]
    try:
        with probe.standing_in(module, {child: stand_in(child) for child in module.children()}):
            results = [module.forward(hidden_states=x.clone(), **options) for options in calls]
    except Exception:  # a model's own code may fail in any way on these
        return []
    escapes = any(each is marker for result in results for each in (result if isinstance(result, tuple) else [result]))
    return [] if escapes or None in readers else list(dict.fromkeys(filter(None, readers)))


def _has_linears(module: Any, *names: str) -> bool:
    layers = (getattr(module, name, None) for name in names)
    return all(isinstance(layer, LinearBase) and not layer.skip_bias_add for layer in layers)


def _linears(module: Any, *names: str) -> dict[Any, Any]:
    return {getattr(module, name): probe.linear(name, getattr(module, name)) for name in names}


def _parameters(forward: Any) -> list[str]:
    """Those that have names."""
    return [name for name, each in inspect.signature(forward).parameters.items() if each.kind != each.VAR_KEYWORD]


def _transformers_options() -> dict[str, Any]:
    return {"attention_mask": None, "position_ids": torch.tensor([_POSITIONS], device="cpu")}
