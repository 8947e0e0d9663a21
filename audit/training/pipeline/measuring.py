"""Measures how far one record moves each noisy sum, in units of its noise.

The number of records is public, so the neighbour of a record is no contribution at all. Turning a
coin off gives that exactly. Without coins, a batch or the file loses its last record. Half of the
move between two records is a lower bound in any case.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

import numpy as np

from dpaudit.audit.training.pipeline.by_batches import (
    MOST_TURNS,
    batch_sites_of,
    measure_by_batches,
    with_other_canaries,
    with_other_coins,
)
from dpaudit.audit.training.pipeline.by_files import among_silent_records, measure_by_files
from dpaudit.audit.training.pipeline.changes import Changes
from dpaudit.audit.training.pipeline.contributions import Contributions
from dpaudit.audit.training.pipeline.lasting import lasts_to_the_end
from dpaudit.audit.training.pipeline.noise import NoisyRun
from dpaudit.audit.training.pipeline.participation import Participation
from dpaudit.audit.training.pipeline.recording.log import BLANKED, Rows
from dpaudit.audit.training.pipeline.replays import Changed


def measure_contributions(run: NoisyRun) -> Contributions:
    steps = run.steps
    found = Contributions(np.full(len(steps), np.nan), steps.step_scales)
    if sites := batch_sites_of(run):
        measure_by_batches(run, sites, found, run.window)
    if steps.coin_sites and found.lasting is None and not run.is_short and lasts_to_the_end(run):
        found.lasting = 0
    unmeasured = not (found.for_each_step(steps).all() and (steps.coin_sites or found.levelled))
    unmeasured &= len(steps) > 0
    if run.changes and unmeasured and not run.changes.records.unit:
        unmeasured = not _by_silent_records(run, run.changes, found)
    if run.changes and (unmeasured or len(steps.statistics)):
        measure_by_files(run, run.changes, found, unmeasured)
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
    steps, sites = run.steps, batch_sites_of(run)
    if found.spread or (steps.recording.sums["offset"] == BLANKED).any():
        return
    turns: Iterable[Rows] = ()
    if sites:
        turns = (with_other_coins if steps.coin_sites else with_other_canaries)(run, sites, found)
    elif found.all_clipped and run.changes:
        among = partial(among_silent_records, run, run.changes, found)
        # The initial weights get the outliers wrong under one label at least.
        turns = chain(among([0.0], label=0), among(np.linspace(0.1, 0.9, MOST_TURNS - 1)))
    for mus in turns:
        if len(mus) != len(steps):
            return
        found.repeats.append(mus)
        yield mus


def _by_silent_records(run: NoisyRun, changes: Changes, found: Contributions) -> bool:
    """Returns whether that measured all steps."""
    moves = []
    for mus in among_silent_records(run, changes, found, [2 / 3, 1 / 3]):
        moves.append(mus)
        found.note(mus)
        if found.levelled and found.at_the_norm(found.measured)[found.measured > 0].all():
            break
    is_complete = any((mus > 0).any() for mus in moves) and found.for_each_step(run.steps).all()
    if is_complete and not batch_sites_of(run):
        found.repeats, found.all_clipped = moves, True
    return bool(is_complete)


def is_released(run: NoisyRun, site: int) -> bool:
    """Whether a statistic reaches anything as a number, and not only as the largest of several."""
    own = np.flatnonzero(run.base.recording.sums["site"] == np.uint64(site))
    replay = run.base.replay(raised=frozenset(own.tolist()))
    return bool((replay.moves() > 0).any()) or any(
        kind is not Changed.PRINTED for kind, _ in replay.symptoms
    )
