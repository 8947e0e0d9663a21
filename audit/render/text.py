"""Text and numbers, made fit to show."""

import math
import re

_CONTROL = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def percent(rate: float) -> str:
    """Three digits of a rate or of its distance from 1, so that 99.99% never reads as 100%."""
    nearest = min(rate, 1 - rate)
    if nearest <= 0:
        return f"{rate:.0%}"
    digits = (2 if rate < 0.5 else 1) - math.floor(math.log10(100 * nearest))
    if digits > 9:
        return f"{100 * rate:.2g}%" if rate < 0.5 else "almost 100%"
    return f"{100 * rate:.{max(digits, 1)}f}%"
