"""`surefoot bundle build` and `surefoot bundle verify`."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from surefoot.cli import options
from surefoot.cli.terminal import log, write, write_json
from surefoot.cli.tune_report import stale_lines
from surefoot.errors import BundleError, InputError

if TYPE_CHECKING:
    from surefoot.devices import Gpu

T = TypeVar("T")

app = typer.Typer(no_args_is_help=True, help="Prebuilt kernels, for hosts that must not compile.")


@app.command()
def build(
    out: Annotated[str, typer.Option(metavar="DIR", help="The bundle. One that exists is added to.")],
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...", help=f"{options.MODEL_HELP} With nothing to add, DIR is brought up to date."
        ),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="The kernels of all the usual models.")] = False,
    records: Annotated[
        list[Path] | None,
        typer.Option("--record", metavar="FILE", help="What a run with SUREFOOT_RECORD=FILE asked for. May repeat."),
    ] = None,
    wheel: Annotated[bool, typer.Option("--wheel", help="Also pack the bundle for pip, as a wheel in DIR.")] = False,
    target: Annotated[
        list[str] | None, typer.Option(help="A GPU or an architecture. May repeat. Default: this host's.")
    ] = None,
    tp: options.Tp = 1,
    dtype: options.Dtype = "auto",
    kv_dtype: options.KvDtype = "auto",
    page_size: options.PageSize = 16,
    batch_invariant: options.BatchInvariant = False,
    max_requests: options.MaxRequests = 256,
    max_tokens: options.MaxTokens = 8192,
    max_context: options.MaxContext = 131072,
    jobs: Annotated[
        int | None, typer.Option(min=1, max=256, help="Compilers at once. Default: one for each core.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Compile kernels ahead: all the usual ones, those of a recorded run, or those of models. It needs no GPU."""
    from surefoot.deploy import bundle
    from surefoot.deploy.deployment import Deployment
    from surefoot.deploy.wheel import update_wheel
    from surefoot.ops.recording import read_record

    folder, adds = options.parse_folder("--out", out), bool(models or everything or records)
    if not models:
        options.refuse_without_model(tp, dtype, kv_dtype, page_size, batch_invariant)
    if target and not adds:
        raise InputError("Targets need a MODEL, --all or --record. Give --out alone to bring a bundle up to date.")
    gpus = _targets(target or []) if adds else []
    served = [options.model_from(name, tp, dtype, kv_dtype, page_size, batch_invariant) for name in models or []]
    recorded = [read_record(path) for path in records or []]
    deployments = [
        *(Deployment.catalogue(gpu) for gpu in gpus if everything),
        *(Deployment.recorded(specs, gpu) for specs in recorded for gpu in gpus),
        *(Deployment.of(model, gpu) for model in served for gpu in gpus),
    ]
    built = bundle.build(folder, deployments, jobs, _track)
    log(f"Added {built.added} kernels ({built.compiled} compiled), and removed {built.removed} outdated ones.")
    if packed := update_wheel(folder, create=wheel):
        log(f"To install it: pip install {shlex.quote(str(packed))}")
    _report(folder, as_json, {**built._asdict(), "wheel": packed and str(packed)})


@app.command()
def verify(folder: Annotated[str, typer.Argument(metavar="DIR")], as_json: options.Json = False) -> None:
    """Check that a bundle is whole, and holds this release's kernels for the models that it was built for."""
    _report(options.parse_folder("DIR", folder), as_json, {})


def _targets(names: list[str]) -> "list[Gpu]":
    targets = []
    for gpu in map(options.parse_target, names) if names else [options.local_gpu()]:
        if gpu is None:
            raise InputError("This host has no GPU, so say which the bundle is for, as in --target h100.")
        targets.append(options.bundle_target(gpu))
    return targets


def _track(results: Iterable[T], total: int) -> Iterable[T]:
    from rich.console import Console
    from rich.progress import track

    return track(results, f"Compiling {total} kernels", total, console=Console(stderr=True))


def _report(folder: Path, as_json: bool, extra: dict[str, object]) -> None:
    from surefoot.deploy import bundle
    from surefoot.deploy.records import record_of
    from surefoot.runtime.finder import describe_misses

    found = bundle.verify(folder)
    if as_json:
        problems = [problem._asdict() for problem in found.problems]
        stale = [result._asdict() for result in found.stale_tuning]
        listed = {"deployments": list(map(record_of, found.deployments)), "problems": problems, "stale_tuning": stale}
        write_json({"ok": not problems, **found._asdict(), **listed, **extra})
    else:
        tools = "; ".join(", ".join(map(" ".join, toolchain.items())) for toolchain in found.toolchains)
        state = f"{len(found.problems)} cannot be used" if found.problems else f"all usable; built with {tools}"
        write(f"{folder}: {found.kernels} kernels in {found.bytes / 2**20:.1f} MiB, {state}\n")
        write("".join(f"  {deployment.describe()}\n" for deployment in found.deployments))
        write("".join(f"{line}\n" for line in stale_lines(found.stale_tuning)))
    if found.problems:
        arguments = f"--out {shlex.quote(str(folder))}" if found.deployments else "--all --target GPU --out NEW_DIR"
        command = f"surefoot bundle build {arguments}"
        raise BundleError(f"{describe_misses(found.problems)}\nThese will never be run. To rebuild them:\n  {command}")
