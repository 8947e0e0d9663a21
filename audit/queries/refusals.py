"""Reads what a service says when it refuses, since an error's text is an output like any other."""

from collections.abc import Sequence

import numpy as np

from dpaudit.audit.core.evidence import Counts, Scores
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.queries.contest import Attack, Outcome, trials_to_clear
from dpaudit.audit.queries.game import Game, Plan

_STATISTIC = "wording of a refusal"
_SCOUTS = 4
# Enough for a claim of ε = 10.
_MOST_TRIALS = 10**6


def telling_word(game: Game, plans: Sequence[Plan]) -> tuple[Plan, str, int] | None:
    """A plan, and a word that its refusals hold only where the row is high (1) or low (-1)."""
    if game.session.complaint is None:  # It has only ever refused with None.
        return None
    for plan in plans:
        if game.session.affordable_openings(2 * _SCOUTS, 0.05) < 2 * _SCOUTS:
            continue
        low, high = (_words(game, plan, [side] * _SCOUTS) for side in (False, True))
        for sign, ours, theirs in ((1, high, low), (-1, low, high)):
            if ours and theirs and (only := set.intersection(*ours).difference(*theirs)):
                return plan, min(only), sign
    return None


def listen(
    game: Game, judge: Judge, plan: Plan, word: str, sign: int, share: float
) -> Outcome | None:
    """Judge the word on fresh trials. It may be a real sum, so the report does not quote it."""
    count = game.session.affordable_openings(
        min(2 * trials_to_clear(judge, share), _MOST_TRIALS), 0.3
    )
    coins = game.session.rng.random(count) < 0.5
    heard = np.array([word in words for words in _words(game, plan, coins.tolist())], dtype=bool)
    high, said = coins[: len(heard)], heard == (sign > 0)
    if high.all() or not high.any():
        return None
    attack = Attack(plan, _STATISTIC, 1, np.ones(plan.length))
    counts = Counts.of_guesses(said, high)
    ruling = judge.weigh(counts, share=share, attack=str(attack))
    return Outcome(attack, ruling, Scores(said[high] * 1.0, said[~high] * 1.0))


def _words(game: Game, plan: Plan, coins: Sequence[bool]) -> list[set[str]]:
    background = game.session.service.values
    sides = [plan.column(background, high) for high in (False, True)]
    return game.session.overhear([sides[coin] for coin in coins], plan.queries(len(background)))
