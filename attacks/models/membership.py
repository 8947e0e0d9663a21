"""Membership attacks that learn from shadow models. Every score is higher for a member.

LiRA is from Carlini et al., "Membership Inference Attacks From First Principles" (2021), and RMIA
from Zarifzadeh et al., "Low-Cost High-Power Membership Inference Attacks" (2024).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dpaudit.attacks import roc
from dpaudit.attacks.models.signals import Floats, Mask

Margins = NDArray[np.floating]

# A record's own variance is drawn towards that of all records, as if by this many more models.
_PRIOR_MODELS = 4
_LEAST_VARIANCE = 1e-8


def complementary_halves(strata: NDArray[np.intp], rng: np.random.Generator) -> Mask:
    """A random half of every stratum. One shadow trains on it, and its partner on the rest."""
    order = np.lexsort((rng.random(len(strata)), strata))
    half = np.empty(len(strata), dtype=bool)
    half[order] = (np.arange(len(strata)) + rng.integers(2)) % 2 == 0
    return half


@dataclass(frozen=True, eq=False)
class Moments:
    """Sums of each record's margins in the shadows that trained on it, or in those that did not."""

    models: int
    total: Floats
    squares: Floats
    probability: Floats

    @classmethod
    def empty(cls, records: int) -> Self:
        return cls(0, *np.zeros((3, records)))

    def plus(self, margins: Margins, sign: int = 1) -> "Moments":
        """With one more model's margins, or one fewer for a `sign` of -1."""
        values = margins.astype(np.float64)
        return Moments(
            self.models + sign,
            self.total + sign * values,
            self.squares + sign * values**2,
            self.probability + sign * special.expit(values),
        )

    @cached_property
    def mean(self) -> Floats:
        return self.total / self.models

    @cached_property
    def variance(self) -> Floats:
        scatter = np.maximum(self.squares - self.total * self.mean, 0)
        freedom = self.models - 1
        pooled = scatter.mean() / freedom if freedom else 1.0
        shrunk = (scatter + _PRIOR_MODELS * pooled) / (freedom + _PRIOR_MODELS)
        return np.asarray(np.maximum(shrunk, _LEAST_VARIANCE))


@dataclass(frozen=True, eq=False)
class Reference:
    """What pairs of shadows show about each record. All attacks share it."""

    inside: Moments
    outside: Moments

    def without(self, inside: Margins, outside: Margins) -> "Reference":
        """The reference that is left when one pair becomes the target."""
        return Reference(self.inside.plus(inside, -1), self.outside.plus(outside, -1))

    def lira_online(self, margins: Margins) -> Floats:
        """The log-likelihood ratio of two normals, fitted to the shadows with and without."""
        z_in = (margins - self.inside.mean) ** 2 / self.inside.variance
        z_out = (margins - self.outside.mean) ** 2 / self.outside.variance
        return np.asarray(z_out - z_in + np.log(self.outside.variance / self.inside.variance)) / 2

    def lira_offline(self, margins: Margins) -> Floats:
        """How far above the shadows without the record the margin lies, in standard deviations."""
        return np.asarray((margins - self.outside.mean) / np.sqrt(self.outside.variance))

    def rmia(self, margins: Margins) -> Floats:
        """The share of records whose probability, over their usual one, this record's exceeds."""
        models = self.inside.models + self.outside.models
        usual = (self.inside.probability + self.outside.probability) / models
        ratio = special.expit(margins.astype(np.float64)) / np.maximum(usual, 1e-12)
        _, position, counts = np.unique(ratio, return_inverse=True, return_counts=True)
        return np.asarray((np.cumsum(counts) - counts / 2)[position] / len(ratio))

    def scores(self, margins: Margins) -> dict[str, Floats]:
        """Every attack's scores for one target model."""
        return {
            "LiRA online": self.lira_online(margins),
            "LiRA offline": self.lira_offline(margins),
            "RMIA": self.rmia(margins),
        }

    def exposure(self) -> Floats:
        """Per record, the AUC of a threshold on the margin, if both sides are normal."""
        gap = self.inside.mean - self.outside.mean
        return np.asarray(special.ndtr(gap / np.sqrt(self.inside.variance + self.outside.variance)))


@dataclass(frozen=True, eq=False)
class ShadowPairs:
    """Finite margins of shadow models, which come in pairs that split the records between them.

    Leaving out a whole pair leaves every record as many shadows with it as without it. Leaving out
    one model would let that count give its members away.

    Attributes:
        margins: Shape (pairs, 2, records).
        halves: Shape (pairs, records); True where the first of the pair trained on the record.
    """

    margins: Margins
    halves: Mask

    def __len__(self) -> int:
        return len(self.halves)

    def __getitem__(self, pairs: slice) -> "ShadowPairs":
        return ShadowPairs(self.margins[pairs], self.halves[pairs])

    @cached_property
    def reference(self) -> Reference:
        inside = outside = Moments.empty(self.halves.shape[1])
        for margins, half in zip(self.margins, self.halves, strict=True):
            members, non_members = by_membership(margins[0], margins[1], half)
            inside, outside = inside.plus(members), outside.plus(non_members)
        return Reference(inside, outside)

    def held_out(self, pair: int) -> Iterator[tuple[str, Margins, Margins]]:
        """Attack one pair with the rest: each record's score as a member and as a non-member."""
        (first, second), half = self.margins[pair], self.halves[pair]
        reference = self.reference.without(*by_membership(first, second, half))
        on_first, on_second = reference.scores(first), reference.scores(second)
        for attack in on_first:
            yield attack, *by_membership(on_first[attack], on_second[attack], half)


@dataclass(frozen=True)
class Cut:
    """Says "member" above `threshold`, and for `tied` of the scores at it.

    A forest gives many records one score. Flagging none of those would read as a TPR of 0.
    """

    threshold: float
    tied: float

    @classmethod
    def at(cls, fpr: float, non_members: Floats) -> Self:
        """The cut that flags this share of the sorted scores."""
        threshold = roc.threshold_at_fpr(non_members, fpr)
        spare = fpr * len(non_members) - np.sum(non_members > threshold)
        return cls(threshold, float(spare / np.sum(non_members == threshold)))

    def share(self, scores: Floats) -> float:
        """The share of these scores that it flags."""
        above, equal = np.mean(scores > self.threshold), np.mean(scores == self.threshold)
        return float(above + self.tied * equal)


def by_membership(first: Margins, second: Margins, half: Mask) -> tuple[Margins, Margins]:
    """A pair's values, as those from the model that trained on each record and from the other."""
    return np.where(half, first, second), np.where(half, second, first)
