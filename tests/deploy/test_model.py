"""From a config to its specs. Transformers is the oracle for every family."""

import re
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import surefoot as sf
from surefoot.deploy.errors import CannotTellError, NotServedError
from surefoot.deploy.families import FAMILIES, MULTIMODAL
from surefoot.deploy.model import read_model
from surefoot.deploy.servers import Server
from surefoot.ops.attention.spec import head_sizes
from tests.deploy.configs import GEMMA3_4B, GPT2, GPT_OSS_20B, PLAIN, QWEN3_32B, attention_of, save

SPY = "records_its_arguments"
FULL, SLIDING = "full_attention", "sliding_attention"

# Transformers lacks these two. test_latent.py holds them to the families that vLLM reads them as.
BUILT = [name for name in FAMILIES if name != "kimi_k2"]
BUILT_WRAPPERS = [name for name in MULTIMODAL if name != "kimi_vl"]

# With their defaults alone, these describe no model that can be served.
NEEDED = {
    "glm4_moe": {"head_dim": 128},
    "granitemoehybrid": {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"]},
    "mistral3": {"text_config": {}},
    "llava": {"text_config": {}},
    "kimi_k25": {"text_config": {}},
}
# Enough layers for one of each kind.
LAYERS = {"gemma3_text": 6, "jamba": 5} | dict.fromkeys(
    ["cohere2", "olmo3", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "nemotron_h"], 4
)
HEADS = {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 77, "max_window_layers": 3}


def built_layers(folder):
    """Transformers builds the model without weights, and each attention layer is called once."""
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    specs = []

    def record(module, q, k, v, mask, sliding_window=None, softcap=None, s_aux=None, **_):
        shape = {"q_heads": q.shape[1], "kv_heads": k.shape[1], **head_sizes(q.shape[3], v.shape[3])}
        specs.append(sf.AttentionSpec(**shape, window=sliding_window, softcap=softcap, sinks=s_aux is not None))
        return q.new_empty(*q.shape[:3], v.shape[3]).transpose(1, 2), None

    transformers.AttentionInterface.register(SPY, record)
    with torch.device("meta"), torch.no_grad():
        model = transformers.AutoModel.from_config(config, attn_implementation="eager", dtype=torch.float32)
        model.config._attn_implementation = SPY
        for module in model.modules():
            if type(module).__name__.endswith("Attention"):
                call_attention(module, config.hidden_size)
    return list(Counter(specs).items())


def call_attention(module, hidden_size):
    """Rotary positions change no shape, and each family passes them differently, so they are left out."""
    source = vars(sys.modules[type(module).__module__])
    rotations = {name: lambda q, k, *_, **__: (q, k) for name in source if name.startswith("apply_") and "rot" in name}
    with mock.patch.dict(source, rotations):
        positions = torch.zeros(1, 1, dtype=torch.int64)
        module(
            torch.empty(1, 1, hidden_size),
            attention_mask=None,
            position_embeddings=torch.empty(2),  # a cosine and a sine, or one complex tensor
            position_ids=positions,
        )


@pytest.fixture(autouse=True)
def _skip_mimo_s_old_window(request):
    """Transformers 5.17 leaves the query out of that window. Later ones count it, as we do."""
    family = "mimo_v2_flash"
    if family in request.node.name and transformers.AutoConfig.for_model(family).sliding_window == 128:
        pytest.skip("this Transformers' window is one short")


def layers(folder):
    return list(attention_of(read_model(folder, dtype=torch.bfloat16).without_tower()).items())


@pytest.mark.parametrize("family", [*BUILT, *BUILT_WRAPPERS])
def test_an_absent_field_has_the_default_that_transformers_writes_out(tmp_path, family):
    folder = save(tmp_path, {"model_type": family, **NEEDED.get(family, {})})
    bare = read_model(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.to_json_file(tmp_path / "config.json", use_diff=False)
    written = read_model(folder)

    text = config.get_text_config()
    assert list(attention_of(bare).items()) == list(attention_of(written.without_tower()).items())
    if bare.latent:
        assert (bare.linear, bare.experts) == (written.linear, written.experts)
    assert (bare.family, bare.vocab) == (text.model_type, text.vocab_size)


@pytest.mark.parametrize("family", BUILT)
@pytest.mark.parametrize("fields", [{}, HEADS], ids=["defaults", "stated heads"])
def test_each_layer_is_the_one_that_transformers_builds(tmp_path, family, fields):
    config = {"model_type": family, "num_hidden_layers": LAYERS.get(family, 2), **NEEDED.get(family, {}), **fields}
    if family == "ministral" or (family == "olmoe" and fields):
        config["head_dim"] = 64  # Transformers needs one for Ministral, and OLMoE's heads must fill its hidden size
    folder = save(tmp_path, config)
    assert layers(folder) == built_layers(folder)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"sliding_window": 77, "attn_logit_softcapping": 9.0, "num_key_value_heads": None, "head_dim": None}),
        ("qwen2", WINDOW),
        ("qwen2", WINDOW | {"use_sliding_window": False}),
        ("qwen2", WINDOW | {"sliding_window": None}),
        ("qwen2", {"num_attention_heads": 16, "num_key_value_heads": None}),
        ("qwen3", WINDOW | {"max_window_layers": 0}),
        ("qwen3", WINDOW | {"layer_types": [SLIDING, FULL, SLIDING, SLIDING, SLIDING]}),
        ("qwen3_moe", WINDOW),
        ("qwen2_vl", WINDOW | {"hidden_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 2}),
        ("qwen2_5_vl", WINDOW | {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2}),
        ("qwen2_5_vl", {"text_config": {"num_hidden_layers": 1, "hidden_size": 4096}, "hidden_size": 2048}),
        ("qwen3_vl", {"text_config": {"num_hidden_layers": 1, **HEADS}}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"head_dim": 128, "layer_types": [FULL, SLIDING, SLIDING, SLIDING, FULL]}),
        ("mixtral", {"sliding_window": 77}),
        ("mistral3", {"text_config": {"model_type": "ministral3", "num_hidden_layers": 1}}),
        ("llava", {"text_config": {"model_type": "qwen2", "num_hidden_layers": 1, **HEADS}}),
        ("gemma2", {"attn_logit_softcapping": None, "sliding_window_pattern": 3}),
        ("gemma2", {"attn_logit_softcapping": 20.0}),
        ("gemma3_text", {"sliding_window_pattern": 2, "sliding_window": 512}),
        ("gemma3", GEMMA3_4B),
        ("gpt_oss", {"layer_types": [FULL, FULL, SLIDING, FULL, FULL]}),
        ("mimo_v2_flash", {"num_hidden_layers": 7, "sliding_window_size": 64, "v_head_dim": 96}),
        ("deepseek_v2", {"q_lora_rank": None, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 48}),
        ("kimi_k25", {"text_config": {"model_type": "kimi_k2", "num_hidden_layers": 1, "num_attention_heads": 64}}),
        ("gpt2", {"n_embd": 1600, "n_head": 25, "n_layer": 5}),
        ("phi3", {"sliding_window": 2047}),
        ("starcoder2", {"sliding_window": 4096}),
        ("cohere2", {"sliding_window_pattern": 2}),
        ("smollm3", WINDOW | {"layer_types": [FULL, FULL, FULL, SLIDING, FULL]}),
        ("qwen3_next", {"full_attention_interval": 2}),
        ("lfm2", {"full_attn_idxs": [1, 4]}),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 0}),
        ("nemotron_h", {"hybrid_override_pattern": "M*-E*"}),
        ("nemotron_h", {"layers_block_type": ["mamba", "attention", "moe"]}),
    ],
)
def test_windows_and_patterns_fall_on_the_same_layers(tmp_path, family, fields):
    folder = save(tmp_path, {"model_type": family, "num_hidden_layers": 5, **fields})
    assert layers(folder) == built_layers(folder)


