"""Decides each draw of one run, and records where it was made and what value it was added to."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, cast

import numpy as np

from dpaudit.audit.core.location import Location
from dpaudit.audit.core.sources import is_users
from dpaudit.audit.trace.distributions import Distribution, Weighted, two_sided
from dpaudit.theory.checks import Floats

ADAPTER_ENTRIES: set[CodeType] = set()
"""What lies inside a call of this code is the work of one mechanism."""

# A loop that rejects draws would never end at one level.
_SPARE_CALLS = 100
_PASSED_OVER = (
    "dpaudit.audit.trace.",
    "dpaudit.audit.runtime.patching.",
    "random.",
    "secrets.",
    "statistics.",
    "torch.",
    "scipy.",
    "pandas.",
)
_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class CallSite:
    """A place that draws, with the calls that led there."""

    number: int
    line: Location
    """The line that called the sampler, which may be a library's."""
    user_lines: tuple[Location, ...]
    """The user's lines that led there, innermost first."""

    @property
    def location(self) -> Location:
        return self.user_lines[0] if self.user_lines else self.line


@dataclass(frozen=True)
class Levels:
    """The level of each draw of a run. Those that it leaves open are random, from `seed`."""

    seed: int
    given: Mapping[CallSite, Floats] = field(default_factory=dict)
    fill: Callable[[CallSite, Distribution], float] | None = None
    """For the first draws past those given."""
    offsets: Mapping[CallSite, Floats] = field(default_factory=dict)
    """Added to what the sampler returns."""


@dataclass(slots=True, eq=False)
class Draw:
    """One call of a sampler. Its arrays are flat."""

    site: CallSite
    distribution: Distribution
    location: Any
    scale: Any
    result: Floats
    by_library: bool
    recorded: "Draw | None" = None
    """Its twin in the run that is being replayed."""
    move: Floats | None = None
    """How far the value under the noise lies from its twin's, in the units of `result`."""
    gain: float = 1.0
    """What the target multiplied it by before adding it."""
    accounted: tuple[Any, Any] | None = None
    """The inputs and the output, where an adapter works out the loss."""
    sums: list[tuple[Any, Any, Any]] = field(default_factory=list)
    """The gain, the other operand and the result of each addition that it was seen in."""
    is_in_a_column: bool = False
    """Whether a column of a table has been found to hold it."""
    sampled: Distribution | None = None
    """What was drawn, where `distribution` is that of its difference from a later draw."""
    half_of: "Draw | None" = None
    """For that later draw, the earlier one, which stands for both."""


class CallSites:
    """Gives each place one identity through all the runs of a trace."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], CallSite | None] = {}
        self._sites: dict[tuple[Any, ...], CallSite | None] = {}
        self.left_alone: set[CallSite] = set()
        self.closed = False
        """Whether places that are new from now on are left alone."""
        self.most_calls: dict[CallSite, int] = defaultdict(int)
        """In one run at random levels."""

    def of(self, frame: FrameType | None, base: FrameType | None) -> CallSite | None:
        """None where the draw is not the target's, as for the name of a temporary file."""
        frames: list[FrameType] = []
        while frame is not None and frame is not base:
            if frame.f_code in ADAPTER_ENTRIES:
                frames.clear()
            frames.append(frame)
            frame = frame.f_back
        key = tuple([(frame.f_code.co_filename, frame.f_lasti, frame.f_lineno) for frame in frames])
        if key not in self._known:
            # The instruction of one call changes once Python specialises it. Its span does not.
            spans = tuple(map(_span, frames))
            if spans not in self._sites:
                self._sites[spans] = self._new(frames)
            self._known[key] = self._sites[spans]
        site = self._known[key]
        return None if site in self.left_alone else site

    def _new(self, frames: list[FrameType]) -> CallSite | None:
        frames = [frame for frame in frames if not f"{_module(frame)}.".startswith(_PASSED_OVER)]
        if not frames or self.closed:
            return None
        module = _module(frames[0])
        library = module.partition(".")[0] in sys.stdlib_module_names and not is_own(frames[0])
        if library or module.startswith("dpaudit.audit.runtime"):
            return None
        own = tuple(_line(frame) for frame in frames if is_own(frame))
        return CallSite(sum(map(bool, self._sites.values())), _line(frames[0]), own)


