"""Pictures of private numbers that show their order alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.stats import rankdata

from dpaudit.audit.render.figures import Plot, Series

_BINS = 25


def rank_plot(title: str, what: str, samples: Mapping[str, Any], caption: str = "") -> Plot:
    """Where each named array of numbers lies among all of them together.

    Even a centred and scaled histogram would show how far the numbers are from a limit such as 0.
    """
    arrays = [np.asarray(values, dtype=np.float64).ravel() for values in samples.values()]
    present = [values[~np.isnan(values)] for values in arrays]
    pooled = np.concatenate(present)
    ranks = (rankdata(pooled) - 0.5) / max(len(pooled), 1)
    parts = np.split(ranks, np.cumsum([len(values) for values in present])[:-1])
    edges = np.linspace(0, 1, _BINS + 1)
    centres = (edges[:-1] + edges[1:]) / 2
    series = [
        Series(name, centres, np.histogram(part, edges)[0] / max(len(values), 1), "steps")
        for name, values, part in zip(samples, arrays, parts, strict=True)
    ]
    return Plot(title, f"rank of {what}, from lowest (0) to highest (1)", "share", series, caption)
