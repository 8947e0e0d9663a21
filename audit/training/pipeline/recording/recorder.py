"""Decides the draws of one run, and notes where its noise meets other values.

Each call of a sampler takes one key from the script's generator, and draws from that key alone.
So seeds act as they do without the audit, yet a larger batch shifts no later draw.
"""

import hashlib
import pickle
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from dpaudit.audit.training.pipeline.recording.additions import OpenSum, OpenSums
from dpaudit.audit.training.pipeline.recording.coins import Coins
from dpaudit.audit.training.pipeline.recording.following import (
    Lineage,
    Operation,
    Source,
    lineage_after,
    points_of,
)
from dpaudit.audit.training.pipeline.recording.log import (
    DRAW,
    Ending,
    Recording,
    ScriptSite,
    SiteKind,
    Toss,
    by_site,
    folder_of,
)
from dpaudit.audit.training.pipeline.recording.noise_shares import (
    ClientTotals,
    NoiseShare,
    total_lineage,
    total_scale,
)
from dpaudit.audit.training.pipeline.recording.plan import RunPlan
from dpaudit.audit.training.pipeline.recording.sums import HeldSums, new_row
from dpaudit.audit.training.pipeline.recording.weights import Variables
from dpaudit.audit.training.watch.hooks import Line, is_users_file, users_line
from dpaudit.audit.training.watch.loops import LoopLengths

# Of noise that is no plain multiple of a draw, the first values are kept to solve for its mix of
# draws: many at first, and fewer in a long run. A draw may be cut up, so the first are kept whole.
_MANY_VALUES, _FEW_VALUES, _KEPT_WHOLE, _MOST_SAMPLED_BYTES = 2**12, 2**8, 2**26, 2**30
_SAMPLERS = ("random", "secrets", "uuid")
_INITIALISERS = ("torch.nn.init", "jax._src.nn.initializers")
# A shuffle leaves so many records at its end, where they can be removed without moving others.
KEPT_LAST = 2


