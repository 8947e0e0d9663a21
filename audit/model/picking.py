"""Tests a claim by picking, from a model's arrays, the one of many candidates that it trained on.

A model that never saw any of K candidates names the chosen one with chance 1/K. The table with that
one is a neighbour of the table without it, so the claim allows only its TPR at an FPR of 1/K.
A few runs therefore refute a large ε, even where the model keeps only some of its rows.
"""

import numpy as np

from dpaudit.audit.core.evidence import Counts, PValue
from dpaudit.audit.model.contest import Contest, Played
from dpaudit.audit.model.games import Game, Outcome
from dpaudit.audit.model.search import JUDGED, Pilot
from dpaudit.audit.model.trainer import Stream

# The runs up to each look, and its share of the budget. The last shows 2% of rows kept at ε = 1.
_LOOKS = ((16, 0.1), (64, 0.05), (256, 0.05))


def pick_out(contest: Contest, game: Game, *, is_likely: bool) -> None:
    """Play the game. It goes past its first look only if a leak `is_likely` or has shown."""
    # Without overtime, the other games keep half of the runs.
    most = contest.overtime or contest.budget // 2
    looks = [(min(runs, most), share) for runs, share in _LOOKS]
    chosen = contest.trainer.rng(Stream.COINS, game.number).integers(len(game), size=looks[-1][0])
    coins = chosen[:, None] == np.arange(len(game))
    outcomes: list[Outcome] = []
    played = None
    for runs, share in looks:
        if runs == len(outcomes):
            break
        contest.extend(runs - len(outcomes) if contest.overtime else 0)
        outcomes += contest.play(game, coins[len(outcomes) : runs], JUDGED, len(outcomes))
        held = np.nan_to_num([outcome.margins[0] for outcome in outcomes])
        right = int(np.sum((held.argmax(axis=1) == chosen[:runs]) & held.any(axis=1)))
        attack = f"{game}: the candidate that they hold"
        if right:
            # One guess among K in each run is an FPR of 1/K, which the judge rounds up.
            counts = Counts(right, runs, runs, runs * len(game))
            ruling = contest.judge.weigh(counts, share=share, attack=attack)
            sides = held[coins[:runs]], held[~coins[:runs]]
            played = Played(Pilot(game, coins[:0], []), ruling, runs, *sides)
        else:  # Finding nothing here must not clear a claim, though the share is spent.
            contest.judge.weigh(PValue(1.0, could_refute=False), share=share, attack=attack)
        if (played and played.ruling.refuted) or not (right or is_likely):
            break
    contest.played += [played] if played else []
