"""Loading and launching on a GPU."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import surefoot as sf
from surefoot.devices import gpu_of
from surefoot.runtime import loader
from tests.attention.scenario import Scenario

pytestmark = pytest.mark.gpu


def test_a_warm_cache_serves_without_triton():
    sf.Sampler(vocab=1000)
    program = """
import sys; sys.modules["triton"] = None
import torch, surefoot as sf
print(sf.sample(torch.arange(1000.0, device="cuda")[None], top_k=1).item(), sf.stats())
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program], text=True, env=os.environ | {"SUREFOOT_COMPILE": "off"}
    )
    assert output.strip() == "999 {'loaded': 2, 'compiled': 0, 'trials': 0}"


def test_triton_s_launcher_gives_what_the_driver_does(nothing_loaded, monkeypatch):
    """It is the path for other makers' GPUs."""
    monkeypatch.setattr(loader, "_through_driver", loader._through_triton)
    Scenario([(1, 3000), (70, 70)]).check("triton")
    assert {type(kernel).__name__ for kernel in loader._kernels.values()} == {"TritonKernel"}


def test_a_kernel_that_needs_too_much_shared_memory_is_refused(nothing_loaded, monkeypatch):
    monkeypatch.setattr(loader, "gpu_of", lambda device: replace(gpu_of(device), shared_bytes=1000))
    with pytest.raises(sf.BundleError, match=r"shared memory.*has 1,000"):
        Scenario([(1, 5)]).server()


def test_with_compiling_off_a_gap_shows_at_construction(nothing_loaded, monkeypatch, tmp_path):
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("SUREFOOT_COMPILE", "off")
    with pytest.raises(sf.BundleError, match="SUREFOOT_COMPILE is off"):
        sf.PagedAttention(sf.AttentionSpec(q_heads=4, kv_heads=2, head_dim=64, dtype=torch.float16), sf.Limits())
