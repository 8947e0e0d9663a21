"""The tests on which a service's verdict rests: one row is low or high, and must stay hidden."""

import bisect
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dpaudit import theory
from dpaudit.attacks.queries.averaging import QueryGame
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.judge import Premise
from dpaudit.audit.engine.confirm import last_share
from dpaudit.audit.engine.goal import goal_for, trials_to_clear
from dpaudit.audit.queries import diagnosis, games
from dpaudit.audit.queries.candidates import CAUTION_OF_EVENT, Confirmed, best_candidate
from dpaudit.audit.queries.client import Client
from dpaudit.audit.queries.diagnosis import QueryTest, ServiceFault
from dpaudit.audit.queries.survey import STAYS_SHUT, Freshness, Survey, stays_shut, survey
from dpaudit.audit.runtime.clock import Stopped, current_clock


@dataclass(frozen=True)
class _Allowance:
    """For one confirmation, and the search before it."""

    queries: float
    """What it asks, unless the claim's ε needs more runs. The search gets two thirds as many."""
    runs: float
    """The most that it takes of the runs left under a cap."""
    share: float
    """Of the share that is left."""
    most_runs: float = math.inf
    searching: float = 0.5
    """Under a cap the search goes first, and takes at most this part of `runs`."""


_FEWEST_RUNS = 400
# About a minute of a quick service.
_MOST_QUERIES = 12_000_000
# Enough to clear ε = 1 or to show a gross fault, in a minute of a slow service.
_QUICK = _Allowance(0, 0.18, 0.04, _FEWEST_RUNS)
_FAR_VALUES = _Allowance(10_000, 0.1, 0.05)
_MANY_ANSWERS = _Allowance(400_000, 0.33, 0.55)
_ONE_ANSWER = _Allowance(200_000, 0.58, 0.5)
_DECLARED = _Allowance(300_000, 0.28, 0.3)
_PAID = _Allowance(800_000, 0.7, 0.7)
# The game is known by then, and only its event is sought. A few runs stay for the user's column.
_THE_REST = _Allowance(_MOST_QUERIES, 0.995, 1.0, searching=0.15)
# Of the runs left under a cap, the further part and the most for an attack that should win.
_MORE_IF_HOPEFUL, _MOST_IF_HOPEFUL = 0.3, 0.95
# Fewer runs cannot tell whether answers share noise.
_RUNS_FOR_DEPENDENCE = 1000
_MORE = "Raise --runs or --time-limit, whichever ended the audit."


