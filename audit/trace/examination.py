"""A close look at one pair, which refutes the claim, shows the pair to be within it, or neither.

Its evidence is computed, so it takes no share of the judge's chance of error.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from dpaudit.audit.core.evidence import Bound
from dpaudit.audit.core.judge import EPSILON_TOLERANCE, Judge, Premise, Ruling
from dpaudit.audit.trace import diagnosis
from dpaudit.audit.trace.alignment import Alignment, Charge
from dpaudit.audit.trace.diagnosis import Explanation, TracedCase
from dpaudit.audit.trace.distributions import GAUSSIAN, Accounted
from dpaudit.audit.trace.laws import Affine
from dpaudit.audit.trace.locating import line_that_computes
from dpaudit.audit.trace.outputs import apart
from dpaudit.audit.trace.pair_model import PairModel, fit_pair
from dpaudit.audit.trace.premise import overspending
from dpaudit.audit.trace.rates import ModelAttack, attacks
from dpaudit.audit.trace.runs import OutOfRunsError, TracedTarget
from dpaudit.audit.trace.screening import Difference, PairLead, TablePair
from dpaudit.audit.trace.spending import Spending, quoted_delta, refuting_rates
from dpaudit.audit.trace.tape import CallSite

AMPLE_RUNS = 60
"""With fewer left, the trace does only what a verdict needs."""

# Of ε, for the doubt that is left in where outputs jump. The judge's tolerance is 25 times this.
_PRECISION = 4e-4
# A leak in an eighth of the outputs is missed by so many replays about one time in eight.
_MORE_REPLAYS = 16
# A test of the premise replays the pair, and then nudges each value that moved.
_RUNS_FOR_A_PREMISE, _RUNS_PER_VALUE = 20, 4
# In ε: how far the rarest event that a model covers must lie beyond the claim.
_HEADROOM = 3
_NOT_OWNED = (
    "The traced draws give too little noise, but the target reaches randomness that a trace does "
    "not own, which may seldom show. An adapter for it, or more --runs, would settle that."
)
_MAY_CANCEL = (
    "The noisy values behind the output spend more than the claim. {} The trace could not show "
    "that the output keeps enough of them. Release those values and audit that, or add noise."
)
_TOO_FEW_RUNS = (
    "The moves under the noise add up to more than the claim, and the trace had too few runs to "
    "tell whether the output shows that. Give more --runs."
)
_THIN_TAILS = "Gaussian noise gives no finite ε at δ = 0. Claim a δ, or use Laplace noise."


@dataclass(frozen=True)
class TracedFault:
    """A refutation, for the caller to put before the judge with a witness."""

    ruling: Ruling
    explanation: Explanation
    lead: PairLead


@dataclass(eq=False)
class PairExamination:
    """Its fields hold what it has learnt, even where the runs or the time ran out."""

    target: TracedTarget
    judge: Judge
    lead: PairLead
    longest: PairLead
    """The lead with the longest table among those that cost as much. Clamps hide least there."""
    name: Callable[[int, TablePair], str]
    """Of a column, as a report may hold it."""
    noiseless: dict[CallSite, bool]
    is_within: bool = False
    is_over: bool = False
    """Whether the moves under the noise add up to more than the claim."""
    spending: Spending | None = None
    """That of the fault's lead, if there is a fault."""
    fault: TracedFault | None = None
    doubts: list[str] = field(default_factory=list)
    unexplained: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        assert self.judge.claim is not None
        self._claim = self.judge.claim
        self._epsilon = self._claim.curve.epsilon(quoted_delta(self._claim))

    def run(self, *, by_replay: bool) -> None:
        """`by_replay` leaves out the fit of the outputs' laws."""
        lead, target = self.lead, self.target
        if lead.charges or lead.difference is Difference.CHARGES:
            self.spending = Spending.of_charges(lead.charges, self._claim)
            self.is_over = self.spending.exceeds(self._claim, lead.pair.steps)
        accounted = any(isinstance(charge.distribution, Accounted) for charge in lead.charges)
        if target.shares_state or (accounted and not self.is_over):
            return  # The bill then rests on more than the trace has checked.
        tables = lead.pair.tables()
        try:
            moves_only = lead.difference is Difference.CHARGES and not self.is_over
            if moves_only and self._shifts(tables):
                self.is_within = True
            elif by_replay:
                self._test_premise()
            else:
                self._decide(tables)
        except OutOfRunsError:
            self.doubts += [_TOO_FEW_RUNS] * self.is_over
            raise

    def _shifts(self, tables: tuple[Any, Any]) -> bool:
        """A replay changes one use of a draw. Shifting the draw itself shows any other."""
        target = self.target
        ample = target.left > 2 * AMPLE_RUNS and not self.lead.is_sampled
        for _ in range(1 + _MORE_REPLAYS * ample):
            alignment = Alignment.replayed(target, tables, levels := target.random_levels())
            if not alignment.holds:
                return False
        for offsets in alignment.shifts():
            rest = {s: own for s, own in alignment.first.tape.by_site.items() if s not in offsets}
            shifted = target.run(tables[1], replace(levels, offsets=offsets), rest)
            if apart(*target.rows(alignment.first, shifted)).any():
                return False
        return True

    def _decide(self, tables: tuple[Any, Any]) -> None:
        lead = self.lead
        # Replay decides on a few values in fewer runs than it takes to fit their laws.
        is_quicker = self.target.left < AMPLE_RUNS and 1 < lead.charges.total() < 5
        premise_first = self.is_over and (lead.is_sampled or is_quicker)
        if premise_first:
            self._test_premise()
        if self.fault or (self.is_over and lead.is_sampled):
            return  # No law fits sampled rows.
        model = self._model(tables)
        if not (model and self._settled_by(model)) and not premise_first:
            self._test_premise()

    def _model(self, tables: tuple[Any, Any]) -> PairModel | None:
        """None where the fit would take the runs that a test of the premise needs."""
        kept = _RUNS_FOR_A_PREMISE + _RUNS_PER_VALUE * self.lead.charges.total()
        kept *= self.is_over and 4 * kept <= self.target.left
        self.target.most -= kept
        try:
            return fit_pair(self.target, tables, _PRECISION * min(max(self._epsilon, 0.01), 5))
        except OutOfRunsError:
            if not kept:
                raise
            return None
        finally:
            self.target.most += kept

    def _settled_by(self, model: PairModel) -> bool:
        """Whether an attack on the laws beats the claim, or they account for all that differs."""
        claim, largest_score = self._claim, 5 + 2 * self._epsilon
        found = list(attacks(model, largest_score)) if model.is_usable else []
        for attack in sorted(found, key=lambda one: -one.pure_epsilon):
            if self._beats_claim(model, attack, found):
                # Where an exact output is in doubt, the noisy ones may be enough.
                for noisy in attacks(model, largest_score, noisy_only=True) if self.doubts else ():
                    if not self.fault:
                        self._beats_claim(model, noisy, [noisy])
                return True
        if found and model.is_whole and all(attack.is_best for attack in found):
            self.spending = Spending.of_attacks(found, model, claim)
            if not quoted_delta(claim) and any(map(_has_gaussian_tails, found)):
                self.doubts.append(_THIN_TAILS)
            self.is_within = self._epsilon + _HEADROOM < -math.log(model.grain)
            return True
        self.unexplained = [] if self.lead.charges else model.unexplained()
        return False

    def _beats_claim(self, model: PairModel, attack: ModelAttack, found: list[ModelAttack]) -> bool:
        claim, lead = self._claim, self.lead
        rates = refuting_rates(attack, model.grain, claim)
        allowed = claim.curve.epsilon(0.0) * (1 + EPSILON_TOLERANCE)
        if rates is None and not attack.pure_epsilon > allowed:
            return False
        spending = Spending.of_attacks(found, model, claim)
        case = TracedCase(lead, model, attack, spending, claim, self._name, self.noiseless)
        # Randomness that was not seen could have dropped the record in up to half of the runs.
        halved = replace(attack, tpr=(attack.tpr + attack.fpr) / 2)
        if case.is_exact or refuting_rates(halved, model.grain, claim) is None:
            tables = lead.pair.tables()[0 if case.is_exact else 1 :]
            if any(self.target.may_draw_unseen(one, wary=case.is_exact) for one in tables):
                self.doubts.append(_NOT_OWNED)
                return True
        # With very many outputs, the event that refutes pure ε is too rare for a float.
        evidence = rates or Bound(attack.pure_epsilon, allowed)
        ruling = self.judge.weigh(evidence, share=0, attack=case.words())
        self.spending = spending
        if ruling.refuted:
            self.fault = TracedFault(ruling, why := case.explanation(), lead)
            if why.location is None and (values := case.exact_values) and self.target.left >= 2:
                column: Any = next(iter(attack.readouts))
                line = line_that_computes(self.target, lead.pair.tables(), column, values)
                self.fault = TracedFault(ruling, replace(why, location=line), lead)
        return True

    def _name(self, column: int) -> str:
        return self.name(column, self.lead.pair)

    def _test_premise(self) -> None:
        if not self.is_over:
            return
        claim, lead, sampled = self._claim, self.longest, self.lead.is_sampled
        steps = lead.pair.steps

        def too_much(charges: Counter[Charge]) -> bool:
            return Spending.of_charges(charges, claim).exceeds(claim, steps)

        test = partial(overspending, self.target, lead.pair.tables(), too_much, sampled=sampled)
        found = test()
        if sampled and not (found and found.is_sure):
            # Unlucky draws may clamp a count at 0, where no nudge shows.
            with suppress(OutOfRunsError):
                found = test() or found
        if found is None:
            return
        spending = Spending.of_charges(found.charges, claim)
        total = diagnosis.spent(spending, claim, public=lead.pair.public_move, steps=steps)
        if not found.is_sure or (rates := spending.best_rates(claim, steps)) is None:
            self.doubts.append(_MAY_CANCEL.format(total.replace("It spends", "They spend")))
            return
        words = "the claim" if steps == 1 else "the claim, for a removal and then an addition,"
        ruling = self.judge.weigh(
            rates,
            share=0,
            attack="the best test on the noisy values",
            premise=Premise(claim.curve.group(steps), words),
        )
        if ruling.refuted:
            why = diagnosis.of_charges(found.charges, spending, total, self.noiseless)
            self.spending, self.fault = spending, TracedFault(ruling, why, lead)


def _has_gaussian_tails(attack: ModelAttack) -> bool:
    """Unclamped as far out as they were tried."""
    lines = [law for laws in attack.readouts.values() for law in laws if isinstance(law, Affine)]
    return any(
        line.distribution is GAUSSIAN and line.top - line.bottom > 20 * np.abs(line.slope) > 0
        for line in lines
    )