@pytest.mark.parametrize("family", ["gemma3_text", "cohere2"])
@pytest.mark.parametrize("fields", [{}, {"sliding_window_pattern": 3}])
def test_a_private_sliding_window_pattern_is_read_as_transformers_reads_it(tmp_path, family, fields):
    folder = save(tmp_path, {"model_type": family, "num_hidden_layers": 6, "_sliding_window_pattern": 2, **fields})
    assert layers(folder) == built_layers(folder)


def test_qwen2_moe_has_a_window_rule_of_its_own(tmp_path):
    """Its layers get the window through their mask alone, so the config's list is the oracle."""
    folder = save(tmp_path, {"model_type": "qwen2_moe", "num_hidden_layers": 7, **WINDOW})
    kinds = transformers.AutoConfig.from_pretrained(folder).layer_types
    windows = [(spec.window, count) for spec, count in layers(folder)]
    assert windows == [(77, kinds.count(SLIDING)), (None, kinds.count(FULL))]


@pytest.mark.parametrize("family", NEEDED)
def test_defaults_that_describe_no_servable_model_are_refused(tmp_path, family):
    with pytest.raises(sf.InputError, match=r"(head_dim|layer_types is missing|text_config is missing)"):
        read_model(save(tmp_path, {"model_type": family}))


