"""Finds a key that one record alone has, and that passes a noisy threshold too often.

That is rare, so successive halving drops the pair before it has shown anything. But a crowd of such
records shows in a few runs whether the output has such keys. The pair then gets runs of its own.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dpaudit.attacks.outputs.events import Event, binning_for
from dpaudit.attacks.outputs.features import Feature, Sides, features_of
from dpaudit.attacks.outputs.views import Single
from dpaudit.audit.engine.contender import Contender, advance
from dpaudit.audit.engine.drawing import Lens, Pair
from dpaudit.audit.engine.goal import Goal
from dpaudit.audit.engine.session import Budget, Session
from dpaudit.theory import Curve
from dpaudit.theory.intervals import rate_lower, rate_upper

_CROWD_RUNS = 6
_MOST_FEATURES = 8
_FIRST_RUNS = 32
# Fewer hits may be chance. This many give the rate to about a third.
_FEWEST_HITS, _ENOUGH_HITS = 2, 10
# The rate that fresh runs show may be lower again.
_SPARE_RUNS = 1.4
# Runs on each side, about 20% apart, up to more than any audit draws.
_RUNS = np.unique(np.geomspace(8, 1e9, 100).astype(np.int64))


@dataclass(frozen=True)
class Lead:
    """An event that happened `hits` times with the record, and never without it."""

    contender: Contender
    event: Event
    hits: int

    @property
    def is_rare(self) -> bool:
        """Otherwise no threshold holds the value back, and the ordinary diagnosis says more."""
        return 2 * self.hits < self.contender.runs

    def runs_to_refute(self, curve: Curve, level: float) -> int | None:
        """On both sides together, if the rate is a standard error below what was seen."""
        rate = (self.hits - math.sqrt(self.hits)) / self.contender.runs
        enough = refutes(curve, np.floor(rate * _RUNS).astype(np.int64), _RUNS, level)
        return int(2 * _SPARE_RUNS * _RUNS[enough.argmax()]) if enough.any() else None


def refutes(curve: Curve, hits: np.ndarray, runs: np.ndarray, level: float) -> np.ndarray:
    """Whether so many hits on one side, and none on the other, beat the curve at this level."""
    unseen = rate_upper(np.zeros_like(runs), runs, level / 2)
    return np.asarray(rate_lower(hits, runs, level / 2) > curve.tpr(unseen))


def find_lead(
    session: Session, lone: Sequence[tuple[Pair, Pair]], goal: Goal, budget: Budget
) -> Lead | None:
    """Run the first pair whose crowd shows, until its single record has shown often enough."""
    for pair, crowded in lone:
        if session.left(budget) < 4 * _CROWD_RUNS + 2 * _FIRST_RUNS:
            break
        (drawn,) = session.compare("screening", [crowded], _CROWD_RUNS, Lens.VALUES)
        assert drawn.sides is not None
        found = _one_sided(drawn.sides, features_of(drawn.sides))
        shown = [event.binning.view.features[0] for hits, event in found if hits == _CROWD_RUNS]
        if shown:
            contender = Contender(pair, Lens.VALUES, 1.0)
            contender.note(drawn)
            return _followed(session, contender, shown[:_MOST_FEATURES], goal, budget)
    return None


def _followed(
    session: Session, contender: Contender, features: list[Feature], goal: Goal, budget: Budget
) -> Lead | None:
    lead = None
    while lead is None or lead.hits < _ENOUGH_HITS:
        room = contender.distinguisher.room(contender.features)
        runs = min(max(contender.runs, _FIRST_RUNS), session.left(budget) // 2, room)
        if not runs:
            break
        advance(session, [contender], runs, goal)
        found = list(_one_sided(contender.distinguisher.sides, features))
        if not found or contender.overflowed:
            return None
        # The presence of a key reads better than the length that comes with it.
        hits, event = max(found, key=lambda one: (one[0], one[1].is_absence))
        lead = Lead(contender, event, hits)
    return lead if lead and lead.hits >= _FEWEST_HITS else None


def _one_sided(sides: Sides, features: Iterable[Feature]) -> Iterator[tuple[int, Event]]:
    """For each feature that never varies on the first side: how often the second departs."""
    for feature in features:
        ordered = [np.sort(side.column(feature)) for side in sides]
        if not np.array_equal(ordered[0][:1], ordered[0][-1:], equal_nan=True):
            continue
        binning = binning_for(Single(feature), ordered, sides[0].labels | sides[1].labels)
        usual = int(np.argmax(binning.tally_sorted(ordered[0])))
        event = Event(binning, usual, usual + 1, inside=False, likelier=1)
        yield event.hits(binning.tally_sorted(ordered[1])), event