class OneRow:
    """Call `prepare` and the attacks in their order, which may be stopped; then `conclude`.

    Args:
        unbounded: The row may hold any finite value.
        query_epsilon: What each answer is said to spend.
    """

    def __init__(
        self, client: Client, row: int | None, unbounded: bool, query_epsilon: float | None
    ) -> None:
        self.client, self._judge = client, client.budget.judge
        self._unbounded, self._query_epsilon = unbounded, query_epsilon
        row = int(client.rng.integers(len(client.values))) if row is None else row
        low, high = float(client.values.min()), float(client.values.max())
        self.base = QueryGame(row, low, high, int(client.rng.integers(2**31)), size=1)
        self.survey = Survey()
        self.confirmed: dict[QueryTest, Confirmed] = {}
        """The strongest attack of each test."""
        self._games: dict[QueryTest, list[QueryGame]] = {QueryTest.ONE: [], QueryTest.MANY: []}
        """The tests that a pass needs."""
        self._doubts: list[str] = []
        self._tested_declared = False
        # Without a claim nothing is refuted, but the search still needs something to aim at.
        self._claim = self._judge.claim or Claim(epsilon=1)

    @property
    def best_game(self) -> QueryGame | None:
        """Of many answers, if the service gives several."""
        if not (many := self._games.get(QueryTest.MANY)):
            return None
        found = self.confirmed.get(QueryTest.MANY)
        return found.game.answered if found else many[0]

    def prepare(self) -> bool:
        """Survey the service, and choose the row's two values. False if it cannot be audited."""
        self.survey = survey(self.client, self.base.row)
        if self.survey.obstacle:
            return False
        self.base = replace(self.base, size=self.client.sizes[0])
        if self._unbounded:
            self._find_range()
        return True

    def attack_quickly(self) -> None:
        """A short try with every game, so that a slow service has met them all in time."""
        client, unclipped = self.client, self._refuted(QueryTest.FAR)
        if not unclipped:
            self._games[QueryTest.ONE] = games.one_answer(client, self.survey, self.base)
            self._attack(QueryTest.ONE, self._games[QueryTest.ONE], _QUICK)
        if self._refuted(QueryTest.ONE) and self._query_epsilon is None:
            return
        many = games.many_answers(client, self.survey, self.base, self._epsilon)
        # With no range, no budget pays. Only a missing one is a further fault.
        many = [game for game in many if not (unclipped and game.limit)]
        if many:
            self._games[QueryTest.MANY] = many
            self._attack(QueryTest.MANY, [*many, *games.asking_on(many)], _QUICK)
        elif not client.out_of_runs:  # Queries that were never asked must not pass for a budget.
            del self._games[QueryTest.MANY]
            if client.complaint and not unclipped:
                self._games[QueryTest.ONE] += games.asking_on([replace(self.base, limit=1)])

    def attack_fully(self) -> None:
        """The long tests, until a fault is found and its cause is clear."""
        one, many = QueryTest.ONE, QueryTest.MANY
        if self._games.get(many) and not self._refuted(one, many):
            self._attack(many, self._games[many], _MANY_ANSWERS)
            if not self._refuted(many) and (game := self.best_game) and self._suggested_excess(1):
                # A hint of an excess must not be lost for want of runs.
                self.client.readings(game, 2 * len(self.client.history[game]), 0.5)
        # Where a service has a budget and many answers beat the claim, one may be the reason.
        no_budget = self._refuted(many) and not self.confirmed[many].game.limit
        if self._games[one] and not (self._refuted(one) or no_budget):
            self._attack(one, self._games[one], _ONE_ANSWER)
        if self._query_epsilon is not None and not self._refuted(QueryTest.FAR):
            self._test_declared(self._query_epsilon)
            self._tested_declared = not current_clock().cut_short
        if not self._refuted(*QueryTest):
            self._pursue_excess()
            if stays_shut(self.client):
                self._doubts.append(STAYS_SHUT)

    def attack_with_the_rest(self) -> None:
        """Under a cap, play the best game on all runs that are left, if it has had fewer."""
        budget, confirmed = self.client.budget, self.confirmed
        tests = [test for test in confirmed if confirmed[test].ruling.epsilon_lower is not None]
        if not (budget.capped and tests):
            return
        test = max(tests, key=lambda one: _bound(confirmed[one]))
        best = confirmed[test]
        if min(budget.left * (1 - _THE_REST.searching), _MOST_QUERIES / best.game.cost) > best.runs:
            with suppress(Stopped):
                self._attack(test, [best.game], _THE_REST)

    def faults(self) -> list[ServiceFault]:
        refuted = {test: found for test, found in self.confirmed.items() if found.ruling.refuted}
        paid = self._paid_answers if refuted else None
        return diagnosis.faults(refuted, self.client, self.survey, paid)

    def conclude(self, faults: list[ServiceFault]) -> None:
        """Give the judge the faults, or else all that keeps the service from being cleared."""
        for ruling, kind, witness in faults:
            self._judge.accuse(ruling, *kind, witness)
        if not faults:
            for doubt in [self.survey.obstacle] if self.survey.obstacle else self._all_doubts():
                self._judge.cannot_clear(doubt)

    def untested(self) -> Iterator[str]:
        if many := self._games.get(QueryTest.MANY):
            most, row = max(game.length for game in many), self.base.row
            yield f"More than {most:,} queries aimed at row {row}, and such attacks on other rows."
        yield "Values other than the two that were planted."
        if self._query_epsilon is None:
            yield "Whether each answer has the noise that it is charged for (--query-epsilon)."
        yield "Queries other than sums over rows, and queries chosen from earlier answers."
        yield "Leaks through timing, the last bits of an answer, or a noisy number in a refusal."
        yield "Several users who pool their answers, or one who opens the service again."

    def _refuted(self, *tests: QueryTest) -> bool:
        return any(self.confirmed[test].ruling.refuted for test in self.confirmed.keys() & tests)

    def _attack(
        self,
        test: QueryTest,
        among: list[QueryGame],
        allowance: _Allowance,
        premise: Premise | None = None,
    ) -> None:
        client, goal = self.client, goal_for(premise.curve if premise else self._claim)
        current_clock().check()
        if self._query_epsilon is not None and allowance in (_MANY_ANSWERS, _ONE_ANSWER):
            allowance = replace(allowance, runs=allowance.runs / 2)  # The premises need runs too.
        # The event gets more than half of the share.
        share = last_share(client.budget) * allowance.share / 2
        needed = 2 * trials_to_clear(self._judge, share) if self._judge.claim and not premise else 0

        def runs(cost: float) -> int:
            # Whoever gives a number of runs has chosen the cost.
            most = max(_MOST_QUERIES / cost, needed * client.budget.capped)
            wanted = max(allowance.queries / cost, needed, _FEWEST_RUNS)
            return math.ceil(min(wanted, most, allowance.most_runs))

        searched = runs(sum(game.cost for game in among) / len(among)) * 2 // 3
        thorough = allowance is not _QUICK
        searching = client.part(searched, allowance.runs * allowance.searching)
        best = best_candidate(client, among, goal, searching, thorough)
        hopeful = best.merit(CAUTION_OF_EVENT) > 0
        more = min(allowance.runs + _MORE_IF_HOPEFUL, _MOST_IF_HOPEFUL) * (hopeful and thorough)
        part = max(allowance.runs, more)
        found = best.confirm(client.part(runs(best.game.cost), part, allowance.share), premise)
        if rivals := [one for one in (found, self.confirmed.get(test)) if one]:
            self.confirmed[test] = max(rivals, key=_strength)
        if current_clock().cut_short and hopeful:
            self._doubts.append(f"An attack by {best.game} was winning when the audit was stopped.")

    def _find_range(self) -> None:
        """A service that clips is attacked over its whole range. One that does not is at fault."""
        client = self.client
        if far := games.far_values(client, self.base):
            self._games[QueryTest.FAR] = far
            self._attack(QueryTest.FAR, far, _FAR_VALUES)
        if self._refuted(QueryTest.FAR) or (far and self._judge.claim is None):
            self.base = games.within_noise(client, self.base)
            return
        if any(None not in map(client.measured_effect, (game.low, game.high)) for game in far):
            self._doubts.append(
                "The answers follow the values however large, so any bound that the service clips "
                "to comes from the data. Give the range with --bounds, or test how it is chosen "
                "with `dpaudit mechanism`."
            )
        self.base = games.widest(client, self.base)

    def _test_declared(self, epsilon: float) -> None:
        """Hold the answers against their own composition, and against those that are paid for."""
        game, delta = self.best_game, self._judge.delta
        singles = [one for one in self._games[QueryTest.ONE] if one.length == 1]
        self._attack(QueryTest.DECLARED, singles, _DECLARED, _composition(epsilon, delta, 1))
        if game and not self._refuted(QueryTest.DECLARED):
            premise = _composition(epsilon, delta, game.length)
            self._attack(QueryTest.DECLARED, [game], _DECLARED, premise)
        # Many small answers beat the claim only in far tails, but beat those paid for at once.
        # One spare answer covers a budget that is split unevenly.
        allowed = (self._paid_answers or 0) + 1
        if (
            self._judge.claim
            and game
            and (game.limit or 0) > allowed
            and not self._refuted(*QueryTest)
        ):
            seen = self.client.readings(game, _RUNS_FOR_DEPENDENCE, 0.4)
            # A service whose answers share noise may rightly give more.
            if len(seen) >= _RUNS_FOR_DEPENDENCE and diagnosis.look_independent(seen):
                premise = _composition(epsilon, delta, allowed, " (one more than is paid for)")
                self._attack(QueryTest.PAID, [game], _PAID, premise)

    def _pursue_excess(self) -> None:
        """Where the answers look too good, pay for the runs that could show it."""
        if (game := self.best_game) and self._suggested_excess():
            level = self._judge.level(last_share(self.client.budget))
            runs = diagnosis.runs_for_excess(self.client.history[game], self._claim, level)
            if runs * game.cost <= _MOST_QUERIES:
                # That many would refute only half of the time.
                self._attack(QueryTest.MANY, [game], _Allowance(3 * runs * game.cost, 0.9, 1))

    def _suggested_excess(self, caution: float = 3) -> float | None:
        """The ε that the answers seem to add up to, if that is clearly more than is claimed."""
        if not (self._judge.claim and QueryTest.MANY in self.confirmed and self.best_game):
            return None
        seen = self.client.history[self.best_game]
        suggested = diagnosis.suggested_epsilon(seen, self._delta, caution)
        # At δ > 0 the estimate takes the scores for Gaussian, which is rougher.
        clear = suggested > self._epsilon * (1.25 if self._delta else 1.1)
        return suggested if clear and diagnosis.look_independent(seen) else None

    def _all_doubts(self) -> Iterator[str]:
        yield from self._doubts
        if self.survey.noise is Freshness.REPEATED:
            yield (
                "Each opening repeats the answers of earlier ones, whatever the data, so a cache "
                "outlives `open`. Have the target create its own."
            )
        declared = QueryTest.DECLARED in self.confirmed and self._tested_declared
        if self._query_epsilon is not None and not declared:
            yield f"The audit ended before it had tested --query-epsilon. {_MORE}"
        if self._judge.claim is None:
            return
        for test in self._games:
            if (found := self.confirmed.get(test)) is None or not found.ruling.can_clear:
                runs = (
                    2 * self.client.budget.spent * (found.ruling.shortfall if found else math.inf)
                )
                needed = f", and needs some {float(f'{runs:.2g}'):,.0f} runs" * (runs < math.inf)
                yield f"The test of {test} had too few trials{needed}. {_MORE}"
        if suggested := self._suggested_excess():
            advice = "" if self._query_epsilon else " To test that, give --query-epsilon."
            yield (
                f"If the noise of the answers is independent, {self.best_game} add up to about "
                f"ε = {suggested:.2g}. The attack on one row did not confirm that estimate: such "
                f"an excess would lie in outcomes too rare for these trials.{advice}"
            )
        many = self._games.get(QueryTest.MANY, ())
        if endless := next((game for game in many if games.never_ends(self.client, game)), None):
            yield (
                f"The service answered all of {endless}, and more answers kept removing noise. "
                "Unless it refuses later, it has no budget. Audit it with a smaller one."
            )

    @property
    def _delta(self) -> float:
        return self._claim.delta or (1e-5 if self._claim.epsilon is None else 0.0)

    @property
    def _epsilon(self) -> float:
        claim = self._claim
        return claim.curve.epsilon(self._delta) if claim.epsilon is None else claim.epsilon

    @cached_property
    def _paid_answers(self) -> int | None:
        """The most answers at the declared ε whose composition keeps to the claim."""
        claim, epsilon, game = self._judge.claim, self._query_epsilon, self.best_game
        if claim is None or epsilon is None:
            return None
        if claim.epsilon is not None and claim.delta == 0:
            return math.floor(claim.epsilon / epsilon + 1e-9)
        fpr = np.geomspace(1e-9, 0.5, 200)

        def too_many(answers: int) -> bool:
            composed = _composition(epsilon, 0.0, answers).curve
            return bool(np.any(composed.tpr(fpr) > claim.curve.tpr(fpr) * (1 + 1e-6)))

        return bisect.bisect_left(range(1, (game.length if game else 1) + 1), True, key=too_many)


def _bound(found: Confirmed) -> tuple[bool, float]:
    return found.ruling.refuted, found.ruling.epsilon_lower or 0.0


def _strength(found: Confirmed) -> tuple[bool, int]:
    return found.ruling.refuted, found.runs


def _composition(epsilon: float, delta: float, answers: int, remark: str = "") -> Premise:
    """Any noise for which each answer is (ε, δ)-DP; never Laplace noise alone."""
    curve = theory.compose([(theory.approximate_dp(epsilon, delta), answers)])
    words = "one answer" if answers == 1 else f"the composition of {answers:,} answers"
    return Premise(curve, f"{words} at ε = {epsilon:g}{remark}")
