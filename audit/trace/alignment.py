"""Record and replay: how far a neighbour moves the values under the noise, and what that costs."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dpaudit import theory
from dpaudit.audit.trace import distributions as known
from dpaudit.audit.trace.distributions import Accounted, Distribution, Weighted, is_unsteered
from dpaudit.audit.trace.outputs import apart
from dpaudit.audit.trace.runs import TracedRun, TracedTarget
from dpaudit.audit.trace.tape import CallSite, Draw, Levels
from dpaudit.theory.checks import Floats
from dpaudit.theory.losses import AtomicLoss
from dpaudit.theory.mechanisms import discrete_laplace, from_atoms
from dpaudit.theory.polygon import no_privacy

# A range of integers this wide is drawn for a seed.
_FEWEST_SEEDS = 10_000
# So many uniforms would give other outputs if the data moved their thresholds.
_MANY_UNIFORMS = 100
_LEAST_CHANCE = math.exp(-known.FAR)
_NO_PRIVACY = 1e6


class Charge(NamedTuple):
    """What one moved draw costs."""

    site: CallSite
    distribution: Distribution
    move: float
    """In scales of the noise. For a choice, the largest log ratio of its probabilities."""
    other: Distribution | None = None
    """A choice's distribution on the other table."""

    @property
    def is_gaussian(self) -> bool:
        return self.distribution.name.endswith("Gaussian")

    def curve(self) -> theory.Curve:
        distribution, move = self.distribution, self.move
        if move >= _NO_PRIVACY:
            return no_privacy()
        if isinstance(distribution, Weighted) and isinstance(self.other, Weighted):
            return from_atoms(_losses(distribution, self.other), _losses(self.other, distribution))
        if isinstance(distribution, Accounted):
            return theory.approximate_dp(move, 0.0)
        if not distribution.whole:
            return theory.gdp(move) if self.is_gaussian else theory.laplace(move)
        (scale,) = distribution.parameters
        if not self.is_gaussian:
            return discrete_laplace(1 / scale, round(move * scale))
        return (
            theory.discrete_gaussian(scale, round(move * scale))
            if scale < 100
            else theory.gdp(move)
        )


def _losses(first: Weighted, second: Weighted) -> AtomicLoss:
    losses = np.log(first.probabilities + _LEAST_CHANCE) - np.log(
        second.probabilities + _LEAST_CHANCE
    )
    order = np.argsort(losses)
    return AtomicLoss(losses[order], first.probabilities[order], 0.0)


def is_shiftable(distribution: Distribution) -> bool:
    """Whether it is a noise whose cost for a move is known."""
    return distribution.name.endswith(("Laplace", "Gaussian"))


def scale_of(draw: Draw) -> Floats:
    """For each of its values, in the units of the sampler's result."""
    own = draw.distribution.parameters[0] if draw.distribution.name.startswith("discrete") else 1
    return np.broadcast_to(np.abs(draw.scale) * own, len(draw.result))


def moves_of(draw: Draw) -> Floats:
    """In scales. Whole noise hides no fraction, and some noise hides no move at all."""
    assert draw.move is not None
    with np.errstate(all="ignore"):
        moves = np.where(draw.move == 0, 0.0, draw.move / scale_of(draw))
        bare = draw.distribution.whole & (np.abs(draw.move - np.rint(draw.move)) > 1e-9)
    bare |= (draw.move != 0) & (not is_shiftable(draw.distribution))
    bare &= not isinstance(draw.distribution, Accounted)
    return np.where(
        bare, _NO_PRIVACY, np.nan_to_num(moves, nan=_NO_PRIVACY).clip(-_NO_PRIVACY, _NO_PRIVACY)
    )


def charges_of(draw: Draw, moves: Floats) -> Counter[Charge]:
    sizes = np.abs(moves[moves != 0])
    unit = 10.0 ** (np.floor(np.log10(sizes)) - 4)
    sizes, times = np.unique(np.rint(sizes / unit) * unit, return_counts=True)
    charges = (Charge(draw.site, draw.distribution, size) for size in sizes.tolist())
    return Counter(dict(zip(charges, times.tolist(), strict=True)))


def choice_charges(draw: Draw) -> Counter[Charge]:
    assert draw.recorded is not None
    own, other = draw.distribution, draw.recorded.distribution
    if not isinstance(own, Weighted) or not isinstance(other, Weighted) or own == other:
        return Counter()
    own, other = own.beside(other), other.beside(own)
    largest = float(np.abs(_losses(own, other).losses).max())
    return Counter(
        {Charge(draw.site, own, largest, other): len(draw.result)} if largest > 1e-9 else {}
    )


