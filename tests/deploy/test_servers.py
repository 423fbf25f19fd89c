"""Which attention `--attention-backend SUREFOOT` leaves to vLLM."""

from dataclasses import replace

import pytest
import torch

from surefoot import AttentionSpec
from surefoot.deploy.servers import why_attention_stays
from surefoot.devices import GPUS, INTERPRETER
from surefoot.ops.attention.backends.hopper_backend import HopperBackend
from surefoot.runtime.backends import Fit

LATENT = AttentionSpec(q_heads=16, kv_heads=1, head_dim=576, v_head_dim=512)
SIGLIP = AttentionSpec(q_heads=16, kv_heads=16, head_dim=72, page_size=None, causal=False)
FP8_LATENT, MINI = replace(LATENT, kv_dtype=torch.float8_e4m3fn), replace(SIGLIP, head_dim=32)


@pytest.mark.parametrize(
    ("gpu", "staying"),
    [
        (GPUS["h100"], [FP8_LATENT, MINI]),
        (GPUS["b200"], [LATENT, FP8_LATENT, SIGLIP, MINI]),
        *((gpu, []) for gpu in (GPUS["a100"], GPUS["l40s"], GPUS["mi300x"], INTERPRETER)),
    ],
)
def test_from_sm90_on_the_portable_kernel_gives_way_unless_invariant(gpu, staying):
    specs = [LATENT, FP8_LATENT, SIGLIP, MINI]
    specs += [replace(spec, batch_invariant=True) for spec in specs]
    assert [spec for spec in specs if why_attention_stays(spec, gpu)] == staying


def test_the_rule_follows_the_hopper_backend(monkeypatch):
    monkeypatch.setattr(HopperBackend, "fit", lambda spec, gpu: Fit())
    assert why_attention_stays(MINI, GPUS["h100"]) is None
