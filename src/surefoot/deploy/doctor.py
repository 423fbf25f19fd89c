"""Would serving work here? The host, the settings, the bundles, and each operation built and tried."""

import importlib.metadata
import platform
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

import surefoot
from surefoot import settings
from surefoot.deploy.deployment import Deployment, layers_of, stand_ins
from surefoot.deploy.memory import memory_for
from surefoot.deploy.records import deployments_in
from surefoot.deploy.tuning import StaleResult, stale_results, winning_variants
from surefoot.devices import Gpu, gpu_of, resolve
from surefoot.errors import BundleError, InputError, SettingsError, SurefootError, warn
from surefoot.ops import operator_of, operators
from surefoot.ops.limits import Limits
from surefoot.ops.model import AttentionLayer, LinearLayer, Model
from surefoot.runtime import finder
from surefoot.runtime.cache import open_cache
from surefoot.runtime.cuda_driver import driver_version
from surefoot.runtime.loader import stats
from surefoot.runtime.store import Store
from surefoot.tuning import table

# What is tried when neither the caller nor a bundle names a model.
_EXAMPLE = Model(
    "an example model",
    {AttentionLayer(q_heads=32, kv_heads=8, head_dim=128): 32},
    128_256,
    torch.float16,
    linear={LinearLayer(4096, 4096): 32},
)
_PACKAGES = ("triton", "transformers", "vllm")


@dataclass
class SettingReport:
    name: str
    value: str | None  # None if it cannot be parsed
    source: str  # a variable, or "default"


@dataclass
class Coverage:
    deployment: str
    needed: int
    bundled: int
    gaps: str  # why the bundles supply none of the others


@dataclass
class Operation:
    name: str
    backend: str | None = None
    explanation: str | None = None
    problem: str | None = None


@dataclass
class Report:
    host: dict[str, str | None]
    settings: list[SettingReport] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    # On what is left out or not tried, which attention and sampling do not need.
    notes: list[str] = field(default_factory=list)
    stale_tuning: list[StaleResult] = field(default_factory=list)
    stats: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # each would make serving fail


def examine(model: Model | None, limits: Limits, target: Gpu | None = None, needs_all: bool = False) -> Report:
    """Operations run on this host. Bundles are held against ``target``, else its GPU, else their own targets.

    Unless the server ``needs_all`` of a model's kernels, the lack of an optional one is only a note.
    """
    device = resolve("cuda" if torch.cuda.is_available() else "cpu")
    local = gpu_of(device) if device.type == "cuda" else None
    driver = driver_version() if local and local.capability else None
    report = Report(_host(local, driver))
    report.settings = [_read(setting, report.problems) for setting in settings.ALL]
    if report.problems:
        return report
    try:
        stores = finder.bundles()
        deployments = _deployments(model, stores, target or local) if stores or target else []
    except SurefootError as error:
        report.problems.append(str(error))
        return report

    if local is None and target is None and (stores or not settings.COMPILE.get()):
        warn("PyTorch sees no GPU, so no kernel was run. --target names the GPU to check for.")
    is_for_here = not deployments or (local is not None and target is None)
    cuda, unbundled = driver[0] if driver and is_for_here else None, set()
    for deployment in deployments:
        _check_coverage(report, deployment if needs_all else deployment.required(), stores, cuda)
        if not needs_all:
            unbundled |= _note_optional_gaps(report, deployment, stores, cuda)
        if not is_for_here:
            report.problems += _setting_problems(_one_model(deployment), limits)
    with settings.set_aside([settings.RECORD, *(() if is_for_here else _host_settings())]):
        for spec in stand_ins(_specs_to_try(model, deployments)):
            if spec not in unbundled:
                _try(report, spec, limits, device)
    for operator in operators():
        if parts := model and operator.left_out(model):
            report.notes.append(f"Left out of {operator.name}: {'; '.join(parts)}.")
    report.problems += [f"{each.name}: {each.problem}" for each in report.operations if each.problem]
    report.stale_tuning = stale_results(deployments or _as_served_here(model, local), table.folders())
    report.stats = stats()
    return report


def _host(gpu: Gpu | None, driver: tuple[int, int] | None) -> dict[str, str | None]:
    host = {
        "gpu": f"{gpu.name} ({gpu.arch}, {gpu.sms} SMs)" if gpu else None,
        "driver": f"CUDA {driver[0]}.{driver[1]}" if driver else None,
        "surefoot": surefoot.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **dict.fromkeys(_PACKAGES),
    }
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            host[package] = importlib.metadata.version(package)
    return host


def _read(setting: settings.Setting[Any], problems: list[str]) -> SettingReport:
    value = None
    try:
        value = setting.show()
    except SettingsError as error:
        problems.append(str(error))
    return SettingReport(setting.name, value, setting.source() or "default")


def _deployments(model: Model | None, stores: Sequence[Store], gpu: Gpu | None) -> list[Deployment]:
    recorded = [deployment for store in stores for deployment in deployments_in(store)]
    if model:
        return [Deployment.of(model, each) for each in ([gpu] if gpu else dict.fromkeys(d.gpu for d in recorded))]
    if gpu:
        recorded = [each for each in recorded if each.gpu.arch == gpu.arch] or recorded
        recorded = [each.on(gpu) for each in recorded] or [Deployment.of(_EXAMPLE, gpu)]
    return list(dict.fromkeys(recorded))


