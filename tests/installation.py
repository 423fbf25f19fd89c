"""Installed as users install it, the commands work away from the checkout.

Slow, so the file's name keeps it out of `make test`. `make test-install` runs it.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.hub

ROOT = Path(__file__).parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(folder, *command):
    """As from a new shell, with an empty kernel cache."""
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    environment["SUREFOOT_CACHE_DIR"] = str(folder / "cache")
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def build_wheel(folder):
    run(folder, sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "wheels", ROOT)
    (wheel,) = folder.glob("wheels/*.whl")
    return wheel


@pytest.fixture(scope="module", params=["wheel", "git"])
def folder(request, tmp_path_factory):
    """Its ``venv`` has a Surefoot of its own, and borrows the dependencies of this Python, which are gigabytes."""
    folder = tmp_path_factory.mktemp(request.param)
    run(folder, sys.executable, "-m", "venv", "venv")
    url = build_wheel(folder).as_uri() if request.param == "wheel" else f"git+{ROOT.as_uri()}"
    run(folder, "venv/bin/pip", "install", "--no-deps", url)
    # A plain path, so that the .pth files in there, which point to the checkout, are not read.
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    yield folder
    shutil.rmtree(folder)


def test_the_checkout_is_out_of_reach(folder):
    program = "import sys, surefoot; print(surefoot.__file__, *sys.path, sep='\\n')"
    package, *path = map(Path, run(folder, "venv/bin/python", "-c", program).splitlines())
    assert package.is_relative_to(folder)
    assert ROOT / "src" not in path


def test_the_data_files_are_installed(folder):
    tracked = run(ROOT / "src", "git", "ls-tree", "-r", "--name-only", "HEAD", "surefoot").splitlines()
    data = [name for name in tracked if not name.endswith(".py")]
    (packages,) = folder.glob("venv/lib/*/site-packages")
    assert data
    assert [name for name in data if not (packages / name).exists()] == []


def test_generate(folder):
    options = "--temperature", "0", "--max-new-tokens", "12"
    assert "Paris" in run(folder, "venv/bin/surefoot", "generate", "What is the capital of France?", *options)


def test_bundle_build(folder):
    options = "--target", "h100", "--out", "bundle", "--json"
    report = json.loads(run(folder, "venv/bin/surefoot", "bundle", "build", MODEL, *options))
    assert report["ok"]
    assert report["compiled"] == report["kernels"] == len(list(folder.glob("bundle/*.cubin"))) > 0
