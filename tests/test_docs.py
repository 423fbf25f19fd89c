"""The examples in the docs run, the links lead somewhere, and the pages of settings and of JSON keys are complete."""

import re
import runpy
from pathlib import Path

import pytest

from surefoot import settings
from tests.cli import reports

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/attention.md",
        "docs/sampling.md",
        "docs/linear.md",
        "docs/experts.md",
        "docs/elementwise.md",
        "docs/flashinfer.md",
        "docs/tuning.md",
        pytest.param("docs/transformers.md", marks=pytest.mark.hub),
    ],
)
def test_the_python_examples_run_in_order(page, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    (tmp_path / "examples.py").write_text("\n".join(examples), encoding="utf-8")  # Triton reads a kernel's source
    runpy.run_path(str(tmp_path / "examples.py"))


def test_every_setting_is_documented():
    text = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    assert set(re.findall(r"SUREFOOT_[A-Z_]+", text)) == {setting.name for setting in settings.ALL}


def test_every_json_key_is_documented():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/json.md").read_text(encoding="utf-8")))
    keys = {key for report in reports.KEYS.values() for names in report.values() for key in (names or "").split()}
    assert keys - named == set(reports.SPEC.split()) - {"dtype", "kv_dtype", "batch_invariant"}


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_link_within_the_project_has_its_file_and_heading(page):
    for name, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", prose_of(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE) if anchor else [""]
        assert anchor in (re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings), name
