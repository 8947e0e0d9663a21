"""Finds the line behind a finding, and its kind of fault, by following the script's own lines.

These runs are made only once there is a finding, and change no verdict.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import pandas as pd

from dpaudit.audit.runtime.clock import Stopped
from dpaudit.audit.training.pipeline.dependence import (
    RunPair,
    ValueRead,
    paths_at,
    paths_that_write,
)
from dpaudit.audit.training.pipeline.noise import NoisyRun
from dpaudit.audit.training.pipeline.recording.dataflow import Assignment, CallPath, Dataflow
from dpaudit.audit.training.pipeline.recording.saved import Keys
from dpaudit.audit.training.pipeline.records import PrivateRecords
from dpaudit.audit.training.pipeline.replays import Changed, Symptom
from dpaudit.audit.training.watch.hooks import Line
from dpaudit.audit.training.watch.statements import clipping_line, repeating_line

# Enough to tell what runs in every step from what ran before.
_FEW_STEPS = 3
# Each is looked at after every statement.
_MOST_WATCHED = 3


class LeakKind(Enum):
    """How the records get round the noise."""

    KEYS = auto()
    """A vocabulary, categories or classes."""
    STATISTIC = auto()
    """Taken before training."""
    BUFFERS = auto()
    CHOICE = auto()
    MEASURE = auto()
    """One number, taken in or after training."""
    SUM = auto()
    """Several."""
    SPREAD = auto()
    """A sum whose values get one draw between them."""
    DIVISOR = auto()
    STATE = auto()
    """Kept from one step to the next."""


@dataclass(frozen=True)
class LeakSource:
    """`kind` is None where only the last line on the way is known."""

    line: Line | None
    kind: LeakKind | None = None
    chosen_at: Line | None = None


def source_of_saved(run: NoisyRun, saved: set[Keys]) -> LeakSource:
    """Of these values, which differ in the replay on other records."""
    written, ends = run.base.recording.ending.written, tuple({f"/{keys[0]}" for keys in saved})
    files = tuple([path for path in written if path.endswith(ends)] or written)[:_MOST_WATCHED]
    pair = _on_four_files(run, *_other_tables(run, lambda one: one[1] in saved), followed=files)
    writers = paths_that_write(pair.base)
    fallback = next((one[-1] for one in reversed(writers) if pair.has_input(one)), None)
    source = _first_to_mix(run, pair, writers, fallback or (writers[0][-1] if writers else None))
    # Where no step has noise, all that the script does counts as before training.
    is_a_sum = source.kind in (LeakKind.SUM, None) or not len(run.steps)
    for line in run.spread_lines if is_a_sum else ():
        paths = paths_at(pair.base, line)
        leads_there = source.line in (line, _first_to_mix(run, pair, paths, None).line)
        if leads_there or (source.kind is None and any(map(pair.has_input, paths))):
            return LeakSource(line, LeakKind.SPREAD)
    return source


def source_of_symptom(run: NoisyRun, kind: Changed, line: Line | None) -> LeakSource:
    """Of what showed at `line` in the replay on other records."""
    early = kind is Changed.SHAPE and run.unlike and run.unlike.in_step <= _first_sum(run)
    plan = {"max_steps": run.max_steps(_FEW_STEPS)} if early else {}
    pair = _on_four_files(run, *_other_tables(run, lambda one: one[0] is kind), **plan)
    return _first_to_mix(run, pair, paths_at(pair.base | pair.other, line), line, kind)


def source_of_preprocessing(
    run: NoisyRun, table: pd.DataFrame, own: pd.DataFrame | None = None
) -> LeakSource:
    """Of a statistic that enters the steps, and is another on `table` than on `own` or the file."""
    pair = _on_four_files(run, table, own, max_steps=run.max_steps(_FEW_STEPS))
    line = _noise_line(run)
    return _first_to_mix(
        run,
        pair,
        paths_at(pair.base, line),
        line,
        wanted=lambda one: _is_before_training(run, pair, one),
    )


def source_of_lasting(run: NoisyRun) -> LeakSource:
    """Of what one record in the first batch does to later steps."""
    short = {"max_steps": run.max_steps(_FEW_STEPS), "constant": run.side_sites}
    flipped = dict.fromkeys(run.steps.batch_sites, range(1))
    pair = RunPair(_followed(run, **short), _followed(run, flipped=flipped, **short))
    for one in pair.slice_to(paths_at(pair.base, _noise_line(run))).dependences:
        if _is_after_the_noise(run, pair, one):
            return LeakSource(one.line, LeakKind.DIVISOR)
        if 0 < one.part.origin.moment.tosses < pair.base[one.reader].tosses[one.key]:
            return LeakSource(one.line, LeakKind.STATE)
    return LeakSource(_noise_line(run))


def line_of_size(run: NoisyRun, shorter: pd.DataFrame) -> Line | None:
    """The first whose result follows from the number of records, and has no row for each."""
    short = {"max_steps": run.max_steps(_FEW_STEPS)}
    pair = RunPair(_followed(run, **short), _followed(run, shorter, **short))
    for one in pair.slice_to(paths_at(pair.base, _noise_line(run))).dependences:
        theirs = pair.other[one.reader].reads[one.key].get(one.writer)
        outside = _is_before_training(run, pair, one) or _is_after_the_noise(run, pair, one)
        if outside and theirs and theirs.hashes.cells == one.part.hashes.cells:
            return one.line
    return _noise_line(run)


def line_of_copies(run: NoisyRun, rows: int) -> Line | None:
    """The one that makes more rows of the file's, of which so many are then sampled."""
    if (records := run.base.records) is None or rows == len(records.frame):
        return None
    flow = _followed(run, max_steps=run.max_steps(1))

    def earliest(readers: Iterable[CallPath], fits: Callable[[int], bool]) -> Assignment | None:
        values = (parts for path in readers for parts in flow[path].reads.values())
        origins = (
            one.origin for parts in values for one in parts.values() if fits(one.hashes.length)
        )
        return min(origins, key=lambda origin: origin.moment, default=None)

    origin, least = earliest(flow, rows.__eq__), max(rows, len(records.frame) + 2)
    # The rows may have been split since they were copied.
    while origin and (before := earliest([origin.path], least.__le__)):
        if before.moment >= origin.moment:
            break
        origin = before
    return origin.path[-1] if origin else None


