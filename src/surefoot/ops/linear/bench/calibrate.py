"""Fits the figures of `hopper_tiles.py` to this GPU: ``python -m surefoot.ops.linear.bench.calibrate``.

It times the plausible plans of every benchmark case, and prints the rates and latencies that explain those times best.
To try a new tile, add it to its table with a hopeful latency. A tile that is seldom chosen is not worth its kernel.
"""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch

from surefoot.ops.linear.backends.hopper_plans import Cost, cost_of, estimate, ranked_plans
from surefoot.ops.linear.backends.hopper_tiles import RATES, HopperTile, Latency, Rates, tiles_for
from surefoot.ops.linear.backends.kernel_backend import KernelBackend
from surefoot.ops.linear.backends.kernel_call import Kernels
from surefoot.ops.linear.backends.plans import Plan
from surefoot.ops.linear.bench import workloads
from surefoot.ops.linear.bench.case import Cases, LinearCase
from surefoot.ops.linear.bench.contenders import linears
from surefoot.tuning import timing

_MOST_PLANS, _PLAUSIBLE, _REPEATS = 12, 1.5, 3
_SHARED_ERROR = 0.6  # how much is forgiven of an error that all plans of a case share, and which changes no choice
_OUTLIER = 0.04  # a larger relative error counts linearly
_ITERATIONS = 400

#: A tile, and its latency before the fit. One tile may be in several tables, at different latencies.
Entry = tuple[HopperTile, Latency]


class Sample(NamedTuple):
    entry: Entry
    cost: Cost
    us: float


class Figures(NamedTuple):
    rates: Rates
    latencies: dict[Entry, Latency]

    def choice_among(self, samples: Sequence[Sample]) -> Sample:
        return min(samples, key=lambda each: estimate(each.cost, self.latencies[each.entry], self.rates))


def measure(case: LinearCase) -> list[Sample]:
    layers, tokens = linears(case.weights, batch_invariant=False), len(case.x)
    backend = cast(KernelBackend, layers[0]._engine.backend)
    spec, sms = backend.spec, backend.gpu.sms
    estimates = ranked_plans(spec, sms, tokens, spec.has_aligned_results)
    plans = [plan for plan, us in estimates.items() if us < _PLAUSIBLE * min(estimates.values())][:_MOST_PLANS]
    x, out = ((each.data_ptr(), each.shape[1]) for each in (case.x, case.out))

    def graph_of(plan: Plan) -> torch.cuda.CUDAGraph:
        launch = backend.launch_of(plan, tokens)
        return timing.capture(lambda layer: cast(Kernels, layers[layer]._multiply).launch(launch, x, out), case.layers)

    times = timing.graph_times({str(plan): graph_of(plan) for plan in plans}, case.layers, _REPEATS, case.reset)
    tiles = (cast(HopperTile, plan.tile) for plan in plans)
    return [
        Sample((tile, tiles_for(spec)[tile]), cost_of(plan, spec, sms, tokens), times[str(plan)].median)
        for tile, plan in zip(tiles, plans, strict=True)
    ]


def fit(cases: Sequence[Sequence[Sample]]) -> Figures:
    """In logarithms, so that errors are relative and figures positive. The fastest plans of a case weigh most."""
    samples = [sample for case in cases for sample in case]
    entries = {entry: place for place, entry in enumerate(dict.fromkeys(each.entry for each in samples))}
    entry_of = torch.tensor([entries[each.entry] for each in samples])
    case_of = torch.tensor([place for place, case in enumerate(cases) for _ in case])
    costs, times = Cost(*_doubles([each.cost for each in samples]).T), _doubles([each.us for each in samples])
    weights = (_doubles([min(each.us for each in case) for case in cases])[case_of] / times) ** 4
    rates, latencies = (_doubles(each).log().requires_grad_() for each in (RATES, [latency for _, latency in entries]))
    optimizer = torch.optim.LBFGS([rates, latencies], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def sums_by_case(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(cases)).index_add(0, case_of, values)[case_of]

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        errors = (estimate(costs, Latency(*latencies.exp()[entry_of].T), Rates(*rates.exp())) / times).log()
        errors = errors - _SHARED_ERROR * sums_by_case(weights * errors) / sums_by_case(weights)
        total = weights @ torch.nn.functional.huber_loss(errors, torch.zeros_like(errors), "none", _OUTLIER)
        total.backward()
        return total

    optimizer.step(loss)
    fitted = (Latency(*each) for each in latencies.exp().tolist())
    return Figures(Rates(*rates.exp().tolist()), dict(zip(entries, fitted, strict=True)))


def report(figures: Figures, cases: Sequence[Sequence[Sample]]) -> list[str]:
    choices = [figures.choice_among(case) for case in cases]
    losses = [choice.us / min(each.us for each in case) for choice, case in zip(choices, cases, strict=True)]
    counts, mean = Counter(choice.entry for choice in choices), statistics.geometric_mean(losses)
    return [
        _rounded(figures.rates),
        *(
            f"{entry[0]}: {_rounded(latency)}, chosen {counts[entry]} times"
            for entry, latency in figures.latencies.items()
        ),
        f"The chosen plan takes {mean:.3f} times as long as the fastest, and at worst {max(losses):.2f} times.",
    ]


def _doubles(values: Sequence[object]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _rounded(figures: Latency | Rates) -> str:
    return f"{type(figures).__name__}({', '.join(f'{name}={each:.3g}' for name, each in figures._asdict().items())})"


if __name__ == "__main__":
    measured = list(map(measure, map(Cases("cuda"), (*workloads.standard(), *workloads.cliffs()))))
    print(*report(fit(measured), measured), sep="\n")
