"""The attack on too little noise: many targets in one fit, which load every marginal.

A claim implies a curve for any group of records, so the targets go in or stay out together, and a
fit is still one trial. Each moves the same counts, and the bound takes a tenth of the fits.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from dpaudit.attacks.outputs.events import Event
from dpaudit.attacks.outputs.features import Kind, Sample, Sides, features_of, joined_sides, listing
from dpaudit.attacks.outputs.views import Single
from dpaudit.attacks.synthetic.marginals import (
    Layout,
    LogRatio,
    MarginalProbe,
    Marginals,
    Scoring,
    central_event,
    fit_scoring,
)
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.candidate import FrozenAttack
from dpaudit.audit.engine.goal import Goal, goal_for
from dpaudit.audit.engine.sampler import Sampler
from dpaudit.audit.engine.search import HOPEFUL, SURE, search
from dpaudit.audit.synthetic.domain import MadeUp, Record, Values
from dpaudit.audit.synthetic.games import GameMaker, GameTable, TargetGame
from dpaudit.audit.synthetic.leaks import Leak, LeakDiagnosis
from dpaudit.audit.synthetic.summaries import best_event_on
from dpaudit.theory import Curve

# Two Gaussians tell most of their distance when they are 2 to 4 standard deviations apart. Outside
# this band the group is resized, by at most that factor.
_FAINT, _SEPARATION, _PLAIN, _MOST_RESIZING = 1.0, 2.5, 4.5, 4
# The first group is the smallest that the claim lets an attack find with this rate of errors.
_ERRORS = 0.125
# Larger tables are slow to fit.
_LARGEST_GROUP, _MOST_ROWS = 200, 4000
# A probe's records must outweigh the noise in all empty cells. The rest show the relations.
_PROBE_ROWS, _PROBE_ROWS_PER_TARGET, _PROBE_REST = 400, 100, 1 / 8
# Fits on each side: of a probe, and to size a group by.
_PROBE_FITS, _SIZING_FITS = 3, 12
RUNS_TO_LEARN = 2 * (_PROBE_FITS + 2 * _SIZING_FITS)
"""The fewest with which the search can learn anything."""
_RUNS_FOR_A_CROWD = 10 * _SIZING_FITS
# Standard errors of a separation. A generator right at its claim passes them in 1 audit of 50.
_DOUBT = 2.0
_NAMES_SHOWN = 4
_NO_FITS = Sample(0, {}), Sample(0, {})


class OtherRecords(Enum):
    """The other records of a game. The first suits noisy counts best, by theory."""

    SPARSE = auto()
    """Enough targets to keep their counts above 0, among usual records that fix the total."""
    EVEN = auto()
    """As many of each, for a generator that takes votes or returns few rows."""
    COMMON = auto()
    """So many targets that the group lifts them over a threshold on rare values."""


# Copies of the target, in standard deviations of the noise. Thresholds are two or three.
_COMPANY = {OtherRecords.SPARSE: 0.9, OtherRecords.EVEN: 0.9, OtherRecords.COMMON: 1.8}
# Astride a threshold, the target comes out in half of the fits.
_MOSTLY_HIDDEN = 0.65
# Copies of each crossed record, and of all together, for each usual one. More would thin out the
# target's rows in a sample.
_CROSSED, _ALL_CROSSED = 0.5, 2.0
# They count from at least so many usual records, so that their own noise matters little.
_USUAL_PER_NOISE = 6
# The part of the usual records that stays, so that the table grows little.
_BESIDE_CROSSED = 0.6
# The search measures a separation to about a tenth, so another crowd must lead by more.
_HANDICAP = 0.9


@dataclass(frozen=True)
class GroupGame:
    """A crowd of two kinds of record, with `size` more targets or without them."""

    target: Record
    usual: Record
    size: int
    company: int
    """The copies of the target on both tables."""
    others: int
    """The copies of the usual record on both."""
    replaces: bool
    """Whether as many more usual records take the group's place."""
    reader: MarginalProbe | Marginals
    crossed: tuple[tuple[Record, int], ...] = ()
    """Records on both with just one of the target's values, and how many copies of each.

    A generator may keep a pair of columns as the odds of one given the other. The target's count
    then shows only beside such records.
    """

    def tables(self, values: Values, /) -> tuple[GameTable[Any], GameTable[Any]]:
        """With the group, then without."""
        records, copies = zip(*self._crowd, strict=True)
        both = np.array([*records, self.target, self.usual])
        first, second = (
            GameTable(values.table(np.repeat(both, (*copies, *own), axis=0)), self.reader)
            for own in ((self.size, 0), (0, self.size * self.replaces))
        )
        return first, second

    @property
    def _crowd(self) -> tuple[tuple[Record, int], ...]:
        return (self.usual, self.others), *self.crossed, (self.target, self.company)

    def witness(self, values: Values) -> dict[str, Any]:
        """That of one target, but for their number."""
        rival = self.usual if self.replaces else None
        idea = "a record that loads every marginal"
        return TargetGame(idea, self.target, rival, self._crowd, copies=self.size).witness(values)


