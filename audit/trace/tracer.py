"""The traced audit: screens the pairs that it is given, looks into the worst, and tells the judge.

    tracer = Tracer(call, judge, runs=400)
    tracer.start(table)
    for pair in pairs:
        tracer.screen(pair)
    tracer.examine()
    section = tracer.conclude()

Its evidence is computed, so it takes no share of the judge's chance of error.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dpaudit.audit.core.evidence import Bound
from dpaudit.audit.core.judge import EPSILON_TOLERANCE, Judge, Premise, Ruling
from dpaudit.audit.core.section import Section
from dpaudit.audit.trace import diagnosis
from dpaudit.audit.trace.alignment import Alignment, Charge
from dpaudit.audit.trace.bill import Bill
from dpaudit.audit.trace.diagnosis import Explanation, TracedCase
from dpaudit.audit.trace.distributions import GAUSSIAN
from dpaudit.audit.trace.laws import Affine
from dpaudit.audit.trace.outputs import apart
from dpaudit.audit.trace.pair_model import PairModel, fit_pair
from dpaudit.audit.trace.premise import overspending
from dpaudit.audit.trace.rates import ModelAttack, attacks
from dpaudit.audit.trace.runs import OutOfRunsError, TracedRun, TracedTarget
from dpaudit.audit.trace.screening import Difference, PairLead, PairScreen, TablePair
from dpaudit.audit.trace.spending import Spending, quoted_delta, refuting_rates

# Of ε, for the doubt that is left in where outputs jump. The judge's tolerance is 25 times this.
_PRECISION = 4e-4
_MOST_NAMED = 5
# A leak in an eighth of the outputs is missed by so many replays about one time in eight.
_MORE_REPLAYS = 16
_RUNS_FOR_A_SECOND_PAIR = 60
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


class Tracer:
    """Any method may raise `UntraceableError` or `Stopped`, and all but `examine` `OutOfRunsError`.

    Args:
        call: Runs the target on a table, in this process.
        holder: The target itself, or whatever holds the generators that it draws from.
        runs: The most to make. `target.most` may be changed later.
        is_public: Whether a report may hold this key of an output, or this scale of noise.
    """

    def __init__(
        self,
        call: Callable[[Any], Any],
        judge: Judge,
        *,
        holder: Any,
        runs: int,
        is_public: Callable[[Any], bool] = lambda value: False,
    ) -> None:
        assert judge.claim is not None
        self._judge, self._claim, self._is_public = judge, judge.claim, is_public
        self.target = TracedTarget(call, holder, judge.seed, runs)
        self.pairs = PairScreen(self.target, pure=not quoted_delta(self._claim))
        self.bill = Bill(self._claim, is_public)
        self.faults: list[TracedFault] = []
        self.doubts: list[str] = []
        self._leads: list[PairLead] = []
        self._settled: dict[PairLead, bool] = {}
        """For each lead that was looked into, whether it is known to be within the claim."""
        self._spendings: dict[PairLead, Spending] = {}
        self._unexplained: dict[str, None] = {}

    def start(self, table: Any) -> TracedRun:
        """Check the trace on a table on which the target works."""
        run = self.target.check(table)
        self.bill.note(run, made_up=False)
        return run

    def screen(
        self, pair: TablePair, *, thorough: bool = False, keep: bool = True
    ) -> PairLead | None:
        """How much the pair seems to leak. Without `keep` it is not held against the claim."""
        with np.errstate(all="ignore"):
            lead, usual = self.pairs.lead(pair, thorough=thorough)
        if lead and keep:
            self._leads.append(lead)
            for run in (usual.first, usual.second):
                self.bill.note(run, made_up=pair.made_up)
            for charge in lead.charges if pair.public_move else ():
                self.bill.moves[charge.site] = max(self.bill.moves[charge.site], charge.move)
        return lead

    @property
    def has_refuted(self) -> bool:
        """By outputs. A failure on some table may hide such a fault, so it ends no search."""
        return any(fault.lead.difference is not Difference.FAILURE for fault in self.faults)

    @property
    def can_clear(self) -> bool:
        """Whether the worst pairs of each sort are known to be within the claim."""
        if self.faults or self.doubts or self.target.unseen or self.target.unsteady:
            return False
        worst = [self._ranked(difference)[:1] for difference in Difference]
        settled = all(lead in self._settled for own in worst for lead in own)
        spends = any(spending.epsilon or spending.delta(0) for spending in self._spendings.values())
        return settled and all(map(self._is_covered, self._settled)) and spends

    def _is_covered(self, lead: PairLead) -> bool:
        """On a short table a clamp may hide the law that a longer one shows."""
        longer = (
            o
            for o in self._settled
            if o.difference is lead.difference and o.pair.rows > lead.pair.rows + 1
        )
        clamps = lead.difference in (Difference.FIXED, Difference.MOVES)
        return self._settled[lead] or (clamps and any(self._settled[other] for other in longer))

    @property
    def skipped_long_tables(self) -> bool:
        return any(lead.has_coins and lead.loss for lead in self._settled)

    def examine(self, *, again: bool = False) -> None:
        """Look into the worst pair of each sort, and with `again` one on another table too."""
        with suppress(OutOfRunsError), np.errstate(all="ignore"):
            for turn in range(1 + again):
                for difference in Difference:
                    for lead in self._ranked(difference)[turn : turn + 1]:
                        if self._is_worth_it(lead, turn):
                            self._settled[lead] = False
                            self._settled[lead] = self._examined(lead)

    def _is_worth_it(self, lead: PairLead, turn: int) -> bool:
        if lead in self._settled or (turn and self.target.left < _RUNS_FOR_A_SECOND_PAIR):
            return False
        if lead.difference is Difference.FAILURE:
            return all(fault.lead.difference is not Difference.FAILURE for fault in self.faults)
        return not self.has_refuted

    def _ranked(self, difference: Difference) -> list[PairLead]:
        """The worst on each first table. Of equal ones, the smallest shows least of the data."""
        own = [lead for lead in self._leads if lead.difference is difference]
        own.sort(
            key=lambda one: (-float(f"{one.loss:.4g}"), not one.pair.public_move, one.pair.rows)
        )
        if any(lead.has_coins for lead in own):
            # Each record may have coins of its own, and only a few coins can be followed.
            return sorted(own, key=lambda one: (not one.loss, one.pair.rows))[:1]
        best: dict[Any, PairLead] = {}
        for lead in own:
            best.setdefault(lead.pair.base, lead)
        leads = list(best.values())
        if difference is not Difference.CHARGES:
            leads[1:] = sorted(leads[1:], key=lambda one: (not one.loss, -one.pair.rows))
        return leads

    def _examined(self, lead: PairLead) -> bool:
        tables = lead.pair.tables()
        over = False
        if lead.charges or lead.difference is Difference.CHARGES:
            self._spendings[lead] = Spending.of_charges(lead.charges, self._claim)
            over = self._spendings[lead].exceeds(self._claim)
        if lead.difference is Difference.CHARGES and not over and self._is_a_shift(tables):
            return True
        try:
            # Replay decides on a few values in fewer runs than it takes to fit their laws.
            is_quicker = self.target.left < _RUNS_FOR_A_SECOND_PAIR and 1 < lead.charges.total() < 5
            if over and (lead.is_sampled or is_quicker):
                self._test_premise(lead)
                if lead.is_sampled or self.has_refuted:
                    return False
            return self._fitted(lead, tables, over=over)
        except OutOfRunsError:
            self.doubts += [_TOO_FEW_RUNS] * over
            raise

    def _model(
        self, lead: PairLead, tables: tuple[Any, Any], epsilon: float, *, over: bool
    ) -> PairModel | None:
        """None where the fit would take the runs that a test of the premise needs."""
        kept = _RUNS_FOR_A_PREMISE + _RUNS_PER_VALUE * lead.charges.total()
        kept *= over and 4 * kept <= self.target.left
        self.target.most -= kept
        try:
            return fit_pair(self.target, tables, _PRECISION * min(max(epsilon, 0.01), 5))
        except OutOfRunsError:
            if not kept:
                raise
            return None
        finally:
            self.target.most += kept

    def _fitted(self, lead: PairLead, tables: tuple[Any, Any], *, over: bool) -> bool:
        """Whether the laws of its outputs put it within the claim."""
        epsilon = self._claim.curve.epsilon(quoted_delta(self._claim))
        if (model := self._model(lead, tables, epsilon, over=over)) is None:
            self._test_premise(lead)
            return False
        found = list(attacks(model, 5 + 2 * epsilon)) if model.is_usable else []
        spending = Spending.of_attacks(found, model, self._claim) if found else None
        for attack in sorted(found, key=lambda one: -one.pure_epsilon):
            assert spending is not None
            if self._refutes(lead, model, attack, spending):
                # Where an exact output is in doubt, the noisy ones may be enough.
                for noisy in (
                    attacks(model, 5 + 2 * epsilon, noisy_only=True) if self.doubts else ()
                ):
                    if not self.has_refuted:
                        self._refutes(
                            lead, model, noisy, Spending.of_attacks([noisy], model, self._claim)
                        )
                return False
        if spending and model.is_whole and all(attack.is_best for attack in found):
            self._keep(lead, spending)
            if not quoted_delta(self._claim) and any(map(_has_gaussian_tails, found)):
                self.doubts.append(_THIN_TAILS)
            return bool(epsilon + _HEADROOM < -math.log(model.grain))
        for column in [] if lead.charges else model.unexplained()[:_MOST_NAMED]:
            self._unexplained[self._name(column, lead.pair)] = None
        if over:
            self._test_premise(lead)
        return False

    def _keep(self, lead: PairLead, spending: Spending) -> None:
        self._spendings[lead] = spending
        for site, move in spending.moves.items() if lead.pair.public_move else ():
            self.bill.moves[site] = max(self.bill.moves[site], move)

    def _is_a_shift(self, tables: tuple[Any, Any]) -> bool:
        """A replay changes one use of a draw. Shifting the draw itself shows any other."""
        target = self.target
        for _ in range(1 + _MORE_REPLAYS * (target.left > 2 * _RUNS_FOR_A_SECOND_PAIR)):
            first = target.run(tables[0], levels := target.random_levels(), follow=True)
            second = target.run(tables[1], levels, first, follow=True)
            if not (alignment := Alignment.of(target, first, second)).holds:
                break
        if not alignment.holds or any(charge.other for charge in alignment.charges):
            return alignment.holds
        shifted = target.run(tables[1], replace(levels, offsets=alignment.offsets()))
        return not apart(*target.rows(first, shifted)).any()

    def _refutes(
        self, lead: PairLead, model: PairModel, attack: ModelAttack, spending: Spending
    ) -> bool:
        claim = self._claim
        rates = refuting_rates(attack, model.grain, claim)
        allowed = claim.curve.epsilon(0.0) * (1 + EPSILON_TOLERANCE)
        if rates is None and not attack.pure_epsilon > allowed:
            return False
        name = partial(self._name, pair=lead.pair)
        case = TracedCase(lead, model, attack, spending, claim, name, self.bill.noiseless)
        # Randomness that was not seen could have dropped the record in up to half of the runs.
        halved = replace(attack, tpr=(attack.tpr + attack.fpr) / 2)
        if case.is_exact or refuting_rates(halved, model.grain, claim) is None:
            tables = lead.pair.tables()[0 if case.is_exact else 1 :]
            if any(self.target.may_draw_unseen(one, wary=case.is_exact) for one in tables):
                self.doubts.append(_NOT_OWNED)
                return True
        # With very many outputs, the event that refutes pure ε is too rare for a float.
        evidence = rates or Bound(attack.pure_epsilon, allowed)
        ruling = self._judge.weigh(evidence, share=0, attack=case.words())
        self._keep(lead, spending)
        if ruling.refuted:
            self.faults.append(TracedFault(ruling, case.explanation(), lead))
        return True

    def _test_premise(self, lead: PairLead) -> None:
        """On the largest table among the worst, where clamps hide least."""
        claim, sampled = self._claim, lead.is_sampled
        alike = [one for one in self._leads if one.charges and one.loss > 0.99 * lead.loss]
        lead = max(alike, key=lambda one: (one.pair.public_move, one.pair.rows), default=lead)

        def too_much(charges: Counter[Charge]) -> bool:
            return Spending.of_charges(charges, claim).exceeds(claim)

        test = partial(overspending, self.target, lead.pair.tables(), too_much, sampled=sampled)
        found = test()
        if sampled and not (found and found.is_sure):
            # Unlucky draws may clamp a count at 0, where no nudge shows.
            with suppress(OutOfRunsError):
                found = test() or found
        if found is None:
            return
        spending = Spending.of_charges(found.charges, claim)
        total = diagnosis.spent(spending, claim, public=lead.pair.public_move)
        if not found.is_sure or (rates := spending.best_rates(claim)) is None:
            self.doubts.append(_MAY_CANCEL.format(total.replace("It spends", "They spend")))
            return
        attack, premise = "the best test on the noisy values", Premise(claim.curve, "the claim")
        ruling = self._judge.weigh(rates, share=0, attack=attack, premise=premise)
        self._keep(lead, spending)
        if ruling.refuted:
            explanation = diagnosis.of_charges(found.charges, spending, total, self.bill.noiseless)
            self.faults.append(TracedFault(ruling, explanation, lead))

    def _name(self, column: int, pair: TablePair | None) -> str:
        """A position can count rows or name a real record's bin, so only made-up tables show it."""

        def step(key: Any) -> str:
            if isinstance(key, int | float):
                return f"[{key}]" if pair and pair.made_up and key in range(1000) else "[…]"
            return f"[{key!r}]" if self._is_public(key) else "[…]"

        name = self.target.columns.names[column]
        return "output" + "".join(map(step, name)) if name else "the output"

    def costliest(self) -> tuple[PairLead, Spending] | None:
        refuting = [fault.lead for fault in self.faults if fault.lead in self._spendings]
        refuting.sort(key=lambda lead: lead.difference)
        leads = refuting[:1] or list(self._spendings)
        lead = max(leads, key=lambda one: self._spendings[one].epsilon, default=None)
        return (lead, self._spendings[lead]) if lead else None

    def conclude(self, *, searched: bool = True, contradicted: bool = False) -> Section:
        """Tell the judge what is in doubt, or within the claim if enough was `searched`.

        `contradicted` says that sampling has refuted the claim, so a total within it is wrong.
        """
        for doubt in () if self.faults else self.doubts[:1]:
            self._judge.cannot_clear(doubt)
        cleared = searched and self.can_clear
        for within in self._spendings.values() if cleared else ():
            self._judge.weigh(within.limits, share=0, attack="any test on the traced pairs")
        lead, spending = self.costliest() or (None, None)
        keys = [one for own, one in self._spendings.items() if own.difference is Difference.KEYS]
        is_upper = bool(spending and not self.faults and spending.exceeds(self._claim))
        remark = "That is on the costliest pair that was traced."
        if is_upper:
            remark = "That may overstate, as it counts noise that is only compared or pooled."
        elif contradicted and not self.faults:
            spending, remark = None, "The outputs leak more than the trace accounts for."
        elif not self.faults and not all(map(self._is_covered, self._settled)):
            spending = spending if spending and spending.epsilon else None
            remark = "Some pairs could not be added up, so the sampling attacks decide."
        return self.bill.section(
            spending,
            public=bool(lead and lead.pair.public_move),
            is_upper=is_upper,
            remark=remark if spending or contradicted else "The sampling attacks decide.",
            delta=max((one.delta(self._claim.epsilon or math.inf) for one in keys), default=None),
            unseen=sorted(set(self._unseen())),
            unexplained=list(self._unexplained),
        )

    def _unseen(self) -> Iterator[str]:
        for what, site in self.target.unseen:
            yield f"{what} at {site.location}" if site else what
        names = [self._name(column, None) for column in sorted(self.target.unsteady)[:_MOST_NAMED]]
        yield from (f"whatever changes {name} under equal draws" for name in names)


def _has_gaussian_tails(attack: ModelAttack) -> bool:
    """Unclamped as far out as they were tried."""
    lines = [law for laws in attack.readouts.values() for law in laws if isinstance(law, Affine)]
    return any(
        line.distribution is GAUSSIAN and line.top - line.bottom > 20 * np.abs(line.slope) > 0
        for line in lines
    )
