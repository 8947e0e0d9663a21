"""Follows noise into the arithmetic of pandas and Polars, which keep only its values."""

import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import numpy as np

from dpaudit.audit.trace.additions import followed, is_followed, plain
from dpaudit.audit.trace.distributions import GAUSSIAN, LAPLACE
from dpaudit.audit.trace.tape import playing

Method = Callable[..., Any]


def stand_ins() -> Iterator[tuple[tuple[str, str], Callable[[Method], Method]]]:
    """Each module and name, and what makes the stand-in from the original."""
    for kind in ("Series", "DataFrame"):
        yield ("pandas", f"{kind}._arith_method"), _in_pandas
    for kind in ("Series", "Expr"):
        yield ("polars", f"{kind}.__add__"), partial(_in_polars, operator.add)
        yield ("polars", f"{kind}.__sub__"), partial(_in_polars, operator.sub)


def _is_following() -> bool:
    return (tape := playing()) is not None and tape.follows_noise


def _as_noise(column: Any) -> Any:
    """Its values, which are followed again if they are a whole draw's.

    Only continuous noise can be told by its values. Draws that are held at one level are equal,
    so each is taken once.
    """
    values, tape = column if is_followed(column) else np.asarray(column), playing()
    if tape is None or is_followed(values) or values.dtype != np.float64 or not values.any():
        return values
    for draw in tape.draws:
        is_free = len(draw.result) == values.size and not (draw.sums or draw.is_in_a_column)
        is_noise = is_free and draw.distribution in (LAPLACE, GAUSSIAN) and not draw.by_library
        if is_noise and not np.any(draw.location) and np.array_equal(draw.result, values.ravel()):
            draw.is_in_a_column = True
            return followed(values, tape, draw)
    return values


def _in_pandas(original: Method) -> Method:
    @wraps(original)
    def arithmetic(table: Any, other: Any, operation: Any) -> Any:
        adds = _is_following() and operation.__name__ in ("add", "radd", "sub", "rsub")
        if not (adds and _lines_up(table, other)):
            return original(table, other, operation)
        result, both = original(table, plain(other), operation), (table, other)
        if all(np.asarray(one).dtype.kind in "biuf" for one in both):
            operands = list(map(_as_noise, both))
            if any(map(is_followed, operands)):
                result.iloc[:] = plain(operation(*operands))
        return result

    return arithmetic


def _lines_up(table: Any, other: Any) -> bool:
    """A Series hands an array on as it is, and needs no help with it."""
    if type(other) is type(table):
        return all(own.equals(axis) for own, axis in zip(table.axes, other.axes, strict=True))
    return bool(table.ndim == 2 and is_followed(other) and np.shape(other) == table.shape)


def _in_polars(operation: Any, original: Method) -> Method:
    @wraps(original)
    def arithmetic(column: Any, other: Any) -> Any:
        polars, result = sys.modules["polars"], original(column, other)
        if not (_is_following() and isinstance(other, polars.Series | np.ndarray)):
            return result
        if not is_followed(noise := _as_noise(other)) or noise.dtype != np.float64:
            return result

        def total(both: Any) -> Any:
            values, noisy = both
            if values.shape != noise.shape or noisy.has_nulls():
                return noisy
            return polars.Series(noisy.name, plain(operation(values.to_numpy(), noise)))

        if isinstance(column, polars.Series):
            return total((column, result))
        return polars.map_batches([column, result], total, polars.Float64)

    return arithmetic
