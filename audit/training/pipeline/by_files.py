"""Measures the move of a record by changing the file, where no batch can lose one."""

from collections.abc import Iterable, Iterator

import numpy as np

from dpaudit.audit.training.pipeline.changes import Boldness, Changes
from dpaudit.audit.training.pipeline.contributions import Contributions
from dpaudit.audit.training.pipeline.noise import NoisyRun
from dpaudit.audit.training.pipeline.recording.log import Rows, SiteKind
from dpaudit.audit.training.pipeline.replays import Replay
from dpaudit.audit.training.pipeline.running_totals import earlier_sums
from dpaudit.audit.training.pipeline.steps import NoisySteps, kind_of

# A batch whose sum is this share of one record's contribution counts as empty.
_SILENT = 0.005


def among_silent_records(
    run: NoisyRun, changes: Changes, found: Contributions, places: Iterable[float], label: int = 1
) -> Iterator[Rows]:
    """A model soon fits a file of equal outliers, whose sums are then 0.

    One of them that gets another label then moves a step by its whole contribution, and no batch
    has to change its shape. `places` say which ones, as shares of the file, and `label` is the end
    of the range at which all others have their labels.
    """
    steps, units, boldness = run.steps, changes.records.units, Boldness.OUTLYING
    table = changes.at_an_end(changes.frame, slice(None), changes.roles, boldness, 1)
    table = changes.at_an_end(table, slice(None), changes.labels, boldness, label)
    base = run.base.varied(table, constant=run.side_sites)
    own = steps.in_run(base.recording)
    if base.failed or len(own.sums) != len(steps.sums) or len(own) != len(steps):
        return
    earlier, sums = earlier_sums(base.plan, base.recording.sums), np.split(own.sums, own.starts[1:])
    for unit in (units[int(len(units) * place)] for place in places):
        replay = base.replay(changes.at_an_end(table, unit, changes.labels, boldness, 1 - label))
        if replay.failed or replay.reordered:
            return
        mus, rests = own.mus(replay.moves()), np.zeros(len(base.recording.sums))
        for step in np.flatnonzero(mus > 0):
            for one in sums[step].tolist():
                before = base.recording.value(earlier[one]) if one in earlier else 0
                rests[one] = np.linalg.norm(base.recording.value(one) - before)
        rest = own.mus(rests)
        silent = rest <= _SILENT * mus
        # One of the two gradients is at least half the move, and the batch at most the whole file.
        least = np.nan_to_num(np.clip(rest / len(units), mus / 2, mus))
        found.before_the_fit.append(np.where(silent, 0, least))
        yield np.where(silent, mus - rest, np.nan)


def measure_by_files(
    run: NoisyRun, changes: Changes, found: Contributions, for_steps: bool
) -> None:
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
