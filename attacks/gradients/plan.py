"""How many trials a probe spends. Counts are fixed beforehand, so that a seed gives one result."""

import math
from dataclasses import dataclass, replace

from dpaudit.attacks.gradients.canaries import Canary
from dpaudit.attacks.gradients.step import ChannelKind, Update

BRIEF_SERIES = 3
"""Steps in the shortest series that can show a dependence which skips a step."""
# This many draws of single coordinates bound the noise to about 1.5%.
_COORDINATES = 40_000
_CLIP_NORM_DRAWS = 120


@dataclass(frozen=True)
class ProbeEffort:
    """Numbers of trials."""

    most_draws: int
    """Of the noise, for a model with few parameters."""
    canaries: int
    most_canaries: int
    """Where the first ones show no clip norm, as when the model already fits them."""
    climbs: int
    """Rounds of varying the best canary."""
    games: int
    """Trials a side of the membership game where nothing looks wrong."""
    most_games: int
    proofs: int
    """Pairs of trials that confirm a tensor without noise."""
    pairs: int
    """Pairs of trials that measure an effect which varies with the seed."""
    most_copies: int
    largest_batch: int
    crowds: tuple[int, ...]
    """Sizes of the batches that hold copies of one row."""
    confirming_draws: int
    """The most further draws of the noise, where it seems too low."""
    series: int
    """Steps in a row, over which noise is tested for independence."""
    thorough: bool = True
    precise: bool = True
    """Whether the noise is bounded closely even where nothing looks wrong."""

    def draws_for(self, update: Update) -> int:
        if any(channel.kind is ChannelKind.CLIP_NORM for channel in update):
            return min(self.most_draws, _CLIP_NORM_DRAWS)
        size = max(sum(v.size for c, v in update.items() if c.kind is kind) for kind in ChannelKind)
        return min(self.most_draws, 3 + _COORDINATES // max(size, 1))

    def forked(self) -> "ProbeEffort":
        """For trials that each cost a process."""
        return replace(
            self,
            most_draws=min(self.most_draws, 40),
            climbs=min(self.climbs, 1),
            games=min(self.games, 15),
            most_games=min(self.most_games, 40),
            proofs=min(self.proofs, 10),
            pairs=min(self.pairs, 6),
            crowds=self.crowds[1::2],
            confirming_draws=min(self.confirming_draws, 100),
        )

    def again(self) -> "ProbeEffort":
        """For a full probe after the first, whose best canary it starts from."""
        canaries, climbs = min(self.canaries, 8), min(self.climbs, 1)
        return replace(self, canaries=canaries, climbs=climbs, series=BRIEF_SERIES, precise=False)

    def brief(self) -> "ProbeEffort":
        """For one of many steps between those that are probed in full."""
        return replace(
            self,
            most_draws=max(4, self.most_draws // 40),
            canaries=min(self.canaries, 3),
            climbs=0,
            pairs=min(self.pairs, 5),
            crowds=(),
            confirming_draws=max(8, self.confirming_draws // 4),
            series=BRIEF_SERIES,
            thorough=False,
            precise=False,
        )


QUICK_STEP = ProbeEffort(
    most_draws=240,
    canaries=15,
    most_canaries=15,
    climbs=2,
    games=50,
    most_games=800,
    proofs=24,
    pairs=12,
    most_copies=256,
    largest_batch=64,
    crowds=(2, 4, 8, 16, 32),
    confirming_draws=800,
    series=64,
)
SLOW_STEP = ProbeEffort(
    most_draws=40,
    canaries=15,
    most_canaries=15,
    climbs=1,
    games=25,
    most_games=80,
    proofs=12,
    pairs=8,
    most_copies=256,
    largest_batch=32,
    crowds=(4, 16),
    confirming_draws=80,
    series=12,
)
VERY_SLOW_STEP = ProbeEffort(
    most_draws=4,
    canaries=4,
    most_canaries=6,
    climbs=0,
    games=0,
    most_games=0,
    proofs=4,
    pairs=4,
    most_copies=8,
    largest_batch=2,
    crowds=(),
    confirming_draws=8,
    series=BRIEF_SERIES + 1,
)


def effort_for(parameters: int, seconds: float) -> ProbeEffort:
    """By the number of trained parameters, and by about how long a step takes."""
    if parameters > 3_000_000 or seconds > 1.5:
        return VERY_SLOW_STEP
    return SLOW_STEP if parameters > 60_000 or seconds > 0.05 else QUICK_STEP


@dataclass(frozen=True)
class ProbePlan:
    """One probe."""

    records: int
    batch_size: int
    """Of the batch that the canary joins."""
    effort: ProbeEffort
    level: float
    """The chance that its bound on μ is too high."""
    seed: int
    bar: float = math.inf
    """The μ above which more trials are worth their time."""
    fixed_size: bool = False
    """Whether the step is only ever given batches of one size."""
    favourites: tuple[Canary, ...] = ()
    unusual: tuple[int, ...] = ()
    """Rows that stand out from the rest, which a random choice would miss."""
    tokens: bool = False
    """Whether the inputs are whole numbers, which cannot be scaled."""
    rounding: float = 0.0
    """The share by which the precision of the arithmetic alone may move a clip norm."""
    steps_left: int = 1
    """In the run, this one included."""