def test_qwen3_32b(tmp_path):
    name = save(tmp_path, QWEN3_32B)
    spec = sf.AttentionSpec(q_heads=64, kv_heads=8, head_dim=128)
    model = read_model(name)
    assert (model.family, attention_of(model), model.vocab, model.notes) == ("qwen3", {spec: 64}, 151936, ())


def test_the_servers_choices_reach_every_spec(tmp_path):
    choices = {"dtype": torch.float16, "kv_dtype": torch.float8_e4m3fn, "page_size": 64}
    model = read_model(save(tmp_path, GPT_OSS_20B), tp=2, **choices)
    shape = {"q_heads": 32, "kv_heads": 4, "head_dim": 64, "sinks": True, **choices}
    assert list(attention_of(model).items()) == [
        (sf.AttentionSpec(**shape, window=128), 12),
        (sf.AttentionSpec(**shape), 12),
    ]
    assert model.notes == ()


@pytest.mark.parametrize(("tp", "heads"), [(1, (64, 8)), (4, (16, 2)), (8, (8, 1)), (16, (4, 1)), (64, (1, 1))])
def test_kv_heads_are_shared_out_and_then_copied(tmp_path, tp, heads):
    config = {"model_type": "llama", "hidden_size": 5120, "num_attention_heads": 64, "num_key_value_heads": 8}
    (spec,) = attention_of(read_model(save(tmp_path, config), tp=tp))
    assert (spec.q_heads, spec.kv_heads, spec.head_dim) == (*heads, 80)


# 5 and 48 do not divide the query heads. 3 and 12 do, and fit the KV heads neither way.
@pytest.mark.parametrize("tp", [5, 48, 3, 12])
def test_a_tp_that_does_not_fit_is_told_those_that_do(tmp_path, tp):
    with pytest.raises(sf.InputError, match=rf"tp is {tp};.* one of 1, 2, 4, 8, 24\.$"):
        read_model(save(tmp_path, QWEN3_32B | {"num_attention_heads": 24}), tp=tp)


@pytest.mark.parametrize("option", [{"tp": 0}, {"tp": True}, {"page_size": 0}, {"dtype": "fp16"}, {"kv_dtype": "fp8"}])
def test_a_bad_option_is_named(tmp_path, option):
    with pytest.raises(sf.InputError, match=rf"\b{next(iter(option))}\b"):
        read_model(save(tmp_path, QWEN3_32B), **option)


@pytest.mark.parametrize(
    ("outer", "inner", "dtype", "note"),
    [
        ({"torch_dtype": "float16"}, {}, torch.float16, None),
        ({"dtype": "float16", "torch_dtype": "float32"}, {}, torch.float16, None),
        ({"dtype": None}, {"dtype": "float16"}, torch.float16, None),
        ({"torch_dtype": "bfloat16"}, {"dtype": "float32"}, torch.bfloat16, None),
        ({"dtype": "float32"}, {}, torch.float32, "16 bits"),
        ({}, {}, torch.bfloat16, "no dtype"),
    ],
)
def test_the_dtype_and_its_note(tmp_path, outer, inner, dtype, note):
    model = read_model(save(tmp_path, {"model_type": "qwen3_vl", "text_config": inner, **outer}))
    assert {spec.dtype for spec in attention_of(model)} == {dtype}
    assert [note in text for text in model.notes if "--dtype" in text] == ([True] if note else [])


def test_a_given_dtype_replaces_one_that_is_not_served(tmp_path):
    name = save(tmp_path, QWEN3_32B | {"torch_dtype": "float64"})
    with pytest.raises(sf.InputError, match=r"torch_dtype is 'float64'.*--dtype"):
        read_model(name)
    assert [spec.dtype for spec in attention_of(read_model(name, dtype=torch.float16))] == [torch.float16]


