"""Attack success beside utility, one line for each defence."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.figures import style

_ATTACKS = ("repeating", "rewording", "reconstruction")


def draw(results: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    figure, (success, error) = style.panels(1, 2, 4.6, sharey=True, width_ratios=[3, 2])
    places = np.arange(len(results))
    for number, attack in enumerate(_ATTACKS):
        success.errorbar(
            results[attack],
            places + 0.22 * (number - 1),
            xerr=style.margins(results, attack),
            linestyle="",
            label=attack,
            **style.look(number),
        )
    success.axvline(0.5, label="guessing", **style.REFERENCE)
    success.axvline(results.claimed_bound[0], label="the most that the claim allows", **style.BOUND)
    success.set(title="Attack success", xlabel="accuracy on fair bits, with 95% interval")
    success.set_xlim(0.4, 1.02)
    success.set_yticks(places, results.defence)
    success.invert_yaxis()
    bars = error.barh(
        places, results.error, 0.6, xerr=style.margins(results, "error"), color="#999"
    )
    refused = [f"{1 - share:.0%} refused" if share < 0.995 else "" for share in results.answered]
    error.bar_label(bars, refused, padding=4)
    error.set(title="An honest analyst's error", xlabel="mean error, as a share of the range")
    style.legend(figure, 5)
    yield "defences", figure
