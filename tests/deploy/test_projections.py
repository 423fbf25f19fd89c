"""A model's linear layers and their format, from its config."""

from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from surefoot.deploy.families import FAMILIES, Mlp
from surefoot.deploy.model import read_model
from surefoot.deploy.servers import Server
from surefoot.ops.linear.operator import OPERATOR as LINEAR
from tests.deploy.configs import FP8_BLOCKS, FP8_CACHE_FILE, PLAIN, QWEN3_32B, attention_of, save
from tests.deploy.test_model import BUILT, LAYERS, NEEDED
from tests.support import JUNK

FP8 = {"type": "float", "num_bits": 8}
INT3 = {"type": "int", "num_bits": 3, "strategy": "group"}


def shapes(model):
    return {(spec.n, spec.k): count for spec, count in LINEAR.specs_for(model).items()}


def compressed(*groups):
    schemes = ({"targets": ["Linear"], "weights": weights, "input_activations": inputs} for weights, inputs in groups)
    return {"quant_method": "compressed-tensors", "config_groups": {f"group_{i}": s for i, s in enumerate(schemes)}}


@pytest.mark.parametrize(
    ("tp", "expected"),
    [
        (1, {(10240, 5120): 64, (5120, 8192): 64, (51200, 5120): 64, (5120, 25600): 64, (151936, 5120): 1}),
        (16, {(768, 5120): 64, (5120, 512): 64, (3200, 5120): 64, (5120, 1600): 64, (9496, 5120): 1}),
    ],
)
def test_they_are_fused_and_divided_as_in_vllm(tmp_path, tp, expected):
    model = read_model(save(tmp_path, QWEN3_32B), tp=tp)
    assert (shapes(model), LINEAR.left_out(model)) == (expected, ())


@pytest.mark.parametrize("family", BUILT)
def test_their_weights_are_those_of_the_model_that_transformers_builds(tmp_path, family):
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 64}
    if FAMILIES[family].has_latent:
        sizes |= {"first_k_dense_replace": 1, "moe_intermediate_size": 256}
    layers = {"num_hidden_layers": LAYERS.get(family, 2), "intermediate_size": 1008}
    folder = save(tmp_path, {"model_type": family, **layers, **NEEDED.get(family, {}), **sizes})
    with torch.device("meta"):
        built = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder).get_text_config())
    has_experts = any("expert" in name or "moe" in name for name, _ in built.named_parameters())
    kind, rows = FAMILIES[family].mlp, Counter()
    assert kind is Mlp.UNKNOWN or has_experts == (kind is Mlp.EXPERTS)
    reads_mlps = kind not in (Mlp.EXPERTS, Mlp.UNKNOWN) or FAMILIES[family].has_latent
    parts = ("Attention", "MLP") if reads_mlps else ("Attention",)
    for module in (each for each in built.modules() if type(each).__name__.endswith(parts)):
        for weight in (each for each in module.parameters() if each.dim() == 2):
            n, k = weight.T.shape if family == "gpt2" else weight.shape
            rows[k] += n

    model, found = read_model(folder), Counter()
    for (n, k), count in list(shapes(model).items())[:-1]:  # the last is the LM head
        found[k] += n * count
    assert found == rows


