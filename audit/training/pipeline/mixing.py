"""Finds the mix of draws in each noise, and so the covariance of noise that is correlated.

The sums of one tensor through the steps are a series. One series is solved for, and the others
mostly turn out to have the same mix of their own draws.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from dpaudit.audit.training.pipeline.equations import MixEquations, fits
from dpaudit.audit.training.pipeline.recording.log import Recording, Rows
from dpaudit.audit.training.pipeline.steps import NoisySteps

Piece = tuple[int, int]
"""A stretch of one draw: the draw's number, and the place where it starts."""

# Runs are added one at a time up to the first number, in case the mix has a simple form.
_FEW_RUNS, _MOST_RUNS = 8, 40
# Of a series that is only checked, and of all draws that a series is solved with.
_CHECKED_VALUES, _MOST_VALUES = 32, 2**25


@dataclass(frozen=True)
class NoiseMixes:
    """For each sum of a recording. One whose noise is no known mix of draws has a scale of 0."""

    weights: Any
    """A sparse matrix, with a column for each independent stretch of draws."""
    draws: Rows
    """The numbers of the draws that take part."""
    patterns: Rows
    """The sum whose row of weights holds for this one. If that is another, no draw is shared."""
    gains: Rows
    """By what that row is multiplied."""

    @cached_property
    def scales(self) -> Rows:
        lengths = np.sqrt(np.asarray(self.weights.power(2).sum(axis=1)).ravel())
        return np.asarray(lengths[self.patterns] * self.gains)

    @property
    def shares_draws(self) -> bool:
        """Whether mixes of several draws have one in common."""
        mixed = self.weights[np.flatnonzero(np.diff(self.weights.indptr) > 1)]
        return bool(np.bincount(mixed.indices).max(initial=0) > 1)

    def less(self, sums: Rows, earlier: Rows) -> Self:
        """For the differences of those sums."""
        count = len(self.gains)
        own, theirs = self.patterns[sums], self.patterns[earlier]
        ratios = self.gains[earlier] / self.gains[sums]
        # A sum that has a row of its own may follow one that has not.
        kept = own == sums
        taken = sparse.csr_array((ratios[kept], (own[kept], theirs[kept])), (count, count))
        return replace(self, weights=(self.weights - taken @ self.weights).tocsr())


@dataclass(frozen=True, eq=False)
class _Mix:
    """That of a series: `gain` times `weights`, which has a column for each of `pieces`."""

    sums: Rows
    pieces: list[Piece] | Rows
    weights: Any
    gain: float = 1.0


def noise_mixes(steps: NoisySteps, redraw: Callable[[], Recording]) -> NoiseMixes:
    """`redraw` runs the script with other draws, for more equations."""
    sums, keys = steps.recording.sums, steps.recording.draws["key"]
    wanted, shares = np.concatenate([steps.sums, steps.statistics]), steps.recording.ending.shares
    totals = np.intersect1d(wanted, list(shares)).astype(int)
    wanted = np.setdiff1d(wanted, totals)
    plain = wanted[np.isfinite(sums["gain"][wanted])]
    mixes = _Samples(steps.recording, redraw).mixes(steps) if len(plain) < len(wanted) else []
    plain = np.setdiff1d(plain, [one for mix in mixes for one in mix.sums]).astype(int)
    if len(plain):
        pieces = np.column_stack([sums["first"][plain], np.zeros(len(plain), int)])
        mixes.append(_Mix(plain, pieces, sparse.diags_array(_signed_gains(sums)[plain]).tocsr()))
    if len(totals):
        mixes.append(_of_shares(totals, [shares[one] for one in totals.tolist()]))
    # In arrays, since a long run has millions of pieces.
    used = [np.unique(mix.weights.indices) for mix in mixes]
    parts = (np.asarray(mix.pieces)[places] for mix, places in zip(mixes, used, strict=True))
    numbers, starts = np.concatenate([np.zeros((0, 2), int), *parts]).T
    # Draws with one key are one draw.
    names = np.unique(keys[numbers], return_inverse=True)[1] * (starts.max(initial=0) + 1) + starts
    _, columns, uses = np.unique(names, return_inverse=True, return_counts=True)
    patterns, gains, firsts = np.arange(len(sums)), np.ones(len(sums)), dict[int, _Mix]()
    weights = sparse.csr_array((len(sums), max(len(uses), 1)))
    for mix, places in zip(mixes, used, strict=True):
        own, columns = np.split(columns, [len(places)])
        first = firsts.setdefault(id(mix.weights), mix)
        if first is not mix and (uses[own] == 1).all():
            patterns[mix.sums], gains[mix.sums] = first.sums, abs(mix.gain / first.gain)
            continue
        entries = mix.weights.tocoo()
        where = mix.sums[entries.row], own[places.searchsorted(entries.col)]
        weights += sparse.csr_array((mix.gain * entries.data, where), weights.shape)
    return NoiseMixes(weights, np.flatnonzero(np.isin(keys, keys[numbers])), patterns, gains)


