"""Finds the user's line that computes an output without noise, by watching for its two values."""

import sys
from collections import Counter
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

import numpy as np

from dpaudit.audit.core.location import Location
from dpaudit.audit.trace.runs import TracedTarget
from dpaudit.audit.trace.tape import is_own

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
# A file, a line, a variable or a call on it, and how often that came before.
_Step = tuple[str, int, str, int]


def line_that_computes(
    target: TracedTarget, tables: Sequence[Any], values: Sequence[float]
) -> Location | None:
    """The last that gives each table's value, or else the one that returns. It takes two runs."""
    levels, watches = target.random_levels(), [_Watch(value) for value in values]
    for table, watch in zip(tables, watches, strict=True):
        earlier = sys.gettrace()
        sys.settrace(watch.entered)
        try:
            target.run(table, levels)
        finally:
            sys.settrace(earlier)
    first, second = watches
    found = [step[:2] for step in second.steps if step in first.steps] or second.returned
    return Location.of(*found[-1]) if found else None


class _Watch:
    """Notes where the user's code assigns one value, or gets it from a call."""

    def __init__(self, value: float) -> None:
        # The output may have been rounded to its last digit.
        decimals = len(np.format_float_positional(value, trim="-").partition(".")[2])
        self._value, self._slack = value, 0.5 * 10.0**-decimals
        self.steps: dict[_Step, None] = {}
        self.returned: list[tuple[str, int]] = []
        self._times: Counter[tuple[str, int, str]] = Counter()
        self._own: dict[CodeType, bool] = {}
        self._before: dict[FrameType, tuple[int, dict[str, Any]]] = {}

    def entered(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._is_own(frame):
            self._before[frame] = frame.f_lineno, _numbers(frame)
            return self._in_own
        frame.f_trace_lines = False
        return self._in_library if frame.f_back and self._is_own(frame.f_back) else None

    def _is_own(self, frame: FrameType) -> bool:
        if frame.f_code not in self._own:
            self._own[frame.f_code] = is_own(frame)
        return self._own[frame.f_code]

    def _in_library(self, frame: FrameType, event: str, result: Any) -> Any:
        if event == "return" and (caller := frame.f_back):
            self._note(caller, caller.f_lineno, frame.f_code.co_name, result)
        return self._in_library

    def _in_own(self, frame: FrameType, event: str, result: Any) -> Any:
        (line, before), now = self._before[frame], _numbers(frame)
        for name, value in now.items():
            if before.get(name) is not value:
                self._note(frame, line, name, value)
        self._before[frame] = frame.f_lineno, now
        if event == "return":
            self.returned = [(frame.f_code.co_filename, frame.f_lineno)] * (result is not None)
        return self._in_own

    def _note(self, frame: FrameType, line: int, name: str, value: Any) -> None:
        place = frame.f_code.co_filename, line, name
        self._times[place] += 1
        if (
            isinstance(value, _NUMBERS)
            and -self._slack <= _float(value) - self._value <= self._slack
        ):
            self.steps[*place, self._times[place]] = None


def _numbers(frame: FrameType) -> dict[str, Any]:
    return {name: value for name, value in frame.f_locals.items() if isinstance(value, _NUMBERS)}


def _float(value: Any) -> float:
    """A whole number may be too large for one."""
    return float(min(max(value, -1e300), 1e300)) if isinstance(value, int) else float(value)
