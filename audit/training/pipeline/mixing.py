"""Finds the mix of draws in each noise, and so the covariance of noise that is correlated.

Each coordinate of a noisy sum is one equation for the weights of that mix. A mix is believed only
if it fits more equations than it has weights, to within rounding.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from scipy import sparse

from dpaudit.audit.training.pipeline.recording.log import Recording, Rows

Piece = tuple[int, int]
"""A stretch of one draw: the draw's number, and the place where it starts."""
Mix = dict[Piece, float]

_MISFIT = 2e-4
_SPARE_EQUATIONS = 2
_FEW_PIECES, _MOST_PIECES, _MOST_RUNS = 64, 6000, 40


@dataclass(frozen=True)
class NoiseMixes:
    """For each sum of a recording. One whose noise is no known mix of draws has a row of zeros."""

    weights: Any
    """A sparse matrix, with a column for each independent stretch of draws."""
    draws: Rows
    """The numbers of the draws that take part."""

    @property
    def scales(self) -> Rows:
        return np.sqrt(np.asarray(self.weights.power(2).sum(axis=1)).ravel())


def noise_mixes(recording: Recording, wanted: Rows, redraw: Callable[[], Recording]) -> NoiseMixes:
    """Of the `wanted` sums. `redraw` runs the script with other draws, for more equations."""
    sums, keys = recording.sums, recording.draws["key"]
    shares = recording.ending.shares
    totals = wanted[np.isin(wanted, list(shares))]
    plain = np.setdiff1d(wanted[np.isfinite(sums["gain"][wanted])], totals)
    rows, numbers, gains = (
        plain.tolist(),
        sums["first"][plain].tolist(),
        sums["gain"][plain].tolist(),
    )
    starts = [0] * len(rows)
    mixes = _Equations(recording, redraw).solve(np.setdiff1d(wanted, np.append(plain, totals)))
    for index in totals.tolist():
        mixes[index] = {(number, 0): gain for number, gain in shares[index]}
    for index, mix in mixes.items():
        for (number, start), weight in mix.items():
            rows.append(index)
            numbers.append(number)
            starts.append(start)
            gains.append(weight)
    # Draws with one key are one draw.
    pieces = np.stack([keys[numbers], np.array(starts, np.uint64)], axis=1)
    columns = np.unique(pieces, axis=0, return_inverse=True)[1].ravel()
    shape = len(sums), int(columns.max(initial=0)) + 1
    return NoiseMixes(
        sparse.csr_array((gains, (rows, columns)), shape), np.unique(numbers).astype(int)
    )