def _of_shares(totals: Rows, shares: list[list[tuple[int, float]]]) -> _Mix:
    """The recorder added these up itself, so it knows each draw's gain."""
    numbers, gains = zip(*(share for own in shares for share in own), strict=True)
    weights = sparse.csr_array((gains, np.arange(len(gains)), np.cumsum([0, *map(len, shares)])))
    return _Mix(totals, [(number, 0) for number in numbers], weights)


def _signed_gains(sums: Rows) -> Rows:
    return np.where(sums["negated"], -sums["gain"], sums["gain"])


class _Samples:
    """The sampled values of one or more runs that are alike but for their draws."""

    def __init__(self, recording: Recording, redraw: Callable[[], Recording]) -> None:
        self._sums, self._redraw = recording.sums, redraw
        self._runs: list[dict[tuple[str, int], Rows]] = []
        self._add(recording)
        draws = sorted((n, size) for kind, n, size, _ in recording.samples() if kind == "draw")
        self._numbers, self._sizes = np.array(draws, int).reshape(-1, 2).T
        # Of the draws with one key and size, only one has its values.
        keys, has_values = recording.draws["key"].tolist(), self._runs[0]
        kept = {(keys[n], size): n for n, size in draws if len(has_values["draw", n])}
        self._kept = {n: kept.get((keys[n], size), n) for n, size in draws}

    def _add(self, recording: Recording) -> bool:
        if is_alike := np.array_equal(recording.sums["last"], self._sums["last"]):
            self._runs.append({(kind, n): values for kind, n, _, values in recording.samples()})
        return is_alike

    def mixes(self, steps: NoisySteps) -> list[_Mix]:
        """The largest tensor gives most equations. One draw may also be cut up for all tensors."""
        series = [own for own in self._series(steps) if np.isnan(self._sums["gain"][own]).any()]
        sizes = Counter(int(self._sums["size"][own[0]]) for own in series)
        found, rest = list[_Mix](), list[Rows]()
        for own in sorted(series, key=lambda own: -self._sums["size"][own[0]]):
            size = int(self._sums["size"][own[0]])
            choices = list(self._choices([own], size, sizes[size]))
            likes = (self._like(mix, own, pieces) for mix in found[:1] for pieces in choices)
            if mix := next(filter(None, likes), None) or self._solved([own], choices):
                found.append(mix)
            else:
                rest.append(own)
        return found + self._cut_up([own for own in series if np.isin(own[0], steps.sums)], rest)

    def _series(self, steps: NoisySteps) -> list[Rows]:
        """Without the plain multiples of draws that enter no mix."""
        series: dict[tuple[int, int, int], list[int]] = defaultdict(list)
        sites, sizes, firsts = (self._sums[name].tolist() for name in ("site", "size", "first"))
        for step in [*np.split(steps.sums, steps.starts[1:]), *steps.statistics[:, None]]:
            seen: Counter[tuple[int, int]] = Counter()
            for one in step.tolist():
                seen[tensor := (sites[one], sizes[one])] += 1
                is_plain = not np.isnan(self._sums["gain"][one])
                if ("sum", one) in self._runs[0] or (is_plain and firsts[one] in self._kept):
                    series[*tensor, seen[tensor]].append(one)
        return list(map(np.array, series.values()))

    def _cut_up(self, series: list[Rows], unsolved: list[Rows]) -> list[_Mix]:
        """The noise of these series, laid end to end, may be a mix of stretches that long."""
        series = [own for own in series if any(own is other for other in unsolved)]
        if len(series) < 2 or len(set(map(len, series))) > 1:
            return []
        *offsets, size = np.cumsum([0, *(self._sums["size"][own[0]] for own in series)]).tolist()
        if (whole := self._solved(series, list(self._choices(series, size, 1)))) is None:
            return []
        mixes = []
        for own, offset in zip(series, offsets, strict=True):
            mixes.append(self._like(whole, own, [(n, start + offset) for n, start in whole.pieces]))
        return list(filter(None, mixes))

    def _choices(self, series: list[Rows], size: int, alike: int) -> Iterator[list[Piece]]:
        """Sets of pieces that may make them up, where so many tensors have one size."""
        rows = self._sums[np.concatenate(series)]
        within = np.zeros(len(self._numbers), bool)
        for start, end in zip(*self._spans(rows["first"], rows["last"]), strict=True):
            within[start:end] = True
        pairs = zip(self._numbers[within].tolist(), self._sizes[within].tolist(), strict=True)
        draws = {self._kept[number]: whole for number, whole in pairs if whole % size == 0}
        exact = [(number, 0) for number, whole in draws.items() if whole == size]
        if alike > 1 and exact:
            yield exact[::alike]
        if exact:
            yield exact
        if len(exact) < len(draws) and sum(draws.values()) // size * _CHECKED_VALUES < _MOST_VALUES:
            yield [(n, start) for n, whole in draws.items() for start in range(0, whole, size)]

    def _spans(self, firsts: Rows, lasts: Rows) -> tuple[Rows, Rows]:
        """Where those draws lie among all that were sampled."""
        return self._numbers.searchsorted(firsts), self._numbers.searchsorted(lasts, "right")

    def _solved(self, series: list[Rows], choices: list[list[Piece]]) -> _Mix | None:
        while choices:
            needs = []
            for pieces in choices:
                if (equations := self._equations(series, pieces)) is None:
                    continue
                if (weights := equations.solve()) is not None:
                    return _Mix(series[0], pieces, weights)
                needs.append(-(-equations.needed * len(self._runs) // equations.noises.shape[1]))
            runs = len(self._runs)
            needed = min((one for one in needs if one > runs), default=0)
            if not needed or (runs >= _FEW_RUNS and needed > _MOST_RUNS):
                break
            for _ in range(1 if runs < _FEW_RUNS else needed - runs):
                if not self._add(self._redraw()):
                    return None
        return None

    def _equations(self, series: list[Rows], pieces: list[Piece]) -> MixEquations | None:
        noises, draws = self._arrays(series, pieces, _MOST_VALUES // len(pieces) // len(self._runs))
        if not (np.isfinite(draws).all() and np.isfinite(noises).all()):
            return None
        numbers = np.array([number for number, _ in pieces])
        kept = np.array([self._kept[number] for number in self._numbers.tolist()])
        # For each sampled draw, where its pieces start and end.
        low, high = np.full(kept.max() + 1, len(pieces)), np.zeros(kept.max() + 1, int)
        np.minimum.at(low, numbers, np.arange(len(pieces)))
        np.maximum.at(high, numbers, np.arange(len(pieces)) + 1)
        low, high = low[kept], high[kept]
        rows = self._sums[np.array(series)]
        spans = list(map(slice, *self._spans(rows["first"].min(axis=0), rows["last"].max(axis=0))))
        starts = np.array([low[span].min(initial=len(pieces)) for span in spans])
        ends = np.array([high[span].max(initial=0) for span in spans])
        return MixEquations(noises, draws, starts, ends) if (starts < ends).all() else None

    def _like(self, pattern: _Mix, own: Rows, pieces: list[Piece]) -> _Mix | None:
        """Steps whose draws were too large to be kept whole are taken to be like the others."""
        if pattern.weights.shape != (len(own), len(pieces)):
            return None
        noises, draws = self._arrays([own], pieces, _CHECKED_VALUES)
        mixed = pattern.weights @ draws
        known = np.isfinite(mixed).all(axis=1)
        noises, mixed = noises[known].ravel(), mixed[known].ravel()
        if len(mixed) < 3:
            return None
        gain = float(mixed @ noises / (mixed @ mixed))
        return _Mix(own, pieces, pattern.weights, gain) if fits(noises, gain * mixed) else None

    def _arrays(self, series: list[Rows], pieces: Sequence[Piece], most: int) -> tuple[Rows, Rows]:
        """The noise of each step and the values of each piece, or NaN where none were kept."""
        noises, draws = list[Rows](), list[Rows]()
        for run in self._runs:
            own = [
                np.concatenate(list(self._start_of(step, run)))
                for step in zip(*series, strict=True)
            ]
            theirs = [run["draw", number][start:] for number, start in pieces]
            length = min([most, *(len(one) for one in own + theirs if len(one))])
            for rows, into in ((own, noises), (theirs, draws)):
                filled = [one[:length] if len(one) else np.full(length, np.nan) for one in rows]
                into.append(np.array(filled, np.float64))
        return np.hstack(noises), np.hstack(draws)

    def _start_of(self, sums: Sequence[int], run: dict[tuple[str, int], Rows]) -> Iterator[Rows]:
        for one in sums:
            row = self._sums[one]
            if (values := run.get(("sum", one))) is None:
                values = _signed_gains(row) * run["draw", self._kept[int(row["first"])]]
            yield values
            if len(values) < row["size"]:
                return
