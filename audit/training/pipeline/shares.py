"""Finds clients that each add a share of a round's noise, and tests that only the total is used."""

from dataclasses import replace

import numpy as np

from dpaudit.audit.training.pipeline.changes import Boldness
from dpaudit.audit.training.pipeline.noise import NoisyRun
from dpaudit.audit.training.pipeline.recording.log import Rows, SiteKind
from dpaudit.audit.training.pipeline.recording.plan import RunPlan, SharePlan
from dpaudit.audit.training.pipeline.replays import Changed

NOT_ONLY_THE_TOTAL = (
    "Several clients each add a share of the noise. One share is too little for the claim, and the "
    "audit could not show that only their total is used. Add the shares up with equal weights, "
    "and neither save a single share nor use it in any other way."
)
# Rounds of more clients than this are not told from a script that has a single round.
_MOST_STEPS = 200


def has_sums_for_a_cohort(run: NoisyRun) -> bool:
    """Whether there are enough noisy sums for each sampled client to have its own."""
    recording = run.base.recording
    sampled = [
        sum(toss.size * toss.chance for toss in tosses)
        for site in recording.sites(SiteKind.COINS, SiteKind.INDICES)
        if (tosses := recording.tosses_at(site)) and tosses[0].size * tosses[0].chance > 2
    ]
    is_of_persons = bool(run.changes and run.changes.records.unit)
    return is_of_persons and any(2 * len(run.steps.sums) > one for one in sampled)


def find_shares(run: NoisyRun) -> SharePlan | None:
    """Shares come from the same lines, and none of a round depends on the first one's noise."""
    steps, recording = run.steps, run.base.recording
    length = _independent_sums(run) if len(steps) and run.base.plan.shares is None else 0
    first = recording.sums[steps.sums[:length]][["site", "size"]].tolist()
    periods = (one for one in range(1, length // 2 + 1) if length % one == 0)
    tensors = next((one for one in periods if first[one:] == first[:-one]), 0)
    within_a_step = length <= np.append(steps.starts, len(steps.sums))[min(1, len(steps))]
    if not tensors or (within_a_step and not _record_moves_a_part(run)):
        return None
    if not within_a_step and _each_samples_the_file(run, length):
        return None
    clients, rounds = length // tensors, len(steps.sums) // length
    scales = tuple((steps.scales[steps.sums[:tensors]] * clients**0.5).tolist())
    plan = SharePlan(frozenset(site for site, _ in first), scales, clients)
    sizes = np.full(rounds, clients)
    for site in sorted(recording.sites(SiteKind.COINS, SiteKind.INDICES)):
        places = steps.sums.searchsorted([toss.sums for toss in recording.tosses_at(site)])
        if places[:2].tolist() == [0, length]:
            plan = replace(plan, clients=0, cohorts=site)
            sizes = np.diff(places, append=len(steps.sums)) // tensors
        elif len(places) == rounds * clients and site in steps.coin_sites:
            plan = replace(plan, coins=plan.coins | {site})
    return replace(plan, split=_second_clients(sizes[sizes > 0]))


def plan_for_totals(run: NoisyRun, shares: SharePlan) -> RunPlan | None:
    """None unless all stays the same when a total is split between the clients in another way."""
    base = run.base.varied(shares=replace(shares, split=()))
    if base.failed or base.recording.ending.ranks.strays:
        return None
    other = base.replay(shares=shares)
    differs = any(kind is not Changed.PRINTED for kind, _ in other.symptoms)
    return None if other.failed or differs or (other.moves() > 0).any() else base.plan


def _second_clients(sizes: Rows) -> tuple[int, ...]:
    """Another in each round, so that many clients' weights are compared with the first's."""
    return tuple(int(size > 1 and 1 + at % (size - 1)) for at, size in enumerate(sizes))


def _independent_sums(run: NoisyRun) -> int:
    """How many come before the first step that the first step's noise moves."""
    steps, most = run.steps, min(len(run.steps), _MOST_STEPS)
    bounds = np.append(steps.starts, len(steps.sums))
    nudged = frozenset(steps.sums[: bounds[1]].tolist())
    for count in dict.fromkeys((min(3, most), most)) if most > 1 else ():
        mus = steps.mus(run.base.replay(nudged=nudged, max_steps=run.max_steps(count)).moves())
        if (mus[1:] > 0).any():
            return int(bounds[np.argmax(mus[1:] > 0) + 1])
    return int(bounds[most])


def _each_samples_the_file(run: NoisyRun, length: int) -> bool:
    """Clients hold parts of it. Steps owe nothing to the weights if every gradient is clipped."""
    steps, records = run.steps, run.base.records
    if records is None or not steps.coin_sites:
        return False
    tosses = steps.batches[: steps.starts.searchsorted(length)]
    return all(toss and 2 * toss.size > len(records.frame) for toss in tosses)


def _record_moves_a_part(run: NoisyRun) -> bool:
    """A record is in one client's share, but moves all tensors of a model that has equal ones."""
    steps, changes = run.steps, run.changes
    if changes is None:
        return False
    rows = changes.records.units[0]
    table = changes.at_an_end(changes.frame, rows, changes.features, Boldness.WITHIN_RANGE, 1)
    moved = run.base.replay(table).moves()[steps.sums] > 0
    counts = np.add.reduceat(moved.astype(int), steps.starts)
    return bool((2 * counts <= np.diff(steps.starts, append=len(moved))).all())
