"""Further experiments on a refuted target, which tell one cause from another.

Their tables need not be neighbours, and nothing that they show is evidence for the verdict.
"""

import random
from dataclasses import dataclass, replace

import numpy as np

from dpaudit.attacks.outputs.distinguisher import contrast
from dpaudit.attacks.outputs.features import Sample
from dpaudit.audit.core.errors import TargetError
from dpaudit.audit.engine.contender import failure
from dpaudit.audit.engine.drawing import Pair
from dpaudit.audit.engine.pair_search import Trial
from dpaudit.audit.engine.pilot import still_works
from dpaudit.audit.engine.session import Session
from dpaudit.audit.mechanism.neighbours import BEYOND, Neighbours
from dpaudit.audit.mechanism.recipes import Edit, Record
from dpaudit.theory.intervals import rate_lower, rate_upper

_RUNS = 12
_DOUBT = 0.1
_FAR_APART = 4.0
_MUCH_WIDER = 1.3
_MANY_ROWS = 500, 5000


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
        """A column in which a single record has no limit to its effect."""
        pair, records = self.trial.pair, self.neighbours.records
        record = pair.second[0].times(1) if isinstance(pair, Edit) else Record(0)
        unbounded = [name for name, column in records.numeric.items() if column.bounds is None]
        changed = [name for name in unbounded if name in record.values]
        for names in filter(None, (changed, [n for n in unbounded if n not in changed])):
            sign = next((s for s in (1, -1) if any(self._further(record, names, s))), None)
            if sign is None:
                continue
            while len(names) > 1:
                half = names[: len(names) // 2]
                names = half if any(self._further(record, half, sign)) else names[len(half) :]
            effects = {s: self._further(record, names, s) for s in (1, -1)}
            if directions := tuple(s for s, effect in effects.items() if any(effect)):
                return Growth(names[0], any(wider for _, wider in effects.values()), directions)
        return None

    def grows_with_rows(self) -> bool:
        """Whether one person's effect keeps growing with the number of their rows."""
        pair = self.trial.pair
        if self.neighbours.domain.unit is None or not isinstance(pair, Edit):
            return False
        few, many = (
            tuple(record.times(rows // len(pair.second)) for record in pair.second)
            for rows in _MANY_ROWS
        )
        return any(self._effect(replace(pair, first=few, second=many, in_front=False)))

    def rests_on_size(self) -> bool:
        """Whether the attack works whatever the added record holds, so that only the size shows."""
        pair, neighbours = self.trial.pair, self.neighbours
        if neighbours.replacing or not isinstance(pair, Edit):
            return False
        # The few records below may all happen to disturb one order, though others would not.
        if self.trial.event.binning.view.features[0].is_key_order:
            return False
        zero = neighbours.records.constant(0)
        for one, other in ((neighbours.high, neighbours.low), (zero, neighbours.ordinary)):
            sides = self.session.probe(replace(pair, first=(one,), second=(other,)), 2 * _RUNS)
            if sides is None or not all(map(self._stands_in, sides)):
                return False
        return True

    def _stands_in(self, sample: Sample) -> bool:
        """Whether these outputs, with another record added, would serve the witness too.

        They do if they move its event half as far, or far enough to beat the claim.
        """
        event, seen = self.trial.event, self.trial.ruling.measurement
        claim = self.session.judge.claim
        assert seen is not None and claim is not None
        hits = event.hits(event.binning.tally(sample))
        past_halfway = hits / sample.runs > (seen.tpr + seen.fpr) / 2
        if event.likelier:
            least = rate_lower(hits, sample.runs, _DOUBT)
            return past_halfway or bool(least > claim.curve.tpr(seen.fpr + 1 / seen.non_members))
        most = rate_upper(hits, sample.runs, _DOUBT)
        return not past_halfway or bool(seen.tpr > claim.curve.tpr(most))

    def _further(self, record: Record, names: list[str], sign: int) -> tuple[bool, bool]:
        records = self.neighbours.records

        def at(factor: int) -> tuple[Record]:
            far = {
                n: records.numeric[n].allowed(factor * records.far(n, sign, BEYOND)) for n in names
            }
            return (replace(record, values={**record.values, **far}),)

        return self._effect(Edit(self.neighbours.rows, at(1), at(10)))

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
            session.spent += still_works(data, seed, session.pilot.subject)
        except TargetError:
            return False
        states.append((np.random.random(), random.random()))
    return any(first == second for first, second in zip(*states, strict=True))
