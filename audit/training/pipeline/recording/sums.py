"""Stores the value under each addition of noise, or puts the base's value in its place.

A noisy sum may come out as any value, so both runs may be given the same one. They then take one
path, and whatever still differs between them has gone round the noise.
"""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.audit.training.pipeline.recording.following import points_of
from dpaudit.audit.training.pipeline.recording.log import BLANKED, SUM, ZEROS, Recording, by_site
from dpaudit.audit.training.pipeline.recording.plan import RunPlan

# Past this, both runs put 0 under the noise, so that the disk does not fill with a long run.
_MOST_BYTES = 2**31
# In units of the last place. Sums of many terms, and those on a GPU, differ by several.
_ROUNDING = 30
# A clipped gradient may not change at all until the weights have moved far.
_NUDGE = 1000
_BLOCK = 2**20


class HeldSums:
    """The noisy sums of one run."""

    def __init__(self, plan: RunPlan, folder: Path, base: Recording | None) -> None:
        self.count = 0
        self._plan, self._base = plan, base
        self._twins = by_site(base.sums) if base else {}
        self._counts: Counter[int] = Counter()
        self._met: set[int] = set()
        # Unbuffered, or a fork of the script would write them again.
        self._rows, self._values = ((folder / name).open("wb", 0) for name in ("sums", "values"))

    def add(self, row: Any, noise: Any, value: Any) -> Any:
        """Completes and writes `row`. Returns what to put under the noise, or None for `value`."""
        points = points_of(noise)
        row["loudness"], row["width"] = math.sqrt(points @ points), value.itemsize
        row["twin"], row["move"], row["offset"] = -1, np.nan, ZEROS
        held = (
            self._store(row, value)
            if self._base is None
            else self._hold(row, noise, value, self._base)
        )
        self._rows.write(row.tobytes())
        self.count += 1
        return held

    def _store(self, row: Any, value: Any) -> Any:
        site = int(row["site"])
        if not value.any():
            row["passes"] = site not in self._met
            return None
        self._met.add(site)
        if self._values.tell() + value.nbytes > _MOST_BYTES:
            row["offset"] = BLANKED
            return np.zeros_like(value)
        row["offset"] = self._values.tell()
        self._values.write(np.ascontiguousarray(value).data)
        return None

    def _hold(self, row: Any, noise: Any, value: Any, base: Recording) -> Any:
        site = int(row["site"])
        number, twins = self._counts[site], self._twins.get(site, ())
        self._counts[site] += 1
        if number >= len(twins) or (twin := base.sums[twins[number]])["size"] != len(value):
            return None
        row["twin"], row["passes"] = twins[number], twin["passes"]
        loudness, theirs = float(row["loudness"]), float(twin["loudness"])
        row["rescaled"] = not math.isclose(loudness, theirs, rel_tol=1e-5)
        held = base.value(twins[number])
        if twin["offset"] != BLANKED:
            # In the units of the twin's noise, since a mean and its noise share their divisor.
            own = value * (theirs / loudness) if row["rescaled"] and loudness else value
            row["move"], row["move_l1"], row["move_across"] = _moves(held, own)
        if twins[number] in self._plan.nudged:
            held = (held + _NUDGE * noise).astype(held.dtype)
        if twins[number] in self._plan.raised:
            held = held + np.nan_to_num(row["gain"], nan=loudness)
        return held


def new_row() -> Any:
    return np.zeros(1, SUM)[0]


def _moves(held: Any, own: Any) -> tuple[float, float, float]:
    """Each is 0 where only rounding parts the two."""
    if np.array_equal(held, own):
        return 0.0, 0.0, 0.0
    squares = total = along = size = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, len(held), _BLOCK):
            part = own[start : start + _BLOCK].astype(np.float64)
            gap = held[start : start + _BLOCK] - part
            squares, total = squares + gap @ gap, total + np.abs(gap).sum()
            along, size = along + gap @ part, size + part @ part
    if not math.isfinite(squares):
        return np.nan, np.nan, np.nan
    # Single precision may lie behind a value in double.
    if squares <= size * (_ROUNDING * np.finfo(np.float32).eps) ** 2:
        return 0.0, 0.0, 0.0
    # A mean over one record fewer is between 1 and 2 times too large.
    share = min(max(-along / size, 0.0), 0.5) if size else 0.0
    across = max(squares + 2 * share * along + share**2 * size, 0.0)
    return math.sqrt(squares), float(total), math.sqrt(across)
