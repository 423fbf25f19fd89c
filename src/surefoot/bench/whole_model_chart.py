"""Draws saved lines of `whole_model`: ``python -m surefoot.bench.whole_model_chart FILE... --out chart.svg``."""

import json
from pathlib import Path
from typing import Annotated

import typer

from surefoot.bench import chart
from surefoot.bench.whole_model import DEFAULT
from surefoot.ops.benchmark import OURS

#: By measure: a title, and the milliseconds in its unit.
_PANELS = {
    "step of 1": ("Decode step, 1 request (ms)", 1),
    "step of 64": ("Decode step, 64 requests (ms)", 1),
    "init engine": ("Start-up, “init engine” (s)", 1000),
}
_BARS = ((DEFAULT, "vLLM's defaults", "0.72", -0.2), (OURS, "--attention-backend SUREFOOT", "C0", 0.2))


def main(
    files: Annotated[list[typer.FileText], typer.Argument(encoding="utf-8-sig")],
    out: Annotated[Path, typer.Option(help="An .svg, .png or .pdf.")],
) -> None:
    """A row for each model that has all three measures, of both engines. Shorter bars are better."""
    chart.require_drawable(out, [DEFAULT])
    from matplotlib.figure import Figure

    lines = (json.loads(line) for file in files for line in file if line.strip())
    times = {(line["model"], line["measure"]): line["ms"] for line in lines if {DEFAULT, OURS} <= set(line["ms"])}
    models = [
        name for name in dict.fromkeys(name for name, _ in times) if all((name, each) in times for each in _PANELS)
    ]
    if not models:
        raise typer.BadParameter(f"no model has {', '.join(_PANELS)} for both {DEFAULT} and {OURS}.")

    figure = Figure(figsize=(10, 1 + 0.48 * len(models)), layout="constrained")
    for axes, (measure, (title, unit)) in zip(figure.subplots(1, 3, sharey=True), _PANELS.items(), strict=True):
        for engine, label, colour, offset in _BARS:
            values = [times[name, measure][engine] / unit for name in models]
            bars = axes.barh([row + offset for row in range(len(models))], values, 0.38, color=colour, label=label)
            axes.bar_label(bars, fmt="%.3g", padding=3, fontsize=8)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set_yticks(range(len(models)), models, fontsize=9, parse_math=False)
        axes.set(xticks=[], xmargin=0.15, ylim=(len(models) - 0.5, -0.5))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    chart.save(figure, out)


if __name__ == "__main__":
    typer.run(main)