def line_of_clipping(run: NoisyRun) -> Line | None:
    """Where the user's own code does that."""
    flow = _followed(run, max_steps=run.max_steps(_FEW_STEPS))
    steps = sorted((one for one in flow if flow[one].count > 1), key=lambda one: flow[one].first)
    return clipping_line(one[-1] for one in steps if flow[one].last.sums > _first_sum(run))


def line_of_fits(run: NoisyRun) -> Line | None:
    """The call of the last fit, or the loop over all."""
    sites, firsts = run.base.recording.ending.sites, run.steps.firsts["site"]
    first, last = (sites[int(site)].callers for site in firsts[[0, -1]])
    parted = next((line for line, other in zip(last, first, strict=False) if line != other), None)
    return parted or repeating_line(last) or _noise_line(run)


def _first_to_mix(
    run: NoisyRun,
    pair: RunPair,
    ends: list[CallPath],
    fallback: Line | None,
    symptom: Changed | None = None,
    wanted: Callable[[ValueRead], bool] = lambda _: True,
) -> LeakSource:
    found = pair.slice_to(ends, only_whether=symptom is Changed.STEPS)
    # What has no input that differs has only read the file, or the clock.
    candidates = [one for one in found.dependences if pair.has_input(one.writer) and wanted(one)]
    sums = [("words", "numbers")]
    if symptom is Changed.SHAPE:
        sums.insert(0, ("words", "widths"))
    for kinds in sums:
        mixing = [one for one in candidates if any(pair.mixes(one, kind) for kind in kinds)]
        if mixing:
            choice = found.chosen_by.get(mixing[0].writer)
            own = [one for one in mixing if one.writer == mixing[0].writer]
            kind = _kind_of(run, pair, own, is_chosen=choice is not None)
            return LeakSource(mixing[0].line, kind, choice[-1] if choice else None)
    choices = (one for one in found.chosen_by.values() if one in pair.base)
    if choice := next((one for one in choices if one and _is_in_training(run, pair, one)), None):
        return LeakSource(choice[-1], LeakKind.CHOICE, choice[-1])
    return LeakSource(fallback)