def test_whole_numbers_may_be_saved_as_floats(tmp_path):
    clean = read_model(save(tmp_path, GPT_OSS_20B))
    floats = {name: float(value) if isinstance(value, int) else value for name, value in GPT_OSS_20B.items()}
    assert repr(read_model(save(tmp_path, floats))) == repr(clean)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "no model_type"),
        ({"model_type": "deepseek_v32"}, "model_type is 'deepseek_v32'.*sparse.*MLA"),
        ({"model_type": "kimi_vl", "text_config": {"index_topk": 2048}}, "text_config.index_topk is 2048.*sparse.*MLA"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        (GPT2 | {"add_cross_attention": True}, "cross-attention"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        (QWEN3_32B | {"is_causal": False}, "bidirectional"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba"] * 32}, "none of its layers"),
        (QWEN3_32B | {"head_dim": 100}, "head_dim is 100"),
        (QWEN3_32B | {"head_dim": 1024}, "head_dim is 1024"),
        (QWEN3_32B | {"head_dim": None}, "head_dim is null"),
        ({"model_type": "llama", "hidden_size": 4097}, "hidden_size is 4097"),
        (QWEN3_32B | {"num_key_value_heads": 7}, "num_key_value_heads is 7"),
        ({"model_type": "qwen3", "num_attention_heads": 16}, "num_key_value_heads is 32 by default"),
        (QWEN3_32B | {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        (QWEN3_32B | {"num_hidden_layers": True}, "num_hidden_layers is True"),
        (QWEN3_32B | {"num_attention_heads": -64}, "num_attention_heads is -64"),
        (QWEN3_32B | {"vocab_size": None}, "vocab_size is null"),
        (QWEN3_32B | {"vocab_size": "151936"}, "vocab_size is '151936'"),
        (QWEN3_32B | {"head_dim": 128.5}, "head_dim is 128.5"),
        (QWEN3_32B | {"use_sliding_window": "false"}, "use_sliding_window is 'false'"),
        (GPT_OSS_20B | {"sliding_window": -1}, "sliding_window is -1"),
        (GPT_OSS_20B | {"num_hidden_layers": 2}, "layer_types has 24 entries and num_hidden_layers is 2"),
        ({"model_type": "gemma2", "attn_logit_softcapping": float("nan")}, "attn_logit_softcapping is nan"),
        ({"model_type": "gemma3", "text_config": []}, "text_config is .*JSON object"),
        ({"model_type": "lfm2", "full_attn_idxs": [2, 32]}, "full_attn_idxs .* from 0 to 31"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M*X"}, "hybrid_override_pattern"),
        (GPT2 | {"n_head": 0}, "n_head is 0"),
        (GPT2 | {"num_attention_heads": 6}, "num_attention_heads and n_head"),
        ({"model_type": "llama", "numHiddenLayers": 2}, "'numHiddenLayers' must be spelt 'num_hidden_layers'"),
    ],
)
def test_what_cannot_be_served_or_understood_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(sf.InputError, match=f"^The model .* cannot be served: .*{message}"):
        read_model(save(tmp_path, config))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "Qwen3"}, "model_type is 'Qwen3', which is not a family .*nearest.*'qwen3'"),
        ({"model_type": "paligemma", "text_config": {"model_type": "gemma"}}, "model_type is 'paligemma'"),
        ({"model_type": "llava", "text_config": {"model_type": "mpt"}}, "text_config.model_type is 'mpt'"),
        ({"model_type": "llama4"}, "model_type is 'llama4'"),
        (QWEN3_32B | {"dual_chunk_attention_config": {"chunk_size": 262144}}, "dual chunked attention"),
        (QWEN3_32B | {"layer_types": ["chunked_attention"] * 64}, r"layer_types\[0\] is 'chunked_attention'"),
        ({"model_type": "llama", "layer_types": [FULL, SLIDING] * 16}, r"layer_types\[1\] is 'sliding_attention'"),
        (QWEN3_32B | {"per_layer_config": {"0": {"head_dim": 64}}}, "from layer to layer"),
        ({"model_type": "smollm3", "use_sliding_window": True}, "layer_types is missing"),
        (PLAIN | {"kv_lora_rank": 256}, "as MLA or as ordinary attention"),
        (PLAIN | {"auto_map": {"AutoConfig": "novel.Config"}}, "code of its own"),
        (PLAIN | {"transformers_version": None}, "no transformers_version"),
        (PLAIN | {"architectures": ["NovelModel"]}, "may not generate text"),
        (PLAIN | {"head_dim": None}, "head_dim is null"),
        (PLAIN | {"sliding_window": 64}, "no layer_types"),
        (PLAIN | {"alibi": True}, "the field 'alibi'"),
        (PLAIN | {"mamba_d_state": 16}, "the field 'mamba_d_state'"),
        (PLAIN | {"text_config": PLAIN | {"cross_attention_layers": [1]}}, "'text_config.cross_attention_layers'"),
    ],
)
def test_what_a_config_does_not_settle_is_not_called_unservable(tmp_path, config, message):
    with pytest.raises(CannotTellError, match=f"^Surefoot cannot tell .*{message}.*--all .*--record") as refusal:
        read_model(save(tmp_path, config))
    assert "cannot be served" not in str(refusal.value)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_lora_rank": 512, "index_topk": 2048}, "index_topk is 2048.*sparse"),
        ({"compress_ratios": [0, 4, 128, 4]}, "compressed multi-head latent attention"),
        ({"v_head_dim": 36}, "64 columns in K and 36 in V"),
        ({"use_bidirectional_attention": "all"}, "bidirectional"),
        ({"head_dim": 100}, "head_dim is 100"),
    ],
)
def test_what_the_plugin_does_not_serve_is_known_in_any_family(tmp_path, fields, message):
    with pytest.raises(NotServedError, match=message):
        read_model(save(tmp_path, PLAIN | fields))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("arcee", {}),
        ("llama4_text", {"num_local_experts": 2, "no_rope_layers": [0] * 4, "attn_temperature_tuning": False}),
        ("cwm", {"layer_types": [FULL, SLIDING, SLIDING, SLIDING], "sliding_window": 77}),
    ],
)
def test_plain_fields_are_enough_without_a_family(tmp_path, family, fields):
    assert family not in FAMILIES
    stated = {name: value for name, value in PLAIN.items() if name != "model_type"}
    transformers.AutoConfig.for_model(family, **stated, **fields).save_pretrained(tmp_path)
    assert layers(str(tmp_path)) == built_layers(str(tmp_path))


