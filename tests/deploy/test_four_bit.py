"""The specs of 4-bit checkpoints, and of those that mix formats by layer."""

import pytest
import torch

import surefoot as sf
from surefoot.deploy.deployment import Deployment
from surefoot.deploy.memory import allocated, memory_for
from surefoot.deploy.model import read_model
from surefoot.deploy.records import _from_record, record_of
from surefoot.devices import GPUS
from surefoot.ops.limits import Limits
from surefoot.ops.linear.operator import OPERATOR as LINEAR
from surefoot.ops.linear.weight import format_of
from surefoot.ops.moe.operator import OPERATOR as MOE_OPERATOR
from tests.deploy.configs import GPT_OSS_20B, MOE, QWEN3_32B, save
from tests.deploy.test_projections import FP8, compressed

H100 = GPUS["h100"]
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
GPT_OSS = GPT_OSS_20B | {"hidden_size": 2880, "intermediate_size": 2880, "num_experts": 32, "num_experts_per_tok": 4}
SMALL_MOE = MOE | {"num_hidden_layers": 2}


def read(tmp_path, config, quant, file=None, **options):
    return read_model(save(tmp_path, config | {"quantization_config": quant}, file), **options)


def name_of(spec):
    return spec.packing or ("fp8" if spec.weight_dtype.itemsize == 1 else "dense")


def formats(operator, model):
    return [name_of(spec) for spec in operator.specs_for(model)]


def mixed(layers):
    by_name = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": by_name}


def targeted(*groups):
    quant = compressed(*((weights, None) for _, weights in groups))
    for group, (targets, _) in zip(quant["config_groups"].values(), groups, strict=True):
        group["targets"] = targets
    return quant


@pytest.mark.parametrize(
    ("quant", "file", "packing"),
    [
        (NVFP4, None, "nvfp4"),
        (None, {"quantization": {"quant_algo": "W4A16_NVFP4"}}, "nvfp4"),
        (compressed((FP4, FP4)), None, "nvfp4"),
        (compressed((FP4 | {"strategy": "group", "group_size": 32}, None)), None, "mxfp4"),
        (compressed((INT4 | {"group_size": 32, "actorder": "weight"}, None)), None, "int4-g32"),
        (compressed((INT4 | {"strategy": "channel", "group_size": None}, None)), None, "int4-g128"),
        (AWQ, None, "int4-g128"),
        ({"quant_method": "awq", "w_bit": 4, "q_group_size": 64}, None, "int4-g64"),
        (GPTQ | {"group_size": 256}, None, "int4-g128"),
        (GPTQ | {"group_size": -1, "desc_act": True}, None, "int4-g128"),
    ],
)
def test_each_library_s_config_gives_the_packing_of_linear_layers_and_experts(tmp_path, quant, file, packing):
    dense, sparse = (read(tmp_path, config, quant, file) for config in (QWEN3_32B, MOE))
    assert (formats(LINEAR, dense), LINEAR.left_out(dense)) == ([*[packing] * 4, "dense"], ())
    assert (formats(MOE_OPERATOR, sparse), MOE_OPERATOR.left_out(sparse)) == ([packing], ())


