"""Looks for the gross leaks first, since a few fits are enough to see and to confirm them.

A look only raises a suspicion. The judge sees nothing but fresh fits, with the sign, their number
and the share of the significance budget all fixed beforehand.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from dpaudit.attacks.synthetic.summary import Of, Statistic
from dpaudit.audit.evidence import Counts
from dpaudit.audit.judge import Premise, Ruling
from dpaudit.audit.mechanism.goal import goal_for
from dpaudit.audit.mechanism.session import Session
from dpaudit.audit.synthetic.diagnosis import COPIES, diagnose, travels_whole
from dpaudit.audit.synthetic.leaks import Diagnosis, Leak
from dpaudit.audit.synthetic.neighbours import Neighbours
from dpaudit.audit.synthetic.readings import ROWS, Readings, read
from dpaudit.audit.synthetic.stock import Record
from dpaudit.audit.synthetic.targets import Targets
from dpaudit.theory import Curve
from dpaudit.theory.intervals import rate_lower, rate_upper

_FIRST_LOOK, _LONGEST_LOOK = 3, 48
_CONVINCING_HITS = 12
_USEFUL_FITS = 200
_FITS_WORTH_OVERRUNNING = 24
_FEW_FITS = 400
_LARGEST_DOSE = 128
_ROUNDING = 1e-6
_LADDER = np.unique(np.geomspace(2, 1e8, 200).astype(np.int64))


@dataclass(frozen=True)
class Sign:
    """An attack that needs no learning: one statistic against one cut."""

    kind: str
    """Signs of one kind would only find the same fault again."""
    statistic: Statistic
    cut: float = 0.0
    above: bool = True
    """Otherwise the sign is a statistic at most `cut`, or absent."""
    side: int = 0
    """The table on which it shows."""

    def counts(self, readings: Readings) -> Counts:
        hits = [int(np.sum((side > self.cut) == self.above)) for side in readings[self.statistic]]
        return Counts(hits[self.side], readings.fits, hits[1 - self.side], readings.fits)

    def describe(self, readings: Readings) -> str:
        if self.kind == "failure":
            return "the generator gives no table"
        name = self.statistic.describe(readings.stock.names)
        return f"{name} is {'above' if self.above else 'at most'} {self.cut:.10g}"


@dataclass(frozen=True)
class Proof:
    """A ruling on one pair, the fits behind it, and what they look like."""

    ruling: Ruling
    readings: Readings
    diagnosis: Diagnosis


@dataclass
class Prober:
    """Probes one generator. Afterwards its fields hold what the search and the report need."""

    session: Session
    targets: Targets
    proofs: list[Proof] = field(default_factory=list)
    leads: list[Neighbours] = field(default_factory=list)
    """Pairs that deserve a place in the search."""
    doubts: list[str] = field(default_factory=list)
    """Leaks that were seen, with too few fits to refute the claim."""
    _settled: set[str] = field(default_factory=set)
    _premise: Premise | None = None

    def run(self) -> None:
        self._scarce = self.session.left(self.session.budget) < _FEW_FITS
        looks = self._looks(self.targets.probes())
        if "size" in self._settled and not self.targets.replace:
            # Every statistic now betrays the size, so other faults show only at equal sizes.
            twice = "the claim, for a removal and then an addition,"
            self._premise = Premise(self._curve.group(2), twice)
            self.targets = replace(self.targets, replace=True)
            looks = self._looks(self.targets.probes())
        if looks and "appearance" not in self._settled and not self._scarce:
            self._look_for_thresholds(looks[0])

    @property
    def _curve(self) -> Curve:
        assert self.session.judge.claim is not None
        return self._premise.curve if self._premise else self.session.judge.claim.curve

    def _looks(self, pairs: list[Neighbours]) -> list[Readings]:
        looks: list[Readings] = []
        spent, allowed = 0, self.session.left(self.session.budget) // 5
        for pair in pairs:
            if self._spare < _FIRST_LOOK or (looks and spent + 2 * _FIRST_LOOK > allowed):
                break
            looks.append(self._look(pair))
            spent += 2 * looks[-1].fits
            if "size" in self._settled and pair.rival is None:
                break
        return looks

    @property
    def _spare(self) -> int:
        """Fits on each side that the cap still allows."""
        return (self.session.budget.runs - self.session.spent) // 2

    def _look(self, pair: Neighbours) -> Readings:
        """Double the fits for as long as a sign shows on one table alone, then confirm it."""
        readings = read(self.session, pair, min(_FIRST_LOOK, self._spare), "probing")
        while signs := [sign for sign in _signs(readings) if sign.kind not in self._settled]:
            hits = signs[0].counts(readings).true_positives
            sure = hits >= _CONVINCING_HITS or (signs[0].kind == "size" or readings.is_constant)
            dear = 6 * readings.fits > self.session.left(self.session.budget) // 2
            if sure or (dear and hits > max(2, readings.fits / 2)):
                self._confirm(pair, signs[0], hits / readings.fits)
                if signs[0].kind == "size" and pair.rival is None:
                    break
            elif dear or readings.fits >= _LONGEST_LOOK:
                self.leads.append(pair)
                break
            else:
                readings += read(self.session, pair, readings.fits, "probing")
        return readings

    def _confirm(self, pair: Neighbours, sign: Sign, rate: float) -> None:
        judge = self.session.judge
        self._settled.add(sign.kind)
        share = judge.unspent * (0.8 if self._scarce else 0.2)
        needed = fits_to_refute(self._curve, 1.0 if rate == 1 else 0.6 * rate, judge.level(share))
        left = self.session.left(self.session.budget) // 2
        fits = max(min(needed * 5 // 4, left * 3 // 4), min(_USEFUL_FITS, left // 8))
        fits = min(max(fits, min(needed, _FITS_WORTH_OVERRUNNING)), self._spare)
        if fits < 1:
            return
        fresh = read(self.session, pair, fits, "confirming")
        counts = sign.counts(fresh)
        ruling = judge.weigh(
            counts, share=share, attack=sign.describe(fresh), premise=self._premise
        )
        assert judge.claim is not None
        used = [] if sign.kind == "failure" else [sign.statistic]
        diagnosis = diagnose(fresh, goal_for(judge.claim), used)
        if sign.kind == "seed":
            diagnosis = Diagnosis(Leak.FIXED_SEED) if fresh.is_constant else diagnosis
        if ruling.refuted:
            self.proofs.append(Proof(ruling, fresh, diagnosis))
        elif counts.true_positives >= 5 and not counts.false_positives:
            self._doubt(diagnosis, counts, share)

    def _doubt(self, diagnosis: Diagnosis, counts: Counts, share: float) -> None:
        rate = counts.true_positives / counts.members
        needed = fits_to_refute(self._curve, rate, self.session.judge.level(share))
        if needed < _LADDER[-1]:
            self.doubts.append(
                f"Suspected, but not proved: {diagnosis.explain(self.targets.stock.names)[1]} That "
                f"showed in {counts.true_positives:,} of {counts.members:,} fits on one table and "
                f"never on the other. Refuting this claim needs about --runs {6 * needed}."
            )

    def _look_for_thresholds(self, first: Readings) -> None:
        """Values that never come out of one record may do so once enough records have them."""
        hidden = not any(first.seen(statistic)[0] for statistic in first.of(Of.LIKE))
        for target in filter(None, (first.pair.target if hidden else None, self.targets.stranger)):
            if "appearance" not in self._settled and self.session.left(self.session.budget) > 300:
                self._raise_dose(target)

    def _raise_dose(self, target: Record) -> None:
        def look(copies: int) -> Readings:
            return read(self.session, self.targets.dose(target, copies), 4, "probing")

        none, most = look(0), look(_LARGEST_DOSE)
        # Values of a public domain may come out with no record behind them.
        unknown = self.targets.stock.undeclared(target) or range(len(target))
        watched = [s for s in most.of(Of.LIKE) if s.columns[0] in unknown and not any(none.seen(s))]
        best = max(watched, key=lambda statistic: sum(most.mean(statistic)), default=None)
        if best is None or not any(most.seen(best)):
            return
        if max(most.mean(best)) < 0.2 * most.summary.true_shares[best.columns[0]]:
            # A trickle, and no threshold: each record has a small chance of its own to come out.
            rate = np.mean(most.mean(best)) * most.mean(ROWS)[0] / _LARGEST_DOSE
            self._confirm(none.pair, Sign("appearance", best), min(float(rate), 0.5))
            return
        low, high = 0, _LARGEST_DOSE
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if look(middle).seen(best)[1] >= 0.5 else (middle, high)
        self.leads.append(self._look(self.targets.dose(target, low)).pair)


def fits_to_refute(curve: Curve, rate: float, level: float) -> int:
    """Fits on each side, for a sign that shows at this rate on one table and never on the other."""
    tpr = rate_lower(np.floor(rate * _LADDER), _LADDER, level / 2)
    enough = tpr > curve.tpr(rate_upper(0, _LADDER, level / 2))
    return int(_LADDER[enough.argmax() if enough.any() else -1])


def _signs(readings: Readings) -> Iterator[Sign]:
    """Whatever has so far shown on one table and never on the other."""
    failed = [np.isnan(side) for side in readings[ROWS]]
    if any(side.any() for side in failed):
        if failed[0].any() != failed[1].any():
            yield Sign("failure", ROWS, -1, above=False, side=int(failed[1].any()))
        return
    yield from _apart(readings, "size", [ROWS])
    yield from _apart(readings, "header", [Statistic(Of.HEADER)])
    appearing = [
        statistic
        for statistic in (*readings.of(Of.LIKE), COPIES, *readings.of(Of.EQUAL))
        if readings.seen(statistic)[0] >= 1 / 8 and not readings.seen(statistic)[1]
    ]
    if readings.is_constant and not travels_whole(readings):
        unknown = readings.stock.undeclared(readings.pair.target)
        appearing = [s for s in appearing if s.columns and s.columns[0] in unknown]
    if appearing:
        yield Sign("appearance", max(appearing, key=lambda statistic: readings.seen(statistic)[0]))
    if readings.is_constant:
        yield from _apart(readings, "seed", [s for s in readings.statistics if s != ROWS])


def _apart(readings: Readings, kind: str, statistics: list[Statistic]) -> Iterator[Sign]:
    """The first statistic that keeps one value on one table, and another on the other."""
    for statistic in statistics:
        member, other = readings[statistic]
        if np.ptp(member) + np.ptp(other) <= _ROUNDING < abs(member[0] - other[0]) / 100:
            cut = float(f"{(member[0] + other[0]) / 2:.10g}")
            yield Sign(kind, statistic, cut, above=bool(member[0] > cut))
            return
