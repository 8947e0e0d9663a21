"""Draws a plot."""

import io
import textwrap
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dpaudit.audit.render.figures import Plot, Series
from dpaudit.audit.render.text import printable

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000", "#999933")
_LINE_STYLES = ("-", "--", "-.", ":")
_FORBIDDEN, _REFERENCE = "#c0392b", "#777777"
# What fits beside the axes, in characters.
_LABEL_WIDTH, _TICK_WIDTH = 44, 28
_STYLE: Any = {
    "font.size": 10,
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "dpaudit",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def draw(plot: Plot) -> bytes:
    """The plot as an SVG file. The same plot gives the same bytes."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of glyphs that the reader's browser will supply.
        figure = Figure(figsize=(5.0, 3.9), layout="constrained")
        axes = figure.subplots()
        series = [one for one in (_visible(one, plot) for one in plot.series) if one.x]
        _set_axes(axes, plot, has_points=bool(series))
        handles = _draw_all(axes, series)
        if len(series) > 1:
            labels = [_wrapped(one.label) for one in series]
            columns = 2 if max(map(len, labels)) < 30 else 1
            figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
        image = io.BytesIO()
        # The picture grows to hold any label that is wider than the figure.
        figure.savefig(image, format="svg", bbox_inches="tight", metadata={"Date": None})
    return image.getvalue()


def _set_axes(axes: Axes, plot: Plot, *, has_points: bool) -> None:
    axes.set(xlabel=_wrapped(plot.x_label), ylabel=_wrapped(plot.y_label))
    axes.grid(alpha=0.25, linewidth=0.5)
    axes.set_axisbelow(True)
    for logarithmic, name in ((plot.log_x, "x"), (plot.log_y, "y")):
        if logarithmic and has_points:
            axes.set(**{f"{name}scale": "log"})
            axis = getattr(axes, f"{name}axis")
            axis.set_major_formatter(lambda value, _: f"{value:g}")
            axis.set_minor_formatter(lambda value, _, axis=axis: _minor_label(value, axis))


def _minor_label(value: float, axis: Any) -> str:
    low, high = axis.get_view_interval()
    return f"{value:g}" if high < 30 * low and f"{value:e}"[0] in "235" else ""


def _draw_all(axes: Axes, series: list[Series]) -> list[Any]:
    bars = [one for one in series if one.style == "bars"]
    coloured = [one for one in series if one.style not in ("reference", "limit")]
    handles = []
    for one in series:
        number = coloured.index(one) if one in coloured else 0
        colour = _COLOURS[number % len(_COLOURS)]
        if one.style == "bars":
            handles.append(_draw_bars(axes, one, bars, colour))
        else:
            handles.append(_draw_line(axes, one, colour, _LINE_STYLES[number % len(_LINE_STYLES)]))
    top = axes.get_ylim()[1]
    for one in series:
        if one.style == "limit":
            x, y = list(one.x), list(one.y)
            axes.fill_between(x, y, top, color=_FORBIDDEN, alpha=0.13, linewidth=0)
            axes.set_ylim(top=top)
            axes.margins(x=0)
    return handles


def _draw_line(axes: Axes, series: Series, colour: str, dashes: str) -> Any:
    x, y = [_tick(v) if isinstance(v, str) else v for v in series.x], list(series.y)
    if series.style == "points":
        return axes.errorbar(
            x, y, _errors(series), fmt="o", color=colour, capsize=3, markersize=4, zorder=3
        )
    if series.low:
        axes.fill_between(
            x, list(series.low), list(series.high), color=colour, alpha=0.2, linewidth=0
        )
    looks: Any = {
        "line": {"color": colour, "marker": "o" if len(x) < 12 else "", "markersize": 3},
        "steps": {"color": colour, "drawstyle": "steps-mid", "linestyle": dashes},
        "reference": {"color": _REFERENCE, "linestyle": "--", "linewidth": 1},
        "limit": {"color": _FORBIDDEN},
    }
    return axes.plot(x, y, **looks[series.style])[0]


def _draw_bars(axes: Axes, series: Series, bars: list[Series], colour: str) -> Any:
    places = list(dict.fromkeys(x for one in bars for x in one.x))
    width = 0.8 / len(bars)
    offset = (bars.index(series) + 0.5) * width - 0.4
    labels = [_tick(x) if isinstance(x, str) else f"{x:g}" for x in places]
    crowded = max(map(len, labels)) * len(labels) > 50
    axes.set_xticks(
        range(len(places)), labels, rotation=35 * crowded, ha="right" if crowded else "center"
    )
    positions = [places.index(x) + offset for x in series.x]
    return axes.bar(positions, list(series.y), width, yerr=_errors(series), color=colour, capsize=2)


def _errors(series: Series) -> Any:
    if not series.low:
        return None
    y, low, high = (np.array(tuple(part)) for part in (series.y, series.low, series.high))
    return np.maximum([y - low, high - y], 0)


def _visible(series: Series, plot: Plot) -> Series:
    """Without the points that a logarithmic axis cannot show."""
    kept = [
        (not plot.log_x or x > 0) and (not plot.log_y or y > 0)
        for x, y in zip(series.x, series.y, strict=True)
    ]
    x, y, low, high = (
        [value for value, keep in zip(part, kept, strict=False) if keep]
        for part in (series.x, series.y, series.low, series.high)
    )
    return Series(series.label, x, y, series.style, low, high)


def _wrapped(label: str) -> str:
    return textwrap.fill(printable(label), _LABEL_WIDTH, max_lines=4, placeholder=" …")


def _tick(label: str) -> str:
    """Shortened in the middle, since the end may be a line number."""
    text, half = printable(label), _TICK_WIDTH // 2
    return text if len(text) <= _TICK_WIDTH else f"{text[: half - 1]}…{text[-half:]}"
