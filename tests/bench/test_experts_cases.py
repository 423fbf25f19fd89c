"""The benchmark's cases of experts, and their check."""

import pytest
import torch

from surefoot.ops.moe.bench import contenders, vllm_humming, workloads
from surefoot.ops.moe.bench.case import ExpertsCase
from tests.bench.test_cases import select
from tests.support import DEVICE

FOUR_BIT = pytest.mark.parametrize(
    "workload", [each for each in workloads.on_cpu() if each.spec.packing], ids=lambda each: each.name
)


def test_the_four_bit_cases_and_their_work():
    cases = {case.name: case for case in select(["moe-nvfp4", "moe-mxfp4"])}
    assert len(cases) == 2 * 4 * 5
    assert cases["moe-mxfp4-gpt-oss-20b-1"].bytes_moved == 4 * 3 * 2880 * (1440 + 90) + 4 * 2880


@FOUR_BIT
def test_the_check_passes_a_right_result_and_fails_a_wrong_one(workload):
    case = ExpertsCase(workload, DEVICE)
    run = contenders.surefoot(case)
    assert case.check(run)[1]
    assert not case.check(lambda layer: run(layer + 1))[1]
    assert not case.check(lambda layer: run(layer) * 1.02)[1]


@pytest.mark.gpu
@FOUR_BIT
def test_humming_passes_the_check(workload):
    pytest.importorskip("vllm._custom_ops")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm90 GPU")
    case = ExpertsCase(workload, DEVICE)
    assert case.check(vllm_humming.contender(case), is_ours=False)[1]
