"""The fit of the Hopper planner's figures."""

import random

import pytest
import torch

from surefoot.ops.linear.backends.hopper_plans import cost_of, estimate, ranked_plans
from surefoot.ops.linear.backends.hopper_tiles import DENSE, RATES, Latency
from surefoot.ops.linear.bench import calibrate, workloads
from surefoot.ops.linear.bench.case import Cases
from surefoot.ops.linear.spec import LinearSpec
from tests.support import HAS_HOPPER


def test_it_finds_the_figures_of_another_gpu():
    draw = random.Random(0)
    rates = RATES._replace(memory=1.4 * RATES.memory)
    latencies = {tile: Latency(*(each * draw.uniform(0.6, 1.4) for each in latency)) for tile, latency in DENSE.items()}

    def samples_of(workload):
        spec = LinearSpec(n=workload.matrix.n, k=workload.matrix.k, weight_dtype=torch.bfloat16)
        for plan in list(ranked_plans(spec, 132, workload.tokens, True))[:8]:
            cost = cost_of(plan, spec, 132, workload.tokens)
            yield calibrate.Sample((plan.tile, DENSE[plan.tile]), cost, estimate(cost, latencies[plan.tile], rates))

    cases = [list(samples_of(each)) for each in workloads.cliffs()[::4] if each.matrix.format == workloads.BF16]
    assert max(case[0].us / min(each.us for each in case) for case in cases) > 1.1, "the table would do"
    figures = calibrate.fit(cases)
    assert figures.rates.memory == pytest.approx(rates.memory, rel=0.01)
    assert calibrate.report(figures, cases)[-1].endswith("1.000 times as long as the fastest, and at worst 1.00 times.")


@pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")
def test_it_times_several_plans_that_compute_the_product():
    case = Cases("cuda", layers=1)(workloads.LinearWorkload("", "", workloads.Matrix(workloads.BLOCK, 1024, 2048), 20))
    samples = []

    def measuring(_):
        samples.extend(calibrate.measure(case))
        return case.out

    assert case.check(measuring)[1]
    assert len({each.entry for each in samples}) > 1
    assert all(each.us > 1 for each in samples)
