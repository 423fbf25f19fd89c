"""From sm90 on each kernel starts while the one before it still runs. That must never change a bit.

In each round x is written just before one of `links` and spoilt just after it, and out is read and spoilt at once.
Each round must give what the link gives if its kernels each start on an idle GPU.
"""

import functools
from unittest import mock

import pytest
import torch

import surefoot as sf
from surefoot.ops.elementwise.exports import Add
from surefoot.runtime import cuda_launch
from tests.elementwise.cases import randn
from tests.linear.case import same_bits
from tests.reliability.links import LINKS, WIDTH, shared_workspace
from tests.support import DEVICE, HALF, HAS_HOPPER, capture

pytestmark = pytest.mark.skipif(not HAS_HOPPER, reason="needs an sm90 GPU")

ROUNDS = 8


@functools.cache
def copies():
    """By PyTorch, by a short kernel of ours, and by a long one that lets the next start at once."""
    add, identity = Add(HALF, torch.device(DEVICE, 0)), torch.eye(WIDTH, dtype=HALF, device=DEVICE)
    product = sf.Linear(sf.Weight.dense(identity), batch_invariant=True, workspace=shared_workspace())
    zeros = torch.zeros(1024, WIDTH, dtype=HALF, device=DEVICE)
    return lambda source, target: target.copy_(source), lambda x, target: add(x, zeros[: len(x)], target), product


def one_kernel_at_a_time():
    real = cuda_launch.CudaLauncher.__call__

    def alone(run):
        torch.cuda.synchronize()
        return run()

    def launch(launcher, *arguments):
        with mock.patch.object(launcher, "_runs", [functools.partial(alone, run) for run in launcher._runs]):
            real(launcher, *arguments)

    return mock.patch.object(cuda_launch.CudaLauncher, "__call__", launch)


def wrong_rounds(link, tokens, repeats):
    """Half the repeats are in a graph, and half of each have another stream's products hogging the SMs."""
    sources, (x, out, junk) = randn(ROUNDS, tokens, WIDTH), 100 * randn(3, tokens, WIDTH)
    expected, found = torch.zeros(2, *sources.shape, dtype=HALF, device=DEVICE)

    def rounds(results, writers):
        for place, (source, result) in enumerate(zip(sources, results, strict=True)):
            write, read = writers[place % len(writers)], writers[place // len(writers) % len(writers)]
            write(source, x)
            link(x, out)
            if place % 2:
                read(junk, x)
            read(out, result)
            write(junk, out)

    with one_kernel_at_a_time():
        rounds(expected, copies()[:1])
    assert expected.isfinite().all()
    assert not torch.equal(expected[0], expected[1])
    eager, side, hog, wrong = functools.partial(rounds, found, copies()), torch.cuda.Stream(), randn(4096, 4096), 0
    eager()
    graph = capture(eager)
    for repeat in range(repeats):
        found.zero_()
        torch.cuda._sleep(0 if repeat % 2 else 5_000_000)  # so that the host is ahead
        if repeat // 2 % 2:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(4):
                    hog @ hog
        graph.replay() if repeat % 2 else eager()
        torch.cuda.synchronize()
        wrong += sum(not same_bits(ours + 0, right + 0) for ours, right in zip(found, expected, strict=True))
    return wrong


@pytest.mark.parametrize("tokens", [1, 20, 300])
@pytest.mark.parametrize(("build", "kind"), LINKS, ids=lambda each: getattr(each, "__name__", each))
def test_a_link_gives_the_bits_that_it_gives_alone(build, kind, tokens, cases):
    assert wrong_rounds(build(kind, tokens), tokens, cases or 12) == 0


def test_a_kernel_that_reads_too_early_is_noticed():
    """A norm reads its weight before it waits, as its docs say. Here x is the weight."""
    ones = torch.ones(1, WIDTH, dtype=HALF, device=DEVICE)
    assert wrong_rounds(lambda x, out: sf.RMSNorm(x[0])(ones, out), 1, 12) > 0
