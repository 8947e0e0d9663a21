"""Bounds in a few digits, rounded so that they stay bounds."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

from dpaudit.audit.render.text import percent


def rounded_up(value: float, digits: int = 4) -> str:
    """An upper bound in a few digits."""
    return "unbounded" if math.isinf(value) else _rounded(value, digits, ROUND_CEILING)


def rounded_down(value: float, digits: int = 4) -> str:
    """A lower bound, or an allowance, in a few digits."""
    return _rounded(value, digits, ROUND_FLOOR)


def percent_up(rate: float) -> str:
    """An upper bound on a rate, so that 50.04% never reads as a coin toss."""
    return _percent(rate, ROUND_CEILING)


def percent_down(rate: float) -> str:
    """A lower bound on a rate."""
    return _percent(rate, ROUND_FLOOR)


def _denoised(value: float) -> Decimal:
    """The value without its last digits, in which 0.1 + 0.2 exceeds 0.3."""
    return Decimal(f"{value:.14g}")


def _rounded(value: float, digits: int, rounding: str) -> str:
    short = Context(digits, rounding).create_decimal(_denoised(value))
    return f"{float(short):.{max(digits, 6)}g}"


def _percent(rate: float, rounding: str) -> str:
    nearest = percent(rate)
    if not nearest[0].isdigit():
        return nearest
    if "e" in nearest:
        return f"{_rounded(100 * rate, 2, rounding)}%"
    return percent(float(_denoised(100 * rate).quantize(Decimal(nearest[:-1]), rounding) / 100))
