"""Where outputs have no law, decides whether the noisy values themselves spend too much.

Adding up all moves overstates noisy max, sparse vector, shares, subsampling and shuffling. So a
moved value counts only if it reaches the outputs as a number, no coin decides what lies under its
noise, and no other draw can take its place.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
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
    is_seed,
    is_shiftable,
    moves_of,
    scale_of,
)
from dpaudit.audit.trace.outputs import OutputPart, apart
from dpaudit.audit.trace.runs import TracedRun, TracedTarget
from dpaudit.audit.trace.tape import CallSite, Draw, Levels
from dpaudit.theory.checks import Floats

# Draws come from the middle half of their distributions, so a path that δ pays for is not taken.
_CENTRAL = 0.69
# In scales. A count that is rounded or sampled may not show less.
_NUDGE = 1.0
# A call site with more coins samples rows, which must reach every part of a model to show a nudge.
_FEW_COINS = 8
# Uneven parts of a move, through which an output that wraps round would hardly keep rising.
_PARTS = (0.13, 0.29, 0.47, 0.61, 0.83, 1.0)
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
    """In scales."""
    amount: float
    """The same in the sampler's units, as is `nudge`."""
    nudge: float


def overspending(
    target: TracedTarget,
    tables: tuple[Any, Any],
    too_much: Callable[[Counter[Charge]], bool],
    *,
    sampled: bool,
) -> Overspending | None:
    """None where the values that count are within the claim, or where none can be counted."""
    levels = _central_levels(target, tables[0])
    alignment = Alignment.replayed(target, tables, levels)
    rows = max(map(len, tables))
    if not alignment.holds or _coins_decide(target, tables, levels, alignment, rows):
        return None
    every = list(_values(alignment, rows))
    values = [value for value in every if not value.draw.half_of]
    choices = _choices(alignment, rows)
    if not too_much(_charges(values) + choices):
        return None
    nudges = _Nudges(target, tables[0], levels, alignment.first, len(every))
    choices = nudges.released(choices)
    moved = sorted((value for value in values if value.move), key=lambda v: -abs(v.move))
    counted = list(filter(nudges.shows_as_a_number, moved[: target.left // 2]))
    if not too_much(_charges(counted) + choices):
        return None
    sites = {value.draw.site for value in counted}
    effects = nudges.effects(sorted(values, key=lambda value: value.draw.site not in sites))
    counted = [value for value in counted if not _has_twin(value, effects)]
    if not too_much(_charges(counted) + choices):
        return None
    unsure = Overspending(_charges(counted) + choices, False)
    if len(effects) < len(values) or not too_much(
        cheapest := _cheapest(counted, effects) + choices
    ):
        return unsure
    may_wrap = any(abs(value.move) > 1 for value in counted if not value.draw.by_library)
    if may_wrap and not sampled and not nudges.keeps_going(counted):
        return unsure
    return Overspending(cheapest, True)


@dataclass
class _Nudges:
    """Runs on the first table in which some noisy values are moved."""

    target: TracedTarget
    table: Any
    levels: Levels
    centre: TracedRun
    size: int
    """How many noisy values there are."""
    _up: dict[_Value, Floats] = field(default_factory=dict)

    def _moved(self, amounts: Mapping[_Value, float]) -> Floats:
        offsets = {value.draw.site: np.zeros(self.size) for value in amounts}
        for value, amount in amounts.items():
            offsets[value.draw.site][value.place] = amount
        return self.target.run(self.table, replace(self.levels, offsets=offsets)).row

    def _outputs(self, *rows: Floats) -> Floats:
        """After the centre's. A layout changes with anything, and has no size."""
        table = self.target.steady([self.centre.row, *rows])
        return table[:, self.target.columns.parts != OutputPart.LAYOUT]

    def released(self, choices: Counter[Charge]) -> Counter[Charge]:
        """The choices at those places where other outcomes change the outputs."""

        def matters(site: CallSite, tail: float) -> bool:
            size = sum(len(draw.result) for draw in self.centre.tape.by_site[site])
            levels = replace(self.levels, given={**self.levels.given, site: np.full(size, tail)})
            run = self.target.run(self.table, levels)
            return bool(apart(*self.target.rows(self.centre, run)).any())

        sites = dict.fromkeys(charge.site for charge in choices)
        kept = {site for site in sites if matters(site, known.FAR) or matters(site, -known.FAR)}
        return Counter({charge: times for charge, times in choices.items() if charge.site in kept})

    def shows_as_a_number(self, value: _Value) -> bool:
        """A comparison has two outcomes, and an unreleased value one."""
        self._up[value] = self._moved({value: value.nudge})
        three = self._outputs(self._up[value], self._moved({value: -value.nudge}))
        return all(apart(*two).any() for two in combinations(three, 2))

    def effects(self, values: list[_Value]) -> dict[_Value, Floats]:
        """How each moves each output, against the most that any does, as far as the runs go."""
        for value in [value for value in values if value not in self._up][: self.target.left]:
            self._up[value] = self._moved({value: value.nudge})
        table = self._outputs(*self._up.values())
        centre, rows = table[0], table[1:]
        changes = np.where(apart(rows, centre), np.nan_to_num(rows) - np.nan_to_num(centre), 0.0)
        changes = changes[:, changes.any(axis=0)]
        return dict(zip(self._up, changes / np.abs(changes).max(axis=0, initial=0.0), strict=True))

    def keeps_going(self, counted: list[_Value]) -> bool:
        """Whether some output moves one way all along. Noise on a circle hides any move."""
        if self.target.left < len(_PARTS):
            return False
        moves = ({value: part * value.amount for value in counted} for part in _PARTS)
        path = self._outputs(*map(self._moved, moves))
        steps = np.diff(path, axis=0)
        one_way = (steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)
        return bool((one_way & apart(path[0], path[-1])).any())


def _central_levels(target: TracedTarget, table: Any) -> Levels:
    given = {}
    for site, draws in target.run(table, target.random_levels()).tape.by_site.items():
        size = sum(len(draw.result) for draw in draws)
        if size > _FEW_COINS and draws[0].distribution.is_coin:
            given[site] = target.rng.laplace(size=size)
        else:
            given[site] = target.rng.uniform(-_CENTRAL, _CENTRAL, size)
    return replace(target.random_levels(), given=given)


def _choices(alignment: Alignment, rows: int) -> Counter[Charge]:
    """But for those that each record makes for itself, which may be shuffled or pooled."""
    by_site = alignment.second.tape.by_site.values()
    draws = (draw for own in by_site if not _is_each_own(own, rows) for draw in own)
    return sum(map(choice_charges, filter(is_plain_coin, draws)), Counter[Charge]())


def _coins_decide(
    target: TracedTarget, tables: tuple[Any, Any], levels: Levels, alignment: Alignment, rows: int
) -> bool:
    """Whether draws may pick the records that lie under the noise."""
    tape, moved = alignment.second.tape, list(alignment.moved())
    if not moved:
        return False
    first, last = tape.draws.index(moved[0]), tape.draws.index(moved[-1])
    if any(known.is_unsteered(draw.distribution) for draw in tape.draws[:first]):
        return True
    coins = set()
    for draw in tape.draws[:last]:
        if is_seed(draw.distribution):
            if not target.derives_seeds:
                return True  # It may salt a hash, which no level steers.
        elif draw.distribution.is_coin:
            coins |= set() if is_plain_coin(draw) and choice_charges(draw) else {draw.site}
        elif not (draw.sums or draw.by_library) or _is_each_own(tape.by_site[draw.site], rows):
            coins.add(draw.site)
    coins -= {draw.site for draw in moved}
    for tail in (known.FAR, -known.FAR) * bool(coins):
        far = {site: np.full(len(levels.given.get(site, ())), tail) for site in coins}
        again = Alignment.replayed(target, tables, replace(levels, given={**levels.given, **far}))
        if _noise_charges(again) != _noise_charges(alignment):
            return True
    return False


def _is_each_own(draws: list[Draw], rows: int) -> bool:
    return rows > 2 and sum(len(draw.result) for draw in draws) % rows == 0


def _noise_charges(alignment: Alignment) -> dict[Charge, int]:
    return {charge: n for charge, n in alignment.charges.items() if charge.other is None}


def _values(alignment: Alignment, rows: int) -> Iterator[_Value]:
    """All noise. That which each record has for itself may be shuffled, so its move is left out."""
    for draws in alignment.second.tape.by_site.values():
        place, each_own = 0, _is_each_own(draws, rows)
        for draw in (draw for draw in draws if not draw.distribution.is_coin):
            assert draw.move is not None
            moves = moves_of(draw) * (is_shiftable(draw.distribution) and not each_own)
            nudges = np.where(scale_of(draw) > 0, _NUDGE * scale_of(draw), np.abs(draw.move))
            nudges = np.maximum(np.rint(nudges), 1) if draw.distribution.whole else nudges
            for numbers in zip(moves, draw.move, nudges, strict=True):
                yield _Value(draw, place, *numbers)
                place += 1


def _charges(values: list[_Value]) -> Counter[Charge]:
    total: Counter[Charge] = Counter()
    for value in values:
        if value.move:
            total.update(charges_of(value.draw, np.array([value.move])))
    return total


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
