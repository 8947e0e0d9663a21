"""Searches for the best attack on earlier trials, and has it judged on fresh ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpaudit.attacks import roc
from dpaudit.attacks.queries import averaging
from dpaudit.attacks.queries.averaging import REFUSALS, STATISTICS, Floats
from dpaudit.audit.core.evidence import Scores
from dpaudit.audit.core.judge import Judge, Premise, Ruling
from dpaudit.audit.core.judge.power import MARGIN
from dpaudit.audit.queries.game import OPENING_COST, Game, Plan, Trials

# Each look's part of the trials, of the contest's share, and of the runs that are left. The first
# is small, so that a slow service gets that far within the time limit.
_LOOKS = ((1 / 216, 0.05, 0.08), (1 / 36, 0.05, 0.1), (1 / 6, 0.2, 0.2), (1.0, 0.7, 0.8))
_FEWEST_TRIALS = 400
# The judge gives the threshold that a perfect attack passes this part of a look's level.
_BEST_THRESHOLD = 0.05
# Room for coins that fall unevenly.
_SPARE_TRIALS = 1.3
_MOST_RANKED = 20_000
MOST_QUERIES = 12_000_000


@dataclass(frozen=True, eq=False)
class Attack:
    """A plan, and how its readings become a score."""

    plan: Plan
    statistic: str
    sign: int
    weights: Floats

    def __str__(self) -> str:
        return f"{self.plan}: {'negated ' * (self.sign < 0)}{self.statistic}"

    def scores(self, trials: Trials) -> Scores:
        scores = self.sign * averaging.score(self.statistic, trials.readings, self.weights)
        return Scores(scores[trials.truth], scores[~trials.truth])


@dataclass(frozen=True)
class Outcome:
    attack: Attack
    ruling: Ruling
    scores: Scores


class Contest:
    """Growing looks at the best of some plans, the last of about `queries` queries."""

    def __init__(
        self,
        game: Game,
        judge: Judge,
        plans: Sequence[Plan],
        *,
        share: float,
        queries: int,
        runs: float,
        premise: Premise | None = None,
    ) -> None:
        self.outcome: Outcome | None = None
        self.runs = runs
        """The openings that it may still make."""
        self._game, self._judge, self._rivals, self._premise = game, judge, list(plans), premise
        self._share, self._queries, self._looks = share, queries, list(_LOOKS)

    @property
    def refuted(self) -> bool:
        return self.outcome is not None and self.outcome.ruling.refuted

    @property
    def over(self) -> bool:
        return self.refuted or not self._looks or self._game.session.spent

    def advance(self) -> None:
        """Take the next look, if there is one."""
        if not self.over:
            session = self._game.session
            before = session.cost.openings
            with session.rationed(self.runs):
                self._look(*self._looks.pop(0))
            self.runs -= session.cost.openings - before

    def finish(self) -> Outcome | None:
        """None if there were no runs or no time for any look."""
        while not self.over:
            self.advance()
        return self.outcome

    def _look(self, part: float, part_of_share: float, part_of_runs: float) -> None:
        game, share = self._game, self._share * part_of_share
        for plan in self._rivals:
            wanted = round(part * self._queries / len(self._rivals) / (plan.length + OPENING_COST))
            if (missing := max(wanted, 20) - len(game.history.get(plan, ()))) > 0:
                game.play(plan, missing, 0.15 / len(self._rivals))
        if not (ranked := _ranked(game, self._rivals)):
            return
        best = ranked[0]
        fresh = game.play(best.plan, self._trials(best.plan, part, share), part_of_runs)
        outcome = look(self._judge, best, fresh, share, self._premise)
        # A look that the clock cut short must not displace a larger one.
        self.outcome = max(filter(None, (outcome, self.outcome)), key=_weight, default=None)
        if part > _LOOKS[0][0]:  # Before that, the ranks are mostly chance.
            self._rivals = [attack.plan for attack in ranked[: math.ceil(len(ranked) / 2)]]

    def _trials(self, plan: Plan, part: float, share: float) -> int:
        cost = plan.length + OPENING_COST
        needed = _FEWEST_TRIALS // 2 if self._premise else trials_to_clear(self._judge, share)
        planned = part * max(self._queries / cost, needed, _FEWEST_TRIALS)
        # Whoever gives a number of runs has chosen the cost.
        most = max(MOST_QUERIES / cost, min(needed, self._game.session.runs or 0))
        return round(min(max(planned, min(needed, _FEWEST_TRIALS)), most))


def _weight(outcome: Outcome) -> tuple[bool, int]:
    return outcome.ruling.refuted, len(outcome.scores.members) + len(outcome.scores.non_members)


def look(
    judge: Judge, attack: Attack, fresh: Trials, share: float, premise: Premise | None = None
) -> Outcome | None:
    """Judge an attack on trials that played no part in choosing it."""
    if not fresh.both_sides:
        return None
    scores = attack.scores(fresh)
    # The judge shows one ruling per name, and an attack may face several curves.
    name = f"against {premise.description}, {attack}" if premise else str(attack)
    return Outcome(attack, judge.weigh(scores, share=share, attack=name, premise=premise), scores)


def trials_to_clear(judge: Judge, share: float) -> int:
    """So many trials let a perfect attack pass the claim by the judge's margin."""
    if judge.claim is None:
        return _FEWEST_TRIALS // 2
    # Without errors, n trials on each side bound both error rates by ln(1 / level) / n.
    error = max(judge.claim.curve.bayes_risk(0.5), 1e-15) / math.exp(MARGIN)
    return math.ceil(2 * _SPARE_TRIALS * -math.log(judge.level(share) * _BEST_THRESHOLD) / error)


