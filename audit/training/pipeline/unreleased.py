"""Finds the fits that reach no file named by --output, and so spend nothing of the claim."""

import numpy as np

from dpaudit.audit.training.pipeline.dependence import (
    RunPair,
    guards_of,
    paths_that_write,
    statement_of,
)
from dpaudit.audit.training.pipeline.noise import NoisyRun
from dpaudit.audit.training.pipeline.recording.dataflow import CallPath, Dataflow
from dpaudit.audit.training.pipeline.recording.log import Rows
from dpaudit.audit.training.pipeline.replays import Changed

# Each takes three runs. Later fits count.
_MOST_FITS = 8


def released_steps(run: NoisyRun) -> Rows:
    """A mask. A fit counts unless it is shown to change no output, no other fit and no choice."""
    steps, start = run.steps, 0
    released = np.ones(len(steps), bool)
    for _ in range(_MOST_FITS):
        if (end := end_of_fit(run, start)) - start == len(steps):
            break
        released[start:end] = _reaches_an_output(run, _sums(run, start, end))
        if (start := end) == len(steps):
            break
    return released if released.any() else ~released


def end_of_fit(run: NoisyRun, start: int) -> int:
    """The number of the first step from which on nothing depends on the noise of step `start`."""
    if run.steps.training_sites & run.base.recording.ending.carried:
        return len(run.steps)  # The next sum is the weights, so holding it hides all later moves.
    nudged = _sums(run, start, start + 1)
    mus = run.steps.mus(run.base.replay(nudged=nudged).moves())
    moved, size = mus != 0, run.base.recording.sums["size"][list(nudged)].sum()
    # So it is, too, where the nudge moves the next step alone, and by about its own length.
    if moved.sum() == 1 and (mus[start + 1 : start + 2] > 0.3 * size**0.5).any():
        return len(run.steps)
    return int(np.flatnonzero(moved).max(initial=start)) + 1


def _sums(run: NoisyRun, start: int, end: int) -> frozenset[int]:
    bounds = [*run.steps.starts, len(run.steps.sums)]
    return frozenset(run.steps.sums[bounds[start] : bounds[end]].tolist())


def _reaches_an_output(run: NoisyRun, sums: frozenset[int]) -> bool:
    files = tuple(run.base.recording.ending.written)
    replay = run.base.replay(nudged=sums, followed=files)
    symptoms = [kind for kind, _ in replay.symptoms if kind is not Changed.PRINTED]
    if replay.failed or symptoms or (replay.moves()[max(sums) + 1 :] != 0).any():
        return True
    base = run.base.replay(followed=files).own.ending.dataflow
    return _may_be_chosen(RunPair(base, replay.own.ending.dataflow), min(sums), max(sums) + 1)


def _may_be_chosen(pair: RunPair, start: int, end: int) -> bool:
    """A fit that lost a comparison changes nothing when it is nudged, and still counts."""
    paths = paths_that_write(pair.base)
    for path in paths:
        statement, reads = statement_of(path), pair.base[path].reads.values()
        chooses = statement.is_branch or statement.selects or statement.compares
        chooses |= any(name in ("min", "max", "sorted", "sort") for name, _ in statement.calls)
        later = (one for one in pair.differing(path) if one.key.sums >= end)
        chooses &= any(not one.part.opaque for one in later)
        if chooses and not _is_within_the_fit(pair.base, path, start, end):
            return True
        inputs = [*(writer for parts in reads for writer in parts), *guards_of(pair.base, path)]
        paths += [one for one in dict.fromkeys(inputs) if one not in paths and one in pair.base]
    return not paths


def _is_within_the_fit(flow: Dataflow, choice: CallPath, start: int, end: int) -> bool:
    """Whether it is made between the fit's sums, and keeps nothing from one fit to another."""
    reads = flow[choice].reads
    for key, parts in reads.items():
        for writer, part in parts.items():
            is_kept = any(part.origin.moment.sums <= edge < key.sums for edge in (start, end))
            if is_kept and choice in guards_of(flow, writer):
                return False
    return any(start < key.sums < end for key in reads)
