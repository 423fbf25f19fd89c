"""A really compiled bundle, and a server that has nothing else."""

import json
import os
import random
import subprocess
import sys

import pytest
import torch

import surefoot as sf
from surefoot.bench import cold_start
from surefoot.deploy import bundle
from surefoot.deploy.deployment import Deployment
from surefoot.deploy.model import read_model
from surefoot.devices import GPUS, gpu_of, resolve, target_of
from surefoot.ops.attention.self_test import check_attention
from surefoot.ops.elementwise.exports import Add
from surefoot.ops.sampling.self_test import check_sampling
from surefoot.runtime import loader
from tests.deploy.configs import GPT_OSS_20B, QWEN3_32B, attention_of, save
from tests.support import DEVICE, HAS_GPU, HAS_HOPPER, ints

GPU = gpu_of(resolve(DEVICE))
TARGET = target_of(GPU) or GPUS["h100"]
# In float32 it needs one sampler, not two, and no Hopper kernel.
SMALL = QWEN3_32B | {"torch_dtype": "float32", "head_dim": 16, "vocab_size": 300}

SERVER = """
import sys

def forbid(event, arguments):
    writes = event == "open" and isinstance(arguments[2], int) and arguments[2] & 3 and arguments[0] != "/dev/null"
    if writes or event in ("socket.__new__", "subprocess.Popen", "os.mkdir"):
        attempts.append((event, arguments))
        raise OSError(f"{event} is not allowed here")

sys.modules["triton"], attempts = None, []
import torch
torch.zeros(1, device=sys.argv[1])
sys.addaudithook(forbid)
from surefoot.cli.app import main
sys.argv[1] = "doctor"
try:
    main()
finally:
    assert not attempts, attempts
"""


def build(config, tmp_path_factory):
    """The model's folder, and its bundle. The kernels are shared with other tests through the cache."""
    model, folder = save(tmp_path_factory.mktemp("model"), config), tmp_path_factory.mktemp("bundle")
    bundle.build(folder, [Deployment.of(read_model(model), TARGET)])
    return model, folder


@pytest.mark.parametrize("config", [pytest.param(QWEN3_32B, marks=pytest.mark.slow), SMALL], ids=["qwen", "small"])
def test_a_bundle_is_small_and_serves_with_no_triton_compiler_network_or_writing(config, tmp_path_factory):
    model, folder = build(config, tmp_path_factory)
    assert bundle.verify(folder).bytes <= 5 << 20
    assert all(path.read_bytes().startswith(b"\x7fELF") for path in folder.glob("*.cubin"))

    settings = {"SUREFOOT_BUNDLE": str(folder), "SUREFOOT_COMPILE": "off", "SUREFOOT_CACHE_DIR": "/dev/null/cache"}
    command = [sys.executable, "-B", "-c", SERVER, DEVICE, model, "--server", "library", "--json"]
    report = json.loads(subprocess.check_output(command, env=os.environ | settings | {"PATH": ""}))
    (coverage,) = report["coverage"]
    assert (report["ok"], coverage["bundled"], report["stats"]["compiled"]) == (True, coverage["needed"], 0)
    assert not report["notes"]
    assert (report["stats"]["loaded"] > 0) == HAS_GPU

    if config is QWEN3_32B or not HAS_GPU:  # the start is of that model, and on the CPU it loads no kernel
        assert cold_start.start_once(folder, DEVICE) > 0


def test_a_cold_start_that_fails_gets_no_time(tmp_path):
    with pytest.raises(sf.SurefootError, match="no readable manifest"):
        cold_start.start_once(tmp_path, DEVICE)


def test_every_kernel_that_serving_loads_is_one_that_a_bundle_gets(nothing_loaded, tmp_path, monkeypatch):
    for name in ("SUREFOOT_ATTENTION", "SUREFOOT_SAMPLER", "SUREFOOT_ELEMENTWISE"):
        monkeypatch.setenv(name, "triton")
    small = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 300}
    model = read_model(save(tmp_path, GPT_OSS_20B | small), dtype=torch.float16)
    for spec in attention_of(model):
        for page_size in (16, None):
            form = sf.AttentionSpec(**vars(spec) | {"page_size": page_size})
            assert check_attention(sf.PagedAttention(form, sf.Limits(), device=DEVICE)) is None
    for dtype in (torch.float32, torch.float16):
        assert check_sampling(sf.Sampler(model.vocab, dtype=dtype, device=DEVICE)) is None
    weight = sf.Weight.dense(torch.zeros(8, 16, dtype=torch.float16, device=DEVICE))
    for backend in ["hopper"] * HAS_HOPPER + ["triton"]:  # a bundle gets every backend that can serve
        sf.Linear(weight, dtype=torch.float16, backend=backend)
    here = {"dtype": torch.float16, "device": DEVICE}
    for width in (16, 1024, 2048, 2880, 8192, 16384):
        sf.RMSNorm(torch.ones(width, **here))
    for activation in ("silu", "gelu", "gelu_tanh"):
        sf.GatedActivation(activation, **here)
    for interleaved in (False, True):
        sf.Rope(16, interleaved=interleaved, **here)
    Add(**here)
    assert {variant for variant, _ in loader._kernels} == set(Deployment.of(model, GPU).variants())


def test_once_a_sampler_is_built_no_batch_or_filter_needs_another_kernel(nothing_loaded):
    sampler, logits = sf.Sampler(300, 17, device=DEVICE, backend="triton"), torch.randn(17, 300, device=DEVICE)
    before = sf.stats()
    for rows, filters in ((16, {}), (1, {"top_k": 5}), (15, {"top_p": 0.9}), (17, {"top_k": 1, "top_p": 0.9})):
        assert (sampler(logits[:rows], **filters) >= 0).all()
    assert sf.stats() == before


@pytest.mark.gpu
def test_a_thousand_random_batches_run_from_the_bundle_and_load_nothing(tmp_path_factory, nothing_loaded, monkeypatch):
    model, folder = build(QWEN3_32B, tmp_path_factory)
    for name, value in (("BUNDLE", str(folder)), ("COMPILE", "off"), ("CACHE_DIR", "/dev/null/cache")):
        monkeypatch.setenv(f"SUREFOOT_{name}", value)
    (spec,), dice = attention_of(read_model(model)), random.Random(0)
    attention, sampler = sf.PagedAttention(spec, sf.Limits()), sf.Sampler(151_936)
    k = torch.randn(512, 16, 8, 128, device=DEVICE, dtype=torch.bfloat16)
    q, logits = torch.randn(8192, 64, 128, device=DEVICE, dtype=k.dtype), torch.randn(256, 151_936, device=DEVICE)
    cache, table, before = sf.KVCache(k, torch.ones_like(k)), torch.randint(512, (256, 256), device=DEVICE), sf.stats()
    for _ in range(1000):
        rows = dice.randint(1, 256)
        news = [dice.choice([1, 1, dice.randint(1, min(2048, 8192 // rows))]) for _ in range(rows)]
        totals = ints([new + dice.randint(0, 2048) for new in news])
        attention.plan(sf.Batch(ints([0, *news]).cumsum(0).int(), totals, table[:rows].int(), max_query_len=max(news)))
        assert ((attention(q[: sum(news)], cache) - 1).abs() < 0.01).all()
        assert (sampler(logits[:rows], top_k=dice.choice([0, 20]), top_p=dice.choice([1, 0.9])) >= 0).all()
    assert sf.stats() == before
