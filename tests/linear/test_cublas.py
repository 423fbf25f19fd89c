"""cuBLAS serves large 16-bit products, with float32 sums whatever PyTorch's settings say."""

import subprocess
import sys

import pytest
import torch

from surefoot.ops.linear.api import engine
from surefoot.ops.linear.backends import cublas
from surefoot.ops.linear.backends.kernel_backend import KernelBackend
from tests.linear.case import Case
from tests.support import HAS_GPU

MATMUL = torch.backends.cuda.matmul
SETTINGS = "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation"


def settings():
    return [getattr(MATMUL, name) for name in SETTINGS]


@pytest.fixture(params=[True, False], ids=["allowed", "forbidden"])
def reduced_precision(request):
    before = settings()
    for name in SETTINGS:
        setattr(MATMUL, name, request.param)
    yield request.param
    for name, value in zip(SETTINGS, before, strict=True):
        setattr(MATMUL, name, value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_a_long_sum_is_rounded_once_and_the_settings_are_left_as_found(reduced_precision, dtype, bias):
    """So few results that cuBLAS would split k."""
    case = Case("dense", 64, 16384 if HAS_GPU else 32, dtype=dtype, bias=bias, exact=True)
    x = case.inputs(136)
    out = x.new_empty(136, 64)
    cublas.Cublas(case.layer("torch")._layer)(x, out)
    case.assert_matches(x, out)
    assert settings() == [reduced_precision] * 3


def test_the_settings_are_off_during_a_call_and_come_back_if_it_fails(reduced_precision, monkeypatch):
    case = Case(dtype=torch.float16, bias=False)
    multiply, seen = cublas.Cublas(case.layer("torch")._layer), []

    def fail(*arguments, **options):
        seen.extend(settings()[1:])
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "mm", fail)
    with pytest.raises(torch.OutOfMemoryError):
        multiply(case.inputs(1), None)
    assert seen == [False, False]
    assert settings() == [reduced_precision] * 3


@pytest.mark.parametrize(
    ("form", "options", "is_used"),
    [("dense", {}, True), ("dense", {"batch_invariant": True}, False), ("block", {}, False)],
)
def test_explain_names_cublas_where_it_runs(gpu_backend, form, options, is_used, monkeypatch):
    case, calls = Case(form, 4096, 4096), []
    linear = case.layer(gpu_backend, max_tokens=4096, **options)
    monkeypatch.setattr(cublas.Cublas, "__call__", lambda self, x, out: calls.append(len(x)))
    for tokens in (1, 4096):
        linear(case.inputs(tokens))
    assert calls == [4096] * is_used
    assert ("4,096 tokens: cuBLAS" in linear.explain()) == ("cuBLAS" in linear.explain()) == is_used


@pytest.mark.parametrize(("n", "start", "is_used"), [(16, 0, True), (16, 1, False), (9, 0, False)])
def test_it_is_given_only_aligned_results(n, start, is_used, monkeypatch):
    calls = []
    monkeypatch.setattr(KernelBackend, "may_use_cublas", classmethod(lambda _, spec, *__: cublas.serves(spec)))
    monkeypatch.setattr(engine, "engine_for", engine.engine_for.__wrapped__)
    monkeypatch.setattr(engine, "_ENGINES", {})
    monkeypatch.setattr(cublas.Cublas, "__call__", lambda self, x, out: calls.append(len(x)))
    case = Case("dense", n, 16)
    x = case.inputs(2)
    case.layer("triton")(x, out=x.new_empty(start + 2 * n)[start:].view(2, n))
    assert calls == [2] * is_used


@pytest.mark.gpu
def test_a_process_s_first_product_can_be_in_a_graph():
    program = """
import torch, surefoot as sf
x = torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")
layers, graph = [sf.Linear(sf.Weight.dense(x), bias=bias) for bias in (None, x[0] * 32)], torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    results = [linear(x) for linear in layers]
graph.replay()
print(*(int(y[-1, -1]) for y in results))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["4096", "4128"]
