"""Measures how far one record moves each noisy sum, in units of its noise.

The number of records is public, so the neighbour of a record is no contribution at all. Turning a
coin off gives that exactly. Without coins, a batch or the file loses its last record. Half of the
move between two records is a lower bound in any case.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import ceil

import numpy as np

from dpaudit.audit.training.pipeline.changes import Boldness, Changes
from dpaudit.audit.training.pipeline.lasting import (
    burst_length,
    changes_saved_weights,
    lasts_to_the_end,
    moves_later_steps,
)
from dpaudit.audit.training.pipeline.noise import WINDOW, NoisyRun, Revised, drawn_for
from dpaudit.audit.training.pipeline.participation import Participation
from dpaudit.audit.training.pipeline.recording.log import ZEROS, Rows, SiteKind
from dpaudit.audit.training.pipeline.replays import BaseRun, Changed, Replay
from dpaudit.audit.training.pipeline.running_totals import earlier_sums
from dpaudit.audit.training.pipeline.steps import NoisySteps, kind_of

_CANARY_SHARE = 0.75
_EVERY = 2**62
# Moves this near to the largest show a clip norm.
_LEVEL = 0.995
# Two clipped moves differ by rounding alone. Unclipped ones seldom come so near by chance.
_ROUNDING = 5e-4
# Hardly any clip norm is this many deviations of the noise.
_IMPLAUSIBLE = 10
# Not every canary reaches the clip norm, so a step takes the largest of so many around it.
_POOLED = 6
_FEW = 4
# A batch whose sum is this share of one record's contribution counts as empty.
_SILENT = 0.005


@dataclass
class Contributions:
    """Lower bounds, from the records that were tried."""

    measured: Rows
    """For each step, or NaN."""
    scales: Rows
    """Of each step's noise."""
    statistics: dict[int, tuple[float, float]] = field(default_factory=dict)
    """For each such sum: what one record moves it by at least, and what it may."""
    exact: bool = True
    """False where the steps have only half of a move between two records."""
    lasting: int | None = None
    """A step whose batch still shows several steps on."""
    spread: bool = False
    """Whether a batch enters a few steps, whose moves `measured` adds up."""
    amplified_statistics: bool = False
    layer_share: float = 1.0
    """Of a step's largest move, that of one layer, where each is clipped on its own."""
    tried: list[tuple[int, float]] = field(default_factory=list)
    """Each record's own move, with its step."""
    unmoved: set[int] = field(default_factory=set)
    """The tensors of a step, by their place, that no record has moved yet."""

    @property
    def levelled(self) -> bool:
        """Whether different records reach one norm, which is then the code's and no record's."""
        if not self.tried:
            return False
        steps, mus = map(np.array, zip(*self.tried, strict=True))
        # Two unclipped canaries may agree by chance, and would give away a column's range.
        enough = 2 if mus.max() < _IMPLAUSIBLE else 4
        return any(
            (mus * unit[steps] >= _LEVEL * np.nanmax(self.measured * unit)).sum() >= enough
            for unit in (np.ones(len(self.scales)), self.scales)
        )

    def is_one_norm(self, steps: NoisySteps) -> bool:
        """Whether a clip norm is sure for all steps, so that more records would add nothing."""
        largest = np.sort([mu for _, mu in self.tried])[-2:]
        if not self.levelled or largest[0] < (1 - _ROUNDING) * largest[1]:
            return False
        return bool(self.for_each_step(steps).min() >= _LEVEL * largest[1])

    def note(self, mus: Rows, *, halves: bool = False) -> None:
        mus = np.where(mus > 0, mus, np.nan)[: len(self.measured)]
        self.measured[: len(mus)] = np.fmax(self.measured[: len(mus)], mus)
        self.tried += [] if halves else [(step, mu) for step, mu in enumerate(mus) if mu > 0]

    def note_persons(self, steps: NoisySteps, units: list[Participation]) -> None:
        """A person with many rows may weigh more than those whose coins were turned off."""
        for moves in (one.moves for one in units if one.moves is not None and one.copies == 1):
            if (moves > 0).any() and (steps.batch_sites or (moves > 0).all()):
                at = int(np.nanargmax(moves))
                alike = steps.firsts["site"] == steps.firsts["site"][at]
                alike &= np.isclose(self.scales, self.scales[at])
                self.note(moves[at] * alike, halves=True)

    def for_each_step(self, steps: NoisySteps, *, correlated: bool = False) -> Rows:
        """A step that was not measured gets the lesser of its neighbours' among steps like it."""
        mus, scales = np.zeros(len(steps)), self.scales
        for site in np.unique(steps.firsts["site"]):
            own = np.flatnonzero(steps.firsts["site"] == site)
            if len(known := own[self.measured[own] > 0]):
                # Correlated noise has another scale in each step, though the clip norm stays.
                unit = scales[known] if correlated else np.ones(len(known))
                level = _largest_nearby(self.measured[known] * unit, scales[known] / unit) / unit
                after = np.minimum(known.searchsorted(own), len(known) - 1)
                before = np.maximum(known.searchsorted(own, "right") - 1, 0)
                # Where the noise changes, either the clip norm or the noise multiplier may stay.
                most = np.inf if correlated else 1
                guesses = [
                    level[at] * np.minimum(scales[known[at]] / scales[own], most)
                    for at in (before, after)
                ]
                mus[own] = np.minimum(*guesses)
        return mus


