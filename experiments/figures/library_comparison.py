"""Error and spread against ε and n, with each verdict in the legend."""

from collections.abc import Iterator
from itertools import product

import pandas as pd
from matplotlib.figure import Figure

from experiments.figures import style

_MEASURES = {"absolute_error": "mean absolute error", "spread": "spread (standard deviation)"}


def draw(results: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    for bound, name in (("fixed", "library-comparison"), ("max(data)", "library-comparison-max")):
        yield name, _figure(results[results.upper_bound == bound], bound)


def _figure(results: pd.DataFrame, bound: str) -> Figure:
    figure, panels = style.panels(2, 2, 5.6, sharex="col", sharey="row")
    for axes, (measure, varied) in zip(panels, product(_MEASURES, ("epsilon", "n")), strict=True):
        sweep = results[results.varied == varied]
        for number, (library, rows) in enumerate(sweep.groupby("library", sort=False)):
            label = f"{library}: {rows.verdict.iloc[0].replace('_', ' ')}"
            # Several libraries nearly coincide, so each is drawn smaller than the one below it.
            look = style.look(number)
            look.update(markersize=8 - number, mfc="none", linewidth=1)
            axes.plot(rows[varied], rows[measure], label=label, **look)
        held = (
            f"n = {sweep.n.iloc[0]:,}" if varied == "epsilon" else f"ε = {sweep.epsilon.iloc[0]:g}"
        )
        axes.set(xlabel=f"{varied.replace('epsilon', 'ε')}, at {held}", ylabel=_MEASURES[measure])
        style.log_x(axes, sweep[varied])
        style.log_y(axes)
        axes.label_outer()
    figure.suptitle(f"Upper bound: {bound}", fontsize=10)
    style.legend(figure, 3)
    return figure
