"""Where outputs have no law, decides whether the noisy values themselves spend too much.

Adding up all moves overstates noisy max, sparse vector, shares, subsampling and shuffling. So a
moved value counts only if it reaches the outputs as a number, no coin decides what lies under its
noise, and no other draw can take its place.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import linprog

from dpaudit.audit.trace import distributions as known
from dpaudit.audit.trace.alignment import (
    Alignment,
    Charge,
    charges_of,
    choice_charges,
    is_plain_coin,
    is_shiftable,
    moves_of,
    scale_of,
)
from dpaudit.audit.trace.outputs import apart
from dpaudit.audit.trace.runs import TracedTarget
from dpaudit.audit.trace.tape import Draw, Levels
from dpaudit.theory.checks import Floats

# Draws come from the middle half of their distributions, so a path that δ pays for is not taken.
_CENTRAL = 0.69
_NUDGE = 0.5
# Directions in which the outputs move less than this, of the most, may be curvature or rounding.
_RANK = 0.05


@dataclass(frozen=True)
class Overspending:
    """Charges that are too many for the claim."""

    charges: Counter[Charge]
    is_sure: bool
    """Whether no cheaper move of the draws gives the same outputs."""


@dataclass(frozen=True, eq=False)
class _Value:
    """One noisy value. Its place counts through the draws of its call site."""

    draw: Draw
    place: int
    move: float
    nudge: float


def overspending(
    target: TracedTarget, tables: tuple[Any, Any], too_much: Callable[[Counter[Charge]], bool]
) -> Overspending | None:
    layout = target.run(tables[0], target.random_levels()).tape.by_site
    sizes = {site: sum(len(draw.result) for draw in draws) for site, draws in layout.items()}
    given = {site: target.rng.uniform(-_CENTRAL, _CENTRAL, size) for site, size in sizes.items()}
    levels = replace(target.random_levels(), given=given)
    alignment = _replayed(target, tables, levels)
    if not alignment.holds or _coins_decide(target, tables, levels, alignment):
        return None
    values = list(_values(alignment, max(map(len, tables))))
    choices = sum(
        (choice_charges(d) for d in alignment.second.tape.draws if is_plain_coin(d)), Counter()
    )
    if not too_much(_charges(values) + choices):
        return None

    def nudged(value: _Value, sign: int) -> Floats:
        offsets = np.where(np.arange(sizes[value.draw.site]) == value.place, sign * value.nudge, 0)
        return target.run(tables[0], replace(levels, offsets={value.draw.site: offsets})).row

    rows: dict[_Value, Floats] = {}
    counted, centre = [], alignment.first.row
    for value in sorted((v for v in values if v.move), key=lambda v: -abs(v.move))[
        : target.left // 2
    ]:
        rows[value] = nudged(value, 1)
        up, level, down = target.steady([rows[value], centre, nudged(value, -1)])
        # A comparison has two outcomes, and an unreleased value one.
        if all(apart(*two).any() for two in ((up, level), (level, down), (up, down))):
            counted.append(value)
    if not too_much(_charges(counted) + choices):
        return None
    sites = {value.draw.site for value in counted}
    rest = sorted((v for v in values if v not in rows), key=lambda v: v.draw.site not in sites)
    rows |= {value: nudged(value, 1) for value in rest[: target.left]}
    *table, level = target.steady([*rows.values(), centre])
    effects = dict(zip(rows, _effects(np.array(table), level), strict=True))
    counted = [value for value in counted if not _has_twin(value, effects)]
    if not too_much(_charges(counted) + choices):
        return None
    cheapest = _cheapest(counted, effects) if len(rows) == len(values) else Counter()
    return (
        Overspending(cheapest, True)
        if too_much(cheapest)
        else Overspending(_charges(counted) + choices, False)
    )


def _replayed(target: TracedTarget, tables: tuple[Any, Any], levels: Levels) -> Alignment:
    first = target.run(tables[0], levels, follow=True)
    return Alignment.of(target, first, target.run(tables[1], levels, first, follow=True))


def _coins_decide(
    target: TracedTarget, tables: tuple[Any, Any], levels: Levels, alignment: Alignment
) -> bool:
    """Whether coins may pick the records that lie under the noise."""
    draws, moved = alignment.second.tape.draws, list(alignment.moved())
    if not moved:
        return False
    first, last = draws.index(moved[0]), draws.index(moved[-1])
    if any(known.is_unsteered(d.distribution) for d in draws[:first]):
        return True
    coins = {
        draw.site
        for draw in draws[:last]
        if draw.distribution.is_coin
        and not (
            is_plain_coin(draw) and (choice_charges(draw) or draw.distribution.name == "integers")
        )
    }
    for tail in (known.FAR, -known.FAR) * bool(coins):
        far = {site: np.full(len(levels.given.get(site, ())), tail) for site in coins}
        again = _replayed(target, tables, replace(levels, given={**levels.given, **far}))
        if _noise_charges(again) != _noise_charges(alignment):
            return True
    return False


def _noise_charges(alignment: Alignment) -> dict[Charge, int]:
    return {charge: n for charge, n in alignment.charges.items() if charge.other is None}


def _values(alignment: Alignment, rows: int) -> Iterator[_Value]:
    """All noise. That which each record has for itself may be shuffled, so its move is left out."""
    for draws in alignment.second.tape.by_site.values():
        place, size = 0, sum(len(draw.result) for draw in draws)
        each_own = rows > 2 and size % rows == 0
        for draw in (draw for draw in draws if not draw.distribution.is_coin):
            assert draw.move is not None
            counts = is_shiftable(draw.distribution) and not each_own
            nudges = np.where(scale_of(draw) > 0, _NUDGE * scale_of(draw), np.abs(draw.move))
            nudges = np.maximum(np.rint(nudges), 1) if draw.distribution.whole else nudges
            for move, nudge in zip(moves_of(draw) * counts, nudges, strict=True):
                yield _Value(draw, place, move, nudge)
                place += 1


def _charges(values: list[_Value]) -> Counter[Charge]:
    total: Counter[Charge] = Counter()
    for value in values:
        if value.move:
            total.update(charges_of(value.draw, np.array([value.move])))
    return total


def _effects(rows: Floats, centre: Floats) -> Floats:
    """How each nudge moves each output, against the most that any does."""
    changes = np.where(apart(rows, centre), np.nan_to_num(rows) - np.nan_to_num(centre), 0.0)
    changes = changes[:, changes.any(axis=0)]
    return np.asarray(changes / np.abs(changes).max(axis=0, initial=0.0))


def _has_twin(value: _Value, effects: dict[_Value, Floats]) -> bool:
    """Shares of one sum all move the outputs alike."""
    own = effects[value] / value.nudge
    return any(
        np.allclose(effect / other.nudge, own, rtol=1e-6, atol=0)
        for other, effect in effects.items()
        if other is not value and other.nudge
    )


def _cheapest(counted: list[_Value], effects: dict[_Value, Floats]) -> Counter[Charge]:
    """The least move of all draws that changes the outputs as the counted moves do.

    A library's mechanism is a release by the library's own account, so it stands as it is.
    """
    if all(value.draw.by_library for value in counted):
        return _charges(counted)
    values = list(effects)
    moves = np.array([value.move * (value in counted) for value in values])
    _, sizes, directions = np.linalg.svd(np.array(list(effects.values())).T, full_matrices=False)
    seen = directions[sizes > _RANK * sizes.max(initial=0.0)]
    if all(value.draw.distribution.name.endswith("Gaussian") for value in counted):
        least, norm = seen.T @ (seen @ moves), 2
    else:
        both = linprog(np.ones(2 * len(moves)), A_eq=np.hstack([seen, -seen]), b_eq=seen @ moves).x
        least, norm = np.zeros(len(moves)) if both is None else np.subtract(*np.split(both, 2)), 1
    if np.linalg.norm(least, norm) > 0.999 * np.linalg.norm(moves, norm):
        return _charges(counted)
    kind = known.GAUSSIAN if norm == 2 else known.LAPLACE
    shrunk = zip(values, np.abs(least).tolist(), strict=True)
    return Counter(Charge(value.draw.site, kind, move) for value, move in shrunk if move > 1e-9)
