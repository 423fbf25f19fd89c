"""With a GPU the kernels run compiled. Without one they run under Triton's interpreter, on CPU tensors."""

import dataclasses
import functools
import importlib.util
import os
from pathlib import Path

import hypothesis
import pytest
import torch

from surefoot.ops.attention.api import engine
from surefoot.ops.elementwise.api import engine as elementwise_engine
from surefoot.ops.linear.api import engine as linear_engine
from surefoot.ops.linear.backends import kernel_backend
from surefoot.ops.moe.api import engine as moe_engine
from surefoot.ops.moe.backends import kernel_call as moe_call
from surefoot.ops.sampling.api import engine as sampling_engine
from surefoot.runtime import chain, loader
from tests.support import HAS_GPU

collect_ignore = [] if importlib.util.find_spec("vllm") else ["vllm"]  # `make test-vllm` installs it

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="How many cases each fuzzer in tests/reliability tries.")
    parser.addoption("--slow", action="store_true", help="Without a GPU, also run the tests marked slow.")


@pytest.fixture(scope="session")
def cases(request):
    """None unless the option is given."""
    return request.config.getoption("--cases")


def pytest_configure(config):
    cache = os.environ.get("SUREFOOT_CACHE_DIR") or str(config.rootpath / ".pytest_cache" / "kernels")
    for name in list(os.environ):
        if name.startswith("SUREFOOT_") or name in ("VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE", "FLASHINFER_CUBIN_DIR"):
            del os.environ[name]
    os.environ["SUREFOOT_CACHE_DIR"], config.kernel_cache = cache, Path(cache)
    os.environ["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
    if not HAS_GPU and importlib.util.find_spec("triton"):
        _quicken_the_interpreter()


def _quicken_the_interpreter():
    """Most of its time goes on work that changes no result."""
    from triton.runtime import interpreter

    # It repeats integer arithmetic in 64 bits, for an assertion that only its debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It builds a table of types for each operation.
    look_up, remembered = interpreter._get_np_dtype, functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: look_up(kind) if kind.scalar.is_ptr() else remembered(kind.scalar)

    # It patches `triton.language` again at each call of a helper. Once a launch does.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        slow = None if HAS_GPU or config.getoption("--slow") else item.get_closest_marker("slow")
        if slow and (not slow.args or item.callspec.params["backend"] in slow.args):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """Or each worker would keep the most memory that any of its tests took."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def nothing_loaded(monkeypatch):
    caches = engine._engine, engine.record_rows, sampling_engine.engine_for, loader.load_once
    caches += linear_engine.engine_for, kernel_backend._launchers, elementwise_engine.engine_for
    caches += moe_engine.engine_for, moe_call._route_chain, chain._loaded
    monkeypatch.setattr(loader, "_kernels", {})
    monkeypatch.setattr(engine, "ENGINES", {})
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()
