"""Measures how far one record moves each noisy sum, in units of its noise.

The number of records is public, so the neighbour of a record is no contribution at all. Turning a
coin off gives that exactly. Without coins, a batch or the file loses its last record. Half of the
move between two records is a lower bound in any case.
"""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from dpaudit.audit.training.pipeline.changes import Boldness, Changes
from dpaudit.audit.training.pipeline.contributions import LEVEL, Contributions
from dpaudit.audit.training.pipeline.lasting import (
    burst_length,
    changes_saved_weights,
    lasts_to_the_end,
    moves_later_steps,
)
from dpaudit.audit.training.pipeline.noise import WINDOW, NoisyRun, Revised, drawn_for
from dpaudit.audit.training.pipeline.participation import Participation
from dpaudit.audit.training.pipeline.recording.log import BLANKED, ZEROS, Rows, SiteKind
from dpaudit.audit.training.pipeline.replays import BaseRun, Changed, Replay
from dpaudit.audit.training.pipeline.running_totals import earlier_sums
from dpaudit.audit.training.pipeline.steps import NoisySteps, kind_of

_CANARY_SHARE = 0.75
_EVERY = 2**62
_FEW = 4
# Half of all canaries have no gradient, so 1 step in 4,096 gets none in so many turns.
_MOST_TURNS = 12
# A batch whose sum is this share of one record's contribution counts as empty.
_SILENT = 0.005


def measure_contributions(run: NoisyRun) -> Contributions:
    steps = run.steps
    found = Contributions(np.full(len(steps), np.nan), steps.step_scales)
    if sites := _batch_sites(run):
        _by_batches(run, sites, found, run.window)
    if steps.coin_sites and found.lasting is None and not run.is_short and lasts_to_the_end(run):
        found.lasting = 0
    unmeasured = not (found.for_each_step(steps).all() and (steps.coin_sites or found.levelled))
    unmeasured &= len(steps) > 0
    if run.changes and unmeasured and not run.changes.records.unit:
        unmeasured = not _by_silent_records(run, run.changes, found)
    if run.changes and (unmeasured or len(steps.statistics)):
        _by_files(run, run.changes, found, unmeasured)
    if steps.training_sites & steps.recording.ending.carried and not steps.coin_sites:
        found.exact &= found.levelled  # A mean of weights hides what a client shares with others.
    return found


def note_swaps(run: NoisyRun, found: Contributions, units: list[Participation]) -> None:
    """These reach a person who weighs more than others, even one whose coin was not found."""
    for moves in (one.moves for one in units if one.copies == 1 and run.trains_by_person):
        if moves is not None and (run.steps.batch_sites or (moves > 0).all()):
            found.note_person(moves)


def measure_again(run: NoisyRun, found: Contributions) -> Iterator[Rows]:
    """Each turn tries other records in all steps of the whole run, and notes their moves."""
    steps, sites = run.steps, _batch_sites(run)
    if found.spread or (steps.recording.sums["offset"] == BLANKED).any():
        return
    turns: Iterable[Rows] = ()
    if sites:
        turns = (_other_coins if steps.coin_sites else _other_canaries)(run, sites, found)
    elif found.all_clipped and run.changes:
        turns = _among_silent_records(run, run.changes, np.linspace(0.1, 0.9, _MOST_TURNS))
    for mus in turns:
        if len(mus) != len(steps):
            return
        found.repeats.append(mus)
        yield mus


