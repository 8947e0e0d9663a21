"""Sums of independent losses on a lattice, by FFT, with a bound on every error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpaudit.theory.checks import Floats
from dpaudit.theory.losses import Loss

Integers = NDArray[np.int64]
ROUNDING = float(np.finfo(np.float64).eps)
_LOG_NEGLIGIBLE = -70.0


def ladder(low: int, high: int, density: int) -> Integers:
    """Integers from ``low`` to ``high``: all near 0, then in relative steps of 1/``density``."""
    rungs = math.ceil(density * math.log(max(-low, high, density) / density))
    far = np.ceil(density * np.exp(np.arange(rungs + 1) / density)).astype(np.int64)
    points = np.concatenate([-far[::-1], np.arange(1 - density, density), far])
    return np.concatenate([[low], points[(points > low) & (points < high)], [max(high, low + 1)]])


class Term(NamedTuple):
    """Independent copies of a loss that lies at ``indices``, or is infinite."""

    indices: Integers
    log_masses: Floats
    copies: int
    infinite: float = 0.0


def connect_dots(loss: Loss, indices: Integers, spacing: float, count: int) -> Term:
    """The least risky loss on these lattice points that is at least as risky as the given one.

    The mass of each cell is split between its ends so that it keeps its probability under both
    neighbours, which leaves δ exact at the knots and joins those values by chords (Doroshenko et
    al., "Connect the Dots"). The split is undone by post-processing, so it is safe to compose.
    """
    cells = loss.cells(indices.astype(np.float64) * spacing)
    widths = np.append(-np.expm1(-np.diff(indices) * spacing), 1.0)
    raised = np.clip(cells.excesses / widths, 0.0, cells.masses[1:])
    masses = cells.masses[1:] - raised + np.concatenate([cells.masses[:1], raised[:-1]])
    kept = masses > 0
    if not kept.any():
        return Term(np.zeros(1, np.int64), np.zeros(1), count, 1.0)
    return Term(indices[kept], np.log(masses[kept]), count, float(raised[-1]))


class Edge(NamedTuple):
    """A point beyond which a sum has little mass, and the tilt that proves it."""

    point: int
    tilt: float


class Convolution(NamedTuple):
    """The mass at each point of a window, as (``masses`` ± ``noise``)·exp(``log_scales``).

    Mass from outside the window wraps round into it.
    """

    masses: Floats
    noise: float
    log_scales: Floats

    def log_upper(self) -> Floats:
        """The log of an upper bound on each mass."""
        return np.log(np.maximum(self.masses, 0.0) + self.noise) + self.log_scales


@dataclass(frozen=True, eq=False)
class LatticeSum:
    """A sum of independent losses, in units of the lattice's spacing."""

    terms: Sequence[Term]

    @cached_property
    def steps(self) -> int:
        """How many losses are summed."""
        return sum(term.copies for term in self.terms)

    @property
    def infinite(self) -> float:
        """The probability that the sum is infinite."""
        return any_of([(term.infinite, term.copies) for term in self.terms])

    def log_mgf(self, tilts: Floats) -> Floats:
        """log E[e^(tilt·sum)] over the finite outcomes."""
        total = np.zeros_like(tilts)
        for term in self.terms:
            exponents = np.multiply.outer(tilts, term.indices) + term.log_masses
            peaks = exponents.max(axis=1)
            # Clipping avoids the slow arithmetic of subnormal numbers, and only raises the result.
            weights = np.exp(np.maximum(exponents - peaks[:, None], -100.0))
            total += term.copies * (peaks + np.log(weights.sum(axis=1)))
        return total

    def tilted(self, tilt: float) -> tuple["LatticeSum", float]:
        """The sum with its masses weighted by e^(tilt·sum), and the log of the normaliser."""
        terms, log_total = [], 0.0
        for term in self.terms:
            exponents = term.log_masses + tilt * term.indices
            peak = exponents.max()
            log_norm = peak + math.log(np.exp(exponents - peak).sum())
            terms.append(Term(term.indices, exponents - log_norm, term.copies))
            log_total += term.copies * log_norm
        return LatticeSum(terms), log_total

    def moments(self) -> tuple[float, float]:
        """The mean and the standard deviation."""
        mean = variance = 0.0
        for term in self.terms:
            masses = np.exp(term.log_masses - term.log_masses.max())
            masses /= masses.sum()
            centre = float(masses @ term.indices)
            mean += term.copies * centre
            variance += term.copies * float(masses @ (term.indices - centre) ** 2)
        return mean, math.sqrt(variance)

    @cached_property
    def _chernoff(self) -> tuple[Floats, Floats, Floats]:
        """A range of tilts, and the log MGF at each and at its negative."""
        deviation = max(self.moments()[1], 1.0)
        width = max(float(term.indices[-1] - term.indices[0]) for term in self.terms)
        least, most = 2 / max(width, deviation), 100 / deviation
        tilts = np.geomspace(least, most, min(math.ceil(3 * math.log(most / least)), 40))
        return tilts, self.log_mgf(tilts), self.log_mgf(-tilts)

    def top(self, tail: float) -> Edge:
        """A point above which lies at most ``tail``, by Chernoff's bound."""
        tilts, rising, _ = self._chernoff
        bounds = (rising - math.log(tail)) / tilts
        largest = sum(term.copies * int(term.indices[-1]) for term in self.terms)
        return Edge(min(math.ceil(bounds.min()), largest), float(tilts[bounds.argmin()]))

    def log_tail(self, point: int) -> float:
        """The log of a bound on the mass above a point."""
        if point >= sum(term.copies * int(term.indices[-1]) for term in self.terms):
            return -math.inf
        tilts, rising, _ = self._chernoff
        return float((rising - tilts * point).min(initial=0.0))

    def bottom(self, tail: float) -> int:
        """A point below which lies at most ``tail``."""
        tilts, _, falling = self._chernoff
        least = sum(term.copies * int(term.indices[0]) for term in self.terms)
        return max(math.floor(((math.log(tail) - falling) / tilts).max()), least)

    def convolve(self, low: int, high: int, tilt: float, start: int) -> Convolution:
        """The masses from ``start`` to ``high``, by an FFT that spans ``low`` to ``high``.

        An FFT's rounding error is relative to its largest mass. Tilting moves that mass into the
        tail, where it makes tiny probabilities accurate.
        """
        from scipy import fft

        length = fft.next_fast_len(high - low + 1, real=True)
        tilted, log_norm = self.tilted(tilt)
        alive = np.arange(length // 2 + 1)
        log_sizes, phases, errors = (np.zeros(len(alive)) for _ in range(3))
        for term in sorted(tilted.terms, key=lambda term: -term.copies):
            dense = np.bincount(term.indices % length, np.exp(term.log_masses), length)
            spectrum = fft.rfft(dense)
            spectrum = spectrum if len(spectrum) == len(alive) else spectrum[alive]
            sizes = np.maximum(np.abs(spectrum), ROUNDING)
            log_sizes += term.copies * np.log(sizes)
            # Most frequencies soon vanish, and need no more work.
            keep = np.flatnonzero(log_sizes > _LOG_NEGLIGIBLE)
            alive, log_sizes = alive[keep], log_sizes[keep]
            phases = phases[keep] + term.copies * np.angle(spectrum[keep])
            errors = errors[keep] + term.copies / sizes[keep]
        product = np.zeros(length // 2 + 1, dtype=np.complex128)
        product[alive] = np.exp(log_sizes + 1j * phases)
        # Each factor is off by a few roundings, and the inverse transform adds its own.
        noise = 8 * ROUNDING * float(np.exp(log_sizes) @ (errors + math.log2(length))) / length
        masses = np.roll(fft.irfft(product, length), -(start % length))[: high - start + 1]
        log_scales = (log_norm - tilt * start) - tilt * np.arange(len(masses))
        return Convolution(masses, noise, log_scales)


def any_of(chances: Sequence[tuple[float, int]]) -> float:
    """The probability that any of several independent events occurs, each tried so many times."""
    if any(chance >= 1 and tries for chance, tries in chances):
        return 1.0
    return abs(math.expm1(sum(tries * math.log1p(-chance) for chance, tries in chances if tries)))
