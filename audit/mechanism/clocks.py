"""Checks that what the search drops as a clock or a counter does not carry the data."""

import math
import time
from collections.abc import Sequence

import numpy as np

from dpaudit.attacks.outputs.features import Feature, Floats, Kind
from dpaudit.audit.engine.drawing import Subject, hushed, outcome
from dpaudit.audit.engine.game import Game
from dpaudit.audit.engine.sampler import Sampler
from dpaudit.audit.runtime.seeding import reseed

# Each table follows each table 12 times. Two such groups fall apart by chance 1 time in a million.
_ORDER = np.array([0, 0, 1, 1] * 12 + [0])
_MOST_PAIRS = 4
# The check takes at most a tenth of the runs, if it can.
_RUNS_PER_PAIR = 10 * len(_ORDER)
# A clock counts seconds or their thousandths, to within this many powers of 1,000.
_PACE_ERROR = 0.05


def moved_by_the_data(sampler: Sampler, pairs: Sequence[Game]) -> list[Feature]:
    """The numbers that rise at each call, by a step that tells the tables of a pair apart."""
    features = sorted((f for f in sampler.pilot.drifting if f.kind is Kind.NUMBER), key=repr)
    if not features:
        return []
    count = min(max(sampler.budget.left // _RUNS_PER_PAIR, 1), _MOST_PAIRS)
    tasks = [(pair, features, sampler.budget.judge.seed) for pair in pairs[:count]]
    sampler.budget.spend(len(tasks) * len(_ORDER), "screening")
    moved = np.zeros(len(features), dtype=bool)
    for found in sampler.runner.map(_moved, tasks):
        moved |= found
    return [feature for feature, found in zip(features, moved, strict=True) if found]


def _moved(subject: Subject, task: tuple[Game, list[Feature], int]) -> list[bool]:
    pair, features, seed = task
    rng = reseed(subject.target, np.random.SeedSequence(seed))
    calls = [subject.caller(table, rng) for table in pair.tables(subject.data)]
    outputs, times = [], []
    with hushed():
        for side in _ORDER:
            outputs.append(subject.kept(outcome(calls[side])))
            times.append(time.perf_counter())
        values = subject.sample(outputs, features).matrix(features)
    return [_shows_table(np.diff(row), times[-1] - times[0]) for row in values]


def _shows_table(steps: Floats, seconds: float) -> bool:
    # The steps of a true clock are the running time, which is a side channel.
    if (steps > 0).all() and seconds > 0:
        pace = math.log(steps.sum() / seconds, 1000)
        if pace > -0.5 and abs(pace - round(pace)) < _PACE_ERROR:
            return False
    for before in (0, 1):
        groups = (steps[(_ORDER[:-1] == before) & (_ORDER[1:] == after)] for after in (0, 1))
        lower, higher = sorted(groups, key=np.min)
        if not lower.max() * (1 + 1e-6 * np.sign(lower.max())) < higher.min():
            return False
    return True
