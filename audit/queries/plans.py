"""Which plans are worth playing against this service."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dpaudit.attacks.queries.averaging import Wording, within_class
from dpaudit.audit.queries.game import Game, Plan
from dpaudit.audit.queries.survey import SCOUTED_QUERIES, Noise

LONGEST = 65_536
_MOST_ENTRIES = 4_000_000
_FIRST_LENGTH, _GROWTH = 16, 8
_PILOT = 20
# A budget of at most so many answers is simply used up.
_SMALL_BUDGET = 512


def single_answers(game: Game, base: Plan) -> list[Plan]:
    """One query: small, large, of equal rows, and at counts where the service changes its mind."""
    survey = game.survey
    middle = replace(base, size=survey.size_near(32))
    plans = [replace(base, size=size) for size in (survey.sizes[0], middle.size, survey.sizes[-1])]
    counts = [0, middle.size - 1, *_edges(game, middle)]
    return list(dict.fromkeys([*plans, *(replace(middle, planted=count) for count in counts)]))


def _edges(game: Game, plan: Plan) -> Iterator[int]:
    """Counts of high rows at which one more flips a refusal, or moves an answer without noise."""
    background = game.session.service.values

    def outcome(count: int) -> float | None:
        values = replace(plan, planted=min(count, plan.size - 1)).column(
            background, high=count == plan.size
        )
        answer = game.session.ask(values, plan.queries(len(values)))[0, 0]
        return None if np.isnan(answer) else 0.0 if game.survey.noise is Noise.FRESH else answer

    for low, high in ((0, plan.size // 2), (plan.size // 2, plan.size)):
        if (first := outcome(low)) == outcome(high):
            continue
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if outcome(middle) == first else (low, middle)
        yield low


def many_answers(game: Game, base: Plan, epsilon: float) -> dict[Plan, bool]:
    """Plans of the length that pays, each with whether the service then refuses.

    The search ends at the first plan that leaves no doubt about the row, since it needs no rival.
    """
    # The noise left in the estimate at which nearly every trial is called rightly.
    enough = 1 / (2 * math.sqrt(2 * min(epsilon, 20) + 0.25))
    plans: dict[Plan, bool] = {}
    scouted = min(_SMALL_BUDGET + 2 * (game.survey.answers or 0), SCOUTED_QUERIES)
    most_given = 0
    for plan in _wordings(game, base):
        if plan.wording is Wording.RESIZE and not all(plans.values()):
            continue
        plan = replace(plan, length=max(min(scouted, _MOST_ENTRIES // 8 // plan.size), 1))
        values = plan.column(game.session.service.values, high=True)
        answers = game.session.ask(values, plan.queries(len(values)))[0]
        given = np.flatnonzero(~np.isnan(answers))
        # Where one budget covers all sizes, this plan would only take trials from the others.
        if plan.wording is Wording.RESIZE and len(given) <= most_given:
            continue
        if len(given) < 2 or (len(given) > _FIRST_LENGTH and not np.ptp(answers[given])):
            continue
        most_given = max(most_given, len(given))
        refuses = given[-1] < 0.9 * plan.length - 1
        most = int(given[-1]) + 1 if refuses else _longest(plan)
        plan, spread = _deepened(game, plan, most, enough)
        plans[plan] = bool(refuses and plan.length == most)
        if spread <= enough:
            return {plan: plans[plan]}
        if plan.length == LONGEST:
            break
    return plans


def never_ends(game: Game, plan: Plan) -> bool:
    """Whether more answers kept removing noise, and the service gave all that a plan can ask."""
    if plan.length < max(_longest(plan), _SMALL_BUDGET):
        return False
    return not np.isnan(game.history[plan].readings[:, -1]).all()


def _longest(plan: Plan) -> int:
    return min(LONGEST, _MOST_ENTRIES // plan.size)


def _wordings(game: Game, base: Plan) -> Iterator[Plan]:
    survey, rows = game.survey, len(game.session.service.values)
    # Enough rows to be listed in many orders, and to be chosen in many ways.
    few = next((size for size in survey.sizes if size >= 4), survey.sizes[-1])
    choices = [
        (Wording.REPEAT, survey.sizes[0]),
        (Wording.REWORD, few),
        (Wording.REORDER, survey.size_near(max(few, 12))),
        (Wording.DIFFERENCE, survey.sizes[0]),
        (Wording.SWAP, few),
        (Wording.REWORD, survey.size_near(max(few, 64))),
        (Wording.REPEAT, survey.sizes[-1]),
        (Wording.RESIZE, few),
    ]
    for wording, size in dict.fromkeys(choices):
        if wording in (Wording.REPEAT, Wording.REORDER) or size < rows:
            yield replace(base, wording=wording, size=size)


def _deepened(game: Game, plan: Plan, most: int, enough: float) -> tuple[Plan, float]:
    """Ask more while that still removes noise."""
    first = most if most <= _SMALL_BUDGET else _FIRST_LENGTH
    plan = replace(plan, length=max(first, 2))
    spread = _spread(game, plan)
    proven, proven_spread = plan, spread
    while enough < spread < math.inf and plan.length < most:
        growth = min(_GROWTH, max(2.0, 1.2 * (spread / enough) ** 2), most / plan.length)
        length = round(plan.length * growth)
        if length <= plan.length:
            break
        plan, wider = replace(plan, length=length), spread
        spread, growth = _spread(game, plan), length / proven.length
        # Independent noise falls with the square root, which only several short steps can show.
        if spread <= proven_spread * 1.1 / growth**0.25:
            proven, proven_spread = plan, spread
        elif growth >= 4 or spread > 2 * wider:
            return proven, proven_spread
    return plan, spread


def _spread(game: Game, plan: Plan) -> float:
    """The noise in the mean reading, where the row's two values lie 1 apart."""
    trials = game.play(plan, _PILOT, 0.1)
    if len(trials) < _PILOT / 2 or not trials.both_sides:
        return math.inf
    means = np.nan_to_num(trials.readings, nan=0.5).mean(axis=1)
    noise = float(within_class(means, trials.truth).std())
    signal = abs(means[trials.truth].mean() - means[~trials.truth].mean())
    # Clamped answers move by less than the row does. Under much noise that cannot be measured.
    return noise / min(max(float(signal) + noise, 1e-9), 1.0) if noise or signal else math.inf