def _other_coins(run: NoisyRun, sites: list[int], found: Contributions) -> Iterator[Rows]:
    """Among the user's records, then canaries, and then the user's if they reach as far."""
    usual = _without_side_draws(run, run.base.plan.max_steps)
    flipped = dict.fromkeys(sites, range(0, _EVERY, _spacing(run.steps, sites) // 2))

    def moves(base: BaseRun, turn: int) -> Rows:
        return _mus_with(run, base, found, flipped=flipped, other_coins=turn)

    yield (own := moves(usual, 1))
    base = next(_with_canaries(usual, run.changes, 1, 1), usual) if run.changes else usual
    _by_the_largest_person(run, base, found)
    yield (outlying := moves(base, 2))
    with_gradient = outlying > own / 2
    if 2 * (own >= LEVEL * outlying)[with_gradient].sum() >= with_gradient.sum():
        base = usual
    yield from (moves(base, turn) for turn in range(3, _MOST_TURNS + 1))


def _other_canaries(run: NoisyRun, sites: list[int], found: Contributions) -> Iterator[Rows]:
    """A batch without coins always loses its last record, so the file has to change."""
    usual, spacing = _without_side_draws(run, run.base.plan.max_steps), _spacing(run.steps, sites)
    for turn in range(1, _MOST_TURNS + 1) if run.changes else ():
        assert run.changes is not None
        base = next(_with_canaries(usual, run.changes, 1, turn), None)
        if base is None:
            return
        halves = [
            _mus_with(run, base, found, flipped=dict.fromkeys(sites, range(at, _EVERY, spacing)))
            for at in (0, spacing // 2)
        ]
        if any(map(_move_in_a_row, halves)):  # The script uses the batch's size, which is public.
            return
        yield np.fmax(*halves)


def _by_the_largest_person(run: NoisyRun, base: BaseRun, found: Contributions) -> None:
    """Whichever coin is turned over, the move is some person's, so a wrong place does no harm."""
    if (sites := run.steps.coin_sites) and run.changes and run.trains_by_person:
        flipped = dict.fromkeys(sites, range(0, _EVERY, _spacing(run.steps, sites) // 2))
        for place in run.changes.records.places_of_the_largest():
            found.note_person(_mus_with(run, base, found, flipped=flipped, coin=place))


def _mus_with(run: NoisyRun, base: BaseRun, found: Contributions, **plan: Any) -> Rows:
    """Of a replay that is to tell nothing but its moves."""
    steps = run.steps.in_run(base.recording)
    return _flipped_mus(base, steps, base.replay(**plan), deepcopy(found))


def _without_side_draws(run: NoisyRun, max_steps: int | None) -> BaseRun:
    usual = run.base.varied(max_steps=max_steps, constant=run.side_sites)
    return run.base if usual.plan == run.base.plan else usual


def _batch_sites(run: NoisyRun) -> list[int]:
    steps, persons = run.steps, run.persons
    if steps.coin_sites or not persons:
        return steps.batch_sites
    # A row less is not a person less.
    return [s for s in steps.batch_sites if steps.recording.tosses_at(s)[0].size == persons]


def _spacing(steps: NoisySteps, sites: list[int]) -> int:
    """The tosses of two steps."""
    tosses = max(len(steps.recording.tosses_at(site)) for site in sites)
    return 2 * ceil(tosses / len(steps) - 0.25) or 2


def _move_in_a_row(mus: Rows) -> bool:
    return bool(((mus[1:] > 0) & (mus[:-1] > 0)).any())


def _by_batches(run: NoisyRun, sites: list[int], found: Contributions, window: int) -> None:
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
            replay = base.replay(flipped=dict.fromkeys(sites, range(start, _EVERY, spacing)))
            mus = _flipped_mus(base, own, replay, found)
            if steps.coin_sites and changes_saved_weights(run, base, replay):
                found.lasting = 0
            elif _move_in_a_row(mus):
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
    _by_the_largest_person(run, bases[0], found)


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
    apart = dict.fromkeys(steps.coin_sites, range(0, _EVERY, spacing // 2 * (span + 1)))
    mus = _flipped_mus(base, steps, base.replay(flipped=apart), found)
    for start in np.flatnonzero(np.diff(mus > 0, prepend=False) & (mus > 0)):
        alone[start] = np.linalg.norm(np.nan_to_num(mus[start : start + span]))
    return alone


def _by_silent_records(run: NoisyRun, changes: Changes, found: Contributions) -> bool:
    """Returns whether that measured all steps."""
    moves = []
    for mus in _among_silent_records(run, changes, [2 / 3, 1 / 3]):
        moves.append(mus)
        found.note(mus)
        if found.levelled and found.at_the_norm(found.measured)[found.measured > 0].all():
            break
    is_complete = any((mus > 0).any() for mus in moves) and found.for_each_step(run.steps).all()
    if is_complete and not _batch_sites(run):
        found.repeats, found.all_clipped = moves, True
    return bool(is_complete)


def _among_silent_records(
    run: NoisyRun, changes: Changes, places: Iterable[float]
) -> Iterator[Rows]:
    """A model soon fits a file of equal outliers, whose sums are then 0.

    One of them that gets another label then moves a step by its whole contribution, and no batch
    has to change its shape. `places` say which ones, as shares of the file.
    """
    steps, units, boldness = run.steps, changes.records.units, Boldness.OUTLYING
    table = changes.at_an_end(changes.frame, slice(None), changes.roles, boldness, 1)
    base = run.base.varied(table, constant=run.side_sites)
    own = steps.in_run(base.recording)
    if base.failed or len(own.sums) != len(steps.sums) or len(own) != len(steps):
        return
    earlier, sums = earlier_sums(base.plan, base.recording.sums), np.split(own.sums, own.starts[1:])
    for unit in (units[int(len(units) * place)] for place in places):
        replay = base.replay(changes.at_an_end(table, unit, changes.labels, boldness, 0))
        if replay.failed or replay.reordered:
            return
        mus, rests = own.mus(replay.moves()), np.zeros(len(base.recording.sums))
        for step in np.flatnonzero(mus > 0):
            for one in sums[step].tolist():
                before = base.recording.value(earlier[one]) if one in earlier else 0
                rests[one] = np.linalg.norm(base.recording.value(one) - before)
        rest = own.mus(rests)
        yield np.where(rest <= _SILENT * mus, mus - rest, np.nan)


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
