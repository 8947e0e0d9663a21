"""Measures the move of a record by leaving it out of a batch."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from dpaudit.audit.training.pipeline.changes import Boldness, Changes
from dpaudit.audit.training.pipeline.contributions import LEVEL, Contributions
from dpaudit.audit.training.pipeline.lasting import (
    burst_length,
    changes_saved_weights,
    moves_later_steps,
)
from dpaudit.audit.training.pipeline.noise import WINDOW, NoisyRun, Revised, drawn_for
from dpaudit.audit.training.pipeline.recording.log import ZEROS, Rows
from dpaudit.audit.training.pipeline.replays import BaseRun, Changed, Replay
from dpaudit.audit.training.pipeline.steps import NoisySteps

_CANARY_SHARE = 0.75
_EVERY = 2**62
_FEW = 4
# Half of all canaries have no gradient, so 1 step in 4,096 gets none in so many turns.
MOST_TURNS = 12


def measure_by_batches(run: NoisyRun, sites: list[int], found: Contributions, window: int) -> None:
    steps = run.steps
    alike = len(set(steps.firsts["site"].tolist())) == 1
    alike &= np.allclose(steps.step_scales, steps.step_scales[0], atol=0)
    length = window if alike and not run.is_short else len(steps)
    spacing = _spacing(steps, sites)
    usual = _without_side_draws(run, run.max_steps(length))
    found.unmoved = steps.tensors(steps.recording.sums["offset"] != ZEROS)
    bases = []
    for base in _bases(run, usual, found):
        bases.append(base)
        own = steps.in_run(base.recording)
        for start in (0, spacing // 2):
            replay = base.replay(flipped=_every(spacing, sites, start))
            mus = _flipped_mus(base, own, replay, found)
            if steps.coin_sites and changes_saved_weights(run, base, replay):
                found.lasting = 0
            elif _move_in_a_row(mus):
                # In a narrow window, a batch that enters a few steps would seem to last for good.
                if steps.coin_sites and length < min(WINDOW, len(steps)):
                    measure_by_batches(run, sites, found, WINDOW)
                    return
                mus = _without_later_steps(base, usual, own, mus, spacing, found)
            found.note(mus)
            if found.lasting is not None or found.spread:
                return
            # Where the noise changes, a step's neighbours may tell little about it.
            if alike and found.is_one_norm(steps):
                break
    if steps.coin_sites and not found.levelled and not (few := base.varied(batch_size=_FEW)).failed:
        # Where groups of records are clipped together, one shows in full only among few others.
        found.note(_mus_with(run, few, found, flipped=_every(spacing, sites)))
    _by_the_largest_person(run, bases[0], found)


def with_other_coins(run: NoisyRun, sites: list[int], found: Contributions) -> Iterator[Rows]:
    """Among the user's records, then canaries, and then the user's if they reach as far."""
    usual = _without_side_draws(run, run.base.plan.max_steps)
    flipped = _every(_spacing(run.steps, sites) // 2, sites)

    def moves(base: BaseRun, turn: int) -> Rows:
        return _mus_with(run, base, found, flipped=flipped, other_coins=turn)

    yield (own := moves(usual, 1))
    base = next(_with_canaries(usual, run.changes, 1, 1), usual) if run.changes else usual
    _by_the_largest_person(run, base, found)
    yield (outlying := moves(base, 2))
    with_gradient = outlying > own / 2
    if 2 * (own >= LEVEL * outlying)[with_gradient].sum() >= with_gradient.sum():
        base = usual
    yield from (moves(base, turn) for turn in range(3, MOST_TURNS + 1))


def with_other_canaries(run: NoisyRun, sites: list[int], found: Contributions) -> Iterator[Rows]:
    """A batch without coins always loses its last record, so the file has to change."""
    if not run.changes:
        return
    usual, spacing = _without_side_draws(run, run.base.plan.max_steps), _spacing(run.steps, sites)
    for turn in range(1, MOST_TURNS + 1):
        base = next(_with_canaries(usual, run.changes, 1, turn), None)
        if base is None:
            return
        halves = [
            _mus_with(run, base, found, flipped=_every(spacing, sites, at))
            for at in (0, spacing // 2)
        ]
        if any(map(_move_in_a_row, halves)):  # The script uses the batch's size, which is public.
            return
        yield np.fmax(*halves)


def batch_sites_of(run: NoisyRun) -> list[int]:
    steps, persons = run.steps, run.persons
    if steps.coin_sites or not persons:
        return steps.batch_sites
    # A row less is not a person less.
    return [s for s in steps.batch_sites if steps.recording.tosses_at(s)[0].size == persons]


def _by_the_largest_person(run: NoisyRun, base: BaseRun, found: Contributions) -> None:
    """Whichever coin is turned over, the move is some person's, so a wrong place does no harm."""
    if (sites := run.steps.coin_sites) and run.changes and run.trains_by_person:
        flipped = _every(_spacing(run.steps, sites) // 2, sites)
        for place in run.changes.records.places_of_the_largest():
            found.note_person(_mus_with(run, base, found, flipped=flipped, coin=place))


def _mus_with(run: NoisyRun, base: BaseRun, found: Contributions, **plan: Any) -> Rows:
    steps = run.steps.in_run(base.recording)
    return _flipped_mus(base, steps, base.replay(**plan), found)


def _without_side_draws(run: NoisyRun, max_steps: int | None) -> BaseRun:
    usual = run.base.varied(max_steps=max_steps, constant=run.side_sites)
    return run.base if usual.plan == run.base.plan else usual


def _spacing(steps: NoisySteps, sites: list[int]) -> int:
    """The tosses of two steps."""
    tosses = max(len(steps.recording.tosses_at(site)) for site in sites)
    return 2 * ceil(tosses / len(steps) - 0.25) or 2


def _every(spacing: int, sites: list[int], start: int = 0) -> dict[int, range]:
    """The batches that lose a record, to the end of the run."""
    return dict.fromkeys(sites, range(start, _EVERY, spacing))


def _move_in_a_row(mus: Rows) -> bool:
    return bool(((mus[1:] > 0) & (mus[:-1] > 0)).any())


def _with_canaries(usual: BaseRun, changes: Changes, share: float, turn: int) -> Iterator[BaseRun]:
    """Those that the script accepts, the boldest first. Each turn has others."""
    tables = (changes.canaries(boldness, share, turn) for boldness in Boldness)
    return (base for base in map(usual.varied, tables) if not base.failed)


def _bases(run: NoisyRun, usual: BaseRun, found: Contributions) -> Iterator[BaseRun]:
    """The boldest canaries that move a step, and then the user's own records if needed.

    Outliers saturate a layer and leave it no gradient, which would hide that it has its own norm.
    """
    for base in _with_canaries(usual, run.changes, _CANARY_SHARE, 0) if run.changes else ():
        yield base
        if (found.measured > 0).any():
            break
    if found.unmoved or not (found.measured > 0).any():
        yield usual


def _flipped_mus(base: BaseRun, steps: NoisySteps, replay: Replay, found: Contributions) -> Rows:
    if shaped := {site for kind, site in replay.symptoms if kind is Changed.SHAPE}:
        # Noise with the shape of the batch is added to the inputs.
        plan = replace(base.plan, max_steps=None, constant=frozenset())
        raise Revised(replace(plan, ignored=plan.ignored | shaped), drawn_for(replay.base, shaped))
    moves = replay.moves("move" if steps.coin_sites else "move_across")
    found.amplified_statistics |= bool((moves[steps.statistics] > 0).any())
    mus = steps.mus(moves)
    found.unmoved -= steps.tensors(moves > 0)
    found.layer_share = min(found.layer_share, _layer_share(steps, moves))
    if steps.coin_sites and any(kind is Changed.SCALE for kind, _ in replay.symptoms):
        found.lasting, found.rescaled = 0, True
    if replay.in_step < len(replay.base.sums):  # The step in which the runs part is void.
        # So is all of its round, where each client has a sum of its own.
        tosses = replay.base.sums["tosses"]
        fewer = any(kind is Changed.STEPS for kind, _ in replay.symptoms) and replay.in_step > 0
        end = tosses.searchsorted(tosses[replay.in_step - 1]) + 1 if fewer else replay.in_step
        mus[max(steps.sums[steps.starts].searchsorted(end) - 1, 0) :] = np.nan
    return mus


def _layer_share(steps: NoisySteps, moves: Rows) -> float:
    """1 unless a tensor reaches one norm time after time, whatever the others add to it."""
    if steps.stride < 2 or len(steps.sums) % steps.stride:
        return 1.0
    tensors = np.nan_to_num(moves[steps.sums]).reshape(-1, steps.stride)
    level = tensors > LEVEL * tensors.max()
    wholes = np.linalg.norm(tensors[level.any(axis=1)], axis=1)
    shows = len(wholes) > 2 and (level.any(axis=0).sum() > 1 or wholes.min() < 0.95 * wholes.max())
    return float(tensors.max() / wholes.max()) if shows else 1.0


def _without_later_steps(
    base: BaseRun, usual: BaseRun, steps: NoisySteps, mus: Rows, spacing: int, found: Contributions
) -> Rows:
    """Two steps in a row have moved, so see what becomes of a single record."""
    first, alone = int(np.argmax(mus > 0)), np.full(len(mus), np.nan)
    toss = steps.batches[first]
    if toss is None or not steps.coin_sites or found.lasting is not None:
        # The size of batches without coins is public, so the weights may differ from here on.
        alone[first] = mus[first]
        return alone
    number = next(at for at, one in enumerate(steps.recording.tosses_at(toss.site)) if one is toss)
    flipped = {toss.site: range(number, number + 1)}
    # A saturated canary's gradient is the same under other weights, and a usual record's is not.
    for own in dict.fromkeys([usual, base]):
        single = _flipped_mus(own, steps.in_run(own.recording), own.replay(flipped=flipped), found)
        if moves_later_steps(single):
            found.lasting = int(np.argmax(single > 0))
            return alone
    if len(moved := np.flatnonzero(single > 0)) <= 1:
        return mus
    span, found.spread = burst_length(moved), True
    # Each batch enters a few steps, so leave as many between two records, and add up each burst.
    apart = _every(spacing // 2 * (span + 1), steps.coin_sites)
    mus = _flipped_mus(base, steps, base.replay(flipped=apart), found)
    for start in np.flatnonzero(np.diff(mus > 0, prepend=False) & (mus > 0)):
        alone[start] = np.linalg.norm(np.nan_to_num(mus[start : start + span]))
    return alone