def _largest_nearby(mus: Rows, scales: Rows) -> Rows:
    """In each stretch of equal noise, the lesser of the largest before and the largest after."""

    def so_far(values: Rows) -> Rows:
        return np.asarray(np.maximum(np.maximum.accumulate(values), values[:_POOLED].max()))

    stretches = np.split(mus, np.flatnonzero(np.abs(np.diff(np.log(scales))) > 2e-3) + 1)
    return np.concatenate([np.minimum(so_far(one), so_far(one[::-1])[::-1]) for one in stretches])


def measure_contributions(run: NoisyRun, unit_count: int | None) -> Contributions:
    """`unit_count` is given where a unit is a person."""
    steps = run.steps
    found = Contributions(np.full(len(steps), np.nan), steps.step_scales)
    sites = steps.batch_sites
    if unit_count and not steps.coin_sites:  # A row less is not a person less.
        sites = [s for s in sites if steps.recording.tosses_at(s)[0].size == unit_count]
    if sites:
        _by_batches(run, sites, found, run.window)
    if steps.coin_sites and found.lasting is None and not run.is_short and lasts_to_the_end(run):
        found.lasting = 0
    unmeasured = not (found.for_each_step(steps).all() and (steps.coin_sites or found.levelled))
    unmeasured &= len(steps) > 0
    if run.changes and unmeasured and not unit_count:
        unmeasured = not _among_silent_records(run, run.changes, found)
    if run.changes and (unmeasured or len(steps.statistics)):
        _by_files(run, run.changes, found, unmeasured)
    if steps.training_sites & steps.recording.ending.carried and not steps.coin_sites:
        found.exact &= found.levelled  # A mean of weights hides what a client shares with others.
    return found


