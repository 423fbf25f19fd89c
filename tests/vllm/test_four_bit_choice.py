"""On which GPUs 4-bit layers are ours. No engine starts."""

from types import SimpleNamespace

import pytest

from tests.vllm import checkpoints

pytestmark = checkpoints.NEEDS_4_BITS


@pytest.mark.parametrize(
    ("major", "layout", "setting", "reason"),
    [
        (9, "MODELOPT_NVFP4", None, None),
        (9, "AWQ", None, None),
        (8, "PLAIN_MXFP4", None, "not tuned for this GPU; SUREFOOT_LINEAR=triton"),
        (8, "AWQ", "SUREFOOT_EXPERTS=triton", "not tuned"),
        (8, "AWQ", "SUREFOOT_LINEAR=triton", None),
        (8, "MODELOPT_NVFP4", "VLLM_BATCH_INVARIANT=1", None),
        (10, "AWQ", None, "not tuned"),
        (10, "AWQ", "VLLM_BATCH_INVARIANT=1", None),
        (12, "PLAIN_MXFP4", "VLLM_BATCH_INVARIANT=1", "tensor cores for FP4"),
    ],
)
def test_a_linear_layer(monkeypatch, major, layout, setting, reason):
    from surefoot.integrations.vllm.takeover.packed import choice, layouts

    gpu = SimpleNamespace(is_cuda=lambda: True, get_device_capability=lambda: SimpleNamespace(major=major))
    monkeypatch.setattr(choice, "current_platform", gpu)
    if setting:
        monkeypatch.setenv(*setting.split("="))
    config = SimpleNamespace(device_config=SimpleNamespace(device=SimpleNamespace(type="cuda")))
    found = choice._why_not_here(object(), getattr(layouts, layout), config)
    assert reason in found if reason else found is None