def composed(charges: Counter[Charge]) -> theory.Curve:
    """Gaussians are added up first, since there may be very many."""
    plain = {
        c: n
        for c, n in charges.items()
        if c.distribution is known.GAUSSIAN and c.move < _NO_PRIVACY
    }
    mu = math.sqrt(sum(charge.move**2 * times for charge, times in plain.items()))
    others = [(charge.curve(), times) for charge, times in charges.items() if charge not in plain]
    return theory.compose([*others, *([theory.gdp(mu)] if mu else [])])


def rough_epsilon(charges: Counter[Charge], *, pure: bool) -> float:
    """Orders pairs about as composing would, in far less time."""
    squares = sum(charge.move**2 * times for charge, times in charges.items())
    gaussian = sum(c.move**2 * times for c, times in charges.items() if c.is_gaussian)
    summed = sum(c.move * times for c, times in charges.items() if not c.is_gaussian)
    summed += 5 * math.sqrt(gaussian)
    return summed if pure else min(summed, squares / 2 + 5 * math.sqrt(squares))


@dataclass(frozen=True)
class Alignment:
    """A run on one table, and its replay on the other."""

    first: TracedRun
    second: TracedRun
    has_same_draws: bool
    holds: bool
    """Whether both made the same draws and gave the same outputs."""

    @classmethod
    def replayed(
        cls,
        target: TracedTarget,
        tables: Sequence[Any],
        levels: Levels,
        first: TracedRun | None = None,
    ) -> "Alignment":
        """`first` is the run on the first table, if that has been made."""
        first = first or target.run(tables[0], levels, follow=True)
        second = target.run(tables[1], levels, first.tape.by_site, follow=True)
        same = len(first.tape.draws) == len(second.tape.draws) and not second.tape.diverged
        return cls(first, second, same, same and not apart(*target.rows(first, second)).any())

    def moved(self) -> Iterator[Draw]:
        draws = self.second.tape.draws
        return (draw for draw in draws if draw.move is not None and draw.move.any())

    @cached_property
    def charges(self) -> Counter[Charge]:
        total: Counter[Charge] = Counter()
        for draw in self.moved():
            total.update(charges_of(draw, moves_of(draw)))
        for draw in self.second.tape.draws:
            if draw.recorded is not None and draw.distribution.is_coin:
                total.update(choice_charges(draw))
        return total

    @property
    def is_bound(self) -> bool:
        """Whether the charges bound the loss under these coins, with each move of a value seen.

        A few uniforms may meet a threshold from the data unseen, and a shuffle may drop the record.
        """
        draws = self.second.tape.draws
        both = [*self.first.tape.draws, *draws]
        located = {draw.site for draw in both if not draw.sums and np.any(draw.location)}
        noise = [draw for draw in draws if not draw.distribution.is_coin]
        uniforms = sum(len(draw.result) for draw in draws if draw.distribution.name == "uniform")
        early = draws[: draws.index(noise[0])] if noise else draws
        return (
            self.holds
            and all(draw.sums or draw.by_library or draw.site in located for draw in noise)
            and not 0 < uniforms < _MANY_UNIFORMS
            and not any(is_unsteered(draw.distribution) for draw in early)
        )

    def shifts(self) -> Iterator[dict[CallSite, Floats]]:
        """What, added to the neighbour's draws, should give the first table's outputs.

        A library that is given the value shows its noise to nobody, so that needs no shift. Either
        half of a difference must serve, or else the outputs show more than the difference.
        """
        tape = self.second.tape
        seen: Any = (draw for draw in self.moved() if draw.sums or not draw.by_library)
        moves = {draw: -draw.move for draw in seen}
        halves = {draw.half_of: draw for draw in tape.draws if draw.half_of in moves}
        mirrored = {halves.get(d, d): -move if d in halves else move for d, move in moves.items()}
        for own in [moves] * bool(moves) + [mirrored] * bool(halves):
            yield {
                site: np.concatenate([own.get(d, np.zeros(len(d.result))) for d in draws])
                for site, draws in tape.by_site.items()
                if not own.keys().isdisjoint(draws)
            }


def is_plain_coin(draw: Draw) -> bool:
    """One choice whose probabilities are seen, or a seed."""
    if isinstance(draw.distribution, Weighted):
        return len(draw.result) == 1
    return is_seed(draw.distribution)


def is_seed(distribution: Distribution) -> bool:
    return _FEWEST_SEEDS <= distribution.outcomes < math.inf and distribution.name == "integers"
