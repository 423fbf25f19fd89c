"""On which GPUs MLA and encoders are ours. No engine starts."""

from types import SimpleNamespace

import pytest
import torch

from surefoot.devices import GPUS

MLA, ENCODER = {"head_size": 576, "use_mla": True}, {"attn_type": "encoder_only"}


@pytest.mark.parametrize(
    ("flag", "gpu", "layer", "reason"),
    [
        ("SUREFOOT", "h100", MLA, None),
        ("SUREFOOT", "h100", MLA | {"kv_cache_dtype": "fp8"}, "for MLA, vLLM's kernel is faster over an fp8 latent"),
        ("SUREFOOT", "b200", MLA, "for MLA, vLLM's kernel is made for this GPU"),
        ("SUREFOOT", "a100", MLA, None),
        ("CUSTOM", "h100", MLA, None),
        ("CUSTOM", "h100", MLA | {"use_sparse": True}, "sparse MLA"),
        ("CUSTOM", "h100", MLA | {"use_pcp": True}, "PCP"),
        ("SUREFOOT", "h100", ENCODER | {"head_size": 32}, "for an encoder, vLLM's kernel"),
        ("SUREFOOT", "h100", ENCODER | {"head_size": 32, "use_batch_invariant": True}, None),
        ("SUREFOOT", "h100", ENCODER | {"head_size": 64}, None),
        ("SUREFOOT", "b200", ENCODER | {"head_size": 64}, "for an encoder"),
        ("SUREFOOT", "h100", {"head_size": 32}, None),
    ],
)
def test_a_layer(monkeypatch, flag, gpu, layer, reason):
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from surefoot.integrations.vllm import backend, mla

    config = SimpleNamespace(
        attention_config=SimpleNamespace(backend=SimpleNamespace(name=flag)),
        device_config=SimpleNamespace(device="cpu"),
        model_config=SimpleNamespace(hf_text_config=SimpleNamespace(kv_lora_rank=512)),
    )
    for module in (backend, mla):
        monkeypatch.setattr(module, "get_current_vllm_config", lambda: config)
    monkeypatch.setattr(backend, "gpu_of", lambda device: GPUS[gpu])
    layer = {"dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": None} | layer
    asked = AttentionSelectorConfig(**layer)._asdict()
    chosen = mla.MlaBackend if asked["use_mla"] else backend.WholeBackend
    found = chosen.validate_configuration(
        device_capability=DeviceCapability(*divmod(GPUS[gpu].capability, 10)), **asked
    )
    assert reason in " ".join(found) if reason else not found