class _Equations:
    """The sampled values of one or more runs that are alike but for their draws."""

    def __init__(self, recording: Recording, redraw: Callable[[], Recording]) -> None:
        self._sums, self._redraw = recording.sums, redraw
        self._samples: dict[tuple[str, int], list[Rows]] = defaultdict(list)
        self._sizes: dict[int, int] = {}
        self._runs, self._recording = 0, recording

    def solve(self, wanted: Rows) -> dict[int, Mix]:
        """Sums of one size are solved together, the largest first, or else those of one step."""
        if not len(wanted):
            return {}
        self._add(self._recording)
        found: dict[int, Mix] = {}
        wanted = np.array([one for one in wanted.tolist() if ("sum", one) in self._samples], int)
        pattern: list[Mix] = []
        for size in sorted(set(self._sums["size"][wanted].tolist()), reverse=True):
            own = wanted[self._sums["size"][wanted] == size].tolist()
            mixes = self._like(pattern, own, size) or self._mixes([[one] for one in own])
            found |= mixes
            pattern = pattern or [mixes[one] for one in own if len(mixes) == len(own)]
        rest = [one for one in wanted.tolist() if one not in found]
        steps = [list(own) for _, own in groupby(wanted.tolist(), self._sums["step"].__getitem__)]
        return found | (self._mixes(steps) if rest and len(steps) < len(wanted) else {})

    def _add(self, recording: Recording) -> bool:
        if not np.array_equal(recording.sums["last"], self._sums["last"]):
            return False
        for kind, number, size, values in recording.samples():
            self._samples[kind, number].append(values)
            if kind == "draw":
                self._sizes[number] = size
        self._runs += 1
        return True

    def _mixes(self, groups: list[list[int]]) -> dict[int, Mix]:
        """Each group's noise, laid end to end, is a mix of stretches of its length."""
        size = int(self._sums["size"][groups[0]].sum())
        groups = [group for group in groups if self._sums["size"][group].sum() == size]
        pieces = self._pieces(groups, size)
        if not pieces or len(pieces) > _MOST_PIECES * _FEW_PIECES:
            return {}
        found: dict[int, Mix] = {}
        numbers = np.array([number for number, _ in pieces])
        wide = []
        for group in groups:
            first, last = self._sums["first"][group].min(), self._sums["last"][group].max()
            own = pieces[numbers.searchsorted(first) : numbers.searchsorted(last, "right")]
            if len(own) <= _FEW_PIECES and len(own) + _SPARE_EQUATIONS <= size:
                found |= self._fit([group], own, size)
            else:
                wide.append(group)
        return found | (
            self._match(wide, pieces, size) or self._fit(wide, pieces, size) if wide else {}
        )

    def _pieces(self, groups: list[list[int]], size: int) -> list[Piece]:
        members = [one for group in groups for one in group]
        first, last = self._sums["first"][members].min(), self._sums["last"][members].max()
        return [
            (number, start)
            for number, whole in sorted(self._sizes.items())
            if first <= number <= last and whole % size == 0
            for start in range(0, min(whole, len(self._samples["draw", number][0])), size)
        ]

    def _arrays(
        self, groups: list[list[int]], pieces: Sequence[Piece], size: int
    ) -> tuple[Rows, Rows]:
        """The noise of each group and the values of each piece, with a column for each equation."""
        noises, draws = [], []
        for run in range(self._runs):
            own = [np.concatenate(list(self._start_of(group, run))) for group in groups]
            theirs = [self._samples["draw", n][run][start : start + size] for n, start in pieces]
            length = min(map(len, own + theirs))
            noises.append(np.array([one[:length] for one in own], np.float64))
            draws.append(np.array([one[:length] for one in theirs], np.float64))
        return np.hstack(noises), np.hstack(draws)

    def _start_of(self, group: list[int], run: int) -> Iterator[Rows]:
        for one in group:
            yield (values := self._samples["sum", one][run])
            if len(values) < self._sums["size"][one]:
                return

    def _match(self, groups: list[list[int]], pieces: list[Piece], size: int) -> dict[int, Mix]:
        """Where each is a multiple of one piece, as rows of noise that was drawn ahead are."""
        noises, draws = (one[:, :_FEW_PIECES] for one in self._arrays(groups, pieces, size))
        if noises.shape[1] <= _SPARE_EQUATIONS:
            return {}
        lengths, found = np.linalg.norm(draws, axis=1), {}
        for group, noise in zip(groups, noises, strict=True):
            best = int(np.argmax(np.abs(draws @ noise) / lengths))
            weight = draws[best] @ noise / lengths[best] ** 2
            if not _fits(noise, weight * draws[best]):
                return {}
            found |= self._spread(group, {pieces[best]: weight})
        return found

    def _fit(self, groups: list[list[int]], pieces: list[Piece], size: int) -> dict[int, Mix]:
        if not 0 < len(pieces) <= _MOST_PIECES:
            return {}
        noises, draws = self._arrays(groups, pieces, size)
        needed = -(-(len(pieces) + _SPARE_EQUATIONS) * self._runs // draws.shape[1])
        if needed > self._runs:
            if needed > _MOST_RUNS or not all(
                self._add(self._redraw()) for _ in range(needed - self._runs)
            ):
                return {}
            noises, draws = self._arrays(groups, pieces, size)
        found: dict[int, Mix] = {}
        solutions = np.linalg.lstsq(draws.T, noises.T, rcond=1e-6)[0].T
        for group, noise, weights in zip(groups, noises, solutions, strict=True):
            if _fits(noise, weights @ draws):
                used = np.flatnonzero(np.abs(weights) > 1e-5 * np.abs(weights).max())
                found |= self._spread(group, {pieces[at]: weights[at] for at in used})
        return found

    def _spread(self, group: list[int], mix: Mix) -> dict[int, Mix]:
        offsets = np.cumsum([0, *self._sums["size"][group]]).tolist()
        return {
            one: {(number, start + offset): weight for (number, start), weight in mix.items()}
            for one, offset in zip(group, offsets, strict=False)
        }

    def _like(self, pattern: list[Mix], own: list[int], size: int) -> dict[int, Mix]:
        """A small tensor gives few equations, but mostly has the mix of a large one."""
        theirs = sorted({piece for mix in pattern for piece in mix})
        pieces = self._pieces([own], size)
        if (
            not theirs
            or len(own) % len(pattern)
            or len(pieces) * len(pattern) != len(theirs) * len(own)
        ):
            return {}
        place, tensors = {piece: at for at, piece in enumerate(theirs)}, len(own) // len(pattern)
        matrix = np.zeros((len(pattern), len(theirs)))
        for row, mix in zip(matrix, pattern, strict=True):
            row[[place[piece] for piece in mix]] = list(mix.values())
        found: dict[int, Mix] = {}
        for tensor in range(tensors):
            sums = own[tensor::tensors]
            for lane in (pieces[tensor::tensors], pieces[tensor * len(theirs) :][: len(theirs)]):
                noises, draws = self._arrays([[one] for one in sums], lane, size)
                mixed = matrix @ draws
                if _fits(noises, (gain := np.vdot(mixed, noises) / np.vdot(mixed, mixed)) * mixed):
                    for one, row in zip(sums, gain * matrix, strict=True):
                        found[one] = {lane[at]: row[at] for at in np.flatnonzero(row)}
        return found if len(found) == len(own) else {}


def _fits(seen: Rows, fitted: Rows) -> bool:
    return bool(np.linalg.norm(seen - fitted) <= _MISFIT * np.linalg.norm(seen)) and bool(
        seen.any()
    )
