"""Statistics from Google's library (python-dp), each claiming ε = 1. See docs/libraries.md."""

from pydp.algorithms.laplacian import BoundedMean, BoundedSum, Count

_BOUNDED = {"epsilon": 1.0, "lower_bound": 0.0, "upper_bound": 100.0, "dtype": "float"}


def count(ages):
    return Count(epsilon=1.0, dtype="float").quick_result(ages.tolist())


def total(ages):
    return BoundedSum(**_BOUNDED).quick_result(ages.tolist())


def mean(ages):
    return BoundedMean(**_BOUNDED).quick_result(ages.tolist())
