"""What an attack measured, and the design that produced it."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from dpaudit.audit.core.errors import InputError


class Design(StrEnum):
    """How scores came about, which decides what they can show."""

    INDEPENDENT = "independent"
    """Each score comes from a fresh run of the target."""
    ONE_RUN = "one-run"
    """One run, with each canary included by its own fair coin."""
    OBSERVATIONAL = "observational"
    """Members and non-members of a given model. This supports no verdict."""


@dataclass(frozen=True)
class Counts:
    """How often an attack, frozen before these independent runs, said "member"."""

    true_positives: int
    members: int
    false_positives: int
    non_members: int
    group: int = 1
    """How many steps between neighbours lead from one table to the other. A run is one trial."""

    def __post_init__(self) -> None:
        if not (
            0 <= self.true_positives <= self.members
            and 0 <= self.false_positives <= self.non_members
            and min(self.members, self.non_members) > 0
        ):
            raise InputError(f"Each side needs a trial, and no more successes than trials: {self}")

    @classmethod
    def of_guesses(cls, said: NDArray[np.bool_], member: NDArray[np.bool_]) -> "Counts":
        """From what the attack said in each run, and whether that run had the record."""
        return cls(*(int(n.sum()) for n in (said & member, member, said & ~member, ~member)))

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            self.true_positives + other.true_positives,
            self.members + other.members,
            self.false_positives + other.false_positives,
            self.non_members + other.non_members,
            max(self.group, other.group),
        )


@dataclass(frozen=True, eq=False)
class Scores:
    """Scores, higher meaning "member". The judge pays for trying several thresholds."""

    members: NDArray[np.float64]
    non_members: NDArray[np.float64]
    design: Design = Design.INDEPENDENT

    def __post_init__(self) -> None:
        for name, other in (("members", "non-members"), ("non_members", "members")):
            scores = np.sort(np.asarray(getattr(self, name), dtype=np.float64), axis=None)
            if scores.size == 0:
                raise InputError(
                    f"All scores belong to {other}. An attack can only be measured on both "
                    "classes: add scores of the other one."
                )
            if np.isnan(scores[-1]):
                raise InputError("Some scores are NaN. Fix the attack that produced them.")
            scores.flags.writeable = False
            object.__setattr__(self, name, scores)


class PooledScores(Scores):
    """Of many runs, in order, with a column for each canary and a fair coin for each cell.

    The scores are centred and scaled to about 1. Those of a run may rest on earlier runs, but on no
    later one and on none of its own coins. They need not be independent of one another.
    """

    def __init__(self, by_run: NDArray[np.float64], coins: NDArray[np.bool_]) -> None:
        super().__init__(by_run[coins], by_run[~coins], Design.ONE_RUN)
        self.by_run, self.coins = by_run, coins


@dataclass(frozen=True)
class PValue:
    """A test of a premise of the claim, such as Poisson sampling.

    While the premise holds, `value` must be at most x with probability at most x. What cannot
    happen at all under the premise has value 0, and needs no share of the budget.
    """

    value: float
    could_refute: bool = True
    """False where there were too few observations for any fault to show."""

    def __post_init__(self) -> None:
        if not 0 <= self.value <= 1:
            raise ValueError(f"A p-value lies in [0, 1], but this one is {self.value!r}.")


@dataclass(frozen=True)
class Bound:
    """A lower bound on a quantity, beside the most that a premise of the claim allows of it."""

    lower: float
    allowed: float
    level: float = 0.0
    """The chance that the bound is wrong. What was seen for certain has 0, and needs no share."""


@dataclass(frozen=True)
class Rates:
    """An attack's rates, computed from laws that a trace has checked. They need no share."""

    tpr: float
    """At least this."""
    fpr: float
    """At most this."""
    least_fpr: float
    """The least that the trace could have shown."""
    advantage: float = 0.0
    """The largest TPR - FPR at any threshold, if the trace knows of a larger one than here."""

    def __post_init__(self) -> None:
        if not (0 <= self.tpr <= 1 and 0 < self.least_fpr <= self.fpr <= 1):
            raise ValueError(f"Rates lie in [0, 1], and no trace shows an FPR of 0: {self}")


@dataclass(frozen=True, eq=False)
class RateLimits:
    """The best that any attack does on a pair of which a trace has accounted for every draw."""

    tpr: NDArray[np.float64]
    fpr: NDArray[np.float64]


Evidence = Counts | Scores | PValue | Bound | Rates | RateLimits
