"""Building a bundle, and verifying one. Neither needs a GPU."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from surefoot.deploy.deployment import Deployment, deployments_in
from surefoot.errors import BundleError
from surefoot.runtime import files
from surefoot.runtime.cache import Found, Job, compile_all
from surefoot.runtime.compiler import triton_version
from surefoot.runtime.finder import Miss, search
from surefoot.runtime.store import MANIFEST, Binary, Store, editing, key_of

#: Passes results through, given how many there will be.
Track = Callable[[Iterable[Found], int], Iterable[Found]]


class Built(NamedTuple):
    added: int
    compiled: int  # the others that were added came from the cache
    removed: int  # stale or damaged


class Audit(NamedTuple):
    deployments: list[Deployment]
    kernels: int
    bytes: int
    toolchains: list[dict[str, str]]
    problems: list[Miss]


def build(
    folder: Path, deployments: Sequence[Deployment], workers: int | None = None, track: Track = lambda found, _: found
) -> Built:
    """Make ``folder`` whole for ``deployments`` and for those that it already has. Only the last step changes it.

    Kernels from another Triton are replaced, so the bytes depend on the deployments and the toolchain alone.
    """
    existing = Store.open(folder) if os.path.lexists(folder / MANIFEST) else Store(folder)
    wanted = [*deployments_in(existing), *deployments]
    if not wanted:
        raise BundleError(
            f"{folder} is not a bundle that lists its models, so there is nothing to rebuild. Name a MODEL."
        )
    version = triton_version()
    if version is None:
        raise BundleError("Building a bundle needs Triton, which runs on Linux: pip install triton.")

    def is_current(binary: Binary) -> bool:
        return binary.toolchain.get("triton") == version

    jobs = _lacking(existing, wanted, is_current)
    try:
        _require_writable(folder)
        results = list(track(compile_all(jobs, is_current, workers), len(jobs))) if jobs else []
        with editing(folder) as bundle:
            removed = _remove_unusable(bundle)
            for job, result in zip(jobs, results, strict=True):
                bundle.add(*job, result.binary)
            records = {json.dumps(each.record(), sort_keys=True) for each in (*deployments_in(bundle), *wanted)}
            bundle.deployments = [json.loads(record) for record in sorted(records)]
    except OSError as error:
        raise BundleError(f"The bundle {folder} cannot be written: {files.reason(error)}.") from None
    return Built(len(jobs), sum(result.compiled for result in results), removed)


def verify(folder: Path) -> Audit:
    """Every kernel is whole and today's, and none that its models need is missing."""
    bundle = Store.open(folder)
    deployments = deployments_in(bundle)
    problems = {key: problem for key in bundle.entries if (problem := _problem_with(bundle, key))}
    reported = {key.rpartition("/")[0] for key in problems}
    for deployment in deployments:
        for variant, miss in search([bundle], deployment.variants(), deployment.gpu).misses.items():
            key = key_of(variant, deployment.gpu.arch)
            if key.rpartition("/")[0] not in reported:
                problems[key] = miss
    if not bundle.entries and not problems:
        raise BundleError(f"{folder} holds no kernels.")

    toolchains = [bundle.read(key).toolchain for key in bundle.entries if key not in problems]
    distinct = [dict(each) for each in sorted({tuple(toolchain.items()) for toolchain in toolchains})]
    names = {MANIFEST, *bundle.file_names()}
    size = sum(path.stat().st_size for path in folder.iterdir() if path.name in names and path.is_file())
    return Audit(deployments, len(bundle.entries), size, distinct, list(problems.values()))


def _lacking(bundle: Store, deployments: Sequence[Deployment], will_do: Callable[[Binary], bool]) -> list[Job]:
    jobs = dict.fromkeys(Job(variant, each.gpu.arch) for each in deployments for variant in each.variants())
    for job in list(jobs):
        with suppress(BundleError):
            bundle.check(key_of(*job))
            if will_do(bundle.get(*job)):
                del jobs[job]
    return list(jobs)


def _require_writable(folder: Path) -> None:
    """Before the compiling, and without creating the folder."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    tempfile.TemporaryFile(dir=nearest).close()


def _remove_unusable(bundle: Store) -> int:
    unusable = [key for key in bundle.entries if _problem_with(bundle, key)]
    for key in unusable:
        del bundle.entries[key]
    return len(unusable)


def _problem_with(bundle: Store, key: str) -> Miss | None:
    try:
        bundle.check(key)
    except BundleError as error:
        entry = bundle.entries[key]
        name = entry.get("variant", key) if isinstance(entry, dict) else key
        return Miss(f"{key.partition('/')[0]:.20} {name!s:.400}", str(error))
    return None
