"""Runs the contests that test a service on one row, and tells its faults apart."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from dpaudit.attacks.queries.averaging import REFUSALS
from dpaudit.audit.core.judge import Judge, Premise
from dpaudit.audit.core.report import Cause
from dpaudit.audit.queries import clipping, declared, faults, refusals, suspicion
from dpaudit.audit.queries.contest import MOST_QUERIES, Contest, Outcome, look
from dpaudit.audit.queries.faults import Fault, Kind, fault
from dpaudit.audit.queries.game import OPENING_COST, Game, Plan
from dpaudit.audit.queries.plans import many_answers, never_ends, single_answers
from dpaudit.audit.queries.survey import STAYS_SHUT, Noise, still_answers

# Each test's share of the chance of a false accusation, the queries of its last look, and the most
# that it may take of the runs that are left.
_TESTS = {
    "one answer": (0.2, 200_000, 0.4),
    "many answers": (0.35, 400_000, 0.9),
    "near miss": (0.2, MOST_QUERIES, 0.8),
    "unclipped": (0.05, 20_000, 0.3),
    "declared noise": (0.05, 200_000, 0.4),
    "declared composition": (0.075, 400_000, 0.5),
    "paid answers": (0.075, 800_000, 1.0),
}
# The test of a refusal's words seldom runs. When it does, the near miss gives up this share.
_WORDS_SHARE = 0.1
# By this factor the answers must seem to exceed the claim. At δ > 0 the estimate takes their
# scores for Gaussian, which is rougher.
_CLEAR_EXCESS, _CLEAR_EXCESS_WITH_DELTA = 1.1, 1.25
_MORE = "Raise --runs or --time-limit, whichever ended the audit."
_STALE = (
    "Each opening repeats the answers of earlier ones, whatever the data, so a cache outlives "
    "`open`. Have the target create its own."
)


@dataclass
class Examination:
    """`share` of the judge's budget, spent on one row whose value lies between `base`'s two.

    Where the column is `unbounded`, the row may hold any finite value.
    """

    game: Game
    judge: Judge
    base: Plan
    share: float
    unbounded: bool = False
    query_epsilon: float | None = None
    faults: list[Fault] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """What keeps the service from being cleared, if no fault is found."""
    one: Outcome | None = None
    many: Outcome | None = None
    plans: dict[Plan, bool] = field(default_factory=dict)
    """The plans of many answers, each with whether the service refuses after it."""
    _listened: bool = False
    _unclipped: Fault | None = None
    _worded: Fault | None = None
    _singles: list[Plan] = field(default_factory=list)
    _contests: dict[str, Contest] = field(default_factory=dict)

    def settle_range(self) -> None:
        """A service that clips is attacked over its whole range. One that does not is at fault."""
        if not self.unbounded:
            return
        game = self.game
        sides = clipping.unclipped_sides(game, self.base)
        outcome = self._contest("unclipped", sides).finish() if sides else None
        if outcome and outcome.ruling.refuted:
            rejected = outcome.attack.statistic == REFUSALS
            kind = faults.REJECTED_VALUE if rejected else faults.NO_CLIPPING
            self._unclipped = fault(kind, outcome)
        # Without a claim nothing is refuted, and the attacks still need two values.
        if self._unclipped or (sides and self.judge.claim is None):
            self.base = clipping.within_noise(game, self.base)
            return
        if sides:
            self._require("a far value", outcome)
        if any(not {plan.low, plan.high} & game.unanswered for plan in sides):
            self.doubts.append(
                "The answers follow the values however large, so any bound that the service clips "
                "to comes from the data. Give the range with --bounds, or test how it is chosen "
                "with `dpaudit mechanism`."
            )
        self.base = clipping.widest(game, self.base)

    def start(self) -> None:
        """A first look with each attack, so that a slow service has met them all in time."""
        self._singles = single_answers(self.game, self.base)
        # With no range, no noise is enough and no budget pays. Only a missing one is a new fault.
        if self._unclipped:
            self.query_epsilon = None
        else:
            self._contests["one answer"] = self._contest("one answer", self._singles)
            self._contests["one answer"].advance()
        self.plans = many_answers(self.game, self.base, self._claimed_epsilon())
        if self._unclipped:
            self.plans = {plan: refuses for plan, refuses in self.plans.items() if not refuses}
        if self.game.session.spent:  # Queries that were never asked must not pass for a budget.
            self.doubts.append(f"The audit ended before it had tried each kind of query. {_MORE}")
        # Asking on shows whether the moment of the first refusal, or its text, depends on the row.
        overruns = [
            replace(plan, length=2 * plan.length + 2)
            for plan, refuses in list(self.plans.items())[:1]
            if refuses
        ]
        self._test_words([*self._singles, *(overruns or [replace(self._singles[0], length=2)])])
        if self.plans and not self._explained():
            self._contests["many answers"] = self._contest("many answers", [*self.plans, *overruns])
            self._contests["many answers"].advance()
        elif "one answer" in self._contests and self.query_epsilon is None:
            # No other test is left to spend the runs.
            self._contests["one answer"].runs = _TESTS["many answers"][2] * self.game.session.left

    def finish(self) -> None:
        """The remaining looks, in turn, and the faults that they show."""
        while not all(contest.over for contest in self._contests.values()):
            for contest in self._contests.values():
                contest.advance()
            if self._explained():
                self._contests.pop("many answers", None)
        outcomes = {test: contest.outcome for test, contest in self._contests.items()}
        self._contests.clear()
        self.one, self.many = outcomes.get("one answer"), outcomes.get("many answers")
        self._name_faults(self._singles)
        # Refusals that come on one side only have telling words too, and one finding will do.
        repeated = any(known.kind is faults.TELLING_REFUSALS for known in self.faults)
        others = [one for one in (self._unclipped, None if repeated else self._worded) if one]
        if not self.faults and not others and self.many:
            self._pursue(self.many)
        self.faults += others
        for test, outcome in outcomes.items():
            self._require(test, outcome)
        if not self.faults:
            self.doubts += self._late_obstacles()

    def _explained(self) -> bool:
        """Whether one answer beats the claim, so that many would say nothing new."""
        one = self._contests.get("one answer")
        return one is not None and one.refuted and self.query_epsilon is None

    def _require(self, test: str, outcome: Outcome | None) -> None:
        """A test that found nothing counts only if it had the trials to find something."""
        if self.judge.claim is None or (outcome and outcome.ruling.can_clear):
            return
        runs = self.game.session.cost.openings * (outcome.ruling.shortfall if outcome else math.inf)
        needed = f", and needs some {float(f'{2 * runs:.2g}'):,.0f} runs" * (runs < math.inf)
        self.doubts.append(f"The test of {test} had too few trials{needed}. {_MORE}")

    def _late_obstacles(self) -> Iterator[str]:
        """State that outlives an opening, which makes the trials say nothing; or no budget."""
        session, survey = self.game.session, self.game.survey
        if survey.noise is Noise.REPEATED:
            yield _STALE
        elif not (still_answers(session, survey.sizes) or session.spent):
            yield STAYS_SHUT
        for plan in self.plans if self.judge.claim else ():
            if never_ends(self.game, plan):
                yield (
                    f"The service answered all of {plan}, and more answers kept removing noise. "
                    "Unless it refuses later, it has no budget. Audit it with a smaller one."
                )
                break

    def _contest(self, test: str, plans: list[Plan], premise: Premise | None = None) -> Contest:
        share, queries, ration = _TESTS[test]
        if test == "many answers" and self.query_epsilon is not None:
            ration /= 2
        runs = self.game.session.left
        if runs < math.inf:
            runs -= sum(contest.runs for contest in self._contests.values() if not contest.over)
        return Contest(
            self.game,
            self.judge,
            plans,
            share=share * self.share,
            queries=queries,
            runs=ration * max(runs, 0),
            premise=premise,
        )

    def _test_premise(self, test: str, plans: list[Plan], premise: Premise) -> Outcome | None:
        outcome = self._contest(test, plans, premise).finish()
        if outcome is None:
            self.doubts.append(f"The audit ended before it had tested --query-epsilon. {_MORE}")
        return outcome

    def _claimed_epsilon(self) -> float:
        claim = self.judge.claim
        if claim is None:
            return 1.0
        return claim.curve.epsilon(claim.delta or 1e-5) if claim.epsilon is None else claim.epsilon

    def _test_words(self, plans: list[Plan]) -> None:
        if (found := refusals.telling_word(self.game, plans)) is None:
            return
        self._listened = True
        outcome = refusals.listen(self.game, self.judge, *found, _WORDS_SHARE * self.share)
        if outcome and outcome.ruling.refuted:
            self._worded = fault(faults.TELLING_WORDS, outcome)
        else:
            self._require("the words of a refusal", outcome)

    def _name_faults(self, singles: list[Plan]) -> None:
        one, many = self.one, self.many
        if self.query_epsilon is not None:
            self._test_declared_noise(singles, self.query_epsilon)
        explained = bool(self.faults)
        if one and one.ruling.refuted:
            kind = self._kind_of(one, faults.SMALL_NOISE)
            too_dear = self.query_epsilon is not None and not self._paid_answers()
            if too_dear and not explained and kind is faults.SMALL_NOISE:
                kind = faults.OVERSPENT_AT_ONCE
            self._add(kind, one, first=True)
        if many and many.ruling.refuted:
            self._name_many(many)
        elif many and self.query_epsilon is not None and not self.faults:
            self._test_paid_answers(many.attack.plan, self.query_epsilon)

    def _name_many(self, many: Outcome) -> None:
        plan = many.attack.plan
        kind = self._kind_of(many, self._overspending(plan))
        if kind.cause is Cause.COMPOSITION and self.query_epsilon is not None:
            if plan.length <= self._paid_answers():
                kind = faults.NOISE_BELOW_DECLARED
            elif self.faults and not suspicion.look_independent(self.game.history[plan]):
                return
        self._add(kind, many)

    def _add(self, kind: Kind, outcome: Outcome, first: bool = False) -> None:
        """One finding per cause. Beating the claim says more than beating a premise of it."""
        self.faults = [known for known in self.faults if known.kind.cause is not kind.cause]
        self.faults.insert(0 if first else len(self.faults), fault(kind, outcome))

    def _overspending(self, plan: Plan) -> Kind:
        refuses = any(self.plans[p] for p in self.plans if p.wording is plan.wording)
        return faults.overspending(plan.wording, self.game.session.persistence, refuses)

    def _kind_of(self, outcome: Outcome, otherwise: Kind) -> Kind:
        """Faults that any contest may run into."""
        plan, noise = outcome.attack.plan, self.game.survey.noise
        trials = self.game.history[plan]
        if outcome.attack.statistic == REFUSALS:
            return faults.TELLING_REFUSALS
        if noise is not Noise.FRESH:
            return faults.REPEATED_NOISE if noise is Noise.REPEATED else faults.NO_NOISE
        exact = plan.wording.paired and np.allclose(trials.readings[:, 0], trials.truth)
        # A service that never refuses is at fault whatever its noise.
        if exact or (self.plans.get(plan) and suspicion.noise_cancels(trials)):
            return faults.CANCELLING_NOISE
        if otherwise.cause is Cause.NOISE and suspicion.noise_on_one_side(trials):
            return faults.EXACT_FOR_SOME_SUMS
        return otherwise

    def _test_declared_noise(self, singles: list[Plan], epsilon: float) -> None:
        premise = declared.composition(epsilon, self.judge.delta, 1)
        outcome = self._test_premise("declared noise", singles, premise)
        if not _refuted(outcome) and self.many and (plan := self.many.attack.plan) in self.plans:
            premise = declared.composition(epsilon, self.judge.delta, plan.length)
            outcome = self._test_premise("declared composition", [plan], premise)
        if outcome and outcome.ruling.refuted:
            self._add(self._kind_of(outcome, faults.NOISE_BELOW_DECLARED), outcome)

    def _paid_answers(self) -> int:
        """The most answers at the declared ε whose composition keeps to the claim."""
        claim, epsilon = self.judge.claim, self.query_epsilon
        if claim is None or epsilon is None:
            return 0
        return declared.paid_answers(claim, epsilon, max((p.length for p in self.plans), default=1))

    def _test_paid_answers(self, plan: Plan, epsilon: float) -> None:
        """Many small answers beat the claim only in far tails, but beat those paid for at once.

        A service whose answers share noise may rightly give more, so it is left alone. One spare
        answer covers a budget that is split unevenly.
        """
        plan = plan if plan in self.plans else next(iter(self.plans))
        allowed = self._paid_answers() + 1
        trials = self.game.history[plan]
        if self.judge.claim is None or not self.plans[plan] or plan.length <= allowed:
            return
        if len(trials) < 1000:
            self.game.play(plan, 1000, 0.2)
        if len(trials := self.game.history[plan]) < 1000 or not suspicion.look_independent(trials):
            return
        remark = " (one more than is paid for)"
        premise = declared.composition(epsilon, self.judge.delta, allowed, remark)
        outcome = self._test_premise("paid answers", [plan], premise)
        if outcome and outcome.ruling.refuted:
            self._add(self._overspending(plan), outcome)

    def _pursue(self, many: Outcome) -> None:
        """Where the answers look too good, pay for the trials that could show it, or say so."""
        claim, plan = self.judge.claim, many.attack.plan
        trials = self.game.history[plan]
        if claim is None or not suspicion.look_independent(trials):
            return
        delta = claim.delta if claim.epsilon is not None else claim.delta or 1e-5
        suggested = suspicion.suggested_epsilon(trials, many.scores, delta)
        excess = _CLEAR_EXCESS_WITH_DELTA if delta else _CLEAR_EXCESS
        if suggested <= excess * self._claimed_epsilon():
            return
        share, queries, ration = _TESTS["near miss"]
        share -= _WORDS_SHARE * self._listened
        needed = suspicion.trials_to_refute(many.scores, claim)
        most = queries // (plan.length + OPENING_COST)
        if needed <= 1.5 * most:
            fresh = self.game.play(
                plan, round(min(max(1.5 * needed, 2 * len(trials)), most)), ration
            )
            outcome = look(self.judge, many.attack, fresh, share * self.share)
            if outcome and outcome.ruling.refuted:
                self.many = outcome
                self._name_many(outcome)
                return
        advice = "" if self.query_epsilon else " To test that, give --query-epsilon."
        self.doubts.append(
            f"If the noise of the answers is independent, {plan} add up to about ε = "
            f"{suggested:.2g}. The attack on one row did not confirm that estimate: such an excess "
            f"would lie in outcomes too rare for these trials.{advice}"
        )


def _refuted(outcome: Outcome | None) -> bool:
    return outcome is not None and outcome.ruling.refuted
