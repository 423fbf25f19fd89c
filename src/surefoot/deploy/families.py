"""The model families that are understood, by ``model_type``.

A saved config may leave out any field that equals its family's default, so each row holds Transformers' defaults.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from surefoot.deploy import layouts
from surefoot.deploy.layouts import Layer, Layout, full_every


class Shape(NamedTuple):
    """Named as in a config. None means as many KV heads as query heads, and heads that share out the hidden size."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int | None  # None: the layout alone says
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None


class Mlp(Enum):
    """What follows attention in each layer."""

    GATED = auto()  # a gate, an up and a down projection, of ``intermediate_size``
    PLAIN = auto()  # no gate
    GPT2 = auto()  # no gate, and ``n_inner`` wide, or four times the hidden size
    EXPERTS = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Family:
    """Beyond its shape, a family has a window, a softcap, a latent and so on only if ``options`` has that field."""

    shape: Shape
    layout: Layout = layouts.all_full
    options: Mapping[str, object] = field(default_factory=dict)  # further fields, with their defaults
    aliases: Mapping[str, str] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()  # fields of the shape that this family's code never reads
    other_layers: tuple[str, ...] = ()  # what ``layer_types`` calls the layers that do not attend
    sinks: bool = False
    mlp: Mlp = Mlp.GATED
    gates_attention: bool = False  # the query's projection also gives a gate for each head
    sliding_kv_factor: int = 1  # the layers with a window have so many times the KV heads
    sliding_sinks: bool = False  # only they have sinks

    @property
    def has_latent(self) -> bool:
        return "kv_lora_rank" in self.options


class Multimodal(NamedTuple):
    """A model that wraps a text model."""

    text_type: str
    any_text_type: bool = False  # then ``text_config`` must be there, and ``text_type`` is only its default
    tower_width: str | None = None  # its field, where the tower's ``hidden_size`` is something else


def _window(size: int | None, **options: object) -> dict[str, object]:
    return {"sliding_window": size, **options}


class _MlaMlps(NamedTuple):
    """Named as in a config. The first layers have a dense MLP, and the rest have routed and shared experts."""

    first_k_dense_replace: int
    intermediate_size: int
    moe_intermediate_size: int
    n_routed_experts: int
    n_shared_experts: int
    num_experts_per_tok: int | None


def _mla(shape: Shape, mlps: _MlaMlps, **sizes: int) -> Family:
    """``sizes`` are those that differ from DeepSeek's."""
    ranks = {"kv_lora_rank": 512, "q_lora_rank": 1536}
    heads = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    return Family(shape, options=ranks | heads | sizes | mlps._asdict(), ignored=_PLAIN_HEADS, mlp=Mlp.EXPERTS)


_QWEN = _window(4096, use_sliding_window=False, max_window_layers=28)
_QWEN_VL = Family(
    Shape(152064, 8192, 80, 64, 8), layouts.qwen, _QWEN | {"max_window_layers": 80}, ignored=("head_dim",)
)
_QWEN_HYBRID = full_every(4, Layer.OTHER, "full_attention_interval")
_LINEAR = ("linear_attention",)
_MAMBA = ("mamba", *_LINEAR)
_BLOCK_TYPES = {"layer_types": "layers_block_type"}
_PLAIN_HEADS = ("num_key_value_heads", "head_dim")
_GPT2_NAMES = {"hidden_size": "n_embd", "num_hidden_layers": "n_layer", "num_attention_heads": "n_head"}
_DEEPSEEK_V3 = _mla(Shape(129280, 7168, 61, 128), _MlaMlps(3, 18432, 2048, 256, 1, 8))
_GLM_HEADS = {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}

