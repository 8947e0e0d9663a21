"""Plots and tables as data, so that a saved report can be shown again without computing."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

Style = Literal["line", "points", "steps", "bars", "reference", "limit"]
_BINS = 50
_TAIL = 0.001


@dataclass(frozen=True)
class Series:
    """Points of one colour. Those that are not finite are left out.

    `reference` is a dashed line, and `limit` one with the region above it shaded as forbidden.
    `x` may hold labels for `bars`. `low` and `high` are an interval around `y`.
    """

    label: str
    x: Iterable[Any]
    y: Iterable[float]
    style: Style = "line"
    low: Iterable[float] = ()
    high: Iterable[float] = ()

    def __post_init__(self) -> None:
        names = ["x", "y", *(["low", "high"] if len(tuple(self.low)) else [])]
        points = [
            point
            for point in zip(*(map(_plain, getattr(self, name)) for name in names), strict=True)
            if all(isinstance(value, str) or math.isfinite(value) for value in point)
        ]
        columns = dict(zip(names, zip(*points, strict=True), strict=False))
        for name in ("x", "y", "low", "high"):
            object.__setattr__(self, name, columns.get(name, ()))


@dataclass(frozen=True)
class Plot:
    """One picture on the page."""

    title: str
    x_label: str
    y_label: str
    series: Iterable[Series]
    caption: str = ""
    log_x: bool = False
    log_y: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "series", tuple(self.series))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = {**data, "series": [Series(**one) for one in data["series"]]}
        return cls(**values)


@dataclass(frozen=True)
class Grid:
    """A short table for people, in the terminal and on the page. Format numbers beforehand."""

    title: str
    columns: Iterable[str]
    rows: Iterable[Iterable[object]]
    caption: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", tuple(map(str, self.columns)))
        object.__setattr__(self, "rows", tuple(tuple(map(str, row)) for row in self.rows))


def histogram_plot(title: str, x_label: str, samples: Mapping[str, Any], caption: str = "") -> Plot:
    """The distribution of each named array of numbers, on shared bins."""
    import numpy as np

    arrays = {
        name: np.asarray(values, dtype=np.float64).ravel() for name, values in samples.items()
    }
    finite = [values[np.abs(values) < 1e150] for values in arrays.values()]
    ends = [np.quantile(values, [_TAIL, 1 - _TAIL]) for values in finite if values.size]
    low, high = (float(np.min(ends)), float(np.max(ends))) if ends else (0.0, 0.0)
    margin = max(0.02 * (high - low), 1e-9 * abs(high)) if high > low else max(abs(high) / 10, 0.5)
    edges = np.linspace(low - margin, high + margin, _BINS + 1)
    centres = (edges[:-1] + edges[1:]) / 2
    series = [
        Series(name, centres, np.histogram(kept, edges)[0] / max(values.size, 1), "steps")
        for (name, values), kept in zip(arrays.items(), finite, strict=True)
    ]
    return Plot(title, x_label, "share", series, caption)


def _plain(value: Any) -> str | float:
    return value if isinstance(value, str) else float(f"{float(value):.10g}")