def _span(frame: FrameType) -> tuple[Any, ...]:
    positions = islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    return frame.f_code.co_filename, *next(positions)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_own(frame: FrameType) -> bool:
    """Whether the frame runs the user's code."""
    module = SimpleNamespace(__name__=_module(frame), __file__=frame.f_globals.get("__file__"))
    return is_users(cast(Any, module))


def _line(frame: FrameType) -> Location:
    return Location.of(frame.f_code.co_filename, frame.f_lineno)


class Tape:
    """With `recorded`, each noisy value is handed back as it was there, and its move is noted."""

    redraws = True
    """Whether it can tell a draw that is thrown away from one that is kept."""
    within_bounds = False
    """If it cannot: whether the next draw stands for noise that is drawn until it is in a range."""

    def __init__(
        self,
        sites: CallSites,
        levels: Levels,
        recorded: Mapping[CallSite, list[Draw]] | None = None,
        *,
        follows_noise: bool = False,
        reads_generators: bool = True,
    ) -> None:
        self.follows_noise, self.reads_generators = follows_noise, reads_generators
        self.draws: list[Draw] = []
        self.by_site: dict[CallSite, list[Draw]] = defaultdict(list)
        self.marks: list[tuple[CallSite, Any]] = []
        """What the target's own generators gave at each call. Equal marks show a shared state."""
        self.unseen: set[tuple[str, CallSite | None]] = set()
        self.diverged = False
        """Whether a scale or a shape was not that of the recorded run."""
        self.busy = False
        self._sites, self._levels, self._recorded = sites, levels, recorded
        self._base: FrameType | None = None
        self._counts: dict[CallSite, int] = defaultdict(int)
        self._filled: dict[CallSite, int] = defaultdict(int)
        self._streams: dict[CallSite, np.random.Generator] = {}

    def play(self, call: Callable[[], Any]) -> Any:
        """Run the target on this tape."""
        self._base = sys._getframe()
        _playing.append(self)
        try:
            return call()
        finally:
            _playing.pop()
            self._base = None

    def site(self) -> CallSite | None:
        return self._sites.of(sys._getframe(1), self._base)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Meanwhile samplers are their own selves."""
        self.busy = True
        try:
            yield
        finally:
            self.busy = False

    def draw(
        self,
        site: CallSite,
        distribution: Distribution,
        shape: tuple[int, ...],
        location: Any = 0.0,
        scale: Any = 1.0,
        *,
        by_library: bool = False,
    ) -> Draw:
        """Call it while paused."""
        location, scale = _flat(location, shape), _flat(scale, shape)
        draw = Draw(site, distribution, location, scale, _NONE, by_library)
        self._decide(draw, math.prod(shape))
        return draw

    def _decide(self, draw: Draw, size: int) -> None:
        """Give the draw its result, and keep it."""
        site, start = draw.site, self._counts[draw.site]
        self._counts[site] += size
        levels = self._next_levels(site, draw.distribution, start, size)
        draw.result = draw.location + draw.scale * draw.distribution.value(levels)
        if len(offsets := self._levels.offsets.get(site, ())[start : start + size]) == size:
            draw.result = draw.result + offsets
        if self._recorded is not None:
            self._replay(draw, self._recorded.get(site, []))
        self.draws.append(draw)
        self.by_site[site].append(draw)

    def _next_levels(
        self, site: CallSite, distribution: Distribution, start: int, size: int
    ) -> Floats:
        given = self._levels.given.get(site, _NONE)[start : start + size]
        if len(given) == size:
            return given
        self._filled[site] += 1
        if self._levels.fill and self._filled[site] <= self._sites.most_calls[site] + _SPARE_CALLS:
            rest = np.full(size - len(given), self._levels.fill(site, distribution))
        else:
            if site not in self._streams:
                self._streams[site] = _GENERATOR(_BITS([self._levels.seed, site.number]))
            rest = self._streams[site].laplace(size=size - len(given))
        return np.concatenate([given, rest]) if len(given) else rest

    def _replay(self, draw: Draw, recorded: list[Draw]) -> None:
        number = len(self.by_site[draw.site])
        twin = recorded[number] if number < len(recorded) else None
        if twin is None or len(twin.result) != len(draw.result):
            self.diverged = True
            return
        kinds = draw.distribution, twin.sampled or twin.distribution
        choices = all(isinstance(kind, Weighted) for kind in kinds)
        alike = kinds[0].outcomes == kinds[1].outcomes if choices else kinds[0] == kinds[1]
        if not alike or _differ(draw.scale, twin.scale):
            self.diverged = True
            return
        draw.recorded, draw.result = twin, twin.result
        draw.move = np.zeros(len(twin.result))
        if _differ(draw.location, twin.location):
            draw.move += difference(draw.location, twin.location)

    def subtracted(self, one: Draw, other: Draw) -> Draw | None:
        """The draw that now stands for the difference of two, if that is Laplace noise."""
        both = two_sided(one.distribution)
        alike = one.distribution == other.distribution and not _differ(one.scale, other.scale)
        if not (both and alike) or one is other or one.half_of or other.half_of:
            return None
        second = next(draw for draw in reversed(self.draws) if draw in (one, other))
        first = other if second is one else one
        first.sampled, first.distribution = first.distribution, both
        second.half_of, second.sums = first, first.sums
        return first

    def added(self, draw: Draw, places: Any, gain: Any, other: Any, total: Any) -> Any:
        """The target has made `total` from `other` and `gain` times these places of a draw."""
        twin, number = draw.recorded, len(draw.sums)
        if twin is not None and draw.move is not None:
            was = twin.sums[number] if number < len(twin.sums) else None
            if was is None or np.shape(was[1]) != np.shape(other) or _differ(was[0], gain):
                self.diverged = True
            else:
                if _differ(other, was[1]):
                    moved = difference(other, was[1])
                    with np.errstate(all="ignore"):
                        draw.move[places] += np.where(moved == 0, 0.0, moved / gain)
                total = was[2].copy() if isinstance(was[2], np.ndarray) else was[2]
        draw.gain = abs(gain) if isinstance(gain, float) else float(np.abs(gain).max(initial=0.0))
        kept = total.copy() if isinstance(total, np.ndarray) else total
        draw.sums.append((gain, other, kept))
        return total


def difference(first: Any, second: Any) -> Floats:
    """0 where only rounding parts them, and infinite where just one is no number."""
    first, second = np.asarray(first, dtype=np.float64), np.asarray(second, dtype=np.float64)
    with np.errstate(all="ignore"):
        gap = first - second
        same = (first == second) | (np.isnan(first) & np.isnan(second))
        same |= np.abs(gap) < _ROUNDING * np.maximum(np.abs(first), np.abs(second))
    return np.asarray(np.where(same, 0.0, np.where(np.isnan(gap), np.inf, gap)))


def _differ(first: Any, second: Any) -> bool:
    if not isinstance(first, np.ndarray) and not isinstance(second, np.ndarray) and first == second:
        return False  # The usual case, on which NumPy is slow.
    return bool(difference(first, second).any())


def _flat(values: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(values, int | float):
        return float(values)
    return np.broadcast_to(np.array(values, dtype=np.float64), shape).ravel()


def playing() -> Tape | None:
    """The tape that owns the next draw, if any."""
    return _playing[-1] if _playing and not _playing[-1].busy else None


def keep_playing(tape: Tape) -> None:
    """In a process that ends with its run."""
    _playing.append(tape)


_NONE = np.empty(0)
# Bound now, since an audit of seeds puts stand-ins under these names.
_GENERATOR, _BITS = np.random.Generator, np.random.PCG64
# Not a context variable, since the target's own threads must see it.
_playing: list[Tape] = []


def generator_at(level: Floats) -> np.random.Generator:
    """For a sampler that can be repeated and not steered."""
    return _GENERATOR(_BITS(level.view(np.uint32)))


def _leave_alone() -> None:
    """What a child process draws is never recorded, so it must show as noise that was not seen."""
    for tape in _playing:
        tape.busy = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_alone)
