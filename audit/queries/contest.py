"""Searches for the best attack on earlier trials, and has it judged on fresh ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpaudit.attacks import averaging, roc
from dpaudit.attacks.averaging import REFUSALS, STATISTICS, Floats
from dpaudit.audit.evidence import Scores
from dpaudit.audit.judge import Judge, Premise, Ruling
from dpaudit.audit.queries.game import OPENING_COST, Game, Plan, Trials

# Each look's part of the trials, of the contest's share, and of the time that is left.
_LOOKS = ((1 / 36, 0.1, 0.12), (1 / 6, 0.2, 0.2), (1.0, 0.7, 0.8))
_FEWEST_TRIALS, _FIRST_LOOK = 400, 80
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


def contest(
    game: Game,
    judge: Judge,
    plans: Sequence[Plan],
    *,
    share: float,
    queries: int,
    premise: Premise | None = None,
) -> Outcome | None:
    """Up to three looks, the last of about `queries` queries. None if there was no time for one."""
    outcome, rivals = None, list(plans)
    least = _FEWEST_TRIALS if premise else trials_for_ceiling(judge)
    for part, part_of_share, part_of_time in _LOOKS:
        for plan in rivals:
            wanted = round(part * queries / len(rivals) / (plan.length + OPENING_COST))
            if (missing := max(wanted, 20) - len(game.history.get(plan, ()))) > 0:
                game.play(plan, missing, 0.15 / len(rivals))
        if not (ranked := _ranked(game, rivals)):
            break
        best, cost = ranked[0], ranked[0].plan.length + OPENING_COST
        trials = max(part * max(queries / cost, least), _FIRST_LOOK)
        fresh = game.play(best.plan, round(min(trials, MOST_QUERIES / cost)), part_of_time)
        outcome = look(judge, best, fresh, share * part_of_share, premise) or outcome
        if outcome and outcome.ruling.refuted:
            break
        rivals = [attack.plan for attack in ranked[: math.ceil(len(ranked) / 2)]]
    return outcome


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


def trials_for_ceiling(judge: Judge) -> float:
    """About so many trials let a perfect attack pass the claim."""
    if judge.claim is None:
        return _FEWEST_TRIALS
    fpr = np.geomspace(0.3, 1e-7, 60)
    telling = fpr[judge.claim.curve.tpr(fpr) < 0.6]
    return max(24 / telling[0], _FEWEST_TRIALS) if telling.size else _FEWEST_TRIALS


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
