"""Finds the additions of noise that protect the records, by a replay on quite other records.

If anything but those sums differs between two files of one size, then it does so between some two
neighbours on the way from one file to the other. So the replay may change every record at once.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, combinations, count

import numpy as np
import pandas as pd

from dpaudit.audit.training.pipeline.changes import Changes
from dpaudit.audit.training.pipeline.mixing import NoiseMixes, noise_mixes
from dpaudit.audit.training.pipeline.recording.log import (
    BLANKED,
    Recording,
    Rows,
    SiteKind,
    among,
    by_site,
)
from dpaudit.audit.training.pipeline.recording.plan import RunPlan
from dpaudit.audit.training.pipeline.replays import BaseRun, Changed, Replay
from dpaudit.audit.training.pipeline.running_totals import of_differences, plan_if_running
from dpaudit.audit.training.pipeline.steps import NoisySteps
from dpaudit.audit.training.watch.hooks import Line

# Runs with more work than this, in weights times records, or in sums, are measured in part.
_MOST_WORK, _MOST_SUMS = 3e8, 3000
_MOST_VALUES, _MOST_COLUMNS_TRIED = 3e6, 16
WINDOW, _LARGE_WINDOW, _LARGE_STEP = 24, 4, 1e9
# Up to four replays are as long as the window, so a run of few steps gets a narrower one.
_PARTS, _LEAST_WINDOW = 4, 6


class Revised(Exception):
    """Some addition is not what it was taken for, so the audit starts again with this plan."""

    def __init__(self, plan: RunPlan, varying: Iterable[int] = ()) -> None:
        super().__init__()
        self.plan, self.varying = plan, frozenset(varying)
        """The sites that drew noise whose scale or shape follows the records."""


@dataclass(frozen=True, eq=False)
class NoisyRun:
    """The base on the user's own file, and all that is known of its noise."""

    base: BaseRun
    changes: Changes | None
    unlike: Replay | None
    """On other records, of which the script trains on as many."""
    resizing: Replay | None
    """On other records, of which it trains on more or fewer."""
    steps: NoisySteps
    mixes: NoiseMixes
    varying: frozenset[int]
    """Sites whose noise follows the records in scale or shape, and so protects nothing."""

    @cached_property
    def noise_sites(self) -> set[int]:
        """Those that draw the noise."""
        return set(self.base.recording.draws["site"][self.mixes.draws].tolist())

    @cached_property
    def unexplained_sites(self) -> frozenset[int]:
        """Those whose draws may be noise that was not seen to be added."""
        recording = self.base.recording
        kinds = SiteKind.GAUSSIAN, SiteKind.LAPLACE, SiteKind.UNIFORM, SiteKind.OTHER
        tossed = {
            toss.draw for toss in recording.ending.tosses if toss.site in self.steps.coin_sites
        }
        sites = recording.sites(*kinds) - self.noise_sites - self.varying
        sites -= set(recording.draws["site"][sorted(tossed)].tolist())
        return frozenset(site for site in sites if not recording.ending.sites[site].initial)

    @cached_property
    def spread_lines(self) -> list[Line]:
        """Those that add one fresh draw to several values, time after time."""
        recording = self.base.recording
        sites = (site for site, rows in by_site(recording.draws).items() if len(rows) > 2)
        return sorted(set(filter(None, (recording.ending.sites[site].spread_at for site in sites))))

    @property
    def adds_noise_again(self) -> bool:
        """Whether a noisy sum gets draws of the steps once more, which may take them out."""
        if self.unlike is None:
            return False
        sums, keys = self.base.recording.sums, self.base.recording.draws["key"]
        own = sums[self.steps.sums]
        spent = np.setdiff1d(keys[own["last"]], keys[own["last"][own["passes"]]])
        later = ~sums["passes"] & ~among(sums["site"], self.steps.training_sites)
        later &= (self.unlike.moves() == 0) & np.isin(keys[sums["last"]], spent)
        return bool(2 * later.sum() > len(self.steps))

    @cached_property
    def side_sites(self) -> frozenset[int]:
        """Those that draw in most steps, but neither noise nor batches, as for dropout."""
        recording, steps = self.base.recording, self.steps
        batches = [toss for toss in recording.ending.tosses if toss.site in steps.batch_sites]
        own = {*self.noise_sites, *steps.batch_sites, *steps.sample_sites}
        own |= set(recording.draws["site"][[toss.draw for toss in batches]].tolist())
        times = {
            site: recording.draws["sums"][rows] for site, rows in by_site(recording.draws).items()
        }
        for site in recording.sites(SiteKind.COINS):
            times[site] = np.array([toss.sums for toss in recording.tosses_at(site)])
        often = {site for site, at in times.items() if 2 * len(np.unique(at)) > max(len(steps), 2)}
        return frozenset(often - own - recording.sites(SiteKind.SEED))

    @property
    def persons(self) -> int:
        """How many the file has, or 0 where the claim is for a row."""
        records = self.base.records
        return len(records.units) if records and records.unit else 0

    @property
    def trains_by_person(self) -> bool:
        """Whether its batches, if it has any, are chosen among all persons."""
        sizes = {toss.size for toss in self.steps.batches if toss}
        return self.persons > 0 and sizes <= {self.persons}

    @cached_property
    def _step_work(self) -> float:
        steps = self.steps
        sizes = [toss.size * toss.chance for toss in steps.batches if toss] or [100]
        weights = steps.recording.sums["size"][steps.sums].sum() / max(len(steps), 1)
        return float(weights * np.mean(sizes))

    @property
    def is_short(self) -> bool:
        """Whether it may be run whole for each measurement."""
        return (
            self._step_work * len(self.steps) <= _MOST_WORK and len(self.steps.sums) <= _MOST_SUMS
        )

    @property
    def window(self) -> int:
        """The steps of a measurement that need not see the whole run."""
        share = min(max(len(self.steps) // _PARTS, _LEAST_WINDOW), WINDOW)
        return min(_LARGE_WINDOW if self._step_work > _LARGE_STEP else share, len(self.steps))

    def max_steps(self, steps: int) -> int | None:
        return self.steps.counted(steps) or self.base.plan.max_steps


def find_noise(base: BaseRun, changes: Changes | None, varying: frozenset[int]) -> NoisyRun:
    """Raises `Revised` where the noise is to be followed otherwise."""
    unlike, resizing = _replay_on_others(base, changes) if changes else (None, None)
    recording, plan = base.recording, base.plan
    sums = recording.sums
    sites = _moving_sites(base, unlike)
    seeds = count(plan.entropy + 1)
    draws = frozenset(recording.sites(SiteKind.GAUSSIAN))
    steps = NoisySteps.of(recording, sums["gain"], sites)
    mixes = noise_mixes(steps, lambda: base.varied(entropy=next(seeds), redrawn=draws).recording)
    unknown = set(sums["site"][among(sums["site"], sites) & (mixes.scales == 0)].tolist())
    rescaled = {site for kind, site in (unlike.symptoms if unlike else ()) if kind is Changed.SCALE}
    if unknown:
        raise Revised(
            replace(plan, ignored=plan.ignored | unknown), drawn_for(recording, unknown & rescaled)
        )
    still = set(sums["site"][~sums["passes"]].tolist()) - sites - rescaled
    if unlike and still and any(kind is Changed.SAVED for kind, _ in unlike.symptoms):
        raise Revised(replace(plan, passed=plan.passed | still))
    if not plan.totals and mixes.shares_draws and (other := plan_if_running(base, changes, steps)):
        raise Revised(other)
    mixes = of_differences(mixes, base)
    if unlike:
        sites -= _copies(recording, sites, unlike.moves() / mixes.scales)
    steps = NoisySteps.of(recording, mixes.scales, sites)
    return NoisyRun(base, changes, unlike, resizing, steps, mixes, varying)


def drawn_for(recording: Recording, sites: set[int]) -> set[int]:
    """The sites that drew the noise of the sums at these."""
    sums = recording.sums
    return set(recording.draws["site"][sums["last"][among(sums["site"], sites)]].tolist())


def _copies(recording: Recording, sites: set[int], mus: Rows) -> set[int]:
    """Sites that only add the same draws to the same values as an earlier one, in other units."""
    rows, draws, found = by_site(recording.sums), recording.sums[["first", "last"]], set()
    for earlier, later in combinations(sorted(sites, key=lambda site: rows[site][0]), 2):
        one, other = rows[earlier], rows[later]
        same = np.array_equal(draws[one], draws[other])
        if same and np.allclose(mus[one], mus[other], 1e-2, equal_nan=True):
            found.add(later)
    return found


def _replay_on_others(base: BaseRun, changes: Changes) -> tuple[Replay | None, Replay | None]:
    """The boldest that the size of the training set does not spoil, and one that changes that."""
    resizing = None
    for table in chain(changes.unlike(), _keeping_the_size(base, changes)):
        replay = base.replay(table)
        resizing = replay if replay.resized and not replay.failed else resizing
        if _is_comparable(replay):
            return _most_telling(base, changes, replay), resizing
    return None, resizing


def _is_comparable(replay: Replay) -> bool:
    return not (replay.failed or (replay.resized and replay.symptoms))


def _keeping_the_size(base: BaseRun, changes: Changes) -> Iterator[pd.DataFrame]:
    """Only the columns change that the script neither filters by nor fails on."""
    names = list(changes.roles)[-_MOST_COLUMNS_TRIED:]
    trials = {name: base.replay(changes.turned([name]), max_steps=1) for name in names}
    if free := [name for name, trial in trials.items() if not (trial.failed or trial.resized)]:
        yield changes.turned(free)


def _most_telling(base: BaseRun, changes: Changes, first: Replay) -> Replay:
    """A choice between a few models often falls alike on two files, so a small run gets more."""
    sums, ending = base.recording.sums, base.recording.ending

    def arrays(replay: Replay) -> bool:
        saved = (keys for kind, keys in replay.symptoms if kind is Changed.SAVED)
        return not ending.saved_arrays.isdisjoint(saved)

    is_small = len(sums) <= _MOST_SUMS and sums["size"].sum() <= _MOST_VALUES
    if not is_small or not ending.outputs or arrays(first):
        return first
    further = (base.replay(table) for table in changes.one_sided())
    return next((one for one in further if _is_comparable(one) and arrays(one)), first)


def _moving_sites(base: BaseRun, unlike: Replay | None) -> set[int]:
    """Those under whose noise the records lie."""
    recording = base.recording
    sums: Rows = recording.sums
    if unlike is None:
        drawn = recording.draws["site"][sums["last"]]
        initial = [site for site, about in recording.ending.sites.items() if about.initial]
        return set(sums["site"][~sums["passes"] & ~among(drawn, initial)].tolist())
    moved = (unlike.moves() != 0) & (sums["offset"] != BLANKED)
    moved[unlike.in_step :] &= ~sums["passes"][unlike.in_step :]
    return set(sums["site"][moved].tolist())
