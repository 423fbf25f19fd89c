"""The benchmark's linear cases, and their check."""

import gc
import weakref
from itertools import groupby

import pytest
import torch

from surefoot.bench import report, runner
from surefoot.bench.workloads import Entry
from surefoot.ops.benchmark import CannotServe, Suite
from surefoot.ops.linear.bench.case import Cases
from surefoot.ops.linear.bench.contenders import CONTENDERS, VLLM_CONTENDERS
from surefoot.ops.linear.bench.weights import layers_for
from surefoot.ops.linear.bench.workloads import (
    BF16,
    BLOCK,
    CHANNEL,
    EXACT,
    FORMATS,
    INT4,
    MXFP4,
    NVFP4,
    LinearWorkload,
    Matrix,
)
from tests.bench.test_cases import select
from tests.support import DEVICE, HAS_GPU


def workload(format=BF16, n=272, k=400, tokens=5):
    """By default the last blocks of scales are partial."""
    return LinearWorkload("small", "", Matrix(format, n, k), tokens)


def small_case(*arguments, device=DEVICE, **sizes):
    return Cases(device, layers=2)(workload(*arguments, **sizes))


def test_the_standard_cases_and_their_work():
    cases = {case.name: case for case in select(["*"]) if case.group.startswith("linear-")}
    assert len(cases) == 7 * 6 * 5
    assert cases["linear-nvfp4-out-8b-1"].bytes_moved == 4096 * (2048 + 256) + 2 * (4096 + 4096)
    assert cases["linear-int4-out-8b-1"].bytes_moved == 4096 * (2048 + 2 * 32) + 2 * (4096 + 4096)
    assert cases["linear-bf16-qkv-8b-1"].bytes_moved == 2 * (6144 * 4096 + 6144 + 4096)
    assert cases["linear-block-down-8b-16"].bytes_moved == 4096 * 12288 + 2 * 16 * (4096 + 12288)
    assert cases["linear-exact-up-32b-4096"].flops == 2 * 4096 * 51200 * 5120
    for matrix in {case.matrix for case in cases.values()}:
        assert layers_for(matrix) >= 4
        assert layers_for(matrix) * matrix.nbytes > 200e6


def test_the_cliffs_run_only_when_named_and_have_the_models_shapes():
    assert not any(case.group.startswith(("cliffs", "cpu")) for case in select(["*"]))
    cases = select(["cliffs-bf16"])
    shapes = {case.name.removeprefix("cliffs-bf16-").rpartition("-")[0]: case.matrix[1:] for case in cases}
    assert len({name.partition("-tp")[0] for name in shapes}) == 10
    assert shapes["llama-3.1-70b-tp1-qkv"] == (10240, 8192)
    assert shapes["llama-3.1-70b-tp8-up"] == (7168, 8192)
    assert shapes["llama-3.1-70b-tp8-down"] == (8192, 3584)
    assert shapes["llama-4-scout-tp8-head"] == (25256, 5120)
    assert shapes["nemotron-3-nano-tp8-qkv"] == ((4 + 2) * 128, 2688)  # its two KV heads are copied
    assert shapes["nemotron-3-nano-tp1-up"] == (3712, 2688)  # no gate
    assert shapes["deepseek-v3-tp1-qkv"] == (2112, 7168)
    assert shapes["deepseek-v3-tp8-q_up"] == (3072, 1536)
    assert all(k % 16 == 0 for _, k in shapes.values())
    assert all(case.tokens % 4 and case.tokens <= 8192 for case in cases)
    assert len(list(groupby(case.matrix for case in cases))) <= len(shapes)  # or weights would be made again
    assert {case.matrix.format for case in select(["cliffs-*-mimo-7b-tp1-down-*"])} == set(FORMATS) - {MXFP4}
    # 1,376 columns, which groups of 128 do not divide
    assert {case.matrix.format for case in select(["cliffs-*-mimo-7b-tp8-down-*"])} == set(FORMATS) - {MXFP4, INT4}


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *(("surefoot", format) for format in FORMATS),
        ("surefoot-invariant", BLOCK),
        ("pytorch", BF16),
        *(("pytorch", format) for format in (EXACT, NVFP4, MXFP4, INT4)),
        ("pytorch-scaled-mm", CHANNEL),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_check_passes_a_right_result_and_fails_a_wrong_one(name, format):
    if name == "pytorch-scaled-mm" and HAS_GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8 tensor cores")
    case = small_case(format, k=384 if format.packed else 400)
    run = CONTENDERS[name](case)
    assert case.check(run)[1]
    assert not case.check(lambda layer: run(layer + 1))[1]
    assert not case.check(lambda layer: run(layer) * (1.06 if format.fp8_inputs else 1.01))[1]
    assert not case.check(lambda layer: case.out)[1]


def test_the_check_sees_the_last_row_and_column_and_a_nan_outside_its_sample():
    case = small_case(n=3000, k=16, tokens=200)
    right = CONTENDERS["pytorch"](case)(0).clone()
    assert case.check(lambda _: right)[1]
    for place, value in (((-1, -1), 100), ((1, 1), torch.nan)):
        wrong = right.clone()
        wrong[place] = value
        assert not case.check(lambda _, wrong=wrong: wrong)[1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "format", "n"),
    [
        ("vllm-cutlass", CHANNEL, 264),  # which is padded
        ("vllm-cutlass", BLOCK, 272),
        ("vllm-deepgemm", BLOCK, 320),
        *(("vllm-marlin", format, 264) for format in (EXACT, NVFP4, MXFP4, INT4)),
        *(("vllm-humming", format, 264) for format in (NVFP4, MXFP4, INT4)),
        ("vllm-machete", INT4, 256),
        ("vllm-scaled-mm", CHANNEL, 272),
        ("vllm-scaled-mm", BLOCK, 256),
    ],
)
def test_vllm_s_kernels_pass_the_check(name, format, n):
    pytest.importorskip("vllm._custom_ops")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm90 GPU")
    case = small_case(format, n=n, k=512)
    assert case.check(VLLM_CONTENDERS[name](case), is_ours=False)[1]
    assert case.check(CONTENDERS["surefoot"](case))[1]  # no rival repacked the shared weight in place


def test_weights_and_layers_are_made_once_for_a_shape():
    cases, made = Cases("cpu", layers=2), []
    for each in (workload(tokens=1), workload(tokens=7), workload(n=16)):
        cases(each).weights.prepared("layers", lambda each=each: made.append(each))
    assert [(each.matrix.n, each.tokens) for each in made] == [(272, 1), (16, 5)]


def test_a_rival_that_refuses_or_raises_ends_nothing_and_keeps_no_tensors_alive():
    seen = []

    def raising(error):
        def build(case):
            seen.append(weakref.ref(case))
            raise error("no")

        return build

    rivals = {"refuses": raising(CannotServe), "raises": raising(RuntimeError), "pytorch": CONTENDERS["pytorch"]}
    suite = Suite([], Cases("cpu", layers=2), CONTENDERS | rivals, on_cpu=True)
    gc.disable()
    try:
        result = runner.run(Entry(workload(), suite), list(rivals), 1)
        assert [case() for case in seen] == [None, None]
    finally:
        gc.enable()
    assert result.timings["refuses"].problem == "cannot serve: no"
    assert list(report.problems([result])) == ["small, raises: RuntimeError: no"]
    assert result.timings["pytorch"].us > 0
    assert not runner.we_failed(result)