@dataclass(eq=False)
class GroupCandidate:
    """A game in the search, and what its fits have taught."""

    claim: Claim
    crowd: OtherRecords
    game: GroupGame
    marginals: Marginals
    sides: Sides = _NO_FITS
    scoring: Scoring | None = None

    @property
    def goal(self) -> Goal:
        size = self.game.size
        return goal_for(self.claim if size == 1 else self.claim.curve.group(size))

    def merit(self, caution: float) -> float:
        """The separation for each target, beyond that of the claim's best attack."""
        if self.scoring is None:
            return -math.inf
        separation = self.scoring.separation - caution * self.scoring.error
        separation *= 1.0 if self.crowd is OtherRecords.SPARSE else _HANDICAP
        return separation / self.game.size - _separation(self.claim.curve)

    @property
    def is_under_a_threshold(self) -> bool:
        """Whether it is meant to stand astride one, and the target mostly fails to come out."""
        if self.crowd is not OtherRecords.COMMON:
            return False
        hidden = np.mean([self.marginals.share_without_target(side) for side in self.sides])
        return bool(hidden > _MOSTLY_HIDDEN)

    def best_size(self) -> int:
        """Its own, unless the sides are too close together or too far apart."""
        size, scoring = self.game.size, self.scoring
        if scoring is None:
            return size
        # The first size is the one at which the claim can fall, so it is not given up lightly.
        least = _FAINT - scoring.error if size <= _first_size(self.claim) else _SEPARATION - 1
        if least <= scoring.separation <= _PLAIN + scoring.error:
            return size
        # Few fits overstate a wide gap, and a group that is too small loses more than a large one.
        aim = _SEPARATION if scoring.separation < least else (_SEPARATION + _PLAIN) / 2
        factor = aim / max(scoring.separation, aim / _MOST_RESIZING)
        return int(np.clip(round(size * factor), 1, _LARGEST_GROUP))

    def attacks(self) -> list[FrozenAttack]:
        """One for each kind of noise, and one for each score of the user's that does better.

        Gaussian noise shows best at a central threshold, and Laplace noise in a tail.
        """
        assert self.scoring is not None
        best = partial(best_event_on, sides=self.sides, goal=self.goal, caution=HOPEFUL)
        tail = best(self.scoring.laplace)
        scores = (best(Single(f)) for f in features_of(self.sides) if f.kind is Kind.SCORE)
        events = [central_event(self.scoring.gaussian, self.sides), tail.event]
        events += [one.event for one in scores if one.merit > tail.merit]
        return [FrozenAttack(event, self._describe(event), 1 / len(events)) for event in events]

    @property
    def errors(self) -> float:
        """The rate of each kind that the central threshold should have on fresh fits."""
        assert self.scoring is not None
        return float(ndtr(-self.scoring.separation / 2))

    def beats_claim(self) -> bool:
        """Whether the sides seem further apart than the claim allows of this group."""
        assert self.scoring is not None
        allowed = _separation(self.claim.curve.group(self.game.size))
        return self.scoring.separation - _DOUBT * self.scoring.error > allowed

    def _describe(self, event: Event) -> str:
        """An attack in words, by the marginals that it reads."""
        view, names = event.binning.view, self.marginals.names
        if not isinstance(view, LogRatio):
            name = view.features[0].describe()
        else:
            kept = (" × ".join(repr(names[at]) for at in one) for one in self.marginals.kept)
            noise = "Laplace" if np.isfinite(view.high).all() else "Gaussian"
            name = f"the likelihood ratio of {listing(kept, _NAMES_SHOWN)} under {noise} noise"
        size = self.game.size
        return event.condition_on(name, lambda _: None) + f", for {size:,} targets" * (size > 1)

    def diagnose(self, event: Event, fresh: Sides) -> LeakDiagnosis:
        """Blames the columns that beat the claim alone, or one joint table, or all together."""
        if not isinstance(view := event.binning.view, LogRatio):
            return LeakDiagnosis(Leak.UNEXPLAINED)
        goal = self.goal
        alone = [
            columns
            for columns, feature in zip(self.marginals.places, view.features, strict=True)
            if best_event_on(Single(feature), fresh, goal, SURE).merit > goal.bar
        ]
        if singles := [columns[0] for columns in alone if len(columns) == 1]:
            return LeakDiagnosis.among(Leak.TOO_LITTLE_NOISE, singles)
        if columns := self.marginals.main_one(view, fresh):
            return LeakDiagnosis.among(Leak.TOO_LITTLE_NOISE, columns)
        if alone == [()]:
            return LeakDiagnosis(Leak.FILTERED_SIZE if self.game.replaces else Leak.SIZE)
        cells = self.marginals.layout.cells
        return LeakDiagnosis.among(Leak.BUDGET if len(cells) > 1 else Leak.TOO_LITTLE_NOISE, cells)


