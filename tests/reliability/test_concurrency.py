"""Threads, streams and processes."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import surefoot as sf
from tests.attention.scenario import Scenario
from tests.linear.case import Case
from tests.support import DEVICE, HAS_GPU, ints

STEPS = 500 if HAS_GPU else 10


@pytest.mark.parametrize("backend", ["auto", pytest.param("triton", marks=pytest.mark.gpu)])
def test_threads_start_together_and_serve_their_own_streams(backend, nothing_loaded):
    """They share every kernel. None has touched CUDA before, and the first stays on the default stream."""
    cases = [Scenario([(1, 2000 + 500 * index), (30, 30)]) for index in range(3)]
    logits, filters = torch.randn(3, 4, 1000, device=DEVICE), {"top_p": 0.9, "seeds": ints(range(4), torch.int64)}
    streams, start = [None, *(torch.cuda.Stream() if HAS_GPU else None for _ in range(2))], threading.Barrier(3)
    getattr(torch, DEVICE).synchronize()

    def serve(case, rows, stream):
        start.wait()
        if stream is not None:
            torch.cuda.set_stream(stream)
        attention, sampler = case.server(backend), sf.Sampler(1000, device=DEVICE)
        results = []
        for step in range(STEPS):
            attention.plan(case.batch)
            results.append((attention(case.q, case.cache), sampler(rows, positions=step, **filters)))
        return results

    with ThreadPoolExecutor(3) as pool:
        served = list(pool.map(serve, cases, logits, streams))
    getattr(torch, DEVICE).synchronize()
    for case, rows, results in zip(cases, logits, served, strict=True):
        case.assert_matches(results[0][0])
        for step, (out, tokens) in enumerate(results):
            assert torch.equal(out, results[0][0])
            assert torch.equal(tokens, sf.sample(rows, positions=step, **filters))


@pytest.mark.parametrize("backend", ["auto", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", ["dense", "block-dynamic"])
def test_threads_build_linear_layers_together_and_serve_their_own_streams(backend, form):
    """The layers are alike, so they share an engine. On a GPU, a dense layer's 300 tokens go to cuBLAS."""
    cases = [Case(form, 88, 2064, exact=True) for _ in range(3)]
    inputs = [[case.inputs(tokens) for tokens in (1, 20, 300)] for case in cases]
    streams, start = [None, *(torch.cuda.Stream() if HAS_GPU else None for _ in range(2))], threading.Barrier(3)
    getattr(torch, DEVICE).synchronize()

    def serve(case, batches, stream):
        start.wait()
        if stream is not None:
            torch.cuda.set_stream(stream)
        linear = case.layer(backend)
        return [linear(batches[step % 3]) for step in range(STEPS)]

    with ThreadPoolExecutor(3) as pool:
        served = list(pool.map(serve, cases, inputs, streams))
    getattr(torch, DEVICE).synchronize()
    for case, batches, results in zip(cases, inputs, served, strict=True):
        for place, x in enumerate(batches):
            case.assert_matches(x, results[place])
            assert all(torch.equal(y, results[place]) for y in results[place::3])
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


@pytest.mark.gpu
def test_a_linear_layer_can_be_a_thread_s_first_use_of_cuda():
    case = Case("block-dynamic", exact=True)
    linear, x = case.layer(), case.inputs(20)
    out = x.new_zeros(20, case.n)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(linear, x, out).result()
    case.assert_matches(x, out)


@pytest.mark.gpu
def test_a_launch_can_be_a_thread_s_first_use_of_cuda():
    case, logits = Scenario([(1, 2000), (30, 30)]), torch.randn(4, 1000, device=DEVICE)
    attention, sampler = case.server("auto"), sf.Sampler(1000)
    out, tokens = torch.zeros_like(case.q), ints([-9] * 4, torch.int64)
    for call in (lambda: attention(case.q, case.cache, out=out), lambda: sampler(logits, out=tokens, top_k=1, seeds=0)):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(call).result()
    case.assert_matches(out)
    assert torch.equal(tokens, logits.argmax(-1))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_and_a_spawned_worker(request):
    command = [sys.executable, "-m", "tests.reliability.workers"]
    assert subprocess.check_output(command, text=True, cwd=request.config.rootpath).split() == ["999", "999"]


@pytest.mark.gpu
def test_a_fork_after_cuda_has_started_is_named_as_the_cause():
    program = """
import os, torch, surefoot as sf
torch.zeros(1, device="cuda")
if not os.fork():
    try:
        sf.Sampler(1000)
    except sf.InputError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "forked" in subprocess.check_output([sys.executable, "-c", program], text=True)