@pytest.mark.parametrize(
    ("quant", "file", "expected"),
    [
        (FP8_BLOCKS, None, (True, True)),
        ({"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}, None, (False, True)),
        ({"quant_method": "fbgemm_fp8"}, None, (False, True)),
        (compressed((FP8 | {"strategy": "channel"}, FP8)), None, (False, True)),
        (compressed((FP8 | {"strategy": "tensor"}, None)), None, (False, False)),
        (compressed((FP8 | {"strategy": "block", "block_structure": [128, 128]}, FP8)), None, (True, True)),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, None, (True, True)),
        ({"quant_method": "modelopt", "quant_algo": "W8A16_FP8"}, None, (False, False)),
        ({"producer": {"name": "modelopt"}, "quant_algo": "FP8"}, None, (False, True)),
        (None, FP8_CACHE_FILE, (False, True)),
        (None, {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, None),
        (compressed(), None, None),
        ({"quant_method": "mxfp4"}, None, None),
    ],
)
def test_the_projections_have_the_checkpoint_s_format_and_the_lm_head_the_model_s(tmp_path, quant, file, expected):
    name = save(tmp_path, QWEN3_32B | {"quantization_config": quant}, file)
    specs = LINEAR.specs_for(read_model(name, kv_dtype=torch.bfloat16))
    assert [(spec.block_scales, spec.fp8_inputs) if spec.is_fp8 else None for spec in specs] == [*[expected] * 4, None]


@pytest.mark.parametrize(
    ("fields", "count", "reason"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, 1, "LM head (quantization_config.quant_method is 'hqq')"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "MXFP8"}}, 1, "quant_algo is 'MXFP8'"),
        ({"quantization_config": FP8_BLOCKS | {"weight_block_size": [1, 32]}}, 1, "weight_block_size is [1, 32]"),
        ({"quantization_config": compressed((INT3, None))}, 1, "weights.num_bits is 3"),
        ({"quantization_config": compressed((FP8 | {"type": "int"}, FP8))}, 1, "weights.type is 'int'"),
        ({"quantization_config": compressed((FP8 | {"strategy": "group"}, FP8))}, 1, "strategy is 'group'"),
        ({"quantization_config": compressed((FP8, FP8), (INT3, None))}, 5, "some layers (quantization_config.config"),
        ({"model_type": "qwen3_moe"}, 3, "the routers and any shared experts (their shapes are not known)"),
        ({"intermediate_size": [1, 2]}, 3, "the MLPs (intermediate_size is [1, 2])"),
        ({"intermediate_size": 1001}, 3, "1001, which 2 GPUs cannot share"),
        ({"intermediate_size": 1000}, 4, "5,120 x 500 (k must be a multiple of 16"),
        ({"hidden_size": None}, 0, "all layers (hidden_size is null)"),
        (PLAIN | {"max_window_layers": None}, 3, "the MLPs (their shapes are not known)"),
    ],
)
def test_what_cannot_be_served_is_left_out_with_its_reason(tmp_path, fields, count, reason):
    model = read_model(save(tmp_path, QWEN3_32B | fields), tp=2)
    (left_out,) = LINEAR.left_out(model)
    assert (len(shapes(model)), reason in left_out, model.notes) == (count, True, ())


def test_each_server_s_dtype_is_provided_for(tmp_path):
    model = read_model(save(tmp_path, QWEN3_32B | {"torch_dtype": "float32"}), servers=list(Server))
    assert {spec.weight_dtype for spec in LINEAR.specs_for(model)} == {torch.bfloat16, torch.float32}


def test_no_description_of_the_weights_stops_a_model_from_being_served(tmp_path):
    plain = attention_of(read_model(save(tmp_path, QWEN3_32B)))
    more = "bits", "group_size", "dynamic", "quantized_layers", "targets", "ignore", "quantization"
    keys = st.sampled_from(["quant_algo", "weight_block_size", "config_groups", "weights", "strategy", *FP8, *more])
    values = st.recursive(JUNK, lambda inner: st.dictionaries(keys, inner, max_size=2), max_leaves=3)
    methods = st.sampled_from(["fp8", "compressed-tensors", "modelopt", "awq", "gptq", None])

    @settings(max_examples=40)
    @given(methods, st.dictionaries(keys, values, max_size=2), JUNK)
    def check(method, quant, width):
        fields = {"quantization_config": quant | {"quant_method": method}, "intermediate_size": width}
        model = read_model(save(tmp_path, QWEN3_32B | fields))
        assert (attention_of(model), shapes(model)[151936, 5120]) == (plain, 1)

    check()