class GroupSearch:
    """Learns what the generator keeps, and then the table and the group that show it best."""

    def __init__(self, sampler: Sampler, budget: Budget, games: GameMaker) -> None:
        assert budget.judge.claim is not None
        self._sampler, self._budget, self._games = sampler, budget, games
        self._claim, self._size = budget.judge.claim, _first_size(budget.judge.claim)

    def best(self) -> GroupCandidate | None:
        """None if no group was seen to move the synthetic table."""
        target, usual, layout = self._records()
        if not layout.cells:
            return None
        marginals = Marginals(self._games.values.columns, layout)
        game = GroupGame(target, usual, 0, 0, 0, self._games.replaces, marginals)
        crowds = [one for one in OtherRecords if not (game.replaces and one is OtherRecords.EVEN)]
        candidates = [
            GroupCandidate(self._claim, one, self._sized(game, one, self._size), marginals)
            for one in crowds[: max(1, self._budget.left // _RUNS_FOR_A_CROWD)]
        ]
        (best,) = search(candidates, self._advance, self._budget, keep=1)
        return best if best.scoring and best.scoring.separation > best.scoring.error else None

    def _records(self) -> tuple[Record, Record, Layout]:
        """In each column, the two values that come out furthest apart."""
        values = self._games.values
        usual, target = values.typical(0), values.typical(1)
        layout = self._probe(target, usual)
        # A noisy mean moves most between the ends of its range, and two categories may be merged.
        ends = values.made_up(target, MadeUp.HIGH), values.made_up(usual, MadeUp.LOW)
        merged = [at for at in range(len(target)) if at not in layout.cells]
        third = _mixed(target, values.typical(2), merged), usual
        for first, second in ((ends[0] or target, ends[1] or usual), third):
            if (first, second) == (target, usual) or self._budget.left < RUNS_TO_LEARN:
                continue
            found = self._probe(first, second)
            better = {
                at: cells
                for at, cells in found.cells.items()
                if at not in layout.cells or cells.distance > layout.cells[at].distance
            }
            target, usual = _mixed(target, first, better), _mixed(usual, second, better)
            pairs = tuple(sorted({*layout.pairs, *found.pairs}))
            layout = replace(layout, cells=layout.cells | better, pairs=pairs)
        return target, usual, layout

    def _probe(self, target: Record, usual: Record) -> Layout:
        rows = min(_PROBE_ROWS_PER_TARGET * self._size, _MOST_ROWS)
        rows = max(rows, _PROBE_ROWS, self._games.fewest)
        rest, probe = int(rows * _PROBE_REST), MarginalProbe(self._games.values.columns)
        game = GroupGame(target, usual, rows - 2 * rest, rest, rest, True, probe)
        return probe.layout(self._sampler.outputs(game, _PROBE_FITS, self._budget, "screening"))

    def _sized(self, game: GroupGame, crowd: OtherRecords, size: int) -> GroupGame:
        """The game for a generator whose noise puts a group of this size at the best distance."""
        assert isinstance(game.reader, Marginals)
        if size < game.size:
            # The counts stay where they showed so plainly, since lower ones may meet a threshold.
            return replace(game, size=size, company=game.company + (game.size - size) // 2)
        layout = game.reader.layout
        noise = size * math.sqrt(len(layout.cells) * (1 + game.replaces)) / _SEPARATION
        company = min(int(_COMPANY[crowd] * noise), _MOST_ROWS)
        others = middle = company + size / 2
        if game.replaces:
            others = company
        elif crowd is not OtherRecords.EVEN:
            # The noise on their own count matters less as they grow, and the sampling of rows more.
            others = min((2 * middle * layout.rows * noise**2) ** (1 / 3), _MOST_ROWS)
        paired = sorted({at for pair in layout.pairs for at in pair})
        paired = paired if len(paired) > 2 else []  # Two columns have one table, and no odds.
        others *= _BESIDE_CROSSED if paired and not game.replaces else 1
        others = max(round(others), self._games.fewest - company, 1)
        share = min(_CROSSED, _ALL_CROSSED / max(len(paired), 1))
        copies = math.ceil(share * min(max(others, noise * _USUAL_PER_NOISE), _MOST_ROWS / 4))
        crossed = tuple((_mixed(game.usual, game.target, [at]), copies) for at in paired)
        return replace(game, size=size, company=company, others=others, crossed=crossed)

    def _adjusted(self, one: GroupCandidate) -> GroupGame | None:
        """A better game, if its fits so far show one."""
        game = one.game
        if one.is_under_a_threshold and game.company < _LARGEST_GROUP:
            return replace(game, company=game.company + max(game.size, game.company, 2) // 2)
        return (
            None if (size := one.best_size()) == game.size else self._sized(game, one.crowd, size)
        )

    def _advance(self, candidates: Sequence[GroupCandidate], runs: int) -> None:
        """In steps that double, so that a group of the wrong size wastes few fits."""
        for one in candidates:
            left = runs // 2
            while left:
                seen = one.sides[0].runs
                if min(seen, left) >= _SIZING_FITS and (game := self._adjusted(one)):
                    one.game, one.sides, one.scoring, seen = game, _NO_FITS, None, 0
                fits = min(left, max(seen, _SIZING_FITS))
                fresh = self._sampler.outputs(one.game, fits, self._budget, "searching")
                one.sides = joined_sides([one.sides, fresh])
                one.scoring, left = fit_scoring(one.marginals, one.sides), left - fits


def _separation(curve: Curve) -> float:
    """That of two Gaussians which allow the same advantage."""
    return 2 * float(ndtri((1 + curve.advantage()) / 2))


def _first_size(claim: Claim) -> int:
    size, tpr = 1, claim.curve.tpr(_ERRORS)
    while tpr < 1 - _ERRORS and size < _LARGEST_GROUP:
        size, tpr = size + 1, claim.curve.tpr(tpr)
    return size


def _mixed(record: Record, other: Record, columns: Container[int]) -> Record:
    """The record, with the other's values in these columns."""
    return tuple(other[at] if at in columns else place for at, place in enumerate(record))
