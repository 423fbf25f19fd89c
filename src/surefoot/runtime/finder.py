"""Finds a variant's binary: in a bundle, else in the cache, else by compiling it into the cache."""

import atexit
import functools
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from surefoot import settings
from surefoot.devices import Gpu
from surefoot.errors import BundleError
from surefoot.runtime.compiler import compile_variant
from surefoot.runtime.store import VERSION, Binary, Store
from surefoot.runtime.variant import Variant


class Found(NamedTuple):
    binary: Binary
    compiled: bool


def find(variant: Variant, gpu: Gpu) -> Found:
    misses = []
    for store in (*bundles(), _cache_in(settings.CACHE_DIR.get())):
        try:
            return Found(store.get(variant, gpu.arch), compiled=False)
        except BundleError as miss:
            misses.append(str(miss))
    require_compiler(variant, gpu, *misses)
    return _compile_once(variant, gpu.arch, writable_cache_dir())


def require_compiler(variant: Variant, gpu: Gpu, *misses: str) -> None:
    if not settings.COMPILE.get():
        advice = (
            f"Run once with {settings.COMPILE.name}=on on this kind of GPU, then keep the cache folder or name its "
            f"kernels-v{VERSION} folder in {settings.BUNDLE.name}."
        )
        problem = f"{variant.describe()} is not built for {gpu.arch}, and {settings.COMPILE.name} is off."
        raise BundleError(" ".join([problem, *misses, advice]))


def bundles() -> list[Store]:
    """The bundles that the settings name. One that cannot be opened is an error, unless the name was FlashInfer's."""
    stores = []
    for store in map(Store, settings.BUNDLE.get()):
        try:
            store.entries()
            stores.append(store)
        except BundleError as error:
            if settings.BUNDLE.source() == settings.BUNDLE.name:
                raise BundleError(f"{settings.BUNDLE.name}: {error} Name a bundle's folder, or unset it.") from None
    return stores


def writable_cache_dir() -> Path:
    folder = settings.CACHE_DIR.get()
    try:
        kernels = _cache_in(folder).folder
        kernels.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=kernels).close()
    except OSError as error:
        warnings.warn(
            f"The kernel cache {folder} is not writable ({error.strerror}), so kernels will be compiled again at the "
            f"next start. Set {settings.CACHE_DIR.name} to a writable folder.",
            stacklevel=2,
        )
        return _temporary_cache_dir()
    return folder


@functools.cache
def _temporary_cache_dir() -> Path:
    folder = tempfile.mkdtemp(prefix="surefoot-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _cache_in(folder: Path) -> Store:
    return Store(folder / f"kernels-v{VERSION}")


def _compile_once(variant: Variant, arch: str, folder: Path) -> Found:
    """Of the processes that want a kernel at the same moment, one compiles it and the others read the result."""
    cache = _cache_in(folder)
    with FileLock(folder / "locks" / f"{arch}-{variant.digest()}"):
        try:
            return Found(cache.get(variant, arch), compiled=False)
        except BundleError:
            binary = compile_variant(variant, arch, folder)
        try:
            cache.put(variant, arch, binary)
        except OSError as error:
            warnings.warn(f"A compiled kernel could not be saved in {cache.folder}: {error}.", stacklevel=2)
        return Found(binary, compiled=True)
