"""Tries the common faults first, since a few fits are enough to see and to confirm them.

A look only raises a suspicion. The judge sees nothing but fresh fits, with the sign, their number
and the share of the significance budget all fixed beforehand.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import bdtrc

from dpaudit.attacks.synthetic.summary import Of
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.evidence import Counts
from dpaudit.audit.core.judge import Premise, Ruling
from dpaudit.audit.engine.goal import goal_for
from dpaudit.audit.engine.sampler import Sampler
from dpaudit.audit.synthetic.diagnosis import diagnose
from dpaudit.audit.synthetic.leaks import Diagnosis, Leak
from dpaudit.audit.synthetic.neighbours import TargetPair
from dpaudit.audit.synthetic.readings import ROWS, Readings, read
from dpaudit.audit.synthetic.signs import (
    HOPELESS,
    Sign,
    counting_sign,
    fits_to_refute,
    gross_signs,
    seems_beyond,
)
from dpaudit.audit.synthetic.stock import Record
from dpaudit.audit.synthetic.targets import SMALL, Targets
from dpaudit.theory import Curve

_SHORTEST_LOOK, _LONGEST_LOOK = 3, 48
_CONVINCING_HITS, _SUSPECT_HITS = 12, 5
# For a suspicion, which only keeps an audit from clearing.
_UNLIKELY = 0.01
_USEFUL_FITS = 200
_FITS_WORTH_ALL_THE_REST = 50
_FEW_FITS = 300
_LARGEST_DOSE = 128


@dataclass(frozen=True)
class Proof:
    """A ruling on one pair, the fits behind it, and what they look like."""

    ruling: Ruling
    readings: Readings
    diagnosis: Diagnosis


@dataclass
class Prober:
    """Probes one generator. Afterwards its fields hold what the search and the report need."""

    session: Sampler
    claim: Claim
    targets: Targets
    proofs: list[Proof] = field(default_factory=list)
    """Only those that refute."""
    leads: list[TargetPair] = field(default_factory=list)
    """Pairs that deserve a place in the search."""
    doubts: list[str] = field(default_factory=list)
    """Leaks that were seen, with too few fits to refute the claim."""
    _settled: set[str] = field(default_factory=set)
    _premise: Premise | None = None
    _scarce: bool = False

    def run(self) -> None:
        self._scarce = self._left < _FEW_FITS // 2
        first = self._probe()
        if self._shows_size:
            # Every statistic now betrays the size, so other faults show only at equal sizes.
            twice = "the claim, for a removal and then an addition,"
            self._premise = Premise(self.claim.curve.group(2), twice)
            self.targets = replace(self.targets, replace=True)
            first = self._probe()
        # A generator that reads its range from the data could exhaust memory on this one.
        if not self.proofs and not self._scarce and (pair := self.targets.huge()):
            self._look(pair, 2 * _SHORTEST_LOOK)
        if first and not self._scarce:
            hidden = not any(first.seen(statistic)[0] for statistic in first.of(Of.LIKE))
            for target in (first.pair.target if hidden else None, self.targets.stranger):
                if target and "shift" not in self._settled and self._left > _FEW_FITS // 2:
                    self._raise_dose(target)
        if not self.proofs and self._left > _FEW_FITS:
            self._count_target()

    @property
    def _curve(self) -> Curve:
        return self._premise.curve if self._premise else self.claim.curve

    @property
    def _left(self) -> int:
        """Fits on each side that the budget has room for."""
        return self.session.budget.left // 2

    @property
    def _shows_size(self) -> bool:
        return not self.targets.replace and any(p.diagnosis.leak is Leak.SIZE for p in self.proofs)

    def _probe(self) -> Readings | None:
        """Look at each pair that a fifth of the budget allows, and return the first look."""
        looks: list[Readings] = []
        allowed = self._left // 5
        fits = int(np.clip(allowed // 25, _SHORTEST_LOOK, 2 * SMALL))
        for pair in self.targets.probes():
            spent = sum(look.fits for look in looks)
            if self._left < fits or self._shows_size or (looks and spent + fits > allowed):
                break
            looks.append(self._look(pair, fits))
        return looks[0] if looks else None

    def _look(self, pair: TargetPair, fits: int) -> Readings:
        """Double the fits for as long as a sign shows on one table alone, then confirm it."""
        readings = read(self.session, pair, fits, "probing")
        while signs := [sign for sign in gross_signs(readings) if sign.kind not in self._settled]:
            hits = signs[0].counts(readings).true_positives
            sure = hits >= _CONVINCING_HITS or signs[0].kind == "size" or readings.is_constant
            dear = 6 * readings.fits > self._left
            # Among so many statistics, some part by chance in the first few fits.
            fewest = 5 if signs[0].kind == "shift" else 2
            if sure or (dear and hits > max(fewest, readings.fits / 2)):
                self._confirm(pair, signs[0], hits / readings.fits)
                if self._shows_size:
                    break
            elif dear or readings.fits >= _LONGEST_LOOK:
                self.leads.append(pair)
                break
            else:
                readings += read(self.session, pair, readings.fits, "probing")
        return readings

    def _confirm(self, pair: TargetPair, sign: Sign, rate: float) -> None:
        """With as many fits as a sign needs that shows at this rate, and on one table alone."""
        judge, left = self.session.budget.judge, self._left
        share = judge.unspent * (0.8 if self._scarce else 0.2)
        # A short look flatters a sign that depends on the noise.
        certain = rate == 1 and sign.kind not in ("value", "shift")
        needed = fits_to_refute(self._curve, 1.0 if certain else 0.6 * rate, judge.level(share))
        if sign.kind != "shift" and left < 2 * needed < HOPELESS:
            left += self.session.budget.extend(4 * needed - 2 * left) // 2
        # A mere shift may be within the claim, and must leave enough for the search.
        most = left // 4 if sign.kind == "shift" and not self._scarce else left * 3 // 4
        fits = max(min(needed * 5 // 4, most), min(_USEFUL_FITS, left // 8))
        self._weigh(pair, sign, max(fits, min(needed, _FITS_WORTH_ALL_THE_REST)), share)

    def _weigh(self, pair: TargetPair, sign: Sign, fits: int, share: float) -> None:
        self._settled.add(sign.kind)
        if (fits := min(fits, self._left)) < 1:
            return
        fresh = read(self.session, pair, fits, "confirming")
        counts, attack = sign.counts(fresh), sign.describe(fresh)
        ruling = self.session.budget.judge.weigh(
            counts, share=share, attack=attack, premise=self._premise
        )
        self.session.budget.judge.illustrate(ruling, sign.scores(fresh))
        used = [] if sign.kind == "failure" else [sign.statistic]
        if sign.kind == "seed" and fresh.is_constant:
            diagnosis = Diagnosis(Leak.FIXED_SEED)
        else:
            diagnosis = diagnose(fresh, goal_for(self.claim), used)
        if ruling.refuted:
            if sign.kind not in ("size", "failure"):
                # Any gross fault shifts something, so a shift would be nothing new.
                self._settled.add("shift")
            self.proofs.append(Proof(ruling, fresh, diagnosis))
        elif self._is_suspect(sign, fresh):
            self._doubt(diagnosis, counts, share)

    def _is_suspect(self, sign: Sign, fresh: Readings) -> bool:
        """Whether the fresh fits look like a leak, though they do not prove one."""
        counts = sign.counts(fresh)
        hits, alarms, fits = counts.true_positives, counts.false_positives, counts.members
        if alarms or not hits or sign.kind == "count":
            return seems_beyond(self._curve, hits / fits, alarms / fits, fits)
        unguessable = fresh.stock.unguessable(fresh.pair.target)
        is_plain = sign.kind == "value" and any(at in unguessable for at in sign.statistic.columns)
        beyond_delta = bdtrc(hits - 1, fits, self._curve.tpr(0.0)) < _UNLIKELY
        return bool(beyond_delta and (is_plain or hits >= _SUSPECT_HITS))

    def _doubt(self, diagnosis: Diagnosis, counts: Counts, share: float) -> None:
        rate = counts.true_positives / counts.members
        needed = fits_to_refute(self._curve, rate, self.session.budget.judge.level(share))
        needed = max(needed, 2 * counts.members)
        remedy = f"about --runs {10 * needed}" if needed < HOPELESS else "more than can be drawn"
        self.doubts.append(
            f"Suspected, but not proved: {diagnosis.explain(self.targets.stock.names)[1]} That "
            f"showed in {counts.true_positives:,} of {counts.members:,} fits on one table and "
            f"in {counts.false_positives:,} on the other. Refuting this claim needs {remedy}."
        )

    def _raise_dose(self, target: Record) -> None:
        """Values that never come out of one record may do so once many records have them."""

        def look(copies: int) -> Readings:
            return read(self.session, self.targets.dose(target, copies), 4, "probing")

        none, most = look(0), look(_LARGEST_DOSE)
        # Values of a public domain may come out with no record behind them.
        unknown = self.targets.stock.undeclared(target) or range(len(target))
        appearing = most.of(Of.LIKE, Of.WORDING)
        watched = [s for s in appearing if s.columns[0] in unknown and not none.seen(s)[1]]
        best = max(watched, key=lambda statistic: sum(most.mean(statistic)), default=None)
        if best is None or not any(most.seen(best)):
            return
        if (
            best.of is Of.LIKE
            and max(most.mean(best)) < 0.2 * most.summary.true_shares[best.columns[0]]
        ):
            # A trickle, and no threshold: each record has a small chance of its own to come out.
            self._look(self.targets.alone(target), SMALL)
            if "value" not in self._settled:
                rate = np.mean(most.mean(best)) * most.mean(ROWS)[0] / _LARGEST_DOSE
                self._confirm(none.pair, Sign("value", best), min(float(rate), 0.5))
            return
        low, high = 0, _LARGEST_DOSE
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if look(middle).seen(best)[1] >= 0.5 else (middle, high)
        self.leads.append(self._look(self.targets.dose(target, low), _SHORTEST_LOOK).pair)
        if not self.proofs and best.columns[0] in self.targets.stock.unguessable(target):
            # Noise may lift one record over a low threshold too seldom for the search to notice.
            share = self.session.budget.judge.unspent * 0.2
            self._weigh(self.targets.alone(target), Sign("value", best), self._left // 3, share)

    def _count_target(self) -> None:
        """The best attack on noisy counts is known, so it need not pay for a search."""
        pair = self.targets.odd_one()
        if fits := min(self._left // 8, 3 * _USEFUL_FITS):
            look = read(self.session, pair, fits, "probing")
            if sign := counting_sign(look, goal_for(self.claim)):
                fits = min(self._left * 9 // 20, 6 * fits)
                self._weigh(pair, sign, fits, self.session.budget.judge.unspent * 0.4)
