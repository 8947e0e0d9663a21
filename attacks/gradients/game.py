"""The membership game on one step: fresh noise in every trial, with or without the canary."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from dpaudit.attacks.gradients.canaries import Canary
from dpaudit.attacks.gradients.step import Array, Batch, Channel, Step, Update

# Error rates near one in six tell two Gaussian curves apart with the fewest trials.
_BEST_SEPARATION = 2.0
_MOST_COPIES = 32
# Trials a side, times the squared gap in μ, at which Clopper-Pearson bounds mostly show the gap.
_TRIALS_FOR_UNIT_GAP = 130


@dataclass(frozen=True)
class Game:
    """Scores in standard deviations of the noise, and a threshold that was fixed before them."""

    canary: Canary
    copies: int
    threshold: float
    members: Array
    non_members: Array

    def noisier_than_measured(self) -> bool:
        """Whether the scores spread more than white noise of the measured size would."""
        return float(self.non_members.std()) > 1.05 + 4 / math.sqrt(2 * len(self.non_members))


def design_game(mu: float, bar: float, usual: int, most: int) -> tuple[int, int]:
    """Copies of the canary and trials a side: enough to tell `mu` from `bar`, if `most` are."""
    copies = int(np.clip(round(_BEST_SEPARATION / max(mu, bar, 1e-9)), 1, _MOST_COPIES))
    if mu <= bar:
        return copies, usual
    needed = math.ceil(_TRIALS_FOR_UNIT_GAP / min(copies * (mu - bar), 1.5) ** 2)
    return copies, max(usual, needed) if needed <= most else usual


def play(
    step: Step,
    batch: Batch,
    direction: Mapping[Channel, Array],
    centre: Update,
    mu: float,
    seeds: Iterator[int],
    trials: int,
) -> Game:
    """`batch` holds the canary. `centre` is the mean update without it."""
    assert batch.canary is not None
    sides, origin = (batch, Batch(batch.rows)), centre.along(direction)
    scores = np.array(
        [[step(side, next(seeds)).along(direction) for side in sides] for _ in range(trials)]
    )
    members, non_members = (scores - origin).T
    return Game(batch.canary, batch.copies, batch.copies * mu / 2, members, non_members)
