"""The recording of one run. What grows with the steps is in files of fixed-size rows."""

import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dpaudit.audit.runtime.script.redirection import unredirected
from dpaudit.audit.training.pipeline.recording.dataflow import Dataflow
from dpaudit.audit.training.pipeline.recording.saved import ARRAY, Keys
from dpaudit.audit.training.watch.hooks import Line

Rows = np.ndarray[Any, Any]

DRAW = np.dtype([("site", "u8"), ("key", "u8"), ("population", "i8"), ("sums", "i8")])
"""One call of a sampler, after so many `sums`. Equal keys give equal values."""

SUM = np.dtype(
    [
        ("site", "u8"),
        ("size", "i8"),
        ("step", "i8"),  # As far as the run could tell at the time.
        ("tosses", "i8"),  # Those before it.
        ("marks", "i8"),  # Signs of a new step before it: batches, and updates by an optimizer.
        ("first", "i8"),  # The noise is made of draws with numbers from `first` to `last`.
        ("last", "i8"),
        ("gain", "f8"),  # The noise's scale, if it is a multiple of one whole draw. Else NaN.
        ("negated", "?"),  # Whether that multiple is below 0.
        ("loudness", "f8"),
        ("sketch", "f8"),  # A fixed linear function of the value under the noise.
        ("passes", "?"),  # Nothing was under the noise, which is followed further.
        ("offset", "i8"),  # Where the value under the noise is stored.
        ("width", "i1"),
        ("twin", "i8"),  # The base's sum in its place, or -1.
        ("rescaled", "?"),  # Whether the noise is not the twin's.
        ("move", "f8"),  # How far the value lies from the twin's. NaN where that is unknown.
        ("move_l1", "f8"),
        ("move_across", "f8"),  # The part of it that no change of a divisor explains.
    ]
)
"""One addition of noise to a value."""
ZEROS, BLANKED = -1, -2
"""Offsets of a value that was 0, and of one that was set to 0 since there was no room for it."""


class SiteKind(Enum):
    """What happens at a site."""

    GAUSSIAN = "Gaussian"
    LAPLACE = "Laplace"
    UNIFORM = "uniform"
    ORDER = "order"
    INDICES = "indices"
    SEED = "seed"
    OTHER = "other"
    COINS = "coins"
    LOADER = "loader"
    SUM = "sum"


@dataclass
class ScriptSite:
    """A place in the code, with the calls that led there."""

    kind: SiteKind
    line: Line | None
    """The innermost of the user's."""
    initial: bool = False
    """Whether its draws serve as weights or inputs."""
    seeded_at: Line | None = None
    callers: tuple[Line, ...] = ()
    """All the user's lines that led there, the outermost first."""
    spread_at: Line | None = None
    """Where one of its draws was added to several values."""
    within_bounds: bool = False
    """Whether its noise is drawn again until the result lies in a range."""
    keyed: bool = False
    """Whether the script hands it a key, so that equal keys give the same bits."""
    samples: list[float] = field(default_factory=list)
    """The share of the records in each batch that it drew, where no batch can be shortened."""


@dataclass(slots=True)
class Toss:
    """The choice of one batch: by a coin for each of `size` records, or else among that many."""

    site: int
    size: int
    chance: float
    """Of the likeliest record."""
    sums: int
    draw: int = -1
    mark: int = 0
    """Equal where the same coins would have fallen."""
    even: bool = True
    """Whether all records have one chance."""
    flipped: bool = False
    holds: bool = False
    """Without coins: whether the batch has the record that came first in the first such batch."""


@dataclass(frozen=True)
class Account:
    """What one of the script's accountants holds at the end."""

    history: list[tuple[float, float, int]]
    epsilon: float
    """The figure that the script gives for it."""
    line: Line | None


@dataclass
class Ranks:
    """What a process saw of the run's others."""

    rank: int = 0
    count: int = 1
    spawns: bool = False
    joined: set[int] = field(default_factory=set)
    """Additions of noise whose results the ranks added up."""
    local: set[int] = field(default_factory=set)
    """Those that came before anything of their step was gathered from other ranks."""
    strays: set[int] = field(default_factory=set)
    """Those whose noise is in none of the recording's sums."""
    apart: set[int] = field(default_factory=set)
    marks: dict[int, list[int]] = field(default_factory=dict)
    """Of the other ranks' tosses at each such site."""
    alike: bool = False
    """Whether all ranks had the same gradients."""
    exchanged: int = 0
    """A digest of their totals that had no noise."""

    @property
    def leads(self) -> bool:
        return self.count > 1 and not self.rank


