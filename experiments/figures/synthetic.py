"""Utility and attack success against ε."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from experiments.figures import style


def draw(results: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    figure, panels = style.panels(1, 3, 3.9)
    utility, alone, targeted = panels
    for number, (name, both) in enumerate(results.groupby("generator", sort=False)):
        for broken, rows in both.groupby("broken"):
            look = style.look(number)
            if broken:
                look.update(linestyle="--", mfc="white")
            style.estimate(utility, rows, "epsilon", "marginal_distance", **look)
            style.estimate(alone, rows, "epsilon", "table_auc", **look)
            label = str(name).capitalize() + (", broken twin" if broken else "")
            targeted.plot(rows.epsilon, rows.epsilon_lower, label=label, **look)
    utility.axhline(results.holdout_marginal_distance[0], **style.REFERENCE)
    alone.axhline(0.5, label="other real rows (left), guessing (middle)", **style.REFERENCE)
    epsilons = sorted(set(results.epsilon))
    targeted.plot(epsilons, epsilons, label="the claim", color="black", linewidth=1)
    utility.set(title="Utility", ylabel="distance of marginals from the real table", ylim=(0, None))
    alone.set(title="Attack on one table", ylabel="AUC on ordinary rows", ylim=(0.45, 1))
    targeted.set(title="Audit of the generator", ylabel="lower bound on ε")
    for axes in panels:
        style.log_x(axes, epsilons)
        axes.set_xlabel("claimed ε")
    style.legend(figure, 3)
    yield "synthetic", figure
