"""Requests arrive, grow and leave, for as many steps as ``--cases`` says."""

import sys

import pytest
import torch

from tests.reliability.serving import REQUESTS, Server
from tests.reliability.usage import usage
from tests.support import HAS_GPU

SAMPLES = 200 if HAS_GPU else 20


@pytest.mark.skipif(sys.platform != "linux", reason="reads its memory from /proc")
def test_a_server_stays_right_and_does_not_grow(cases):
    server, steps = Server(), cases or (5000 if HAS_GPU else 100)
    # The checks wait for the end, so that their own allocations do not count.
    outs, works = server.out.repeat(SAMPLES, 1, 1, 1), torch.full((SAMPLES, REQUESTS, 3), 0)
    samples = {step: sample for sample, step in enumerate(range(steps - 1, -1, -max(1, steps // SAMPLES))[:SAMPLES])}

    def serve(some):
        for step in some:
            if (work := server.step()) and step in samples:
                outs[samples[step]], works[samples[step], : len(work)] = server.out, torch.tensor(work)
        while server.running:
            server.release(server.running[0])
        return usage()

    before, after = serve(range(steps // 5)), serve(range(steps // 5, steps))
    print(f"{server.steps} steps, {server.finished} requests", before, after, sep="\n")
    assert (after["kernels"], after["gpu bytes"]) == (before["kernels"], before["gpu bytes"])
    assert after["python blocks"] - before["python blocks"] < 500
    assert after["resident bytes"] - before["resident bytes"] < 4 << 20

    assert server.wrong_tokens == 0
    assert works[:, 0, 1].count_nonzero() > len(samples) // 2
    for work, out in zip(works, outs, strict=True):
        server.check(work[work[:, 1] > 0].tolist(), out)
