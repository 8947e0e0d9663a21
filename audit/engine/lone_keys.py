"""Finds a key that one record alone has, and that passes a noisy threshold too often.

That is rare, so successive halving drops the game before it has shown anything. But a crowd of such
records shows in a few runs whether the output has such keys. The game then gets runs of its own.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dpaudit.attacks.outputs.events import Event, binning_for
from dpaudit.attacks.outputs.features import Feature, Sides, features_of
from dpaudit.attacks.outputs.views import Single
from dpaudit.audit.core.evidence import Counts
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.candidate import GameCandidate, advance
from dpaudit.audit.engine.game import Game
from dpaudit.audit.engine.goal import Goal, refutes, trials_to_refute
from dpaudit.audit.engine.sampler import Sampler
from dpaudit.theory import Curve

_CROWD_RUNS = 6
_MOST_FEATURES = 8
_FIRST_RUNS = 32
# Fewer hits may be chance. The last gives the rate to about a third.
_FEWEST_HITS, _CLEAR_HITS, _ENOUGH_HITS = 2, 5, 10
# The rate that fresh runs show may be lower again.
_SPARE_RUNS = 1.5
# A key that refutes the claim at this level proves nothing, but rules out "not refuted".
_SUSPICION = 0.2


@dataclass(frozen=True)
class LoneKey:
    """An event that happened `hits` times with the record, and never without it."""

    candidate: GameCandidate
    event: Event
    hits: int

    @property
    def is_rare(self) -> bool:
        """Otherwise no threshold holds the value back, and the ordinary diagnosis says more."""
        return 2 * self.hits < self.candidate.runs

    @property
    def is_clear(self) -> bool:
        return self.hits >= _CLEAR_HITS

    def runs_to_refute(self, curve: Curve, level: float) -> int:
        """If the rate is a standard error below what was seen. 0 if the claim allows that."""
        rate = (self.hits - math.sqrt(self.hits)) / self.candidate.runs
        return int(2 * _SPARE_RUNS * (trials_to_refute(curve, level, rate) or 0))

    def doubt(self, curve: Curve, settling: int, fresh: Counts | None = None) -> str | None:
        """Why the claim cannot be cleared, though no `fresh` runs have refuted it."""
        hits, runs = self.hits, self.candidate.runs
        if fresh:
            hits, runs = hits + fresh.true_positives, runs + fresh.members
        suspect = refutes(curve, _SUSPICION, *np.array([[hits], [0], [runs]])).all()
        if (fresh and fresh.false_positives) or not suspect:
            return None
        return (
            f"One output showed in {hits:,} of {runs:,} runs with a record, and never without it, "
            "as when noise is missing or a threshold on keys is too low. That is too few to refute "
            f"the claim. About --runs {settling} would settle it."
        )


def find_lone_key(
    sampler: Sampler, lone: Sequence[tuple[Game, Game]], goal: Goal, budget: Budget
) -> LoneKey | None:
    """Run the first game whose crowd shows, until its single record has shown often enough."""
    for game, crowded in lone:
        if budget.left < 4 * _CROWD_RUNS + 2 * _FIRST_RUNS:
            break
        (drawn,) = sampler.screen([crowded], _CROWD_RUNS, budget)
        assert drawn.sides is not None
        found = _one_sided(drawn.sides, features_of(drawn.sides))
        shown = [event.binning.view.features[0] for hits, event in found if hits == _CROWD_RUNS]
        if shown:
            candidate = GameCandidate(game, goal)
            candidate.note(drawn)
            return _followed(sampler, candidate, shown[:_MOST_FEATURES], budget)
    return None


def _followed(
    sampler: Sampler, candidate: GameCandidate, features: list[Feature], budget: Budget
) -> LoneKey | None:
    key = None
    while key is None or key.hits < _ENOUGH_HITS:
        room = candidate.distinguisher.room(candidate.features)
        if not (trials := min(max(candidate.runs, _FIRST_RUNS), budget.left // 2, room)):
            break
        advance(sampler, budget, [candidate], 2 * trials)
        found = list(_one_sided(candidate.distinguisher.sides, features))
        if not found or candidate.overflowed:
            return None
        # The presence of a key reads better than the length that comes with it.
        hits, event = max(found, key=lambda one: (one[0], one[1].is_absence))
        key = LoneKey(candidate, event, hits)
    return key if key and key.hits >= _FEWEST_HITS else None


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