def _kind_of(run: NoisyRun, pair: RunPair, own: list[ValueRead], *, is_chosen: bool) -> LeakKind:
    if any(one.part.buffers for one in own) and _is_in_training(run, pair, own[0].writer):
        return LeakKind.BUFFERS
    if pair.mixes(own[0], "words"):
        return LeakKind.KEYS
    if _is_before_training(run, pair, own[0]):
        return LeakKind.STATISTIC
    if is_chosen:
        return LeakKind.CHOICE
    return LeakKind.MEASURE if own[0].part.hashes.cells == 1 else LeakKind.SUM


def _is_before_training(run: NoisyRun, pair: RunPair, dependence: ValueRead) -> bool:
    origin, runs = dependence.part.origin, pair.base.get(dependence.writer)
    if origin.is_argument and runs and runs.count == 1:  # The call itself may train.
        return origin.moment.sums <= _first_sum(run)
    return not _is_in_training(run, pair, dependence.writer)


def _is_after_the_noise(run: NoisyRun, pair: RunPair, dependence: ValueRead) -> bool:
    runs, made = pair.base.get(dependence.writer), dependence.part.origin.moment
    return runs is not None and min(runs.first, made).sums > _first_sum(run)


def _is_in_training(run: NoisyRun, pair: RunPair, path: CallPath) -> bool:
    """Or after it."""
    return path not in pair.base or pair.base[path].last.sums > _first_sum(run)


def _first_sum(run: NoisyRun) -> int:
    return int(run.steps.sums[0]) if len(run.steps) else -1


def _noise_line(run: NoisyRun) -> Line | None:
    return run.base.recording.line(run.steps.firsts["site"][0]) if len(run.steps) else None


def _other_tables(
    run: NoisyRun, shows: Callable[[Symptom], bool]
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """Two on which a symptom shows, where None is the user's own.

    If possible, a stratified split takes as many of each class from both, or it would mix records.
    """
    changes, draws = run.changes, run.base.recording.draws
    assert run.unlike is not None and run.unlike.table is not None and changes is not None
    groups = set(draws["population"][draws["sums"] <= max(_first_sum(run), 0)].tolist()) - {0}
    if run.resizing or run.unlike.reordered or len(groups) > 2:
        more, fewer = changes.in_two_shares()
        with suppress(Stopped):
            for table in (
                changes.turned(changes.features),
                changes.shuffled_in_halves(changes.roles),
            ):
                replay = run.base.replay(table)
                if not replay.failed and any(map(shows, replay.symptoms)):
                    return table, None
            own, other = run.base.replay(fewer), run.base.replay(more)
            differ = own.own.ending.outputs.items() ^ other.own.ending.outputs.items()
            if not (own.failed or other.failed) and any(
                shows((Changed.SAVED, k)) for k, _ in differ
            ):
                return more, fewer
    return run.unlike.table, None


def halves(records: PrivateRecords, own: pd.DataFrame, other: pd.DataFrame) -> list[pd.DataFrame]:
    """Two tables that take half of their units from each."""
    first = records.first_half
    return [pd.concat([other[one], own[~one]]).sort_index() for one in (first, ~first)]


def _on_four_files(
    run: NoisyRun, table: pd.DataFrame, own: pd.DataFrame | None = None, **plan: Any
) -> RunPair:
    records = run.base.records
    assert records is not None
    mixed = halves(records, records.frame if own is None else own, table)
    base, other, *rest = (_followed(run, one, **plan) for one in (own, table, *mixed))
    return RunPair(base, other, tuple(rest))


def _followed(run: NoisyRun, table: pd.DataFrame | None = None, **plan: Any) -> Dataflow:
    """Nothing once the time is up, so that the finding is still made."""
    with suppress(Stopped):
        return run.base.replay(table, **{"followed": (), **plan}).own.ending.dataflow
    return {}
