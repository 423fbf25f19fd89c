"""`surefoot bench`."""

import platform
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from surefoot.cli.terminal import log, write_json
from surefoot.errors import InputError, SurefootError


def bench(
    case: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Cases or groups to run, as in 'decode*'. May repeat.")
    ] = None,
    rival: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Rivals to run, as in 'fa3'. Default: all installed.")
    ] = None,
    repeats: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=10_000,
            help="Timed replays of each graph. Default: 15, or fewer for some cases. 0 only compiles and checks.",
        ),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw the comparison, as .svg, .png or .pdf.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One line per case.")] = False,
) -> None:
    """Time the standard cases beside whichever rivals are installed, and check every result.

    All need a GPU but those of --case 'cpu*'.
    """
    import torch

    from surefoot.bench import chart, report, runner, summary, workloads

    cases = workloads.select(case or ["*"])
    rivals = runner.select_rivals(rival or ["*"])
    if plot is not None:
        chart.require_drawable(plot, rivals)
        if repeats == 0:
            raise InputError("--plot draws times, and --repeats 0 takes none.")
    on_cpu = [entry.on_cpu for entry in cases]
    if not all(on_cpu) and not torch.cuda.is_available():
        raise SurefootError(
            "surefoot bench times CUDA graphs, and PyTorch sees no GPU here. Only --case 'cpu*' needs none."
        )
    devices = [] if all(on_cpu) else [torch.cuda.get_device_name()]
    if any(on_cpu):
        devices.append(f"{platform.machine()} CPU (threads: {torch.get_num_threads()})")
    device = " and ".join(devices)
    log(f"{device}, PyTorch {torch.__version__}; rivals: {', '.join(rivals) or 'none'}")

    results = []
    for entry in cases:
        log(entry.workload.name)
        with redirect_stdout(sys.stderr):  # vLLM logs to stdout
            results.append(runner.run(entry, rivals, repeats))
        if as_json:
            write_json(asdict(results[-1]))
    if not as_json:
        report.print_tables(results)
    for problem in report.problems(results):
        log(problem)
    if rival and (idle := [name for name in rivals if name not in report.rivals_in(results)]):
        log(f"warning: none of these cases is one for {', '.join(idle)}.")
    summary.print_summaries(results, to_stderr=as_json)
    if plot is not None:
        chart.draw(results, plot, device)
    if failed := [result.case for result in results if runner.we_failed(result)]:
        raise SurefootError(f"Surefoot failed on {', '.join(failed)}.")
