"""Each release's programs run on today's code, and so does what that release's own code stores.

It needs git's history and compiles for minutes, so the file's name keeps it out of `make test`. `make test-releases`
runs it.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
RELEASES = ["be69e3a"]
LLAMA = {"model_type": "llama", "dtype": "bfloat16", "hidden_size": 1024, "num_attention_heads": 8}


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """A folder with its files."""
    folder = tmp_path_factory.mktemp(request.param)
    archive = subprocess.check_output(["git", "archive", request.param], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def python(code, *arguments, **settings):
    """With the package from the folder ``code``."""
    environment = os.environ | {"PYTHONPATH": str(code / "src")} | settings
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def output_of(process):
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_each_side_has_its_own_package(release):
    for code in (release, ROOT):
        assert output_of(python(code, "-c", "import surefoot; print(surefoot.__file__)")).startswith(str(code / "src"))


def test_its_examples(release):
    examples = sorted(release.glob("examples/*.py"))
    print(len(examples), "examples")
    assert examples
    for example in examples:
        assert "matches PyTorch" in output_of(python(ROOT, example))


@pytest.mark.hub
def test_the_programs_in_its_docs(release, tmp_path):
    pages = (page.read_text(encoding="utf-8") for page in (release / "README.md", *release.glob("docs/*.md")))
    programs = [blocks for page in pages if (blocks := re.findall(r"```python\n(.*?)```", page, re.DOTALL))]
    print(len(programs), "pages")
    assert programs
    for blocks in programs:
        (tmp_path / "page.py").write_text("\n".join(blocks), encoding="utf-8")
        output_of(python(ROOT, tmp_path / "page.py"))


def test_its_bundle_opens_and_is_brought_up_to_date_without_the_model(release, tmp_path):
    config, bundle = tmp_path / "config.json", tmp_path / "bundle"
    config.write_text(json.dumps(LLAMA))
    build = "-m", "surefoot", "bundle", "build", "--out", bundle
    output_of(python(release, *build, config, "--target", "h100", SUREFOOT_CACHE_DIR=str(tmp_path / "cache")))
    config.unlink()

    before = python(ROOT, "-m", "surefoot", "bundle", "verify", bundle)
    assert (before.returncode, "stale" in before.stdout + before.stderr) == (1, True)
    assert "damaged" not in before.stdout + before.stderr
    output_of(python(ROOT, *build))
    output_of(python(ROOT, "-m", "surefoot", "bundle", "verify", bundle))


def test_what_it_tuned_still_applies(release, tmp_path):
    example, cache = release / "examples/autotune.py", {"SUREFOOT_CACHE_DIR": str(tmp_path)}
    assert "tuning-v1.json" not in output_of(python(ROOT, example, **cache))
    output_of(python(release, example, SUREFOOT_AUTOTUNE="on", **cache))
    assert "tuning-v1.json" in output_of(python(ROOT, example, **cache))
