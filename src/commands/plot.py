"""`fulmen plot`: one panel for each metric, and one colour for each run."""

import math
from typing import Any

from ..errors import MisconfigurationException
from ..utils import storage
from ..utils.messages import import_extra, unknown_choice
from .curves import read_runs

_FORMATS = ("png", "svg", "pdf")
_BOOKKEEPING = ("epoch", "hp_metric")
_LINE_STYLES = ("-", "--", ":", "-.")
_MOST_MARKED_POINTS = 30


def plot(paths: list[str], output: str, metrics: list[str] | None = None) -> None:
    """Draw the runs in these folders into an image file."""
    kind = output.rpartition(".")[2].lower()
    if kind not in _FORMATS:
        raise MisconfigurationException(f"{output} names no kind of image. End it with .png, .svg or .pdf.")
    runs = read_runs(paths)
    logged = list(dict.fromkeys(name for curves in runs.values() for name in sorted(curves)))
    for name in set(metrics or ()) - set(logged):
        raise unknown_choice("--metrics", name, logged)
    names = metrics or [name for name in logged if name not in _BOOKKEEPING]
    if not names:
        raise MisconfigurationException(f"These runs logged only {logged}. Call self.log, or lower log_every_n_steps.")

    columns = min(len(names), 2 if len(names) == 4 else 3)
    rows = math.ceil(len(names) / columns)
    figure = import_extra("matplotlib.figure", "plot").Figure(
        (5 * columns, 3.4 * rows + 0.4), 130, layout="constrained"
    )
    lines: dict[str, Any] = {}
    for place, name in enumerate(names, start=1):
        panel = figure.add_subplot(rows, columns, place, title=_literal(name), xlabel="step")
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
        panel.xaxis.get_major_locator().set_params(integer=True)
        for index, (run, curves) in enumerate(runs.items()):
            if points := sorted(curves.get(name, ()), key=lambda point: point[0]):
                style = {"color": f"C{index % 10}", "linestyle": _LINE_STYLES[index // 10 % len(_LINE_STYLES)]}
                marker = "o" if len(points) <= _MOST_MARKED_POINTS else None
                (lines[run],) = panel.plot(*zip(*points, strict=True), marker=marker, markersize=4, **style)
    figure.legend(lines.values(), map(_literal, lines), loc="outside lower center", ncols=2 * columns, frameon=False)
    with storage.atomic_write(output) as file:
        figure.savefig(file, format=kind)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib would read a formula