FAMILIES = {
    "llama": Family(Shape(32000, 4096, 32, 32)),
    # Qwen
    "qwen2": Family(Shape(151936, 4096, 32, 32, 32), layouts.qwen, _QWEN),
    "qwen2_moe": Family(Shape(151936, 2048, 24, 16, 16), layouts.qwen2_moe, _QWEN, mlp=Mlp.EXPERTS),
    "qwen2_vl_text": _QWEN_VL,
    "qwen2_5_vl_text": _QWEN_VL,
    "qwen3": Family(Shape(151936, 4096, 32, 32, 32, 128), layouts.qwen, _QWEN),
    "qwen3_moe": Family(
        Shape(151936, 2048, 24, 32, 4), layouts.all_sliding, _window(4096, use_sliding_window=False), mlp=Mlp.EXPERTS
    ),
    "qwen3_vl_text": Family(Shape(151936, 4096, 32, 32, 32, 128)),
    "qwen3_vl_moe_text": Family(Shape(151936, 2048, 24, 16, 16), mlp=Mlp.EXPERTS),
    # Mistral
    "mistral": Family(Shape(32000, 4096, 32, 32, 8), layouts.all_sliding, _window(4096)),
    "mixtral": Family(Shape(32000, 4096, 32, 32, 8), layouts.all_sliding, _window(None), mlp=Mlp.EXPERTS),
    "ministral": Family(Shape(32000, 4096, 32, 32, 8), layouts.all_sliding, _window(4096)),
    "ministral3": Family(Shape(131072, 4096, 34, 32, 8, 128), layouts.all_sliding, _window(None)),
    # Gemma
    "gemma": Family(Shape(256000, 3072, 28, 16, 16, 256)),
    "gemma2": Family(
        Shape(256000, 2304, 26, 8, 4, 256), full_every(2, Layer.SLIDING), _window(4096, attn_logit_softcapping=50.0)
    ),
    "gemma3_text": Family(
        Shape(262208, 2304, 26, 8, 4, 256),
        full_every(6, Layer.SLIDING, "sliding_window_pattern"),
        _window(4096, attn_logit_softcapping=None),
    ),
    # GPT
    "gpt2": Family(Shape(50257, 768, 12, 12), aliases=_GPT2_NAMES, ignored=_PLAIN_HEADS, mlp=Mlp.GPT2),
    "gpt_neox": Family(Shape(50432, 6144, 44, 64), ignored=_PLAIN_HEADS, mlp=Mlp.PLAIN),
    "gpt_oss": Family(
        Shape(201088, 2880, 36, 64, 8, 64), full_every(2, Layer.SLIDING), _window(128), sinks=True, mlp=Mlp.EXPERTS
    ),
    # GLM
    "glm": Family(Shape(151552, 4096, 40, 32, 2, 128)),
    "glm4": Family(Shape(151552, 4096, 40, 32, 2, 128)),
    "glm4_moe": Family(Shape(151552, 4096, 46, 96, 8), mlp=Mlp.EXPERTS),
    # Phi
    "phi": Family(Shape(51200, 2048, 24, 32), mlp=Mlp.PLAIN),
    "phi3": Family(Shape(32064, 3072, 32, 32), layouts.all_sliding, _window(None)),
    # Others in which every layer attends
    "apertus": Family(Shape(131072, 4096, 32, 32), mlp=Mlp.PLAIN),
    "cohere": Family(Shape(256000, 8192, 40, 64)),
    "cohere2": Family(
        Shape(256000, 8192, 40, 64), full_every(4, Layer.SLIDING, "sliding_window_pattern"), _window(4096)
    ),
    "ernie4_5": Family(Shape(103424, 1024, 18, 16, 2, 128)),
    "ernie4_5_moe": Family(Shape(103424, 2560, 28, 20, 4), mlp=Mlp.EXPERTS),
    "granite": Family(Shape(32000, 4096, 32, 32)),
    "granitemoe": Family(Shape(32000, 4096, 32, 32), mlp=Mlp.EXPERTS),
    "minimax_m2": Family(Shape(200064, 3072, 62, 48, 8, 128), mlp=Mlp.EXPERTS),
    "olmo": Family(Shape(50304, 4096, 32, 32)),
    "olmo2": Family(Shape(50304, 4096, 32, 32)),
    "olmo3": Family(Shape(50304, 4096, 32, 32), full_every(4, Layer.SLIDING), _window(4096)),
    "olmoe": Family(Shape(50304, 2048, 16, 16), mlp=Mlp.EXPERTS),
    "seed_oss": Family(Shape(155136, 4096, 64, 80, 8, 128)),
    "smollm3": Family(Shape(128256, 2048, 36, 16, 4), layouts.smollm3, _window(None, use_sliding_window=False)),
    "starcoder2": Family(Shape(49152, 3072, 30, 24, 2), layouts.all_sliding, _window(None), mlp=Mlp.PLAIN),
    "mimo_v2_flash": Family(
        Shape(152576, 4096, 48, 64, 4, 192),
        layouts.mimo,
        _window(129, v_head_dim=128, sliding_window_size=None),
        mlp=Mlp.EXPERTS,
        sliding_kv_factor=2,
        sliding_sinks=True,
    ),
    # MLA
    "deepseek_v2": _mla(Shape(102400, 4096, 32, 32), _MlaMlps(0, 11008, 1407, 64, 2, None)),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "glm4_moe_lite": replace(
        _mla(Shape(154880, 2048, 47, 20), _MlaMlps(1, 10240, 1536, 64, 1, 4), **_GLM_HEADS),
        aliases={"qk_rope_head_dim": "head_dim"},
        ignored=("num_key_value_heads",),
    ),
    # Hybrids
    "qwen3_next": Family(
        Shape(151936, 2048, 48, 16, 2, 256), _QWEN_HYBRID, other_layers=_LINEAR, mlp=Mlp.EXPERTS, gates_attention=True
    ),
    "qwen3_5_text": Family(
        Shape(248320, 4096, 32, 16, 4, 256), _QWEN_HYBRID, other_layers=_LINEAR, gates_attention=True
    ),
    "qwen3_5_moe_text": Family(
        Shape(248320, 2048, 40, 16, 2, 256), _QWEN_HYBRID, other_layers=_LINEAR, mlp=Mlp.EXPERTS, gates_attention=True
    ),
    "lfm2": Family(Shape(65536, 2560, 32, 32, 8), layouts.lfm2, other_layers=("conv",), mlp=Mlp.UNKNOWN),
    "lfm2_moe": Family(Shape(65536, 2048, 32, 32, 8), layouts.listed_only, other_layers=("conv",), mlp=Mlp.EXPERTS),
    "jamba": Family(
        Shape(65536, 4096, 32, 32, 8),
        layouts.jamba,
        {"attn_layer_period": 8, "attn_layer_offset": 4},
        other_layers=_MAMBA,
        mlp=Mlp.UNKNOWN,
    ),
    "nemotron_h": Family(
        Shape(131072, 4096, None, 32, 8, 128),
        layouts.nemotron_h,
        {"hybrid_override_pattern": "ME*-"},
        aliases=_BLOCK_TYPES,
        other_layers=(*_MAMBA, "moe", "mlp"),
        mlp=Mlp.UNKNOWN,
    ),
    "granitemoehybrid": Family(
        Shape(32000, 4096, 32, 32), layouts.listed_only, aliases=_BLOCK_TYPES, other_layers=_MAMBA, mlp=Mlp.UNKNOWN
    ),
}

MULTIMODAL = {
    "qwen2_vl": Multimodal("qwen2_vl_text", tower_width="embed_dim"),
    "qwen2_5_vl": Multimodal("qwen2_5_vl_text"),
    "qwen3_vl": Multimodal("qwen3_vl_text"),
    "qwen3_vl_moe": Multimodal("qwen3_vl_moe_text"),
    "qwen3_5": Multimodal("qwen3_5_text"),
    "qwen3_5_moe": Multimodal("qwen3_5_moe_text"),
    "gemma3": Multimodal("gemma3_text"),
    "kimi_vl": Multimodal("deepseek_v2"),
    "kimi_k25": Multimodal("deepseek_v3", any_text_type=True),
    "mistral3": Multimodal("mistral", any_text_type=True),
    "llava": Multimodal("llama", any_text_type=True),
}
