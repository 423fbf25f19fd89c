"""`surefoot doctor`."""

import importlib.util
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from surefoot.cli import options
from surefoot.cli.terminal import log, write, write_json
from surefoot.cli.tune_report import stale_lines
from surefoot.errors import InputError, SurefootError

if TYPE_CHECKING:
    from surefoot.deploy.doctor import Report
    from surefoot.deploy.servers import Server
    from surefoot.deploy.verdict import Verdict
    from surefoot.deploy.vllm_start_up import StartUp


def doctor(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help=f"{options.MODEL_HELP} Default: those of the bundles.")
    ] = None,
    target: Annotated[str | None, typer.Option(help="Hold the bundles against this GPU or architecture.")] = None,
    max_requests: options.MaxRequests = 256,
    max_tokens: options.MaxTokens = 8192,
    max_context: options.MaxContext = 131072,
    tp: options.Tp = 1,
    dtype: options.Dtype = "auto",
    kv_dtype: options.KvDtype = "auto",
    page_size: options.PageSize = 16,
    batch_invariant: options.BatchInvariant = False,
    server: options.ServerName = None,
    attention_backend: Annotated[
        str, typer.Option(help="As given to vLLM. SUREFOOT also needs the kernels of linear layers, experts and norms.")
    ] = "CUSTOM",
    as_json: options.Json = False,
) -> None:
    """Show the host, the settings, the bundles and the backends, and test them. Exits with 1 if serving would fail."""
    from surefoot.deploy import verdict as verdicts
    from surefoot.deploy.doctor import examine
    from surefoot.deploy.errors import CannotTellError, NotServedError
    from surefoot.deploy.servers import Server, limits_under, why_not_under_vllm, why_tower_stays
    from surefoot.deploy.vllm_start_up import start_up_of
    from surefoot.ops.limits import Limits
    from surefoot.runtime.finder import why_no_compiler

    if attention_backend.upper() not in ("SUREFOOT", "CUSTOM"):
        raise InputError(f"--attention-backend is {attention_backend!r}; it must be SUREFOOT or CUSTOM.")
    gpu = None if target is None else options.parse_target(target)
    limits = Limits(max_requests=max_requests, max_tokens=max_tokens, max_context=max_context)
    servers = _likely_servers(page_size, gpu is None) if server is None else [options.parse_server(server)]
    served, verdict, start_up = None, None, None
    if model is None:
        options.refuse_without_model(tp, dtype, kv_dtype, page_size, batch_invariant)
        if server is not None:
            raise InputError("--server needs a MODEL to apply to. Name one, or drop it.")
    else:
        if len(servers) > 1:
            log("warning: This checks for vLLM and for other programs. --server vllm or --server library chooses one.")
        try:
            served = options.model_from(model, tp, dtype, kv_dtype, page_size, batch_invariant, servers)
            verdict, limits = verdicts.served(served), limits_under(servers[0], served, limits)
        except (NotServedError, CannotTellError) as error:
            verdict = verdicts.refused(error)
        if served and servers[0] is Server.VLLM and not why_not_under_vllm(served):
            start_up = start_up_of(model, served, tp, gpu or options.local_gpu())
    place = gpu or options.local_gpu()
    if served and place and servers == [Server.VLLM] and (reason := why_tower_stays(served, place)):
        log(f"warning: The vision tower stays vLLM's, so it is not checked: {reason}.")
        served = served.without_tower()
    report = examine(served, limits, gpu, needs_all=attention_backend.upper() == "SUREFOOT")
    if verdict and verdict.verdict == "not served":
        report.problems.append(verdict.reason)
    elif verdict and verdict.verdict == "cannot tell" and (reason := why_no_compiler()):
        report.problems.append(f"The bundles may lack this model's kernels, and {reason}. {verdict.reason}")
    if as_json:
        stale = [each._asdict() for each in report.stale_tuning]
        judged = {"verdict": verdict and verdict.verdict, "model": verdict and _facts(verdict)}
        under_vllm = {"vllm_start_up": start_up and asdict(start_up)}
        write_json({"ok": not report.problems, **asdict(report), "stale_tuning": stale, **judged, **under_vllm})
    else:
        write("".join(f"{line}\n" for line in _lines(report, gpu.name if gpu else None, verdict, start_up)))
    if report.problems:
        raise SurefootError("\n".join(["Serving would fail.", *report.problems]))


def _likely_servers(page_size: int, is_for_here: bool) -> "list[Server]":
    """Another page size may be a program's real one, or vLLM's --block-size, so then both must be provided for."""
    from surefoot.deploy.servers import VLLM_PAGE_SIZE, Server

    if is_for_here and options.local_gpu() and importlib.util.find_spec("vllm") is None:
        return [Server.LIBRARY]
    return [Server.VLLM] if page_size == VLLM_PAGE_SIZE else list(Server)


def _facts(verdict: "Verdict") -> dict[str, object]:
    return {name: value for name, value in asdict(verdict).items() if name != "verdict"}


def _start_up_lines(start_up: "StartUp") -> Iterator[str]:
    yield "\nvLLM's start-up with --attention-backend SUREFOOT"
    yield f"  By default vLLM runs this model {'with' if start_up.torch_compile else 'without'} torch.compile."
    for source in start_up.sources:
        switches = " ".join((*source.environment, *source.flags))
        yield f"  {source.name}: {source.explanation}{f' ({switches})' if switches else ''}"
    yield f"  To start with none of these autotuning or downloading:\n    {start_up.command}"


def _lines(
    report: "Report", target: str | None, verdict: "Verdict | None", start_up: "StartUp | None"
) -> Iterator[str]:
    yield "Host"
    yield from (f"  {name:<14}{value or 'none'}" for name, value in report.host.items())
    yield "\nSettings"
    for setting in report.settings:
        source = {"default": "default", setting.name: "set"}.get(setting.source, f"from {setting.source}")
        yield f"  {setting.name:<26}{setting.value or 'INVALID'} ({source})"
    if report.coverage:
        yield "\nBundles"
    for coverage in report.coverage:
        yield f"  {coverage.bundled} of {coverage.needed} kernels for {coverage.deployment}"
        yield from textwrap.indent(coverage.gaps, "    ").splitlines()
    for operation in report.operations:
        yield f"\n{operation.name[0].upper()}{operation.name[1:]}"
        yield from textwrap.indent(operation.explanation or "could not be built", "  ").splitlines()
        yield f"  self-test: {'FAILED' if operation.problem else 'passed'}"
    if report.notes:
        yield "\nNotes"
    yield from (f"  {note}" for note in report.notes)
    yield from stale_lines(report.stale_tuning)
    if start_up:
        yield from _start_up_lines(start_up)
    if verdict and verdict.verdict != "served":
        yield "\nNothing above was checked for this model."
    elif not report.problems:
        place = "this GPU" if report.host["gpu"] else "the CPU; PyTorch sees no GPU"
        yield (
            "\nLoaded {loaded} kernels, and compiled {compiled}.".format(**report.stats) + f" Serving works on {place}."
        )
        if target:
            yield f"The kernels and the settings suit {target}."
    if verdict:
        yield f"\nVerdict: {verdict.verdict}. {verdict.reason}"
