"""The benchmark's results as a chart: a row for each case, and a mark for each rival's time over Surefoot's."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from surefoot.bench.report import rivals_in, speed_up
from surefoot.bench.runner import Result
from surefoot.errors import InputError, SurefootError
from surefoot.ops.benchmark import OURS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".svg", ".png", ".pdf")
_MARKERS = "osD^v<>P"
_TICKS = (0.1, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 10, 20, 50)
_ROW_INCHES = 0.23


def require_drawable(path: Path, rivals: Sequence[str]) -> None:
    """Called first, so that a mistake does not cost a whole run."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"--plot is {str(path)!r}; its name must end in {', '.join(_FORMATS)}.")
    if os.path.isdir(path) or not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        raise InputError(f"--plot is {str(path)!r}; it must name a file in a folder that exists and is writable.")
    if not rivals:
        raise InputError("--plot compares Surefoot with rivals, and none was chosen.")
    if importlib.util.find_spec("matplotlib") is None:
        raise SurefootError("--plot needs Matplotlib: pip install matplotlib.")


def draw(results: Sequence[Result], path: Path, device: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FixedLocator

    figure = Figure(figsize=(8, 1.6 + _ROW_INCHES * len(results)), layout="constrained")
    axes = figure.subplots()
    for index, rival in enumerate(rivals_in(results)):
        points = [(ratio, row) for row, result in enumerate(results) if (ratio := speed_up(result, rival))]
        if points:
            ratios, rows = zip(*points, strict=True)
            axes.scatter(ratios, rows, label=rival, marker=_MARKERS[index % len(_MARKERS)], s=28, zorder=3)

    axes.axvline(1, color="black", linewidth=1.2, label="Surefoot")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(FixedLocator(_TICKS))
    axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.set_yticks(range(len(results)), [_label(result) for result in results], fontsize=9)
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xlabel(f"Time relative to Surefoot, on an {device}. Right of the line is slower.", fontsize=9)
    axes.grid(color="0.9")
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    save(figure, path)


def save(figure: "Figure", path: Path) -> None:
    from matplotlib import rc_context

    try:
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
            figure.savefig(path, dpi=150)
    except OSError as error:
        raise SurefootError(f"The chart cannot be written to {str(path)!r}: {error.strerror}.") from None


def _label(result: Result) -> str:
    time = result.timings[OURS].us
    return f"{result.case}  ({'failed' if time is None else f'{time:.1f} µs'})"
