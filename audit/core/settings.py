"""Checks of the settings that every audit takes."""

import secrets
from numbers import Integral, Real
from typing import Any

from dpaudit.audit.core.errors import InputError


def checked_confidence(confidence: Any) -> float:
    """The confidence as a float, refused unless it lies in [0.5, 1)."""
    if not isinstance(confidence, Real) or not 0.5 <= float(confidence) < 1:
        raise InputError(
            f"confidence must be at least 0.5 and below 1, but is {confidence!r}. "
            "For 95%, give 0.95."
        )
    return float(confidence)


def checked_seed(seed: Any) -> int:
    """The user's seed, or a fresh one for the report to record."""
    if seed is None:
        return secrets.randbits(31)
    if not isinstance(seed, Integral) or isinstance(seed, bool) or int(seed) < 0:
        raise InputError(f"The seed must be a whole number of at least 0, but is {seed!r}.")
    return int(seed)


def checked_workers(workers: int | None) -> int | None:
    """The number of workers, if the user gave one."""
    if workers is not None and (not isinstance(workers, Integral) or workers < 1):
        raise InputError(f"workers must be a whole number of at least 1, but is {workers!r}.")
    return workers
