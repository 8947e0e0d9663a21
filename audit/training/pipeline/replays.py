"""Runs of the script on tables, and what differs between a run and its replay."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.training.pipeline.launching import Launcher
from dpaudit.audit.training.pipeline.recording.log import BLANKED, Recording, Rows, SiteKind
from dpaudit.audit.training.pipeline.recording.plan import RunPlan
from dpaudit.audit.training.pipeline.records import PrivateRecords


class Changed(Enum):
    """What may differ though all noisy sums are held. The later may follow from the earlier."""

    SHAPE = auto()
    SCALE = auto()
    CHANCE = auto()
    STEPS = auto()
    SAVED = auto()
    PRINTED = auto()


Symptom = tuple[Changed, Any]
"""With the site, the keys of the saved value or the line that prints."""


@dataclass(frozen=True, eq=False)
class BaseRun:
    """A run that makes its own draws and sums. No `table` stands for the user's own file."""

    launcher: Launcher
    records: PrivateRecords | None
    plan: RunPlan
    table: pd.DataFrame | None = None

    @cached_property
    def recording(self) -> Recording:
        return self._record(self.table, self.plan)

    @property
    def failed(self) -> bool:
        return self.recording.ending.failure is not None

    def varied(self, table: pd.DataFrame | None = None, **changes: Any) -> "BaseRun":
        """Another base."""
        own = self.table if table is None else table
        return replace(self, table=own, plan=replace(self.plan, **changes))

    def replay(self, table: pd.DataFrame | None = None, **changes: Any) -> "Replay":
        """With this run's draws and noisy sums, on the same table unless another is given."""
        plan = replace(self.plan, base=self.recording.folder, **changes)
        recording = self._record(self.table if table is None else table, plan)
        return Replay(self.recording, recording, plan.max_steps == self.plan.max_steps, table)

    def _record(self, table: pd.DataFrame | None, plan: RunPlan) -> Recording:
        content = b""
        if self.records is not None:
            try:
                content = self.records.content(table)
            except InputError:
                return Recording(self.launcher.nowhere)  # The format cannot hold a made-up value.
        return self.launcher.record(content, plan)


@dataclass(frozen=True, eq=False)
class Replay:
    """`whole` says that it was to run as far as its base."""

    base: Recording
    own: Recording
    whole: bool
    table: pd.DataFrame | None

    @property
    def failed(self) -> bool:
        return self.own.ending.failure is not None

    @cached_property
    def in_step(self) -> int:
        """How many of its first sums stand where the base's do."""
        own, base = self.own.sums, self.base.sums
        count = min(len(own), len(base))
        alike = own["twin"][:count] == np.arange(count)
        alike &= own["tosses"][:count] == base["tosses"][:count]
        return int(np.argmin(np.append(alike, False)))

    def moves(self, kind: str = "move") -> Rows:
        """For each of the base's sums. NaN where it is unknown."""
        moves = np.full(len(self.base.sums), np.nan)
        # With a client more or fewer, each total would take shares from the next round.
        if not self.whole or self.own.ending.counted_shares == self.base.ending.counted_shares:
            moves[: self.in_step] = self.own.sums[kind][: self.in_step]
        moves[self.base.sums["offset"] == BLANKED] = np.nan
        return moves

    @cached_property
    def resized(self) -> bool:
        """Whether the script trains on another number of records."""
        own, base = _largest_populations(self.own), _largest_populations(self.base)
        return any(own[kind] != base[kind] for kind in own.keys() & base.keys())

    @cached_property
    def reordered(self) -> bool:
        """Whether it shuffles groups of other sizes, so that other records stand in each place."""
        own, base = (one.draws[["site", "population"]] for one in (self.own, self.base))
        return self.resized or not set(own.tolist()) <= set(base.tolist())

    @cached_property
    def symptoms(self) -> set[Symptom]:
        return set(self._symptoms())

    def _symptoms(self) -> Iterator[Symptom]:
        own, base, count = self.own.sums, self.base.sums, self.in_step
        for site in np.unique(own["site"][:count][own["rescaled"][:count]]):
            yield Changed.SCALE, int(site)
        if count < min(len(own), len(base)) and own["site"][count] == base["site"][count]:
            differs = own["size"][count] != base["size"][count]
            yield Changed.SHAPE if differs else Changed.STEPS, int(base["site"][count])
        elif count < len(own) or (self.whole and count < len(base)):
            yield Changed.STEPS, int((own if count < len(own) else base)["site"][count])
        mine, theirs = self.own.ending, self.base.ending
        for site in self.base.sites(SiteKind.COINS):
            pairs = zip(self.own.tosses_at(site), self.base.tosses_at(site), strict=False)
            if any(one.chance != other.chance for one, other in pairs):
                yield Changed.CHANCE, site
        if self.whole:
            for keys in _differing(mine.outputs, theirs.outputs):
                yield Changed.SAVED, keys
            for line in _differing(mine.printed, theirs.printed):
                yield Changed.PRINTED, line


def _differing(first: dict[Any, str], second: dict[Any, str]) -> set[Any]:
    return {key for key, _ in first.items() ^ second.items()}


def _largest_populations(recording: Recording) -> dict[int, int]:
    """Of each place that picks batches, or else of all shuffles."""
    sizes: dict[int, int] = {}
    for toss in recording.ending.tosses:
        sizes[toss.site] = max(sizes.get(toss.site, 0), toss.size)
    repeated = {site: size for site, size in sizes.items() if len(recording.tosses_at(site)) > 1}
    last = recording.draws["population"][recording.draws["population"] > 0][-1:]
    return repeated or ({0: int(last[0])} if len(last) else {})
