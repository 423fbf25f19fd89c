import pytest

from surefoot.runtime.cache import KERNELS
from surefoot.tuning import search, subject


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(search, "_attempted", set())
    yield tmp_path / "cache"
    subject.forget_stored()


@pytest.fixture
def shared_kernels(cache, pytestconfig):
    shared = pytestconfig.kernel_cache / KERNELS
    shared.mkdir(parents=True, exist_ok=True)
    cache.mkdir()
    (cache / KERNELS).symlink_to(shared)


@pytest.fixture
def tuning(monkeypatch):
    monkeypatch.setenv("SUREFOOT_AUTOTUNE", "on")
