"""Norms, activations and RoPE in the commands."""

from dataclasses import replace
from itertools import product

import pytest
import torch

import surefoot as sf
from surefoot.deploy.deployment import Deployment
from surefoot.deploy.model import read_model
from surefoot.deploy.servers import Server
from surefoot.devices import GPUS
from surefoot.ops.elementwise.backends.variants import variant_of
from surefoot.ops.elementwise.operator import OPERATOR
from surefoot.ops.elementwise.spec import ElementwiseSpec
from surefoot.ops.limits import Limits
from surefoot.ops.model import AttentionLayer
from surefoot.ops.recording import read_record
from tests.deploy.configs import FP8_CACHE_FILE, PLAIN, QWEN3_32B, save
from tests.support import DEVICE, HALF

H100, E4M3 = GPUS["h100"], torch.float8_e4m3fn


def test_a_model_s_bundle_has_every_kernel_that_vllm_can_ask_for(tmp_path):
    """The config says float32, vLLM runs it in bfloat16, and its layers have two head dims."""
    heads = {"global_head_dim": 512, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
    name = save(tmp_path, PLAIN | heads | {"dtype": "float32"}, FP8_CACHE_FILE)
    held = set(Deployment.of(read_model(name, servers=list(Server)), H100).variants())
    for dtype in (torch.bfloat16, torch.float32):
        specs = [{"operation": "rms_norm", "width": width} for width in (64, 512, 2048, 2880, 5120, 16384)]
        specs += [{"operation": operation} for operation in ("silu", "gelu", "gelu_tanh", "add")]
        ropes = product(("rope", "interleaved_rope"), (64, 512), (None, E4M3))
        specs += [{"operation": style, "width": width, "kv_dtype": cache} for style, width, cache in ropes]
        assert {variant_of(ElementwiseSpec(dtype=dtype, **spec), H100) for spec in specs} <= held


def test_dims_that_no_kernel_has_do_not_stop_a_model(tmp_path):
    model = read_model(save(tmp_path, QWEN3_32B | {"hidden_size": 20_001}))
    assert any(operator is OPERATOR for operator, _ in Deployment.of(model, H100))
    odd = OPERATOR.specs_for(replace(model, attention={AttentionLayer(2, 1, 1028): 1}))
    assert [spec.operation for spec in Deployment("odd", tuple(odd), H100).specs] == ["rms_norm", "silu"]


def test_a_record_has_only_the_specs_that_a_bundle_can_serve(tmp_path, monkeypatch, nothing_loaded, recwarn):
    monkeypatch.setenv("SUREFOOT_RECORD", str(tmp_path / "record"))
    for width in (64, 100):
        sf.RMSNorm(torch.ones(width, dtype=HALF, device=DEVICE))
        sf.Rope(width, dtype=HALF, kv_dtype=E4M3, device=DEVICE)
    specs = read_record(tmp_path / "record")
    norm = ElementwiseSpec(operation="rms_norm", dtype=HALF, width=64)
    assert specs == [norm, replace(norm, operation="rope", kv_dtype=E4M3)]
    assert {variant_of(spec, H100) for spec in specs} <= set(Deployment.recorded(specs, H100).required().needed())


@pytest.mark.parametrize("fault", ["the angle's sign", "the slots"])
def test_the_self_test_sees_a_wrong_rope(monkeypatch, fault):
    real = sf.Rope.__call__

    def spoilt(rope, q, k, cos, sin, positions, slots, **write):
        sin, slots = (sin, slots.flip(0)) if fault == "the slots" else (-sin, slots)
        real(rope, q, k, cos, sin, positions, slots=slots, **write)

    spec = ElementwiseSpec(operation="rope", dtype=HALF, width=64, kv_dtype=E4M3)
    samples = OPERATOR.build(spec, Limits(), torch.device(DEVICE))
    assert OPERATOR.self_test(samples) is None
    monkeypatch.setattr(sf.Rope, "__call__", spoilt)
    assert "the relative error of rope of 64" in OPERATOR.self_test(samples)
