"""Runs in which a record's largest move varies while the noise stays, under claims that say so."""

from collections import Counter

from dpaudit import theory
from tests.audit.pipeline.cases import Pipeline, cases_of
from tests.audit.pipeline.scripts.scheduled import SCHEDULES


def scheduled(steps, schedule, *variants):
    # A fresh sample of fixed size amplifies as Poisson's does, at twice the move.
    sigma = 1 if "fixed_size" in variants else 2
    rate = 1 if {"full_batch", "shuffled"} & set(variants) else 0.1
    # At worst, a shuffled record is first in each pass of three steps.
    entered = range(0, steps, 3 if "shuffled" in variants else 1)
    counts = Counter(SCHEDULES[schedule](step / steps) for step in entered)
    curve = theory.dpsgd_schedule([(sigma / size, rate, count) for size, count in counts.items()])
    command = " ".join(["scheduled.py", str(steps), schedule, *variants])
    # Poisson samples would make up for the noise, so shuffling gets the blame.
    cause = "sampling" if "shuffled" in variants else "noise"
    return Pipeline(command, curve, cause if "low" in variants else None)


RUNS = [
    (12, "smooth"),
    (12, "drop"),
    (24, "restarts"),
    (12, "smooth", "single_coins"),
    (12, "smooth", "full_batch"),
    (12, "drop", "full_batch"),
    (12, "drop", "shuffled"),
    (3100, "drop"),
    (12, "warm_up"),
    (12, "warm_up", "full_batch"),
]
CASES = cases_of(
    [
        *(scheduled(*run, *fault) for run in RUNS for fault in ((), ("low",))),
        scheduled(12, "smooth", "fixed_size"),
    ]
)
