"""Further experiments on a refuted target, which tell one cause from another.

Their tables need not be neighbours, and nothing that they show is evidence for the verdict.
"""

import random
from dataclasses import dataclass, replace

import numpy as np

from dpaudit.attacks.distinguisher import contrast
from dpaudit.attacks.features import Sample
from dpaudit.audit.errors import TargetError
from dpaudit.audit.mechanism.contender import failure
from dpaudit.audit.mechanism.drawing import Pair
from dpaudit.audit.mechanism.neighbours import BEYOND, Neighbours
from dpaudit.audit.mechanism.pilot import rehearse
from dpaudit.audit.mechanism.recipes import Edit, Record
from dpaudit.audit.mechanism.search import Trial
from dpaudit.audit.mechanism.session import Session

_RUNS = 12
_MOST_COLUMNS = 24
_FAR_APART = 4.0
_MUCH_WIDER = 1.3
_MANY_ROWS = 200, 2000


@dataclass(frozen=True)
class Growth:
    """What keeps growing as one record's value moves ever further out."""

    column: str
    widens: bool
    """The noise grows with it."""
    directions: tuple[int, ...]


@dataclass(frozen=True)
class Probes:
    """Experiments around one witness."""

    session: Session
    neighbours: Neighbours
    trial: Trial

    def growth(self) -> Growth | None:
        """The first column in which a single record has no limit to its effect."""
        pair, records = self.trial.pair, self.neighbours.records
        record = pair.second[0].times(1) if isinstance(pair, Edit) else Record(0)
        unbounded = [n for n, c in records.numeric.items() if c.bounds is None]
        for name in sorted(unbounded, key=lambda name: name not in record.values)[:_MOST_COLUMNS]:
            effects = {sign: self._further(record, name, sign) for sign in (1, -1)}
            widens = any(wider for _, wider in effects.values())
            directions = tuple(sign for sign, (moves, wider) in effects.items() if moves or wider)
            if directions:
                return Growth(name, widens, directions)
        return None

    def grows_with_rows(self) -> bool:
        """Whether one person's effect keeps growing with the number of their rows."""
        pair = self.trial.pair
        if self.neighbours.domain.unit is None or not isinstance(pair, Edit):
            return False
        few, many = ((pair.second[0].times(copies),) for copies in _MANY_ROWS)
        return any(self._effect(replace(pair, first=few, second=many, in_front=False)))

    def rests_on_size(self) -> bool:
        """Whether any added record gives the same outputs, so that only the size shows."""
        pair, neighbours = self.trial.pair, self.neighbours
        if neighbours.replacing or not isinstance(pair, Edit):
            return False
        event = self.trial.event
        rate = self._rate(self.trial.sides[1]), self._rate(self.trial.sides[0])
        zero = neighbours.records.constant(0)
        for others in ((neighbours.high, neighbours.low), (zero, neighbours.ordinary)):
            first, second = ((record,) for record in others)
            sides = self.session.probe(replace(pair, first=first, second=second), 4 * _RUNS)
            if sides is None:
                return False
            for side in sides:
                seen = event.hits(event.ruler.tally(side)) / side.runs
                if abs(seen - rate[0]) > abs(seen - rate[1]) / 2:
                    return False
        return True

    def _rate(self, sample: Sample) -> float:
        event = self.trial.event
        return event.hits(event.ruler.tally(sample)) / sample.runs

    def _further(self, record: Record, name: str, sign: int) -> tuple[bool, bool]:
        column = self.neighbours.domain.columns[name]
        far = self.neighbours.records.far(name, sign, BEYOND)
        first, second = (
            (replace(record, values={**record.values, name: column.allowed(value)}),)
            for value in (far, 10 * far)
        )
        return self._effect(Edit(self.neighbours.rows, first, second))

    def _effect(self, pair: Pair) -> tuple[bool, bool]:
        """Whether the output moves far, and whether its noise becomes much wider."""
        sides = self.session.probe(pair, _RUNS)
        if sides is None or any(failure(side)[1] > 0.5 for side in sides):
            return False, False
        found = contrast(sides)
        return (
            bool((np.abs(found.shift) > _FAR_APART).any()),
            bool((found.spread < -_MUCH_WIDER).any()),
        )


def seeds_itself(session: Session, data: object) -> bool:
    """Whether a call leaves a global generator in one state, whichever it started from."""
    if session.budget.runs - session.spent < 8:
        return False
    states = []
    for seed in (1, 2):
        try:
            session.spent += rehearse(session.pilot.subject, data, seed, 1)[1]
        except TargetError:
            return False
        states.append((np.random.random(), random.random()))
    return any(first == second for first, second in zip(*states, strict=True))
