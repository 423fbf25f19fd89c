"""The docs' lm_eval command against the same one on stock Transformers. `make test-lm-eval` installs lm_eval."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from surefoot.integrations.transformers.attention import recording_backends
from tests.support import HAS_GPU

pytest.importorskip("lm_eval")
pytestmark = pytest.mark.hub

ROOT = Path(__file__).parents[2]
METHODS = "loglikelihood", "generate_until"


class Run(NamedTuple):
    scores: dict
    responses: dict  # by task, those of each item
    backends: dict  # by the method of lm_eval's model, those of Surefoot that served it


def documented_command():
    text = (ROOT / "docs/transformers.md").read_text(encoding="utf-8").replace("\\\n", "")
    (command,) = re.findall(r"^python -m (\S+ lm_eval .*)", text, re.MULTILINE)
    return command


def evaluate(command, folder):
    from lm_eval.models.huggingface import HFLM

    backends = {name: set() for name in METHODS}

    def watched(method):
        def call(*arguments, **options):
            with recording_backends() as seen:
                result = method(*arguments, **options)
            backends[method.__name__] |= seen
            return result

        return call

    arguments = [*shlex.split(command), "--log_samples", "--output_path", str(folder)]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        patch.setattr(sys, "argv", list(arguments))
        patch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # it reports even local files to a server
        for name in METHODS:
            patch.setattr(HFLM, name, watched(getattr(HFLM, name)))
        runpy.run_module(arguments[0], run_name="__main__")

    (report,) = folder.rglob("results_*.json")
    scores = json.loads(report.read_text())["results"]
    samples = {task: next(folder.rglob(f"samples_{task}_*")).read_text().splitlines() for task in scores}
    responses = {task: [json.loads(line)["filtered_resps"] for line in lines] for task, lines in samples.items()}
    return Run(scores, responses, backends)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return evaluate(documented_command(), tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    command = documented_command().split(maxsplit=1)[1].replace(",attn_implementation=surefoot", "")
    return evaluate(command, tmp_path_factory.mktemp("stock"))


def test_our_attention_serves_one_run_and_not_the_other(ours, stock):
    assert ours.backends == {name: {"triton" if HAS_GPU else "torch"} for name in METHODS}
    assert stock.backends == {name: set() for name in METHODS}


def test_the_scores_are_the_stock_ones(ours, stock):
    assert ours.scores == stock.scores
    # A score of all or nothing would be too easy to match.
    assert 0 < stock.scores["quiz_choice"]["acc,none"] < 1
    assert 0 < stock.scores["quiz_generate"]["exact_match,none"] < 1


def test_each_choice_has_the_stock_log_likelihood(ours, stock):
    found, expected = (
        [float(value) for item in run.responses["quiz_choice"] for value, _ in item] for run in (ours, stock)
    )
    assert len(expected) == 18
    assert found == pytest.approx(expected, abs=1e-4)


def test_each_item_generates_the_stock_text(ours, stock):
    assert len(stock.responses["quiz_generate"]) == 6
    assert ours.responses["quiz_generate"] == stock.responses["quiz_generate"]
