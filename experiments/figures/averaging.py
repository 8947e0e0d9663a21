"""Error and attack success against the number of queries."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from experiments.figures import style


def draw(results: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    figure, (error, success) = style.panels(1, 2, 3.9)
    for number, (ledger, rows) in enumerate(results.groupby("ledger")):
        name, look = "with a ledger" if ledger else "without a ledger", style.look(number)
        error.plot(rows.queries, rows.error_of_mean, linestyle="", **look)
        error.plot(rows.queries, rows.error_of_mean_in_theory, color=look["color"], linewidth=1)
        style.estimate(success, rows, "queries", "accuracy", linestyle="", label=name, **look)
        bound = f"theory, {name}"
        success.plot(rows.queries, rows.composed_bound, c=look["color"], linewidth=1, label=bound)
    success.axhline(results.claimed_bound[0], label="the most that the claim allows", **style.BOUND)
    error.set(title="Error of the mean answer", ylabel="root mean square error")
    success.set(title="Guessing one fair bit", ylabel="accuracy, with 95% interval")
    style.log_y(error)
    for axes in (error, success):
        style.log_x(axes, [1, 10, 100, 1000])
        axes.set_xlabel("queries asked")
    style.legend(figure, 3)
    yield "averaging", figure
