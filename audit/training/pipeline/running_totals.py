"""Finds noise that is added to the running total of all gradients, as DP-FTRL's first form has it.

The differences of such sums tell as much as the sums do, and a record enters only some of them.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dpaudit.audit.training.pipeline.changes import Changes
from dpaudit.audit.training.pipeline.mixing import NoiseMixes
from dpaudit.audit.training.pipeline.recording.log import Rows, by_site
from dpaudit.audit.training.pipeline.recording.plan import RunPlan
from dpaudit.audit.training.pipeline.replays import BaseRun, Replay
from dpaudit.audit.training.pipeline.steps import NoisySteps

# A record in the first or the last batch tells nothing, so several places in the file are tried.
_PLACES = (0.4, 0.2, 0.6, 0.8)


def plan_if_running(base: BaseRun, changes: Changes | None, steps: NoisySteps) -> RunPlan | None:
    """None unless a record, once it has entered, moves the next steps by just as much."""
    if len(steps) < 3 or len(steps.sums) % len(steps):
        return None
    for replay in _single_records(base, changes, steps):
        moves = np.sqrt(np.add.reduceat(replay.moves()[steps.sums] ** 2, steps.starts))
        first = int(np.argmax(moves > 0))
        if not 0 < first < len(moves) - 1:
            continue
        if not np.isclose(moves[first + 1], moves[first], rtol=0.01, atol=0):
            return None
        restarts = np.flatnonzero((moves[:-1] > 0) & (moves[1:] == 0)) + 1
        if len(restarts):  # The record may be in the first batch after one, and hide it.
            restarts = np.arange(0, len(moves), np.gcd.reduce(restarts))
        tensors = Counter(base.recording.sums["site"][steps.sums[: steps.starts[1]]].tolist())
        return replace(base.plan, totals=dict(tensors), restarts=frozenset(restarts.tolist()))
    return None


def _single_records(base: BaseRun, changes: Changes | None, steps: NoisySteps) -> Iterator[Replay]:
    if changes and not steps.coin_sites:
        units = changes.records.units
        for place in _PLACES:
            yield base.replay(changes.turned(changes.roles, units[int(place * len(units))]))
    elif steps.batch_sites:
        for toss in range(1, len(_PLACES)):
            yield base.replay(flipped={steps.batch_sites[0]: range(toss, toss + 1)})


def earlier_sums(plan: RunPlan, sums: Rows) -> dict[int, int]:
    """For each running total, the sum that it goes on from."""
    return {
        int(own[number]): int(own[earlier])
        for site, own in by_site(sums).items()
        for number in range(len(own) if site in plan.totals else 0)
        if (earlier := plan.continued(site, number)) is not None
    }


def of_differences(mixes: NoiseMixes, base: BaseRun) -> NoiseMixes:
    earlier = earlier_sums(base.plan, base.recording.sums)
    return (
        mixes.less(np.array(list(earlier)), np.array(list(earlier.values()))) if earlier else mixes
    )
