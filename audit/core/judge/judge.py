"""Weighs evidence under one significance budget and writes the report."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from dpaudit.audit.core.claim import Claim, checked_delta
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.evidence import (
    Bound,
    Counts,
    Design,
    Evidence,
    PooledScores,
    PValue,
    RateLimits,
    Rates,
    Scores,
)
from dpaudit.audit.core.judge.advantage import Weighed, computed_advantage, tightness_of
from dpaudit.audit.core.judge.computed import rule_on_limits, rule_on_rates, smallest_computed_fault
from dpaudit.audit.core.judge.independent import rule_on_counts, rule_on_scores, smallest_fault_of
from dpaudit.audit.core.judge.one_run import rule_on_one_run, smallest_fault_in_one_run
from dpaudit.audit.core.judge.pooled import rule_on_pooled, smallest_pooled_fault
from dpaudit.audit.core.judge.power import MARGIN
from dpaudit.audit.core.judge.ruling import Premise, Ruling, Standard
from dpaudit.audit.core.location import Location
from dpaudit.audit.core.provenance import record
from dpaudit.audit.core.report import Basis, Cause, Finding, Measurement, Report, Verdict
from dpaudit.audit.core.roc_plot import measured_roc, roc_plot
from dpaudit.audit.core.settings import checked_confidence, checked_seed
from dpaudit.audit.core.strict_json import to_plain
from dpaudit.audit.render.figures import Grid, Plot

# More runs bring more looks and thresholds, each with a smaller share of the budget.
_SPARE_RUNS = 1.5


class Judge:
    """One audit's judge. On a correct target it says "violated" at most 1 - `confidence` times.

    Each piece of evidence spends a share of that chance, and the shares cannot pass 1. A share
    must be chosen before the evidence that it pays for is drawn. Searching costs nothing, as long
    as the evidence comes from fresh runs.

    Without a claim there is no verdict, and ε is bounded at `delta`.
    """

    def __init__(
        self,
        claim: Claim | None,
        *,
        confidence: float = 0.95,
        seed: int | None = None,
        delta: float = 0.0,
    ) -> None:
        if claim is not None and not isinstance(claim, Claim):
            raise InputError(f"The claim is {claim!r}. Give a Claim, such as Claim(epsilon=1).")
        self.claim = claim
        self.confidence = checked_confidence(confidence)
        self.seed = checked_seed(seed)
        self.delta = checked_delta(delta) if claim is None else claim.delta
        self._spent = 0.0
        self._rulings: list[Ruling] = []
        self._strongest: dict[str, Ruling] = {}
        self._judged: dict[int, Weighed] = {}
        self._findings: list[Finding] = []
        self._doubts: list[str] = []
        self._traced: list[Ruling] = []
        self._most_trials: tuple[Ruling, Counts | Scores, float] | None = None

    @property
    def unspent(self) -> float:
        """The share of the budget that is left."""
        return max(0.0, 1 - self._spent)

    def level(self, share: float) -> float:
        """The chance of a false accusation that `share` buys. Asking spends nothing."""
        return share * (1 - self.confidence)

    def weigh(
        self,
        evidence: Evidence,
        *,
        share: float,
        attack: str,
        premise: Premise | None = None,
    ) -> Ruling:
        """Spend `share` to hold `evidence` against the claim, or against a `premise` of it.

        `attack` says in words what makes the attack answer "member". Further looks at the same
        attack use the same words and cumulative counts; the report shows the strongest.
        """
        if not 0 <= share <= self.unspent + 1e-9:
            raise ValueError(f"A share of {share:g} was asked, and {self.unspent:g} is left.")
        self._spent += share
        group = evidence.group if isinstance(evidence, Counts) else 1
        standard = self._standard(premise).for_group(group)
        ruling = self._rule(evidence, standard, self.level(share), attack)
        roc = measured_roc(evidence, self.level(1))
        self._judged[id(ruling)] = Weighed(ruling, standard, roc, computed_advantage(evidence))
        self._rulings.append(ruling)
        if isinstance(evidence, RateLimits):
            self._traced.append(ruling)
        if ruling.basis is Basis.CLAIM and isinstance(evidence, Counts | Scores) and group == 1:
            best = self._most_trials
            if best is None or _power(ruling) > _power(best[0]):
                self._most_trials = ruling, evidence, self.level(share)
        earlier = self._strongest.get(attack, ruling)
        self._strongest[attack] = max(ruling, earlier, key=_strength)
        return ruling

    def cannot_clear(self, reason: str) -> None:
        """Rule out "not refuted". `reason` says what is unknown, and what would settle it."""
        if reason not in self._doubts:
            self._doubts.append(reason)

    def illustrate(self, ruling: Ruling, whole: Scores | Sequence[Counts]) -> None:
        """Show the ROC behind a ruling, from scores or from growing counts. It decides nothing."""
        self._judged[id(ruling)].roc = measured_roc(whole, self.level(1))

    def accuse(
        self,
        ruling: Ruling,
        cause: Cause,
        message: str,
        remedy: str,
        witness: Mapping[str, Any] | None = None,
        location: Location | None = None,
    ) -> None:
        """Explain a refutation. This is the only way to a finding; give the gravest first."""
        if not ruling.refuted or not any(ruling is made for made in self._rulings):
            raise ValueError("A finding needs a ruling in which this judge refuted something.")
        self._findings.append(
            Finding(
                Cause(cause),
                message,
                remedy,
                ruling.basis,
                ruling.measurement,
                to_plain(witness or {}),
                location,
            )
        )

    def report(
        self,
        audit: str,
        *,
        runs: int,
        untested: Iterable[str],
        notes: Iterable[str] = (),
        warnings: Iterable[str] = (),
        auc: float | None = None,
        details: Mapping[str, Any] | None = None,
        grids: Iterable[Grid] = (),
        plots: Iterable[Plot] = (),
        provenance: Mapping[str, Any] | None = None,
        observed: Iterable[Measurement] | None = None,
    ) -> Report:
        """The verdict on all that was weighed.

        `observed` holds the figures of an observational design, which gets no verdict.
        """
        rulings = sorted(self._strongest.values(), key=_strength, reverse=True)
        if rulings and rulings[0].refuted and not self._findings:
            self.accuse(
                rulings[0],
                Cause.UNEXPLAINED,
                "An attack did better than the claim allows.",
                "Check the sensitivity, the noise and the accounting.",
            )
        judged = self._doubts or (self.claim is not None and (observed is None or bool(rulings)))
        verdict = self._verdict() if judged else None
        return Report(
            audit=audit,
            verdict=verdict,
            claim=self.claim,
            confidence=self.confidence,
            seed=self.seed,
            delta=self.delta,
            epsilon_lower=_largest(ruling.epsilon_lower for ruling in self._rulings),
            epsilon_ceiling=_largest(ruling.epsilon_ceiling for ruling in self._rulings),
            runs=int(runs),
            auc=auc,
            tightness=tightness_of([*self._judged.values()], self.claim, self.level(1)),
            findings=tuple(self._findings),
            measurements=(*(r.measurement for r in rulings if r.measurement), *(observed or ())),
            notes=tuple(notes),
            warnings=tuple(warnings),
            untested=(*(self._doubts if verdict is Verdict.VIOLATED else ()), *untested),
            details=to_plain(self._limits(verdict, runs) | dict(details or {})),
            grids=tuple(grids),
            plots=(*self._roc_plot(rulings), *plots),
            provenance=to_plain(provenance or record()),
        )

    def _roc_plot(self, rulings: list[Ruling]) -> Iterator[Plot]:
        """The strongest attack that has error rates, against the curve that judged it."""
        if shown := next((ruling for ruling in rulings if ruling.measurement), None):
            assert shown.measurement is not None
            weighed = self._judged[id(shown)]
            yield roc_plot(weighed.standard.curve, weighed.roc, shown.measurement)

    def _verdict(self) -> Verdict:
        if any(ruling.refuted for ruling in self._rulings):
            return Verdict.VIOLATED
        # Where the claim itself was attacked, a test of a premise cannot make up for few trials.
        deciding = self._rulings if self._most_trials is None else self._most_trials[:1]
        if not self._doubts and (self._traced_within or any(one.can_clear for one in deciding)):
            return Verdict.NOT_REFUTED
        return Verdict.INCONCLUSIVE

    @property
    def _traced_within(self) -> bool:
        return bool(self._traced) and all(ruling.can_clear for ruling in self._traced)

    def _limits(self, verdict: Verdict | None, runs: int) -> dict[str, Any]:
        """What a cleared target could still hide, or why it was not cleared."""
        if verdict is Verdict.NOT_REFUTED and self._traced_within:
            return {"smallest_fault": asdict(smallest_computed_fault(self._standard(None)))}
        if verdict is Verdict.NOT_REFUTED and self._most_trials is not None:
            _, evidence, level = self._most_trials
            standard = self._standard(None)
            if isinstance(evidence, PooledScores):
                fault = smallest_pooled_fault(evidence, standard, level)
            elif isinstance(evidence, Scores) and evidence.design == Design.ONE_RUN:
                fault = smallest_fault_in_one_run(evidence, standard, level)
            else:
                fault = smallest_fault_of(evidence, standard, level)
            return {"smallest_fault": asdict(fault)}
        if verdict is not Verdict.INCONCLUSIVE:
            return {}
        if self._most_trials is None or self._most_trials[0].can_clear or self._traced_within:
            return {"inconclusive": self._doubts}
        ruling, evidence, _ = self._most_trials
        reason = (
            f"The trials are too few: a perfect attack must be able to pass the claimed ε by "
            f"{MARGIN:g} before finding nothing says anything."
        )
        if math.isinf(ruling.shortfall):
            return {"inconclusive": [*self._doubts, reason]}
        one_run = isinstance(evidence, Scores) and evidence.design == Design.ONE_RUN
        if isinstance(evidence, Scores) and one_run:
            runs = len(evidence.members) + len(evidence.non_members)
        needed = _rounded_up(runs * ruling.shortfall * _SPARE_RUNS)
        reason += f" That takes about {needed:,} {'canaries' if one_run else 'runs'}."
        figure = {} if one_run else {"runs_needed": needed}
        return {"inconclusive": [*self._doubts, reason], **figure}

    def _standard(self, premise: Premise | None) -> Standard:
        claim = self.claim
        if premise is not None:
            mu = claim.gdp if claim and claim.gdp and premise.curve is claim.curve else None
            return Standard(premise.curve, premise.description, Basis.PREMISE, self.delta, mu=mu)
        if claim is None:
            return Standard(None, None, Basis.CLAIM, self.delta)
        return Standard(claim.curve, "the claim", Basis.CLAIM, self.delta, claim.epsilon, claim.gdp)

    def _rule(self, evidence: Evidence, standard: Standard, level: float, attack: str) -> Ruling:
        if isinstance(evidence, PValue):
            return Ruling(bool(evidence.value <= level), evidence.could_refute, Basis.PREMISE)
        if isinstance(evidence, Bound):
            if evidence.level > level * (1 + 1e-9):
                raise ValueError(f"A bound at level {evidence.level:g} has a share of {level:g}.")
            return Ruling(bool(evidence.lower > evidence.allowed), True, Basis.PREMISE)
        if isinstance(evidence, Rates):
            return rule_on_rates(evidence, standard, attack)
        if isinstance(evidence, RateLimits):
            return rule_on_limits(evidence, standard)
        if level == 0:
            raise ValueError("Counts and scores need a share above 0.")
        if isinstance(evidence, Counts):
            return rule_on_counts(evidence, standard, level, attack)
        if isinstance(evidence, PooledScores):
            return rule_on_pooled(evidence, standard, level, attack)
        if evidence.design == Design.INDEPENDENT:
            return rule_on_scores(evidence, standard, level, attack)
        if evidence.design == Design.ONE_RUN:
            rng = np.random.default_rng([self.seed, len(self._rulings)])
            return rule_on_one_run(evidence, standard, level, attack, rng)
        raise ValueError("Observational scores support no ruling. Report them as `observed`.")


def _strength(ruling: Ruling) -> tuple[bool, float, float]:
    """Orders rulings: refutations, then the bound on ε, then nearness to the curve."""
    seen = ruling.measurement
    if seen is None or seen.allowed_tpr is None:
        return ruling.refuted, ruling.epsilon_lower or 0.0, -math.inf
    return ruling.refuted, ruling.epsilon_lower or 0.0, seen.tpr_interval[0] - seen.allowed_tpr


def _power(ruling: Ruling) -> tuple[bool, float]:
    return ruling.can_clear, ruling.epsilon_ceiling or 0.0


def _rounded_up(count: float) -> int:
    """To two digits."""
    unit = 10 ** max(0, math.floor(math.log10(max(count, 1))) - 1)
    return int(math.ceil(count / unit) * unit)


def _largest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
