"""What records were seen to do to some steps, and what follows from that for all steps."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.ndimage import grey_closing

from dpaudit.audit.training.pipeline.recording.log import Rows
from dpaudit.audit.training.pipeline.steps import NoisySteps

# Moves this near to the largest show a clip norm.
LEVEL = 0.995
# Two clipped moves differ by rounding alone. Unclipped ones seldom come so near by chance.
_ROUNDING = 5e-4
# Hardly any clip norm is this many deviations of the noise.
_IMPLAUSIBLE = 10
# Not every canary reaches the clip norm, so a step takes the largest of so many around it.
_POOLED = 6
# Equal records under the norm agree too, but in fewer of the steps than this.
_AGREEING = 0.15
# In a long run, steps this share of it apart vouch for those between them.
_BRIDGED = 0.02


@dataclass
class Contributions:
    """Lower bounds, from the records that were tried."""

    measured: Rows
    """For each step, or NaN."""
    scales: Rows
    """Of each step's noise."""
    statistics: dict[int, tuple[float, float]] = field(default_factory=dict)
    """For each such sum: what one record moves it by at least, and what it may."""
    exact: bool = True
    """False where the steps have only half of a move between two records."""
    lasting: int | None = None
    """A step whose batch still shows several steps on."""
    rescaled: bool = False
    """Whether it shows in the size of the noise."""
    spread: bool = False
    """Whether a batch enters a few steps, whose moves `measured` adds up."""
    amplified_statistics: bool = False
    layer_share: float = 1.0
    """Of a step's largest move, that of one layer, where each is clipped on its own."""
    tried: list[tuple[int, float]] = field(default_factory=list)
    """Each record's own move, with its step."""
    unmoved: set[int] = field(default_factory=set)
    """The tensors of a step, by their place, that no record has moved yet."""
    repeats: list[Rows] = field(default_factory=list)
    """Moves in all steps, each time by other records. They tell where the clip norm is lower."""
    all_clipped: bool = False
    """Whether those are outliers that the model gets wrong, which reach any clip norm."""
    before_the_fit: list[Rows] = field(default_factory=list)
    """Lower bounds on their moves where the other records still have gradients, or else 0."""
    persons: list[Rows] = field(default_factory=list)
    """Lower bounds for single persons, who may weigh more than those that were tried."""

    @property
    def levelled(self) -> bool:
        """Whether different records reach one norm, which is then the code's and no record's."""
        return bool(self._levels())

    def at_the_norm(self, mus: Rows) -> Rows:
        """A mask of these moves. Any other may be the size of a single record's gradient."""
        return np.asarray(np.any([mus >= LEVEL * level for level in self._levels()], axis=0))

    def _levels(self) -> list[Rows]:
        """Each step's move at that norm, if the multiplier stays, and if the norm itself does."""
        if not self.tried:
            return []
        steps, mus = map(np.array, zip(*self.tried, strict=True))
        # Two unclipped canaries may agree by chance, and would give away a column's range.
        enough = 2 if mus.max() < _IMPLAUSIBLE else 4
        units = np.ones(len(self.scales)), self.scales
        levels = ((self._largest() * unit).max() / unit for unit in units)
        return [level for level in levels if (mus >= LEVEL * level[steps]).sum() >= enough]

    def is_one_norm(self, steps: NoisySteps) -> bool:
        """Whether a clip norm is sure for all steps, so that more records would add nothing."""
        largest = np.sort([mu for _, mu in self.tried])[-2:]
        if not self.levelled or largest[0] < (1 - _ROUNDING) * largest[1]:
            return False
        return bool(self.for_each_step(steps).min() >= LEVEL * largest[1])

    def note(self, mus: Rows, *, halves: bool = False) -> None:
        mus = np.where(mus > 0, mus, np.nan)[: len(self.measured)]
        self.measured[: len(mus)] = np.fmax(self.measured[: len(mus)], mus)
        self.tried += [] if halves else [(step, mu) for step, mu in enumerate(mus) if mu > 0]

    def note_person(self, mus: Rows) -> None:
        """This shows no clip norm, and a figure from it could tell how many rows they have."""
        if (mus > 0).any():
            self.persons.append(np.pad(mus, (0, len(self.measured)))[: len(self.measured)])
            self.note(mus, halves=True)

    def with_one_norm(self, mus: Rows) -> Rows:
        """These moves, if all steps with equal noise could be moved as far as any of them."""
        return np.asarray(pd.Series(mus).groupby(np.log(self.scales).round(3)).transform("max"))

    def reached(self, mus: Rows, *, correlated: bool) -> Rows:
        """As much of these moves as records have made, with little carried to other steps."""
        unit = self.scales if correlated else 1
        own = self._largest() * unit
        if self.all_clipped:
            bridged, first = _lesser_neighbours(own, np.flatnonzero(own)), np.argmax(own > 0)
            early = (np.max(self.before_the_fit, axis=0) * unit)[:first]
            if early.any():  # The norm may rise at first, as in a warm-up.
                so_far = np.maximum(np.maximum.accumulate(early), early[np.argmax(early > 0)])
                bridged[:first] = np.minimum(bridged[:first], so_far)
        else:
            bridged = grey_closing(own, max(1, int(_BRIDGED * len(own))), mode="constant")
        own = np.maximum(own, bridged) / unit
        with np.errstate(divide="ignore"):  # Each distinct figure is costly to compose.
            return np.where(own >= LEVEL * mus, mus, 2 ** np.floor(np.log2(own)))

    def _largest(self) -> Rows:
        return np.asarray(np.nan_to_num([self.measured, *self.repeats]).max(axis=0))

    def for_each_step(self, steps: NoisySteps, *, correlated: bool = False) -> Rows:
        """A step that was not measured gets the lesser of its neighbours' among steps like it."""
        mus, scales = np.zeros(len(steps)), self.scales
        for site in np.unique(steps.firsts["site"]):
            own = np.flatnonzero(steps.firsts["site"] == site)
            if len(known := own[self.measured[own] > 0]):
                # Correlated noise has another scale in each step, though the clip norm stays.
                unit = scales[known] if correlated else np.ones(len(known))
                level = _largest_nearby(self.measured[known] * unit, scales[known] / unit) / unit
                # Where the noise changes, either the clip norm or the noise multiplier may stay.
                most = np.inf if correlated else 1
                guesses = [
                    level[at] * np.minimum(scales[known[at]] / scales[own], most)
                    for at in _neighbours(known, own)
                ]
                mus[own] = np.minimum(*guesses)
            for person in (one[own] for one in self.persons if (one[own] > 0).any()):
                alike = own[np.isclose(scales[own], scales[own[np.nanargmax(person)]])]
                mus[alike] = np.maximum(mus[alike], np.nanmax(person))
            caps = self._caps(own, scales[own] if correlated else np.ones(len(own)))
            mus[own] = np.minimum(mus[own], caps)
        return np.asarray(np.maximum(mus, self._largest()))

    def _caps(self, own: Rows, unit: Rows) -> Rows | float:
        """Where two records move a step equally far and none further, that is its clip norm."""
        if len(self.repeats) < 2:
            return np.inf
        second, first = np.sort(np.nan_to_num(self.repeats)[:, own], axis=0)[-2:]
        known = np.flatnonzero(second > (1 - _ROUNDING) * first)
        if len(known) < max(2, _AGREEING * len(own)):
            return np.inf
        # A person who weighs more does so in every step.
        weight = (self._largest()[own] / np.where(first > 0, first, 1))[known].max()
        return np.asarray(weight * _lesser_neighbours(first * unit, known) / unit)


def _neighbours(known: Rows, steps: Rows) -> tuple[Rows, Rows]:
    """For each of the steps, the places in `known` of the last one before it and the next."""
    before, after = known.searchsorted(steps, "right") - 1, known.searchsorted(steps)
    return np.maximum(before, 0), np.minimum(after, len(known) - 1)


def _lesser_neighbours(values: Rows, known: Rows) -> Rows:
    before, after = _neighbours(known, np.arange(len(values)))
    return np.asarray(np.minimum(values[known[before]], values[known[after]]))


def _largest_nearby(mus: Rows, scales: Rows) -> Rows:
    """In each stretch of equal noise, the lesser of the largest before and the largest after."""

    def so_far(values: Rows) -> Rows:
        return np.asarray(np.maximum(np.maximum.accumulate(values), values[:_POOLED].max()))

    stretches = np.split(mus, np.flatnonzero(np.abs(np.diff(np.log(scales))) > 2e-3) + 1)
    return np.concatenate([np.minimum(so_far(one), so_far(one[::-1])[::-1]) for one in stretches])
