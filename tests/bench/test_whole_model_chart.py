"""The chart of whole models."""

import json

import typer
from typer.testing import CliRunner

from surefoot.bench import whole_model_chart

TIMES = {"step of 1": (7.25, 5.5), "step of 64": (9.75, 8.5), "init engine": (72_000, 10_000)}


def draw(folder, **models):
    lines = (
        {"model": model, "measure": measure, "ms": dict(zip(("default", "surefoot"), times, strict=False))}
        for model, measures in models.items()
        for measure, times in measures.items()
    )
    (folder / "lines").write_text("".join(f"{json.dumps(line)}\r\n\r\n" for line in lines), encoding="utf-8-sig")
    app = typer.Typer()
    app.command()(whole_model_chart.main)
    return CliRunner().invoke(app, [str(folder / "lines"), "--out", str(folder / "chart.svg")])


def test_it_has_each_figure_of_the_models_that_both_engines_finished(tmp_path):
    assert draw(tmp_path, **{"$whole$": TIMES, "unfinished": TIMES | {"init engine": (1,)}}).exit_code == 0
    text = (tmp_path / "chart.svg").read_text(encoding="utf-8")
    assert all(f">{label}<" in text for label in ("$whole$", 7.25, 5.5, 9.75, 8.5, 72, 10))
    assert "unfinished" not in text


def test_lines_with_nothing_to_compare_are_refused(tmp_path):
    result = draw(tmp_path, alone={"step of 1": (1,)})
    assert (result.exit_code, "no model has" in result.output) == (2, True)
