"""`surefoot tune`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from surefoot.cli import options, tune_report
from surefoot.cli.terminal import log, write, write_json
from surefoot.errors import InputError, SurefootError

if TYPE_CHECKING:
    from surefoot.deploy.deployment import Deployment
    from surefoot.tuning.search import Outcome
    from surefoot.tuning.subject import Subject

_INTERRUPTED = 130  # as a shell reports Ctrl-C
_LONGEST_BUDGET = 86_400

_OPERATOR_HELP = "Tune only this, such as linear or moe. May repeat. Default: attention and sampling."


def tune(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)],
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="After this, nothing more is started.")] = 300,
    explain: Annotated[
        bool, typer.Option("--explain", help="List each candidate and why it is dropped. Times nothing.")
    ] = False,
    target: Annotated[
        str | None, typer.Option(help="With --explain, a GPU's name. Default: this host's, else h100.")
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Also put the results in this bundle.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Repeat the trials that an earlier run made.")] = False,
    operators: Annotated[
        list[str] | None,
        typer.Option("--operator", metavar="NAME", help=_OPERATOR_HELP),
    ] = None,
    tp: options.Tp = 1,
    dtype: options.Dtype = "auto",
    kv_dtype: options.KvDtype = "auto",
    page_size: options.PageSize = 16,
    batch_invariant: options.BatchInvariant = False,
    as_json: options.Json = False,
) -> None:
    """Time other tiles and backends against the defaults, and store those that are clearly faster on this GPU."""
    from surefoot.deploy.deployment import Deployment
    from surefoot.deploy.tuning import subjects_of
    from surefoot.ops import NAMES
    from surefoot.runtime.finder import check_start_up

    check_start_up()
    if not 0 < budget <= _LONGEST_BUDGET:
        raise InputError(f"--budget is {budget:g}; it must be a number of seconds above 0, up to {_LONGEST_BUDGET:,}.")
    if explain and (out is not None or fresh):
        raise InputError("--explain times and stores nothing, so it takes neither --out nor --fresh.")
    if target is not None and not explain:
        raise InputError("Trials run on this host's GPU. --target goes only with --explain.")
    if unknown := [name for name in operators or () if name not in NAMES]:
        raise InputError(f"--operator is {unknown[0]!r}; it must be one of {', '.join(NAMES)}.")
    folder = None if out is None else options.parse_folder("--out", out)
    gpu = options.local_gpu() if target is None else options.parse_target(target)
    if gpu is None and not explain:
        raise SurefootError("Tuning times kernels, and PyTorch sees no GPU here. --explain needs none.")
    deployment = Deployment.of(
        options.model_from(model, tp, dtype, kv_dtype, page_size, batch_invariant), gpu or options.parse_target("h100")
    )
    subjects = subjects_of(deployment, operators or ())
    if not subjects:
        raise InputError(f"There is nothing to tune on {deployment.gpu.name}: these operators have no choice to make.")
    try:
        outcomes = _screen(subjects, budget) if explain else _tune(deployment, subjects, budget, fresh, folder)
    except KeyboardInterrupt:
        log("Interrupted. The same command resumes where this stopped.")
        raise typer.Exit(_INTERRUPTED) from None

    if as_json:
        write_json(tune_report.record(deployment, outcomes))
    else:
        write(tune_report.candidates(outcomes) + ("" if explain else tune_report.table(outcomes)))
    if not all(outcome.is_whole for outcome in outcomes):
        log(
            "Some candidates were not reached, for want of time or memory. The same command resumes where this stopped."
        )
    if not explain and (failed := [each.subject.title for each in outcomes if each.is_whole and not each.result]):
        raise SurefootError(f"The default could not be timed for {', '.join(failed)}, so nothing was stored for that.")


def _screen(subjects: "list[Subject]", budget: float) -> "list[Outcome]":
    from surefoot.tuning.screening import build_all, screen
    from surefoot.tuning.search import Outcome

    outcomes = []
    builds = build_all(subjects, time.monotonic() + budget, log)
    for subject in subjects:
        screened = screen(subject.candidates(), subject.gpu, builds)
        notes = {each.name: screened.dropped.get(each.name, "kept") for each in subject.candidates()}
        outcomes.append(Outcome(subject, notes, None, screened.is_whole))
    return outcomes


def _tune(
    deployment: "Deployment", subjects: "list[Subject]", budget: float, fresh: bool, folder: Path | None
) -> "list[Outcome]":
    from surefoot.deploy import bundle, wheel
    from surefoot.devices import resolve
    from surefoot.tuning import search, table
    from surefoot.tuning.subject import key_of

    target = folder and options.bundle_target(deployment.gpu)
    if folder:
        bundle.open_for_building(folder)
    outcomes = list(search.tune(subjects, resolve("cuda"), search.Run(budget, fresh, progress=log)))
    results = {key_of(outcome.subject): outcome.result for outcome in outcomes if outcome.result}
    if folder and target:
        log(f"Adding the model's kernels and the results to {folder}")
        bundle.build(folder, [replace(deployment, gpu=target)], tuned=results)
        wheel.update_wheel(folder)
    for key, result in results.items():
        if (first := table.look_up(key)) and first[0].winner != result.winner:
            log(f"warning: {first[1]} is read first, and has another winner. Update that bundle with --out.")
    return outcomes
