"""Would serving work here? The host, the settings, the bundles, and each operation built and tried."""

import importlib.metadata
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch

import surefoot
from surefoot import settings
from surefoot.attention.hopper.tiles import hopper_obstacle
from surefoot.attention.server import PagedAttention
from surefoot.attention.spec import AttentionSpec, Limits
from surefoot.attention.workspace import workspace_bytes
from surefoot.deploy import self_test
from surefoot.deploy.deployment import Deployment, deployments_in, describe_spec
from surefoot.deploy.memory import memory_for
from surefoot.deploy.model import Model
from surefoot.devices import Gpu, gpu_of, resolve
from surefoot.errors import SettingsError, SurefootError, warn
from surefoot.runtime import finder
from surefoot.runtime.cache import open_cache
from surefoot.runtime.cuda_driver import driver_version
from surefoot.runtime.loader import stats
from surefoot.runtime.store import Store
from surefoot.sampling.sampler import Sampler

Served = TypeVar("Served", PagedAttention, Sampler)

# What is tried when neither the caller nor a bundle names a model.
_EXAMPLE_SPEC, _EXAMPLE_VOCAB = AttentionSpec(q_heads=32, kv_heads=8, head_dim=128, dtype=torch.float16), 128_256
_PACKAGES = ("triton", "transformers", "vllm")
# What suits another host may be impossible on this one.
_HOST_SETTINGS = (settings.ATTENTION, settings.SAMPLER, settings.WORKSPACE_BYTES)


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
    stats: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # each would make serving fail


def examine(model: Model | None, limits: Limits, target: Gpu | None = None) -> Report:
    """Operations run on this host. Bundles are held against ``target``, else its GPU, else their own targets."""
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
    for deployment in deployments:
        _check_coverage(report, deployment, stores, driver[0] if driver and is_for_here else None)
        if not is_for_here:
            report.problems += _setting_problems(deployment, limits)
    with settings.set_aside(() if is_for_here else _HOST_SETTINGS):
        report.operations = _try_operations(_shapes(model, deployments), limits, device)
    report.problems += [f"{each.name}: {each.problem}" for each in report.operations if each.problem]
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
        recorded = [replace(each, gpu=gpu) for each in recorded] or [_example(gpu)]
    return list(dict.fromkeys(recorded))


def _example(gpu: Gpu) -> Deployment:
    return Deployment("an example model", (_EXAMPLE_SPEC,), _EXAMPLE_VOCAB, gpu)


def _check_coverage(report: Report, deployment: Deployment, stores: Sequence[Store], driver: int | None) -> None:
    """With a ``driver`` it is for this host, whose cache may fill a gap. Another host will not have that cache."""
    gpu, variants = deployment.gpu, deployment.variants()
    binaries, misses = finder.search(stores, variants, gpu, driver)
    gaps = finder.describe_misses(misses.values()) if stores else ""
    report.coverage.append(Coverage(deployment.describe(), len(variants), len(binaries), gaps))
    if driver:
        misses = finder.search([open_cache(settings.CACHE_DIR.get())], list(misses), gpu, driver).misses
    if misses and (obstacle := finder.compiler_obstacle()):
        problem = f"{deployment.family} on {gpu.name} lacks {len(misses)} of its kernels, and {obstacle}."
        report.problems.append(f"{problem} {finder.how_to_build(gpu, stores)}")


def _setting_problems(deployment: Deployment, limits: Limits) -> Iterator[str]:
    """Of the backend and the ceiling, on a GPU that is not here to try them."""
    gpu = deployment.gpu
    for spec in deployment.specs:
        if settings.ATTENTION.get() == "hopper" and (obstacle := hopper_obstacle(spec, gpu)):
            yield f"SUREFOOT_ATTENTION=hopper cannot serve {describe_spec(spec)} on {gpu.name}: {obstacle}."
    try:
        memory_for(deployment, limits)
    except SurefootError as error:
        yield f"{deployment.family} on {gpu.name}: {error}"


def _shapes(model: Model | None, deployments: Sequence[Deployment]) -> list[tuple[AttentionSpec, int]]:
    """Each spec to try, with its model's vocabulary."""
    if model:
        return [(spec, model.vocab) for spec in model.layers]
    return [(spec, each.vocab) for each in deployments for spec in each.specs] or [(_EXAMPLE_SPEC, _EXAMPLE_VOCAB)]


def _try_operations(
    shapes: Sequence[tuple[AttentionSpec, int]], limits: Limits, device: torch.device
) -> list[Operation]:
    operations = []
    for spec in dict.fromkeys(spec for spec, _ in shapes):
        build = partial(_attention, spec, limits, device)
        operations.append(_try(f"attention, {describe_spec(spec)}", build, self_test.check_attention))
    for vocab in dict.fromkeys(vocab for _, vocab in shapes):
        sampler = partial(Sampler, vocab, max(limits.max_requests, self_test.ROWS), device=device)
        operations.append(_try(f"sampling, {vocab:,} tokens", sampler, self_test.check_sampling))
    return operations


def _attention(spec: AttentionSpec, limits: Limits, device: torch.device) -> PagedAttention:
    """Within the server's limits, or the self-test's where those are larger. The ceiling binds only the server's."""
    workspace_bytes(spec, limits, device=device)
    news, totals = zip(*self_test.REQUESTS, strict=True)
    least = {"max_requests": len(news), "max_tokens": sum(news), "max_context": max(totals)}
    roomy = Limits(**{name: max(value, getattr(limits, name)) for name, value in least.items()})
    if roomy != limits:
        roomy = replace(roomy, max_workspace_bytes=sys.maxsize)
    return PagedAttention(spec, roomy, device=device)


def _try(name: str, build: Callable[[], Served], check: Callable[[Served], str | None]) -> Operation:
    operation = Operation(name)
    try:
        served = build()
        operation.backend, operation.explanation = served.backend, served.explain()
        operation.problem = check(served)
    except (SurefootError, RuntimeError) as error:  # PyTorch reports a GPU's faults as RuntimeError
        operation.problem = str(error)
    return operation
