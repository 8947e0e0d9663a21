"""What one run of the script is told to do. Sites are named by numbers that hold in every run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class RankPlan:
    """What a first run has shown of the script's ranks."""

    joined: frozenset[int] = frozenset()
    """Additions of noise whose results the ranks add up. Only that total is a noisy sum."""
    apart: frozenset[int] = frozenset()
    """Sites at which each rank chooses a batch of its own."""
    copies: int = 1
    """How many ranks train on the very same records."""


@dataclass(frozen=True)
class SharePlan:
    """Additions at which each client of a round adds a share of the noise."""

    sites: frozenset[int]
    scales: tuple[float, ...]
    """Of the total noise, for each tensor of a client."""
    clients: int
    """In a round. 0 where a toss at the site `cohorts` begins each round."""
    cohorts: int | None = None
    coins: frozenset[int] = frozenset()
    """Sites at which each client tosses for its own records."""
    split: tuple[int, ...] = ()
    """For each round, a client that gets a part of the first one's total, or 0."""


@dataclass(frozen=True)
class RunPlan:
    """With no `base`, the run makes its own draws and sums."""

    entropy: int
    """Stands for all that a fresh interpreter takes from the system, the clock included."""
    base: Path | None = None
    """The recording whose draws are repeated, and whose values go under the noise."""
    max_steps: int | None = None
    batch_size: int | None = None
    """Coins pick so many records, in place of their usual share."""
    flipped: Mapping[int, range] = field(default_factory=dict)
    """For a site, the batches that lose one record."""
    coin: int | None = None
    """The place of the coin that is turned over in those, if it is not to be any."""
    other_coins: int = 0
    """With each number, others are turned off."""
    nudged: frozenset[int] = frozenset()
    """The base's sums that are moved by a large multiple of their noise."""
    raised: frozenset[int] = frozenset()
    """Those whose values are all raised by one scale of it."""
    redrawn: frozenset[int] = frozenset()
    """Sites that draw other values than they otherwise would."""
    constant: frozenset[int] = frozenset()
    """Sites that draw alike for every record and call, so that no record shifts another's draws."""
    ignored: frozenset[int] = frozenset()
    """Additions of random numbers that protect nothing, such as augmentation."""
    passed: frozenset[int] = frozenset()
    """Additions whose other side holds no data, so that the result is still noise."""
    followed: tuple[str, ...] | None = None
    """If given, the user's statements are followed, and those that write these files are marked."""
    ranks: RankPlan | None = None
    shares: SharePlan | None = None
    processes: int = 0
    """The script is started so many times, as by torchrun. With 0 it runs by itself."""
    spawns: bool = False
    """Whether it starts fresh interpreters through multiprocessing."""
    totals: Mapping[int, int] = field(default_factory=dict)
    """Additions to running totals, with the number of tensors at each. Their changes are moves."""
    restarts: frozenset[int] = frozenset()
    """The steps at which those totals begin afresh."""
    held_toss: int | None = None
    """All coins fall as they do in the toss with this number."""
    delta: float | None = None
    """At which to ask the script's accountants for ε."""

    def continued(self, site: int, number: int) -> int | None:
        """Of that site's sums, the one whose total this one goes on from."""
        tensors = self.totals.get(site, 0)
        goes_on = 0 < tensors <= number and number // tensors not in self.restarts
        return number - tensors if goes_on else None
