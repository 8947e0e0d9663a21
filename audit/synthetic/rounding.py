"""Rounds utility figures until they describe the population, and no longer the real table.

Beside the synthetic table, an exact distance from the real one would give away its exact shares.
"""

from typing import Any

COUNT_STEP = 5
"""As statistical offices round counts, so that no rare category of one person shows."""

_STEPS = (0.01, 0.02, 0.05, 0.1)
_RATIO_STEP = 0.25


def step_for(rows: int) -> float:
    """The finest step that is at least two standard errors of a share, or else the coarsest."""
    return next((step for step in _STEPS if step * rows**0.5 >= 1), _STEPS[-1])


def rounded(figures: Any, step: float) -> Any:
    """Each fraction to the nearest `step`, and each count down to a multiple of five."""
    if isinstance(figures, dict):
        found = {key: rounded(value, step) for key, value in figures.items()}
        if figures.get("size_ratio") is not None:
            ratio = rounded(figures["size_ratio"], _RATIO_STEP)
            found["size_ratio"] = ratio if found["count"] else None
        return found
    if isinstance(figures, list):
        return [rounded(value, step) for value in figures]
    if isinstance(figures, float):
        return round(round(figures / step, 0) * step, 2) + 0.0
    return figures - figures % COUNT_STEP if isinstance(figures, int) else figures