@pytest.mark.parametrize(("keys_are_values", "kv_heads"), [(True, 1), (False, 2)])
def test_layers_without_a_window_may_have_heads_of_their_own(tmp_path, keys_are_values, kv_heads):
    windows = {"layer_types": [SLIDING] * 3 + [FULL], "sliding_window": 77}
    heads = {"global_head_dim": 128, "num_global_key_value_heads": 1, "attention_k_eq_v": keys_are_values}
    assert layers(save(tmp_path, PLAIN | windows | heads)) == [
        (sf.AttentionSpec(q_heads=8, kv_heads=2, head_dim=64, window=77), 3),
        (sf.AttentionSpec(q_heads=8, kv_heads=kv_heads, head_dim=128), 1),
    ]


def test_a_window_of_0_is_none(tmp_path):
    assert [spec.window for spec, _ in layers(save(tmp_path, GPT_OSS_20B | {"sliding_window": 0}))] == [None]


@pytest.mark.parametrize(
    ("family", "stated", "given", "expected"),
    [
        ("llama", "float32", None, torch.bfloat16),
        ("llama", "float32", torch.float32, torch.float32),
        ("llama", "float16", None, torch.float16),
        ("gemma2", "float16", None, torch.bfloat16),
    ],
)
def test_the_dtype_is_the_one_that_vllm_picks(tmp_path, family, stated, given, expected):
    model = read_model(save(tmp_path, {"model_type": family, "dtype": stated}), dtype=given, servers=[Server.VLLM])
    assert {spec.dtype for spec in attention_of(model)} == {expected}
    assert any("vLLM runs it in bfloat16" in note for note in model.notes) == (expected == torch.bfloat16)


@pytest.mark.parametrize(
    ("kv_dtype", "dtypes"),
    [(None, {torch.float32, torch.bfloat16}), (torch.float32, {torch.float32}), (torch.bfloat16, {torch.bfloat16})],
)
def test_for_any_server_a_float32_config_has_each_dtype_that_the_cache_allows(tmp_path, kv_dtype, dtypes):
    model = read_model(save(tmp_path, GPT2 | {"dtype": "float32"}), kv_dtype=kv_dtype, servers=list(Server))
    assert {spec.dtype for spec in attention_of(model)} == dtypes


@pytest.mark.parametrize(("family", "caps"), [("llama", {9.0, None}), ("gemma3_text", {9.0, None}), ("gemma2", {9.0})])
def test_a_softcap_that_vllm_may_or_may_not_apply_is_provided_for_both_ways(tmp_path, family, caps):
    model = read_model(save(tmp_path, {"model_type": family, "attn_logit_softcapping": 9}), servers=[Server.VLLM])
    assert {spec.softcap for spec in attention_of(model)} == caps


@pytest.mark.parametrize("field", ["model_type", "head_dim", "torch_dtype", "layer_types", "kv_lora_rank"])
@pytest.mark.parametrize(
    "value", ["\x1b[2J\n" * 9999, [["x" * 99] * 99] * 9, 10**4000], ids=["text", "list", "integer"]
)
def test_a_quoted_value_is_short_and_printable(tmp_path, field, value):
    with pytest.raises(sf.InputError, match=field) as refusal:
        read_model(save(tmp_path, QWEN3_32B | {field: value}))
    assert str(refusal.value).isprintable()
    assert len(str(refusal.value)) < len(str(tmp_path)) + 550


def test_every_family_is_documented():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    assert {*FAMILIES, *MULTIMODAL} - set(re.findall(r"`(\w+)`", page)) == set()