def _by_batches(run: NoisyRun, sites: list[int], found: Contributions, window: int) -> None:
    steps = run.steps
    alike = len(set(steps.firsts["site"].tolist())) == 1
    alike &= np.allclose(steps.step_scales, steps.step_scales[0], atol=0)
    length = window if alike and not run.is_short else len(steps)
    tosses = max(len(steps.recording.tosses_at(site)) for site in sites)
    spacing = 2 * ceil(tosses / len(steps) - 0.25) or 2
    usual = run.base.varied(max_steps=run.max_steps(length), constant=run.side_sites)
    usual = run.base if usual.plan == run.base.plan else usual
    found.unmoved = steps.tensors(steps.recording.sums["offset"] != ZEROS)
    for base in _bases(run, usual, found):
        own = steps.in_run(base.recording)
        for start in (0, spacing // 2):
            replay = base.replay(flipped=dict.fromkeys(sites, range(start, _EVERY, spacing)))
            mus = _flipped_mus(base, own, replay, found)
            if steps.coin_sites and changes_saved_weights(run, base, replay):
                found.lasting = 0
            elif ((moved := mus > 0)[1:] & moved[:-1]).any():
                # In a narrow window, a batch that enters a few steps would seem to last for good.
                if steps.coin_sites and length < min(WINDOW, len(steps)):
                    _by_batches(run, sites, found, WINDOW)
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
        replay = few.replay(flipped=dict.fromkeys(sites, range(0, _EVERY, spacing)))
        found.note(_flipped_mus(few, steps.in_run(few.recording), replay, found))


def _bases(run: NoisyRun, usual: BaseRun, found: Contributions) -> Iterator[BaseRun]:
    """The boldest canaries that move a step, and then the user's own records if needed.

    Outliers saturate a layer and leave it no gradient, which would hide that it has its own norm.
    """
    for boldness in Boldness if run.changes else ():
        assert run.changes is not None
        if not (own := usual.varied(run.changes.canaries(boldness, _CANARY_SHARE))).failed:
            yield own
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
        found.lasting = 0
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
    level = tensors > _LEVEL * tensors.max()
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
    apart = dict.fromkeys(steps.coin_sites, range(0, _EVERY, spacing // 2 * (span + 1)))
    mus = _flipped_mus(base, steps, base.replay(flipped=apart), found)
    for start in np.flatnonzero(np.diff(mus > 0, prepend=False) & (mus > 0)):
        alone[start] = np.linalg.norm(np.nan_to_num(mus[start : start + span]))
    return alone


def _among_silent_records(run: NoisyRun, changes: Changes, found: Contributions) -> bool:
    """A model soon fits a file of equal outliers, whose sums are then 0.

    One of them that gets another label then moves a step by its whole contribution, and no batch
    has to change its shape. Returns whether that measured all steps.
    """
    steps, units, boldness = run.steps, changes.records.units, Boldness.OUTLYING
    labels = changes.labels
    table = changes.at_an_end(changes.frame, slice(None), changes.roles, boldness, 1)
    base = run.base.varied(table, constant=run.side_sites)
    own, tried = steps.in_run(base.recording), len(found.tried)
    if base.failed or len(own.sums) != len(steps.sums):
        return False
    earlier, sums = earlier_sums(base.plan, base.recording.sums), np.split(own.sums, own.starts[1:])
    for unit in (units[len(units) * 2 // 3], units[len(units) // 3]):
        replay = base.replay(changes.at_an_end(table, unit, labels, boldness, 0))
        if replay.failed or replay.reordered or len(own) != len(steps):
            break
        mus, rests = own.mus(replay.moves()), np.zeros(len(base.recording.sums))
        for step in np.flatnonzero(mus > 0):
            for one in sums[step].tolist():
                before = base.recording.value(earlier[one]) if one in earlier else 0
                rests[one] = np.linalg.norm(base.recording.value(one) - before)
        rest = own.mus(rests)
        found.note(np.where(rest <= _SILENT * mus, mus - rest, np.nan))
        if found.levelled:
            break
    return len(found.tried) > tried and bool(found.for_each_step(steps).all())


def _by_files(run: NoisyRun, changes: Changes, found: Contributions, for_steps: bool) -> None:
    """The file ends in two equal canaries. One is changed, or one or both are removed."""
    steps, (table, twins) = run.steps, changes.ending_in_twins()
    last = steps.statistics.max(initial=-1)
    length = len(steps) if for_steps else int(steps.sums[steps.starts].searchsorted(last)) + 1
    base = run.base.varied(max_steps=run.max_steps(length), constant=run.side_sites)
    first, exact = changes.records.units[0], bool(found.tried)
    # Rows of the last two persons may have stood between the first one's.
    first = first - np.sort(changes.records.rows_of([-2, -1])).searchsorted(first)
    rows = np.concatenate([first, *twins])
    labels, others = changes.labels, set(changes.roles) - set(changes.classes)
    degrees = list(Boldness)
    # A canary that the model gets right has no gradient, so its label is tried at both ends.
    for end, label_end in ((1, 1), (0, 0), (1, 0), (0, 1)):
        while degrees:
            canaries = changes.at_an_end(table, rows, changes.roles, degrees[0], end)
            canaries = changes.at_an_end(canaries, rows, labels, degrees[0], label_end)
            if not (own := base.varied(canaries)).failed:
                break
            degrees.pop(0)
        if not degrees:
            break
        swaps = [
            own.replay(changes.at_an_end(canaries, first, columns, degrees[0], 0))
            for columns in ((others, labels) if end and label_end else ())
        ]
        removals = [own.replay(canaries.drop(np.concatenate(twins[at:]))) for at in (1, 0)]
        _note_statistics(steps.in_run(own.recording), swaps, removals, found)
        if for_steps:
            exact |= _note_steps(steps.in_run(own.recording), swaps, removals, found)
        if not end and (not (for_steps and exact) or found.levelled):
            break
    if degrees and any(least < most for least, most in found.statistics.values()):
        # A variance moves furthest where all other records are alike.
        alike = changes.at_an_end(table, slice(None), others, degrees[0], 0)
        if not (own := base.varied(alike)).failed:
            swap = own.replay(changes.at_an_end(alike, first, others, degrees[0], 1))
            _note_statistics(steps.in_run(own.recording), [swap], [], found)
    found.exact = exact or not for_steps


def _note_statistics(
    steps: NoisySteps, swaps: list[Replay], removals: list[Replay], found: Contributions
) -> None:
    for index in steps.statistics.tolist():
        kind = "move_l1" if kind_of(steps.recording, index) is SiteKind.LAPLACE else "move"
        moves = [
            float(np.nan_to_num(replay.own.sums[kind][index] / steps.scales[index]))
            if index < replay.in_step
            else 0.0
            for replay in (*removals, *(swap for swap in swaps if not swap.reordered))
        ]
        (one, both), swapped = moves[: len(removals)] or (0, 0), moves[len(removals) :]
        least, most = found.statistics.get(index, (0.0, 0.0))
        widest = max(swapped, default=0.0)
        if one > 0 and _is_a_sum(one, both, removals[0]):
            found.statistics[index] = max(least, one, widest / 2), max(least, one, widest / 2)
        elif (widest > 0 and (removals or least < most)) or index not in found.statistics:
            found.statistics[index] = max(least, widest / 2), max(most, widest)


def _is_a_sum(one: float, both: float, removal: Replay) -> bool:
    """A mean of n moves by 2/n more for the second of two equal records than for the first."""
    assert removal.table is not None
    return bool(abs(both / one - 2) < 0.5 / len(removal.table))


def _note_steps(
    steps: NoisySteps, swaps: list[Replay], removals: list[Replay], found: Contributions
) -> bool:
    """Returns whether a removal gave a record's own contribution."""
    halves = [steps.mus(swap.moves()) / 2 for swap in swaps if not swap.reordered]
    # A script that sorts its records moves others too, so only steps that each swap moves count.
    moved = [half > 0 for half in halves if (half > 0).any()]
    for half in (
        halves if moved and 4 * max(map(np.sum, moved)) <= 5 * min(map(np.sum, moved)) else ()
    ):
        found.note(half, halves=True)
    one, both = (steps.mus(removal.moves()) for removal in removals)
    ending = steps.recording.ending  # A run that is stopped hides whether a round lost a client.
    if not (one > 0).any() or (ending.counted_shares and ending.stopped):
        return False
    # After the first step that moves, a public divisor may have parted the weights.
    first, alone = int(np.argmax(one > 0)), np.full(len(one), np.nan)
    # A mean of weights has only a bound in the first step. It stays held unless its noise changes.
    is_bound = not first and bool(steps.training_sites & ending.carried)
    if is_bound and (one[1:2] > 0).any() and not removals[0].own.sums["rescaled"].any():
        first, is_bound = 1, False
    across = [steps.mus(removal.moves("move_across"))[first] for removal in removals]
    if _is_a_sum(one[first], both[first], removals[0]):
        alone[first] = one[first]
    elif not _may_refill(removals[0]) and across[0] > 0 and abs(across[1] / across[0] - 2) < 0.2:
        alone[first] = min(across[0], across[1] / 2)
    found.note(alone)
    return bool(alone[first] > 0) and not is_bound


def _may_refill(removal: Replay) -> bool:
    """JAX shifts a slice that runs past the end, so the batch gets another record for the lost."""
    in_jax = any(site.keyed for site in removal.own.ending.sites.values())
    return in_jax and not removal.own.sums["rescaled"].any()


def is_released(run: NoisyRun, site: int) -> bool:
    """Whether a statistic reaches anything as a number, and not only as the largest of several."""
    own = np.flatnonzero(run.base.recording.sums["site"] == np.uint64(site))
    replay = run.base.replay(raised=frozenset(own.tolist()))
    return bool((replay.moves() > 0).any()) or any(
        kind is not Changed.PRINTED for kind, _ in replay.symptoms
    )
