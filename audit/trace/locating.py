"""Finds the user's line that computes an output without noise, by watching for its two values."""

import sys
from collections import Counter
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.audit.core.location import Location
from dpaudit.audit.trace.outputs import Columns, OutputPart
from dpaudit.audit.trace.runs import TracedTarget
from dpaudit.audit.trace.tape import is_own
from dpaudit.theory.checks import Floats

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_ARRAYS, _LONGEST = (np.ndarray, pd.Series), 10_000
# A file, a line, a variable or a call on it, and how often that came before.
_Step = tuple[str, int, str, int]


def line_that_computes(
    target: TracedTarget, tables: Sequence[Any], column: int, values: Sequence[float]
) -> Location | None:
    """The last that gives each table's value, or else the one that returns. It takes two runs."""
    levels, watches = target.random_levels(), [_Watch(value) for value in values]
    for table, watch in zip(tables, watches, strict=True):
        earlier = sys.gettrace()
        sys.settrace(watch.entered)
        try:
            row = target.run(table, levels).row
        finally:
            sys.settrace(earlier)
        watch.keep_arrays_of(_beside(target.columns, column, row))
    first, second = watches
    found = [step[:2] for step in second.steps if step in first.steps] or second.returned
    return Location.of(*found[-1]) if found else None


def _beside(columns: Columns, column: int, row: Floats) -> Floats:
    """The numbers in the list or the column that holds this output."""
    own = [name[:-1] == columns.names[column][:-1] for name in columns.names]
    values = row[(columns.parts == OutputPart.NUMBER) & own]
    return np.asarray(values[~np.isnan(values)])


class _Watch:
    """Notes where the user's code assigns one value, or gets it from a call, or an array of it."""

    def __init__(self, value: float) -> None:
        # The output may have been rounded to its last digit.
        decimals = len(np.format_float_positional(value, trim="-").partition(".")[2])
        self._value, self._slack = value, 0.5 * 10.0**-decimals
        self.steps: dict[_Step, Floats | None] = {}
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

    def keep_arrays_of(self, outputs: Floats) -> None:
        """Many an array holds a small count, so one must hold the whole column of the output."""
        for step, values in list(self.steps.items()):
            if values is not None and not (
                len(values) == len(outputs)
                and np.allclose(np.sort(values), np.sort(outputs), atol=self._slack)
            ):
                del self.steps[step]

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
        elif isinstance(value, _ARRAYS) and value.ndim == 1 and len(value) <= _LONGEST:
            values = np.asarray(value)
            if values.dtype.kind in "iuf" and (abs(values - self._value) <= self._slack).any():
                self.steps[*place, self._times[place]] = values.astype(np.float64)


def _numbers(frame: FrameType) -> dict[str, Any]:
    kinds = _NUMBERS + _ARRAYS
    return {name: value for name, value in frame.f_locals.items() if isinstance(value, kinds)}


def _float(value: Any) -> float:
    """A whole number may be too large for one."""
    return float(min(max(value, -1e300), 1e300)) if isinstance(value, int) else float(value)
