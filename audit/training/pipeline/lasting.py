"""Tells whether a record that is left out of a batch shows past that batch's noisy sums."""

import numpy as np

from dpaudit.audit.training.pipeline.noise import NoisyRun
from dpaudit.audit.training.pipeline.recording.log import Rows
from dpaudit.audit.training.pipeline.recording.weights import WATCHED_STEPS
from dpaudit.audit.training.pipeline.replays import BaseRun, Changed, Replay, Symptom

_LEAST_STEPS = 4


def changes_saved_weights(run: NoisyRun, base: BaseRun, replay: Replay) -> bool:
    """In that replay with smaller batches. Weights are the arrays that follow from noisy sums."""
    differing = _saved_arrays(base) & replay.symptoms
    differing -= run.unlike.symptoms if run.unlike else set()
    if not differing or replay.failed or replay.in_step < len(replay.base.sums):
        return False
    # Noise that was not followed may cover the difference.
    unseen = run.unexplained_sites
    control = base.replay(redrawn=unseen, constant=base.plan.constant - unseen)
    if control.failed or not (differing := differing - control.symptoms):
        return False
    raised = base.replay(raised=frozenset(run.steps.in_run(base.recording).sums.tolist()))
    return not raised.failed and bool(differing & raised.symptoms)


def lasts_to_the_end(run: NoisyRun) -> bool:
    """For a costly run. It is replayed whole only if a smaller first batch changes a variable."""
    base, flipped = run.base, dict.fromkeys(run.steps.coin_sites, range(1))
    if not _saved_arrays(base):
        return False
    early = base.replay(flipped=flipped, max_steps=max(WATCHED_STEPS))
    # A running loss differs too, but also with other records, which the weights do not.
    if not _changed_variables(early) - (_changed_variables(run.unlike) if run.unlike else set()):
        return False
    return changes_saved_weights(run, base, base.replay(flipped=flipped))


def _saved_arrays(base: BaseRun) -> set[Symptom]:
    """None of a run that was stopped, which may have saved the middle of a step."""
    ending = base.recording.ending
    return set() if ending.stopped else {(Changed.SAVED, keys) for keys in ending.saved_arrays}


def _changed_variables(replay: Replay) -> set[tuple[str, str]]:
    base, own = replay.base.ending.variables, replay.own.ending.variables
    return {key for key in base.keys() & own.keys() if base[key][0] != own[key][0]}


def moves_later_steps(mus: Rows) -> bool:
    """From the moves of one record in one batch, which may enter a few steps in a row."""
    if len(moved := np.flatnonzero(mus > 0)) <= 1 or (left := len(mus) - moved[0]) < _LEAST_STEPS:
        return False
    # Other weights do not show in a batch whose records are all clipped along their inputs.
    return bool(len(moved) > 0.75 * left or len(moved) - burst_length(moved) > left / 3)


def burst_length(moved: Rows) -> int:
    """How many of these steps follow the first without a gap."""
    return int((moved - moved[0] == np.arange(len(moved))).sum())