def _as_served_here(model: Model | None, local: Gpu | None) -> list[Deployment]:
    """Nothing where this GPU has no kernels for it."""
    with suppress(InputError):
        return [Deployment.of(model or _EXAMPLE, local)] if local else []
    return []


def _check_coverage(report: Report, required: Deployment, stores: Sequence[Store], driver: int | None) -> None:
    """With a ``driver`` it is for this host, whose cache may fill a gap. Another host will not have that cache."""
    folders = table.folders() if driver else [store.folder for store in stores]
    tuned = {key: result for folder in reversed(folders) for key, result in table.results_in(folder).items()}
    gpu = required.gpu
    variants = list(dict.fromkeys([*required.needed(), *winning_variants(required, tuned)]))
    binaries, misses = finder.search(stores, variants, gpu, driver)
    gaps = finder.describe_misses(misses.values()) if stores else ""
    report.coverage.append(Coverage(required.describe(), len(variants), len(binaries), gaps))
    if driver:
        misses = finder.search([open_cache(settings.CACHE_DIR.get())], list(misses), gpu, driver).misses
    if misses and (reason := finder.why_no_compiler()):
        problem = f"{required.family} on {gpu.name} lacks {len(misses)} of its kernels, and {reason}."
        report.problems.append(f"{problem} {finder.how_to_build(gpu, stores)}")


def _note_optional_gaps(
    report: Report, deployment: Deployment, stores: Sequence[Store], driver: int | None
) -> set[Hashable]:
    """Returns the stand-ins that the bundles cannot serve. To try one would compile what the server may never use."""
    gpu, required, unbundled = deployment.gpu, set(deployment.required().specs), set()
    for operator in operators() if stores else ():
        own = stand_ins(spec for each, spec in deployment if each is operator and spec not in required)
        needs = {spec: operator.default_variants(spec, gpu, operator.backends.named_by_setting()) for spec in own}
        variants = list(dict.fromkeys(variant for each in needs.values() for variant in each))
        if misses := finder.search(stores, variants, gpu, driver).misses:
            unbundled |= {spec for spec, needed in needs.items() if misses.keys() & needed}
            part, others = (
                (f"{operator.name} kernels for", "`surefoot generate` on a GPU")
                if operator.is_optional
                else ("kernels for the vision tower of", "Transformers")
            )
            report.notes.append(
                f"The bundles lack {len(misses)} {part} {deployment.family} on {gpu.name}. "
                f"--attention-backend CUSTOM serves without them, but --attention-backend SUREFOOT and {others} "
                "need them. Add them with: surefoot bundle build MODEL --target GPU --out DIR"
            )
    return unbundled


def _host_settings() -> list[settings.Setting[Any]]:
    """What suits another host may be impossible on this one."""
    return [settings.WORKSPACE_BYTES, *filter(None, (operator.backends.setting for operator in operators()))]


def _setting_problems(deployment: Deployment, limits: Limits) -> Iterator[str]:
    """Of the backends and the ceiling, on a GPU that is not here to try them."""
    gpu = deployment.gpu
    for spec in stand_ins(deployment.specs):
        operator = operator_of(spec)
        setting = operator.backends.setting
        if setting is None or (name := setting.get()) == "auto":
            continue
        if reason := operator.backends[name].fit(spec, gpu).unsupported_reason:
            yield f"{setting.name}={name} cannot serve {operator.describe(spec)} on {gpu.name}: {reason}."
    try:
        memory_for(deployment, limits)
    except SurefootError as error:
        yield f"{deployment.family} on {gpu.name}: {error}"


def _specs_to_try(model: Model | None, deployments: Sequence[Deployment]) -> Iterable[Hashable]:
    if model or not deployments:
        return layers_of(model or _EXAMPLE)
    specs = dict.fromkeys(spec for deployment in deployments for spec in _one_model(deployment).specs)
    return sorted(specs, key=lambda spec: operators().index(operator_of(spec)))


def _one_model(deployment: Deployment) -> Deployment:
    """No server runs a whole catalogue, so the example stands for it."""
    return Deployment.of(_EXAMPLE, deployment.gpu) if deployment.is_catalogue else deployment


def _try(report: Report, spec: Hashable, limits: Limits, device: torch.device) -> None:
    operator = operator_of(spec)
    operation = Operation(f"{operator.name}, {operator.describe(spec)}")
    try:
        server = operator.build(spec, limits, device)
        operation.backend, operation.explanation = server.backend, server.explain()
        operation.problem = operator.self_test(server)
    except (SurefootError, RuntimeError) as error:  # PyTorch reports a GPU's faults as RuntimeError
        if operator.is_optional and isinstance(error, BundleError) and (reason := finder.why_no_compiler()):
            report.notes.append(f"Not tried: {operation.name}. Its kernels are not built, and {reason}.")
            return
        operation.problem = str(error)
    report.operations.append(operation)
