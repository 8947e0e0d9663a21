"""Stores the value under each addition of noise, or puts the base's value in its place.

A noisy sum may come out as any value, so both runs may be given the same one. They then take one
path, and whatever still differs between them has gone round the noise.
"""

import math
import os
from collections import Counter, defaultdict, deque
from pathlib import Path
from typing import Any, NamedTuple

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


class _Earlier(NamedTuple):
    """A sum of the last step, with some points of its two parts."""

    step: int
    value: Any
    noise: Any
    noisy: Any
    """All of its result, where the next value holds that."""


class HeldSums:
    """The noisy sums of one run."""

    def __init__(self, plan: RunPlan, folder: Path, base: Recording | None) -> None:
        self.count = 0
        self._plan, self._base = plan, base
        self._twins = by_site(base.sums) if base else {}
        self._counts: Counter[int] = Counter()
        self._met: set[int] = set()
        self._earlier: dict[tuple[int, int], deque[_Earlier]] = defaultdict(deque)
        self._kept_noise: dict[int, Any] = defaultdict(lambda: np.zeros(2))
        self._carried = base.ending.carried if base else set()
        self._shared = plan.shares.sites if plan.shares else frozenset()
        self._gaps: dict[tuple[int, int], Any] = {}
        # Unbuffered, or a fork of the script would write them again.
        self._rows, self._values = ((folder / name).open("wb", 0) for name in ("sums", "values"))

    def add(self, row: Any, noise: Any, value: Any) -> Any:
        """Completes and writes `row`. Returns what to put under the noise, or None for `value`."""
        points = points_of(noise)
        row["loudness"], row["width"] = math.sqrt(points @ points), value.itemsize
        row["twin"], row["move"], row["offset"] = -1, np.nan, ZEROS
        site, step, own = int(row["site"]), int(row["step"]), points_of(value)
        row["sketch"] = own @ np.cos(np.arange(len(own)))
        waiting = self._earlier[site, len(value)]
        earlier = waiting.popleft() if waiting and waiting[0].step < step else None
        if earlier is not None:
            change = own - earlier.value
            self._kept_noise[site] += change @ earlier.noise, earlier.noise @ earlier.noise
        if self._base is None:
            held = self._store(row, value)
        else:
            held = self._hold(row, noise, value, earlier and earlier.noisy)
        whole = held is not None and site in self._carried - self._shared
        waiting.append(_Earlier(step, own, points, held + noise if whole else None))
        self._rows.write(row.tobytes())
        self.count += 1
        return held

    def amend(self, index: int, row: Any) -> None:
        os.pwrite(self._rows.fileno(), row.tobytes(), index * SUM.itemsize)

    @property
    def carried(self) -> set[int]:
        """Sites whose value changes by the last step's noise, so that it is weights."""
        kept = self._kept_noise.items()
        return {site for site, (part, whole) in kept if 0.5 * whole < part < 1.5 * whole}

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

    def _hold(self, row: Any, noise: Any, value: Any, origin: Any) -> Any:
        site, base = int(row["site"]), self._base
        assert base is not None
        number, twins = self._counts[site], self._twins.get(site, ())
        self._counts[site] += 1
        if number >= len(twins) or (twin := base.sums[twins[number]])["size"] != len(value):
            return None
        row["twin"], row["passes"] = twins[number], twin["passes"]
        loudness, theirs = float(row["loudness"]), float(twin["loudness"])
        # What passes may be weights times inputs. If it is noise, its own sum will tell.
        row["rescaled"] = not (twin["passes"] or math.isclose(loudness, theirs, rel_tol=1e-5))
        held = base.value(twins[number])
        if twin["offset"] != BLANKED:
            # In the units of the twin's noise, since a mean and its noise share their divisor.
            is_mean = row["rescaled"] and loudness and site not in self._carried | self._shared
            own = value * (theirs / loudness) if is_mean else value
            if site in self._plan.totals:
                own = self._without_earlier_moves(site, number, own, held)
            row["move"], row["move_l1"], row["move_across"] = _moves(held, own)
            if site in self._carried and row["move"] > 0:
                # A mean of weights shrinks towards the last step's, which the first step lacks.
                row["move_across"] = (
                    row["move_across"] / 2
                    if origin is None
                    else _moves(held - origin, own - origin)[2]
                )
        if twins[number] in self._plan.nudged:
            held = (held + _NUDGE * noise).astype(held.dtype)
        if twins[number] in self._plan.raised:
            held = held + np.nan_to_num(row["gain"], nan=loudness)
        return held

    def _without_earlier_moves(self, site: int, number: int, own: Any, held: Any) -> Any:
        gap = self._gaps.pop((site, number - self._plan.totals[site]), 0)
        self._gaps[site, number] = own - held
        return own if self._plan.continued(site, number) is None else own - gap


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
