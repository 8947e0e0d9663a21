"""Further experiments on a refuted target, which tell one cause from another.

Their tables need not be neighbours, and nothing that they show is evidence for the verdict.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from dpaudit.attacks.outputs.distinguisher import contrast
from dpaudit.attacks.outputs.features import Sample, Sides, joined_sides
from dpaudit.audit.engine.candidate import Confirmation
from dpaudit.audit.engine.sampler import Sampler
from dpaudit.audit.mechanism.neighbours import BEYOND, Neighbours
from dpaudit.audit.mechanism.recipes import Edit, Record
from dpaudit.audit.runtime.clock import Stopped
from dpaudit.theory.intervals import rate_lower, rate_upper

# On each side. The fewest do for a plain effect, or for an attack that hardly ever errs. One that
# never erred needs a run less.
_FEWEST_RUNS, _RUNS = 3, 12
_FEW_ERRORS = 0.1
_DOUBT = 0.1
# A value this many times another shows its effect even in a few runs that share no noise.
_FURTHER = 100
# In units of the noise, and as a ratio of noises. Chance seldom gives them to the fewest runs.
_FAR_APART, _MUCH_WIDER = 8.0, 10.0
# An effect within this factor of its limit gets more runs.
_CLOSE = 1.6
_MANY_ROWS = 400, 20_000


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

    sampler: Sampler
    neighbours: Neighbours
    found: Confirmation
    _effects: dict[str, tuple[bool, bool]] = field(default_factory=dict)

    def growth(self) -> Growth | None:
        """A column in which a single record has no limit to its effect."""
        game, records = self.found.game, self.neighbours.records
        record = game.second[0].times(1) if isinstance(game, Edit) else Record(0)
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
        game = self.found.game
        if self.neighbours.domain.unit is None or not isinstance(game, Edit):
            return False
        few, many = (
            tuple(record.times(rows // len(game.second)) for record in game.second)
            for rows in _MANY_ROWS
        )
        return any(self._effect(replace(game, first=few, second=many, in_front=False)))

    def rests_on_size(self) -> bool:
        """Whether the attack works whatever the added record holds, so that only the size shows."""
        game, neighbours, seen = self.found.game, self.neighbours, self.found.seen
        if neighbours.replacing or not isinstance(game, Edit):
            return False
        # The few records below may all happen to disturb one order, though others would not.
        if self.found.event.binning.view.features[0].is_key_order:
            return False
        errors = 1 - seen.tpr + seen.fpr
        runs = _FEWEST_RUNS - (not errors) if errors <= _FEW_ERRORS else 2 * _RUNS
        zero = neighbours.records.constant(0)
        for one, other in ((neighbours.high, neighbours.low), (zero, neighbours.ordinary)):
            sides = self._outputs(replace(game, first=(one,), second=(other,)), runs)
            if sides is None or not all(map(self._stands_in, sides)):
                return False
        return True

    def _stands_in(self, sample: Sample) -> bool:
        """Whether these outputs, with another record added, would serve the witness too.

        They do if they move its event half as far, or far enough to beat the claim.
        """
        event, seen, claim = self.found.event, self.found.seen, self.sampler.budget.judge.claim
        assert claim is not None
        hits = event.hits(event.binning.tally(sample))
        past_halfway = hits / sample.runs > (seen.tpr + seen.fpr) / 2
        if event.likelier:
            least = rate_lower(hits, sample.runs, _DOUBT)
            return past_halfway or bool(least > claim.curve.tpr(seen.fpr + 1 / seen.non_members))
        most = rate_upper(hits, sample.runs, _DOUBT)
        return not past_halfway or bool(seen.tpr > claim.curve.tpr(most))

    def _further(self, record: Record, names: list[str], sign: int) -> tuple[bool, bool]:
        records = self.neighbours.records
        start = {
            n: max(records.far(n, sign), records.far(n, sign, BEYOND) / 10, key=abs) for n in names
        }

        def at(factor: int) -> tuple[Record]:
            far = {n: records.numeric[n].allowed(factor * start[n]) for n in names}
            return (records.changed(record, far),)

        game = Edit(self.neighbours.rows, at(1), at(_FURTHER))
        if repr(game) not in self._effects:
            self._effects[repr(game)] = self._effect(game)
        return self._effects[repr(game)]

    def _effect(self, game: Edit) -> tuple[bool, bool]:
        """Whether the output moves far, and whether its noise becomes much wider."""
        drawn: list[Sides] = []
        moves = widens = 0.0
        for runs in (_FEWEST_RUNS, _FEWEST_RUNS, _RUNS - 2 * _FEWEST_RUNS):
            if (more := self._outputs(game, runs)) is None:
                break
            if any(side.failure[1] > 0.5 for side in more):
                return False, False
            drawn.append(more)
            found = contrast(joined_sides(drawn))
            moves = np.abs(found.shift).max(initial=0) / _FAR_APART
            # The spread is the difference of two noises over their mean.
            spread = -found.spread.min(initial=0)
            widens = (2 + spread) / max(2 - spread, 1e-9) / _MUCH_WIDER
            if not any(1 / _CLOSE < effect < _CLOSE for effect in (moves, widens)):
                break
        return bool(moves > 1), bool(widens > 1)

    def _outputs(self, game: Edit, runs: int) -> Sides | None:
        """None where the audit's runs or its time are spent."""
        budget = self.sampler.budget
        with suppress(Stopped):
            if budget.left >= 2 * runs:
                return self.sampler.outputs(game, runs, budget, "diagnosing", paired=True)
        return None
