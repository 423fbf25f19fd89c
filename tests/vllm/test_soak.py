"""Arrivals, preemptions and prefix hits under real vLLM, on experts in fp8, for as many steps as ``--cases`` says."""

import re
from pathlib import Path

import pytest

from tests.vllm import engine
from tests.vllm.checkpoints import NEEDS_FP8
from tests.vllm.test_experts import with_experts, write_fp8
from tests.vllm.test_takeover import BLOCKS_OF_128, WHOLE

#: 24 requests want up to 5,000 tokens of cache, and it has 1,024.
SIZES = {"max_model_len": 400, "max_num_seqs": 16, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 64}


@NEEDS_FP8
@pytest.mark.parametrize("invariant", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["default", "invariant"])
def test_nothing_compiles_or_grows(tmp_path, cases, invariant):
    """With batch invariance, a request must also get the same tokens and logprobs each time that it comes."""
    with_experts(tmp_path, "qwen3_moe", **BLOCKS_OF_128, moe_intermediate_size=256, max_position_embeddings=512)
    write_fp8(tmp_path, "blocks")
    options = WHOLE | SIZES | {"dtype": "bfloat16", "kernel_config": {"enable_jit_warmup": engine.HAS_GPU}}
    env, steps = {"VLLM_BATCH_INVARIANT": str(int(invariant))}, cases or (2000 if engine.HAS_GPU else 400)

    report, log = engine.run(tmp_path, steps, env, program=Path(__file__).with_name("soak.py"), **options)

    print(report)
    assert "fp8 layers of experts (2)" in log
    assert report["steps"] >= steps
    assert min(report["preemptions"], report["prefix hits"]) > 0
    assert report["wrong"] == 0
    assert not invariant or report["changed"] == 0
    assert not engine.HAS_GPU or "JIT monitor activated" in log
    assert re.findall(r".* during inference: .*", log) == []  # as the monitor says of whatever compiles or tunes
    start, warm, end = report["at start"], report["warm"], report["at end"]
    assert end["kernels"] == start["kernels"]
    assert all(after <= before for before, after in zip(warm["gpu bytes"], end["gpu bytes"], strict=True))
    assert not engine.HAS_GPU or end["resident bytes"] - warm["resident bytes"] < 16 << 20