@dataclass
class Ending:
    """All that is small, written when the script has ended."""

    sites: dict[int, ScriptSite] = field(default_factory=dict)
    tosses: list[Toss] = field(default_factory=list)
    outputs: dict[tuple[str, ...], str] = field(default_factory=dict)
    """A digest of each saved value, under its file's name and its keys there."""
    printed: dict[Line | None, str] = field(default_factory=dict)
    """A digest of all that each line printed."""
    written: list[str] = field(default_factory=list)
    read: dict[str, int] = field(default_factory=dict)
    """Each file, with the time at which it had last been changed."""
    opened_data: bool = False
    modules: list[str] = field(default_factory=list)
    """The libraries that it imported."""
    accounts: list[Account] = field(default_factory=list)
    delta: float | None = None
    column_loss: Line | None = None
    """Where ghost clipping was given a loss with more than one axis."""
    uncounted: set[Line | None] = field(default_factory=set)
    """Where a library's mechanism does something else than add noise."""
    dataflow: Dataflow = field(default_factory=dict)
    loop_turns: int | None = None
    """Of the training loop in the whole run, if it was stopped and its length could be told."""
    target: tuple[float, int] | None = None
    """The ε and the steps for which Opacus last calibrated noise."""
    ranks: Ranks = field(default_factory=Ranks)
    shares: dict[int, list[tuple[int, float]]] = field(default_factory=dict)
    """For a sum whose noise is a total of shares: the draw and the gain of each."""
    counted_shares: int = 0
    """How many were added, where nothing but their number tells when a round ends."""
    carried: set[int] = field(default_factory=set)
    """Sites that add noise to the weights, so that each value holds the last step's noisy one."""
    variables: dict[tuple[str, str], tuple[str, str]] = field(default_factory=dict)
    """Of those that change in training: a digest from then, and one from the end."""
    bare_updates: int = 0
    """Steps of an optimizer with no noisy sum since its last."""
    stopped: bool = False
    failure: str | None = None
    """The traceback, which may quote private values."""

    @property
    def saved_arrays(self) -> set[Keys]:
        return {keys for keys, digest in self.outputs.items() if digest.startswith(ARRAY)}


class Recording:
    """Reads the folder that a run left."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def ending(self) -> Ending:
        with suppress(OSError, EOFError):
            ending: Ending = pickle.loads((self.folder / "ending").read_bytes())
            return ending
        return Ending(failure="The process ended without a word.")

    @cached_property
    def sums(self) -> Rows:
        return self._rows("sums", SUM)

    @cached_property
    def draws(self) -> Rows:
        return self._rows("draws", DRAW)

    def value(self, index: int) -> Rows:
        """What lay under the noise of a sum."""
        offset, width, size = (int(self.sums[name][index]) for name in ("offset", "width", "size"))
        if offset < 0:
            return np.zeros(size, f"f{width}")
        os.preadv(self._values.fileno(), [(value := np.empty(size, f"f{width}")).data], offset)
        return value

    @cached_property
    def _values(self) -> BinaryIO:
        with unredirected():
            return (self.folder / "values").open("rb", 0)

    def samples(self) -> Iterator[tuple[str, int, int, Rows]]:
        """Of noise that is no plain multiple: "draw" or "sum", its number, its size, its start."""
        with suppress(EOFError), (self.folder / "samples").open("rb") as stream:
            while True:
                yield pickle.load(stream)

    def sites(self, *kinds: SiteKind) -> set[int]:
        return {number for number, site in self.ending.sites.items() if site.kind in kinds}

    def line(self, site: int) -> Line | None:
        return self.ending.sites[int(site)].line

    def tosses_at(self, site: int) -> list[Toss]:
        return [toss for toss in self.ending.tosses if toss.site == site]

    def _rows(self, name: str, dtype: np.dtype[Any]) -> Rows:
        file = self.folder / name
        if not file.exists() or not (count := file.stat().st_size // dtype.itemsize):
            return np.zeros(0, dtype)
        return np.asarray(np.memmap(file, dtype, "r", shape=count))


def folder_of(run: Path, process: str) -> Path:
    """Where a run has several processes. "-2-1" is the first child of the script's second."""
    return run / "processes" / (process or "first")


def among(sites: Rows, wanted: Any) -> Rows:
    """`np.isin`, which would round numbers this large if it were given a list."""
    return np.isin(sites, np.fromiter(wanted, np.uint64))


def by_site(rows: Rows) -> dict[int, Rows]:
    """The numbers of each site's rows, in order."""
    order = np.argsort(rows["site"], kind="stable")
    sites, starts = np.unique(rows["site"][order], return_index=True)
    return dict(zip(sites.tolist(), np.split(order, starts[1:]), strict=False))
