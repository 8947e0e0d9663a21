"""Finds out what a service makes of very large and very small numbers."""

import math
from dataclasses import replace

import numpy as np

from dpaudit.audit.queries.game import Game, Plan

# Beyond any bound that a service would clip to and any 32-bit integer, yet far from overflow.
_FAR = 1e12
_NEARER = (1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e9)
# Noise alone can make nearer values seem up to twice as far apart.
_CLEARLY_WIDER = 4
_PILOT = 20


def unclipped_sides(game: Game, base: Plan) -> list[Plan]:
    """One query about a far value, on each side where the answers follow it or stop."""
    base = replace(base, size=game.survey.sizes[0])
    sides = {_FAR: replace(base, high=_FAR), -_FAR: replace(base, low=-_FAR)}
    return [plan for end, plan in sides.items() if not _is_clipped(game, end)]


def widest(game: Game, base: Plan) -> Plan:
    """The two values that move an answer most. Far ones may be dropped, or wrap around."""
    far = [base.low, base.high, *(end for end in (-_FAR, _FAR) if _is_clipped(game, end))]
    nearer = [*far, *(sign * level for level in _NEARER for sign in (-1, 1))]
    for level in nearer:
        game.effect(level)
    plans = [
        replace(base, low=min(levels, key=game.effect), high=max(levels, key=game.effect))
        for levels in (far, [level for level in nearer if level not in game.unanswered] or far)
    ]
    return plans[game.gap(plans[1]) > _CLEARLY_WIDER * game.gap(plans[0])]


def within_noise(game: Game, base: Plan) -> Plan:
    """Two values that a hundred answers or so tell apart, where the service has no range."""
    trials = game.play(replace(base, size=game.survey.sizes[0]), _PILOT, 0.1)
    errors = np.abs(trials.readings[:, 0] - trials.truth) * abs(game.gap(base))
    if not (errors := errors[errors > 0]).size:
        return base
    step = 10.0 ** math.floor(math.log10(np.median(errors)))
    return replace(base, high=max(base.high, base.low + step))


def _is_clipped(game: Game, end: float) -> bool:
    return abs(game.effect(end)) <= _FAR / 10
