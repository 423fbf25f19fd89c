"""`surefoot bench`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from surefoot.cli.terminal import log, write
from surefoot.errors import SurefootError


def bench(
    case: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Cases or groups to run, as in 'decode*'. May repeat.")
    ] = None,
    rival: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Rivals to run, as in 'fa3'. Default: all installed.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=10_000, help="Timed replays of each graph.")] = 15,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw the comparison, as .svg, .png or .pdf.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One line per case.")] = False,
) -> None:
    """Time the standard cases on the GPU, beside whichever rivals are installed, and check every result."""
    import torch

    from surefoot.bench import chart, report, runner, workloads

    cases = workloads.select(case or ["*"])
    rivals = runner.select_rivals(rival or ["*"])
    if plot is not None:
        chart.require_drawable(plot, rivals)
    if not torch.cuda.is_available():
        raise SurefootError("surefoot bench times CUDA graphs, and PyTorch sees no GPU here.")
    log(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; rivals: {', '.join(rivals) or 'none'}")

    results = []
    for workload in cases:
        log(workload.name)
        results.append(runner.run(workload, rivals, repeats))
        if as_json:
            write(json.dumps(asdict(results[-1])) + "\n")
    if not as_json:
        report.print_tables(results)
    for problem in report.problems(results):
        log(problem)
    if plot is not None:
        chart.draw(results, plot, torch.cuda.get_device_name())
    if failed := [result.case for result in results if result.timings[runner.OURS].problem]:
        raise SurefootError(f"Surefoot failed on {', '.join(failed)}.")