def _ranked(game: Game, plans: Sequence[Plan]) -> list[Attack]:
    """Each plan's best attack, the most promising first."""
    found = []
    for plan in plans:
        seen = game.history[plan]
        trials = Trials(seen.readings[-_MOST_RANKED:], seen.truth[-_MOST_RANKED:])
        if trials.both_sides:
            weights = averaging.answer_weights(trials.readings, trials.truth)
            rated = [_rated(plan, name, weights, trials) for name in (REFUSALS, *STATISTICS)]
            found.append(max(rated, key=lambda pair: pair[0]))
    return [attack for _, attack in sorted(found, key=lambda pair: -pair[0])]


def _rated(plan: Plan, statistic: str, weights: Floats, trials: Trials) -> tuple[float, Attack]:
    """A leak shows in the bulk of the scores or in their tails, so the merit counts both."""
    scores = Attack(plan, statistic, 1, weights).scores(trials)
    high, low = scores.members, scores.non_members
    merits = {
        1: _tail(high, low) + 2 * roc.auc(high, low) - 1,
        -1: _tail(-high[::-1], -low[::-1]) + 1 - 2 * roc.auc(high, low),
    }
    sign = max(merits, key=lambda sign: merits[sign])
    # The usual best test keeps its place unless another beats it by more than chance.
    usual = 2 / math.sqrt(len(trials)) if statistic == "Laplace likelihood" and sign > 0 else 0.0
    if statistic == REFUSALS and roc.auc(high, low) in (0.0, 1.0):
        usual = 1.0
    return merits[sign] + usual, Attack(plan, statistic, sign, weights)


def _tail(high: Floats, low: Floats) -> float:
    """A cautious log ratio of the two sides' rates, at the best threshold at either end."""
    thresholds = np.concatenate([high, low])
    above = roc.count_above(high, thresholds), roc.count_above(low, thresholds)
    ratios = [
        np.log((many + 0.5) / (few + 1) * scale) - 2.5 * np.sqrt(1 / (many + 0.5) + 1 / (few + 1))
        for many, few, scale in (
            (above[0], above[1], len(low) / len(high)),
            (len(low) - above[1], len(high) - above[0], len(high) / len(low)),
        )
    ]
    return max(float(np.max(ratios)), 0.0)