@pytest.mark.parametrize(("width", "dtype"), [(64, torch.bfloat16), (128, torch.float16), (128, torch.float32)])
def test_a_spec_has_the_packing_of_the_weight_even_with_one_short_group_or_wide_scales(tmp_path, width, dtype):
    model = read(tmp_path, QWEN3_32B | {"intermediate_size": width}, AWQ | {"group_size": 64}, dtype=dtype)
    (spec,) = (each for each in LINEAR.specs_for(model) if each.k == width)
    weight = sf.Weight.int4(torch.zeros(8, width // 2, dtype=torch.uint8), torch.ones(8, width // 64).to(dtype))
    assert spec.packing == format_of(weight, False)["packing"]


@pytest.mark.parametrize(
    ("quant", "reason"),
    [
        (NVFP4 | {"group_size": 32}, "group_size is 32"),
        (AWQ | {"bits": 8}, "bits is 8"),
        (AWQ | {"group_size": 16}, "group_size is 16"),
        (AWQ | {"group_size": "128"}, "group_size is '128'"),
        (GPTQ | {"desc_act": True}, "desc_act is True"),
        (GPTQ | {"sym": False}, "sym is False"),
        (compressed((INT4 | {"actorder": "group"}, None)), "actorder is 'group'"),
        (compressed((INT4, FP8)), "input_activations.num_bits is 8"),
        (compressed((FP4, FP4)) | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config is"),
        (mixed({}), "quantized_layers is {}"),
    ],
)
def test_a_format_with_no_kernel_is_left_out_with_its_field(tmp_path, quant, reason):
    model = read(tmp_path, MOE, quant)
    assert (formats(LINEAR, model), formats(MOE_OPERATOR, model)) == (["dense"], [])
    assert all(reason in operator.left_out(model)[0] for operator in (LINEAR, MOE_OPERATOR))


def test_a_shape_that_ends_inside_a_group_is_left_out(tmp_path):
    model = read(tmp_path, QWEN3_32B, AWQ, tp=16)
    assert 1600 not in [spec.k for spec in LINEAR.specs_for(model)]
    assert "5,120 x 1,600 (k must be a multiple of 16 and of a group" in LINEAR.left_out(model)[0]


@pytest.mark.parametrize(
    ("config", "quant", "tp", "expected"),
    [
        (GPT_OSS, {"quant_method": "mxfp4"}, 4, ("mxfp4", 736)),
        (MOE, GPTQ, 4, ("int4-g64", 192)),
        (MOE, AWQ, 8, ("int4-g32", 96)),
        (MOE, AWQ, 16, "rows of 48 end inside a group of 128"),
        (MOE, compressed((INT4, None)), 4, "rows of 192 end inside a group of 128"),
        (MOE, {"quant_method": "mxfp4"}, 16, "rows of 48 end inside a group of 32"),
    ],
)
def test_experts_are_cut_as_in_vllm(tmp_path, config, quant, tp, expected):
    model = read(tmp_path, config, quant, tp=tp)
    found = [(spec.packing, spec.width) for spec in MOE_OPERATOR.specs_for(model)]
    if isinstance(expected, str):
        assert (found, expected in MOE_OPERATOR.left_out(model)[0]) == ([], True)
    else:
        assert found == [expected]


def test_modules_that_are_named_have_their_own_formats(tmp_path):
    names = {"model.layers.0.self_attn.q_proj": "FP8", "model.layers.0.mlp.up_proj": "NVFP4", "lm_head": "W4A16_NVFP4"}
    in_config = read(tmp_path, QWEN3_32B, mixed(names))
    assert formats(LINEAR, in_config) == ["fp8", "fp8", "nvfp4", "nvfp4", "nvfp4", "dense"]
    assert read(tmp_path, QWEN3_32B, mixed({}), {"quantization": mixed(names)}).linear == in_config.linear


@pytest.mark.parametrize(
    ("quant", "linear", "experts"),
    [
        (mixed({f"model.layers.{i}.mlp.experts": "NVFP4" for i in range(2)}), "dense", "nvfp4"),
        (mixed({f"model.layers.0.mlp.experts.{i}.up_proj": "NVFP4" for i in range(2)}), "dense", "nvfp4 dense"),
        (mixed({"layers.0.mlp.experts": "NVFP4", "layers.1.mlp.experts": "FP8"}), "dense", "nvfp4 fp8"),
        (mixed({"model.layers.0.mlp.shared_experts.up_proj": "NVFP4"}), "dense nvfp4", "dense"),
        (NVFP4 | {"ignore": ["model.layers.1*"]}, "dense nvfp4", "nvfp4 dense"),
        (NVFP4 | {"ignore": ["mtp.layers.0*", "*.mlp.gate", "*.shared_experts*"]}, "dense nvfp4", "nvfp4"),
        (targeted((["re:.*attn.*"], INT4)), "dense int4-g128", "int4-g128 dense"),
        (targeted((["re:.*attn.*"], INT4), (["re:.*experts.*"], FP4)), "dense int4-g128 nvfp4", "int4-g128 nvfp4"),
        (GPTQ | {"dynamic": {r"+:.*\.1\..*": {"group_size": 32}}}, "dense int4-g128 int4-g32", "int4-g128 int4-g32"),
        (GPTQ | {"dynamic": {r"-:.*\.1\.mlp\.experts.*": {}}}, "dense int4-g128", "int4-g128 dense"),
    ],
)
def test_a_mix_has_every_format_that_its_layers_may_have(tmp_path, quant, linear, experts):
    model = read(tmp_path, SMALL_MOE, quant)
    assert (set(formats(LINEAR, model)), formats(MOE_OPERATOR, model)) == (set(linear.split()), experts.split())


def test_a_record_from_before_4_bit_weights_opens(tmp_path):
    deployment = Deployment.of(read(tmp_path, MOE, compressed((FP8, FP8))), H100)
    record = record_of(deployment)
    for spec in (*record["operators"]["linear"], *record["operators"]["moe"]):
        del spec["packing"]
    assert _from_record(record).variants() == deployment.variants()


def test_a_mix_has_the_kernels_and_the_workspace_of_each_format_alone(tmp_path):
    def needs(quant):
        deployment = Deployment.of(read(tmp_path, MOE, quant), H100)
        assert _from_record(record_of(deployment)).variants() == deployment.variants()
        taken = allocated(memory_for(deployment, Limits()))
        return set(deployment.variants()), [each.bytes for each in taken if each.operator.shares_workspace]

    (fp8, fp8_bytes), (fp4, fp4_bytes) = needs(compressed((FP8, FP8))), needs(NVFP4)
    assert fp8 - fp4
    assert fp4 - fp8
    assert needs(compressed((FP8, FP8), (FP4, None))) == (fp8 | fp4, list(map(max, fp8_bytes, fp4_bytes)))
