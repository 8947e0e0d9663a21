"""Recovery beside the baseline, as the attacker learns more."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.figures import style

_BUDGETS = {
    "in total": "ε = 0.5 in total",
    "per query": "ε = 0.5 per query",
    "no noise": "no noise",
}


def draw(results: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    scenarios = list(results.groupby("scenario", sort=False))
    widths = [rows.knows.nunique() for _, rows in scenarios]
    figure, panels = style.panels(1, len(scenarios), 4.0, sharey=True, width_ratios=widths)
    for axes, (scenario, rows) in zip(panels, scenarios, strict=True):
        steps = rows.drop_duplicates("knows")
        places = np.arange(len(steps))
        axes.hlines(steps.baseline, places - 0.35, places + 0.35, "black", label="no release")
        for number, (budget, name) in enumerate(_BUDGETS.items()):
            own = rows[rows.budget == budget]
            axes.errorbar(
                places + 0.2 * (number - 1),
                own.accuracy,
                style.margins(own, "gain"),
                linestyle="",
                label=name,
                **style.look(number),
            )
        names = [f"{step.knows}\n{step.queries} counts" for step in steps.itertuples()]
        axes.set_xticks(places, names)
        axes.set(title=str(scenario).capitalize(), xlabel="what the attacker knows")
        axes.grid(axis="x", visible=False)
    panels[0].set_ylabel("share of secrets guessed rightly,\nwith 95% interval of the gain")
    style.legend(figure, 4)
    yield "reconstruction", figure