class Recorder:
    """One for each run. Call its methods inside `paused`."""

    def __init__(self, plan: RunPlan, folder: Path, process: str = "") -> None:
        base = None
        if plan.base is not None:
            own = folder_of(plan.base, process)
            base = Recording(own if process or own.exists() else plan.base)
        self.process = process
        self.collectives: Any = None
        """Decides which additions wait for an `all_reduce`, once the script has torch."""
        self.muted = False
        """Whether the last addition is to be made without its noise."""
        self._totals = ClientTotals(plan.shares) if plan.shares else None
        self._key = 0
        self._updates: dict[int, int] = {}
        self.plan, self.coins, self.sums = plan, Coins(plan), HeldSums(plan, folder, base)
        self.ending = Ending(tosses=self.coins.tosses)
        self.seeded_at: dict[int, Line | None] = {}
        """Where each generator was last given a seed, by its identity."""
        self.sampled: Any = None
        """The coins behind the last binomial count, for the call that picks so many records."""
        self.traced: tuple[Any, ...] = ()
        """The frames that traced the operation at hand, if it comes from compiled code."""
        self.on_step: Callable[[], object] = lambda: None
        self.draws = self.steps = 0
        self._base, self._twins = base, by_site(base.draws) if base else {}
        self._counts: Counter[int] = Counter()
        self._numbers: dict[tuple[Any, ...], int | None] = {}
        self._draws, self._samples = ((folder / n).open("wb", 0) for n in ("draws", "samples"))
        self._lock = threading.RLock()
        self._open, self._variables = OpenSums(), Variables()
        self._tosses = self._marks = self._key = self._sampled = self._kept_whole = 0
        self._written: set[tuple[int, int]] = set()
        self._marked_by_torch = False
        self._loops, self._sums_before = LoopLengths(), 0
        self._step: tuple[int, set[tuple[int, ...]]] = (-1, set())

    def enter_process(self, name: str, folder: Path) -> None:
        """In a child, which knows the sites and seeds so far, and records afresh."""
        kept = {key: vars(self)[key] for key in ("ending", "seeded_at", "on_step", "collectives")}
        self.__init__(self.plan, folder, name)  # type: ignore[misc]
        vars(self).update(kept)
        fresh = Ending(self.ending.sites, self.coins.tosses, dataflow=self.ending.dataflow)
        vars(self.ending).update(vars(fresh))

    def enter_rank(self, rank: int, count: int) -> None:
        self.ending.ranks.rank, self.ending.ranks.count = self.coins.rank = rank, count

    def stop(self) -> NoReturn:
        self.ending.stopped = True
        raise SystemExit(0)

    def finish(self) -> None:
        with suppress(SystemExit):
            if not self.ending.stopped:
                self._end_round()
        self.ending.carried = self.sums.carried
        self.ending.variables = self._variables.histories(to_the_end=not self.ending.stopped)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Meanwhile this thread's samplers and arrays are their own selves."""
        with self._lock:
            before, _thread.busy = getattr(_thread, "busy", False), True
            try:
                yield
            finally:
                _thread.busy = before

    def site(self, kind: SiteKind) -> int | None:
        """The caller's. None where the standard library draws for itself, as for a file's name."""
        frames, frame = [*self.traced], sys._getframe(1).f_back
        while frame is not None and frame.f_code.co_name != "_execute":
            frames.append(frame)
            frame = frame.f_back
        place = (kind, *[(frame.f_code, frame.f_lasti) for frame in frames])
        if place not in self._numbers:
            self._numbers[place] = self._new_site(kind, frames)
        return self._numbers[place]

    def _new_site(self, kind: SiteKind, frames: list[FrameType]) -> int | None:
        frames = [frame for frame in frames if not _module(frame).startswith("dpaudit.")]
        lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
        callers = (frame for frame in frames if _module(frame) not in _SAMPLERS)
        if (caller := next(callers, None)) is None:
            return None
        library = _module(caller).partition(".")[0] in sys.stdlib_module_names
        if library and not is_users_file(caller.f_code.co_filename):
            return None
        # Nor does what a library draws as it loads count, since only the first run may load it.
        if any(file.startswith("<frozen importlib") for file, _ in takewhile(_is_foreign, lines)):
            return None
        # Not the instruction's offset, which shifts once Python has specialised a call.
        spans = [list(frame.f_code.co_positions())[frame.f_lasti // 2] for frame in frames]
        # A loader asks its sampler by several ways, as it draws ahead or goes on.
        # In JAX the innermost line is its own, which batches and dropout share.
        by_line = kind in (SiteKind.COINS, SiteKind.LOADER) and not self.traced
        own_way = slice(1 if by_line else None)
        number = digest(kind.value, lines[own_way], spans[own_way])
        own = tuple(line for line in reversed(lines) if is_users_file(line[0]))
        initial = any(_module(frame) in _INITIALISERS for frame in frames)
        self.ending.sites.setdefault(
            number, ScriptSite(kind, own[-1] if own else None, initial, callers=own)
        )
        return number

    def key(self, site: int, own: int, generator: object = None, population: int = 0) -> int:
        """What to draw from, where the script's generator has given `own`."""
        key = own if (twin := self.twin_draw(site)) is None else int(twin["key"])
        key = digest(key, self.plan.entropy) if site in self.plan.redrawn else key
        key = site if site in self.plan.constant else key
        self._write_draw(site, key, population)
        if seeded_at := self.seeded_at.get(id(generator)):
            self.ending.sites[site].seeded_at = seeded_at
        return key

    def adopt(self, share: NoiseShare) -> NoiseShare:
        """Another rank's draw, under a number of this recording."""
        self._write_draw(share.site, share.key, 0)
        return share._replace(number=self.draws - 1)

    def _write_draw(self, site: int, key: int, population: int) -> None:
        self._draws.write(np.array((site, key, population, self.sums.count), DRAW).tobytes())
        self._counts[site] += 1
        self.draws, self._key = self.draws + 1, key

    def twin_draw(self, site: int) -> Any:
        """The base's draw in the place of this site's next."""
        twins, number = self._twins.get(site, ()), self._counts[site]
        return self._base.draws[twins[number]] if self._base and number < len(twins) else None

    def entropy(self, site: int) -> int:
        """In the place of the system's."""
        return digest(self.plan.entropy, site, self._counts[site], *self.process)

    def order(self, site: int, own: int, generator: object, count: int) -> Any:
        """A shuffle in which, without the last records, the others stand as they did."""
        twin = self.twin_draw(site)
        key = self.key(site, own, generator, count)
        levels = np.random.Generator(np.random.PCG64(key)).random(count)
        if (kept := (count if twin is None else twin["population"]) - KEPT_LAST) > 2 * KEPT_LAST:
            levels[kept:] = 1
        if self.sampled is not None and len(self.sampled) == count:
            levels, self.sampled = ~self.sampled, None
        return np.argsort(levels, kind="stable")

    def drew(self, site: int, values: Any, bounds: tuple[float, float] = (0, 1)) -> Lineage:
        """The last key gave these values, which are flat and at a scale of 1."""
        kind = self.ending.sites[site].kind
        start, size = None, len(values)
        if kind is not SiteKind.UNIFORM and self._base is None:
            start = values[: size if self._kept_whole + size <= _KEPT_WHOLE else self._kept].copy()
            self._kept_whole += len(start) * (len(start) == size)
        points = points_of(values)
        source = Source(self.draws - 1, site, kind, size, points, start, bounds, self._key)
        return Lineage(source, source)

    def follow(
        self, operation: Operation, lineages: Sequence[Lineage], others: Sequence[int], size: int
    ) -> Lineage | None:
        """The lineage of a result. See `lineage_after`."""
        if operation is Operation.ADD and lineages[0].is_noise and size > lineages[0].first.size:
            own = self.ending.sites[lineages[0].first.site]
            traced = ((frame.f_code.co_filename, frame.f_lineno) for frame in self.traced)
            line = next((one for one in traced if is_users_file(one[0])), None)
            own.spread_at = own.spread_at or line or users_line()
        result = lineage_after(operation, lineages, others, size)
        for source in (end for one in lineages for end in (one.first, one.last)):
            if source.spent:
                self.ending.sites[source.site].initial = True
            if result is not None and not result.whole:
                self._write_down(source)
        return result

    def add(
        self, lineage: Lineage, noise: Any, value: Any, tensor: int = 0
    ) -> tuple[Any, Lineage | None]:
        """The script adds flat `noise` to `value`, with the sign that it has in the sum.

        `tensor` tells apart those of one site.

        Returns what to add it to instead, if anything, and the lineage of the result.
        """
        site, self.muted = self.site(SiteKind.SUM), False
        if site in self.plan.ignored and lineage.product:  # Random inputs, times the weights.
            lineage.first.spent = lineage.last.spent = True
        if site is None or site in self.plan.ignored or not noise.any():
            return None, None
        if site in self.plan.passed:
            return None, replace(lineage, first=replace(lineage.first, number=0), whole=False)
        if self.collectives and self.collectives.defers(site, lineage, noise, value):
            return None, None
        if self.process and not self._counts[lineage.first.site]:  # Its parent drew this noise.
            self.ending.ranks.strays.add(site)
            return None, None
        if self.plan.shares and site in self.plan.shares.sites:
            return self._add_share(site, NoiseShare.of(lineage, noise), value), None
        if begun := self._open.take(value, site, self._marks):
            self._extend(begun, lineage, noise)
            return None, None
        return self.add_at(site, lineage, noise, value, tensor)

    def _extend(self, begun: OpenSum, lineage: Lineage, noise: Any) -> None:
        """The noise of both additions is one mix, at the first."""
        self._open.keep(whole := begun.plus(lineage, noise))
        for source in (begun.lineage.first, lineage.first):
            self._write_down(source)
        row, ends = whole.row, whole.lineage
        row["gain"], row["first"], row["last"] = np.nan, ends.first.number, ends.last.number
        self.sums.amend(whole.index, row)
        self._write_sample("sum", whole.index, len(noise), whole.start)

    def _add_share(self, site: int, share: NoiseShare, value: Any) -> Any:
        assert self._totals is not None and self.plan.shares is not None
        self.ending.counted_shares += bool(self.plan.shares.clients)
        self.muted = (held := self._totals.add(site, share, value)) is not None
        self.ending.ranks.strays |= set() if self.muted else {site}
        if self._totals.is_complete:
            self._end_round()
        return held

    def _end_round(self) -> None:
        self._marks += 1
        for total in self._totals.end_round() if self._totals else ():
            noise = total.pattern * total_scale(total.shares)
            self.add_total(total.site, total.shares, noise, total.value)

    def add_total(self, site: int, shares: Sequence[NoiseShare], noise: Any, value: Any) -> Any:
        """As `add`, where `noise` is the total of these shares."""
        if not total_scale(shares) > 0:
            self.ending.ranks.strays.add(site)
            return None
        self.ending.shares[self.sums.count] = [(one.number, one.gain) for one in shares]
        return self.add_at(site, total_lineage(shares, noise), noise, value)[0]

    def add_at(
        self, site: int, lineage: Lineage, noise: Any, value: Any, tensor: int = 0
    ) -> tuple[Any, Lineage | None]:
        row = new_row()
        row["site"], row["size"], gain = site, len(noise), lineage.gain(noise)
        row["gain"], row["negated"] = abs(gain), gain < 0
        row["first"], row["last"] = lineage.first.number, lineage.last.number
        if value.any():
            self._count_step(site, len(noise), tensor)
        row["step"], row["tosses"], row["marks"] = self.steps, self._tosses, self._marks
        if np.isnan(gain) or site in self.plan.totals:
            self._write_down(lineage.first)
            self._write_sample("sum", self.sums.count, len(noise), noise[: self._kept])
        held = self.sums.add(row, noise, value)
        if not row["passes"]:
            parts = (
                points_of(one).astype(value.dtype)
                for one in (value if held is None else held, noise)
            )
            start = noise[: self._kept].copy()
            self._open.keep(OpenSum(self.sums.count - 1, row, lineage, start, sum(parts)))
        return held, lineage if row["passes"] else None

    def toss(self, fallen: Any, chances: Any, draw: int, mark: int) -> Any:
        """Coins have fallen so, with records along the last axis. Returns how they are to fall."""
        if (site := self.site(SiteKind.COINS)) is None or not fallen.size or fallen.ndim > 2:
            return fallen
        self._begin_cohort(site)
        chance, rows = min(float(np.max(chances)), 1.0), []
        even = bool(np.min(chances) == np.max(chances))
        for number, row in enumerate(fallen.reshape(-1, fallen.shape[-1] if fallen.ndim else 1)):
            toss = Toss(site, len(row), chance, self.sums.count, draw, digest(mark, number), even)
            before = len(self.coins.tosses)
            rows.append(self.coins.toss(toss, row))
            if len(self.coins.tosses) > before:
                self._tosses += 1
                self.mark()
        return np.reshape(rows, fallen.shape)

    def toss_below(self, lineage: Lineage, values: Any, limit: Any, fallen: Any, low: bool) -> Any:
        """Uniform `values` were compared with `limit`, and are true if `low`, or else if high."""
        start, end = lineage.first.bounds
        if not (start < end and values.size and np.shape(fallen) == values.shape):
            return fallen
        below = np.clip((np.asarray(limit, np.float64) - start) / (end - start), 0, 1)
        mark = digest(values.flat[:4].tolist())
        if not low and np.max(below) < 0.5:  # As in `if rand() >= q: continue`.
            return ~np.asarray(self.toss(~fallen, below, lineage.first.number, mark))
        return self.toss(fallen, below if low else 1 - below, lineage.first.number, mark)

    def shortens(self, site: int, chosen: Sequence[Any], population: int) -> bool:
        """A batch was chosen without coins. Returns whether it is to lose its last record."""
        self._begin_cohort(site)
        self.mark(by_torch=self.ending.sites[site].kind is SiteKind.LOADER)
        chance = len(chosen) / max(population, 1)
        toss = Toss(site, population, chance, self.sums.count, self.draws - 1)
        return self.coins.loses_a_record(toss, chosen)

    def _begin_cohort(self, site: int) -> None:
        if self.plan.shares and site == self.plan.shares.cohorts:
            self._end_round()

    @property
    def marks(self) -> int:
        return self._marks

    def updated(self, optimizer: object) -> None:
        """It has taken a step."""
        self.ending.bare_updates += self._updates.get(id(optimizer), 0) == self.sums.count
        self._updates[id(optimizer)] = self.sums.count
        self.mark(by_torch=True)

    def mark(self, *, by_torch: bool = False) -> None:
        """Whatever noise comes next belongs to another step."""
        self._marks += 1
        self._marked_by_torch |= by_torch

    def _count_step(self, *tensor: int) -> None:
        marks, seen = self._step
        if marks != self._marks or (tensor in seen and not self._marked_by_torch):
            if self.plan.max_steps is not None and self.steps >= self.plan.max_steps - 1:
                self._loops.look()
            if self.plan.max_steps is not None and self.steps >= self.plan.max_steps:
                self.ending.loop_turns = self._loops.turns(self.sums.count - self._sums_before)
                self.stop()
            self.steps, self._step = self.steps + 1, (self._marks, set())
            self._sums_before = self.sums.count
            self.on_step()
            self._variables.look(self.steps)
        self._step[1].add(tensor)

    def _write_down(self, source: Source) -> None:
        if source.values is not None:
            is_new = (source.key, source.size) not in self._written
            self._written.add((source.key, source.size))
            values, source.values = source.values if is_new else np.zeros(0), None
            self._write_sample("draw", source.number, source.size, values)

    def _write_sample(self, *sample: Any) -> None:
        if self._base is None and self._samples.tell() < _MOST_SAMPLED_BYTES:
            self._samples.write(pickle.dumps(sample))
            self._sampled += len(sample[-1]) > _FEW_VALUES

    @property
    def _kept(self) -> int:
        return _MANY_VALUES if self._sampled < _MANY_VALUES else _FEW_VALUES


def digest(*parts: object) -> int:
    """63 bits, since torch takes no larger seed."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def _is_foreign(line: Line) -> bool:
    return not is_users_file(line[0])


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def begin(recorder: Recorder) -> None:
    _recorders[:] = [recorder]


def end() -> None:
    _recorders.clear()


def active() -> Recorder | None:
    """The recorder that takes this thread's next draw, if any."""
    return _recorders[0] if _recorders and not getattr(_thread, "busy", False) else None


# Not a context variable, since the script's own threads must see it.
_recorders: list[Recorder] = []
_thread = threading.local()
