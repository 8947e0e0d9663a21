"""Range checks for parameters. Each returns the value in the type that the numerics expect."""

import math
import numbers

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpaudit.theory.errors import ParameterError

Floats = NDArray[np.float64]


def within(name: str, values: ArrayLike, low: float, high: float) -> Floats:
    """The values as an array, each between ``low`` and ``high`` inclusive and none NaN."""
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ParameterError(f"{name} must be a number, not {values!r}.") from None
    valid = (array >= low) & (array <= high)
    if not valid.all():
        wanted = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        bad = None if values is None else float(array[~valid].flat[0])
        raise ParameterError(f"{name} must be {wanted}, not {bad}.")
    return array


def number(name: str, value: float, low: float = 0.0, high: float = math.inf) -> float:
    """One finite number between ``low`` and ``high`` inclusive."""
    array = within(name, value, low, high)
    if array.ndim or not math.isfinite(array):
        raise ParameterError(f"{name} must be one finite number, not {value!r}.")
    return float(array)


def probability(name: str, value: float) -> float:
    """One number between 0 and 1 inclusive."""
    return number(name, value, 0.0, 1.0)


def below_one(name: str, value: float) -> float:
    """One number in [0, 1), as a δ must be to promise anything."""
    checked = probability(name, value)
    if checked == 1:
        raise ParameterError(f"{name} must be below 1: at 1 it promises nothing.")
    return checked


def count(name: str, value: float, least: int = 0) -> int:
    """A whole number. A float such as 1e4 passes."""
    whole = isinstance(value, numbers.Real) and 0 <= value < 2**63 and value == int(value)
    if not whole or value < least:
        raise ParameterError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
