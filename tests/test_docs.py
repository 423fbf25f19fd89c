"""The examples in the docs run, and the settings page is complete."""

import re
from pathlib import Path

import pytest

from surefoot import settings

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/attention.md", "docs/sampling.md", pytest.param("docs/transformers.md", marks=pytest.mark.hub)],
)
def test_the_python_examples_run_in_order(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), page, "exec"), {})


def test_every_setting_is_documented():
    text = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    assert set(re.findall(r"SUREFOOT_[A-Z_]+", text)) == {setting.name for setting in settings.ALL}
