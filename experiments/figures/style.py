"""What the figures share."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image  # Matplotlib writes its own PNG files with it.

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers differ too.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")
MARKERS = ("o", "s", "^", "D", "v", "P")
BOUND: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}
REFERENCE: dict[str, Any] = {"color": "#777777", "linestyle": ":", "linewidth": 1.2}
SETTINGS: Any = {
    "figure.constrained_layout.use": True,
    "savefig.dpi": 130,
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "lines.linewidth": 1.4,
    # The names of a user's groups are text, whatever signs they hold.
    "text.parse_math": False,
}


def panels(rows: int, columns: int, height: float, **sharing: Any) -> tuple[Figure, list[Axes]]:
    """A figure as wide as a page, and its axes row by row."""
    figure = Figure(figsize=(9, height))
    return figure, list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)


def save(figure: Figure, path: Path) -> None:
    """As a PNG file with a palette, which is about half the size."""
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png")
    Image.open(drawn).convert("RGB").quantize().save(path)


def look(number: int) -> dict[str, Any]:
    """The colour and marker of a series."""
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]}


def margins(rows: pd.DataFrame, name: str) -> list[pd.Series]:
    """How far an estimate's interval reaches below and above it."""
    return [rows[name] - rows[f"{name}_low"], rows[f"{name}_high"] - rows[name]]


def estimate(axes: Axes, rows: pd.DataFrame, x: str, y: str, **style: Any) -> None:
    """A line with the intervals of `y`."""
    axes.errorbar(rows[x], rows[y], margins(rows, y), elinewidth=0.9, **style)


def log_x(axes: Axes, ticks: Iterable[float]) -> None:
    """A logarithmic axis, marked with plain numbers."""
    axes.set_xscale("log")
    places = sorted(set(ticks))
    axes.set_xticks(places, [f"{place:,g}" for place in places])
    axes.set_xticks([], minor=True)


def log_y(axes: Axes) -> None:
    """Likewise, at powers of ten."""
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.set_yticks([], minor=True)


def legend(figure: Figure, columns: int) -> None:
    """One legend for all panels, below them."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns)
