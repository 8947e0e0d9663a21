"""Writes the report of a whole script: its findings, its bill, and what it takes to be public."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.location import Location, published_path
from dpaudit.audit.core.report import Report
from dpaudit.audit.core.section import Section
from dpaudit.audit.render.figures import Grid, Plot, Series
from dpaudit.audit.training.checks.findings import Findings, listing
from dpaudit.audit.training.checks.projection import whole_run
from dpaudit.audit.training.checks.reporting import (
    ALWAYS_UNTESTED,
    PREMISES_ONLY,
    files_read,
    provenance_of,
)
from dpaudit.audit.training.pipeline.naming import saved_names
from dpaudit.audit.training.pipeline.noise import NoisyRun
from dpaudit.audit.training.pipeline.recording.plan import SharePlan
from dpaudit.audit.training.pipeline.records import PrivateRecords
from dpaudit.audit.training.pipeline.spending import Cost
from dpaudit.audit.training.pipeline.steps import kind_of
from dpaudit.audit.training.pipeline.verdict import Spent
from dpaudit.audit.training.probe.outcome import TOLERANCE
from dpaudit.audit.training.process import ScriptRun

_MOST_POINTS, _MOST_ROUNDS = 200, 2**20


@dataclass
class Examination:
    """All that is known so far."""

    findings: Findings
    records: PrivateRecords | None
    epsilon: float | None
    delta: float | None
    run: NoisyRun | None = None
    spent: Spent | None = None
    failure: str | None = None
    only_spends: bool = False
    """Whether the noisy sums are all that the records reach."""
    overspent: bool = False
    shares: SharePlan | None = None
    steps_fail: bool = False
    """Whether the steps, each taken by itself, could not be cleared."""


def write_report(request: ScriptRun, seen: Examination, runs: int) -> Report:
    findings, judge, records = seen.findings, seen.findings.judge, seen.records
    if seen.epsilon is not None:
        judge.claim = Claim(seen.epsilon, seen.delta or 0.0, unit=records.unit if records else None)
    judge.delta = seen.delta or 0.0
    findings.hand_over()
    section = Section(_scope(request, seen)) + (
        _bill(seen.spent, seen.epsilon or 0.0) if seen.spent else Section()
    )
    if seen.spent and not (findings.causes or findings.doubts):
        section += _power(request, seen.spent, seen.epsilon or 0.0)
    if seen.run and request.data is None:
        section += files_read(request, seen.run.base.recording.ending.read)
    return judge.report(
        "training",
        runs=runs,
        untested=dict.fromkeys([*findings.untested, *_gaps(request, seen), *ALWAYS_UNTESTED]),
        notes=[*section.notes, *findings.notes],
        warnings=[*(records.warnings if records else ()), *findings.warnings],
        details=section.details,
        grids=section.grids,
        plots=section.plots,
        provenance=provenance_of(request),
    )


def _scope(request: ScriptRun, seen: Examination) -> dict[str, Any]:
    run, unit = seen.run, "persons" if request.unit else "records"
    public = [] if request.secret_size else [f"the number of {unit}"]
    if run and run.resizing and not request.secret_size:
        public.append("the number of rows that are trained on")
    public += map(published_path, request.public)
    private = "the rows that noisy steps read, in any copy or slice"
    if request.data:
        private = f"those of {published_path(request.folder / request.data)}"
    if seen.spent and not seen.spent.run.steps.coin_sites and len(seen.spent.mus):
        private += ", and a neighbour has zero in the place of one's contribution"
    ending = run and run.base.recording.ending
    files = {keys[:1] for keys in ending.outputs} if ending else set()
    return {
        "private": private,
        "public": public,
        "method": "replay",
        "ranks": ending.ranks.count if ending else 1,
        "steps": len(run.steps) if run else 0,
        "stopped_early": bool(ending and ending.stopped),
        "outputs": saved_names(request, run, files) if run else [],
    }


def _gaps(request: ScriptRun, seen: Examination) -> Iterator[str]:
    if seen.run and seen.run.base.recording.ending.stopped:
        yield f"Everything after step {len(seen.run.steps):,}, and the files that are written then."
    known = np.flatnonzero(seen.spent.contributions.measured > 0) if seen.spent else [0]
    if seen.spent and 0 < (last := max(known, default=-1) + 1) < 0.75 * len(seen.spent.mus):
        yield f"A clip norm that changes after step {last:,} while the noise does not."
    if seen.run and (changes := seen.run.changes):
        kept = {changes.records.unit, *changes.records.fixed, *changes.roles}
        if names := [name for name in changes.frame if name not in kept]:
            yield f"Columns that are constant or name their rows: {listing(names)}."
    if request.unit:
        yield "Persons with more rows than any in the file."
    if request.data is None and seen.run and seen.run.base.plan.ranks:
        yield "Shards that overlap in part, or in another order. Give --data for that."
    if request.data is None:
        yield "What the script does with private records outside its steps. Give --data for that."
    elif request.outputs:
        yield "Outputs that --output does not name."


def _bill(spent: Spent, epsilon: float) -> Section:
    """Each row has the ε that its line would spend alone."""
    steps, recording, rates = spent.run.steps, spent.run.base.recording, spent.worst.likely
    rows: dict[Any, dict[str, Any]] = {}
    lines = [recording.line(site) for site in steps.firsts["site"]]
    for line in dict.fromkeys(lines):
        own = np.array([one == line for one in lines])
        mu = spent.shown(float(spent.mus[own].max()))
        rows[line, "steps"] = {
            "distribution": "Gaussian" + ", correlated" * (spent.covariance.precision is not None),
            "count": int(own.sum()),
            "sample_rate": float(f"{rates[own].max():.3g}") if steps.coin_sites else None,
            "noise_multiplier": float(f"{1 / mu:.3g}") if mu else None,
            "epsilon": spent.shown(spent.steps_cost(rates * own).epsilon(spent.delta)),
        }
    for line in dict.fromkeys(map(recording.line, sorted(steps.statistic_sites))):
        sites = frozenset(site for site in steps.statistic_sites if recording.line(site) == line)
        sums = [at for at in steps.statistics if int(recording.sums["site"][at]) in sites]
        rows[line, "statistics"] = {
            "distribution": kind_of(recording, sums[0]).value,
            "count": len(sums),
            "sample_rate": None,
            "noise_multiplier": None,
            "epsilon": spent.shown(spent.with_statistics(Cost([]), 1, sites).epsilon(spent.delta)),
        }
    wheres = [line and Location.of(*line) for line, _ in rows]
    places = [
        (where.to_dict() if where else {"file": None, "line": None}) | row
        for where, row in zip(wheres, rows.values(), strict=True)
    ]
    total = spent.shown(spent.likely.epsilon(spent.delta))
    roughly = "" if spent.contributions.levelled or not len(steps) else ", to within a factor of 2"
    caption = f"Together they spend {total:.3g} of {epsilon:.3g}{roughly}."
    columns = "Where", "Noise", "Sums", "Sample rate", "Noise multiplier", "ε alone"
    cells = (
        [
            str(where or ""),
            noise,
            f"{count:,}",
            *("" if v is None else f"{v:g}" for v in figures),
        ]
        for where, (noise, count, *figures) in zip(
            wheres, map(dict.values, rows.values()), strict=True
        )
    )
    details = {
        "places": places,
        "epsilon": total,
        "claimed_epsilon": epsilon,
        "at_delta": spent.delta,
    }
    return Section(
        {"bill": details}, (Grid("Bill", columns, cells, caption),), tuple(_plots(spent))
    )


def _plots(spent: Spent) -> Iterator[Plot]:
    if len(steps := np.flatnonzero(spent.contributions.at_the_norm(spent.mus))):
        steps = steps[np.unique(np.linspace(0, len(steps) - 1, _MOST_POINTS).astype(int))]
        series = [Series("measured", steps + 1, (1 / spent.mus[steps]).round(3))]
        yield Plot("Noise multiplier over the run", "step", "noise multiplier", series)


def _power(request: ScriptRun, spent: Spent, epsilon: float) -> Section:
    notes, contributions = [PREMISES_ONLY], spent.contributions
    fault: float | None = TOLERANCE**2 * epsilon
    if not contributions.exact:
        fault = max(TOLERANCE * epsilon, spent.shown(spent.likely.scaled(2).epsilon(spent.delta)))
        notes.append("No record could be left out, so a record may move a step up to twice as far.")
    elif len(spent.mus) and not contributions.levelled:
        fault = None
        notes.append(
            "Canaries did not level off at one clip norm, so other records may move a step further."
        )
    section = Section({"smallest_fault": {"epsilon": fault, "delta": None}}, notes=tuple(notes))
    stopped = spent.run.base.recording.ending.stopped and not request.secret_size
    # Correlated noise has its own scale in each step, so later steps cannot be foretold.
    stopped &= spent.covariance.precision is None
    if stopped and contributions.levelled and spent.run.steps.coin_sites:
        whole = _whole_run(request, spent)
        section += whole if whole.notes else Section(notes=(_lasts_for(spent, epsilon),))
    return section


def _whole_run(request: ScriptRun, spent: Spent) -> Section:
    steps, ending = spent.run.steps, spent.run.base.recording.ending
    last = 1 / float(spent.mus[-1]), float(spent.worst.likely.max())

    def epsilon_with(more: int) -> float:
        cost = replace(spent.likely, phases=[*spent.likely.phases, (*last, more)])
        return cost.epsilon(spent.delta)

    target, length = ending.target or (None, None)
    # A step may join several batches, each from one turn of the loop.
    ends = steps.firsts["tosses"]
    batches = max(1, round(float(np.median(np.diff(ends))))) if len(ends) > 1 else 1
    by_loops = ending.loop_turns and ending.loop_turns // batches
    return whole_run(len(steps), by_loops, length, epsilon_with, request.epsilon or target)


def _lasts_for(spent: Spent, epsilon: float) -> str:
    from scipy.optimize import brentq

    sigma, rate = 1 / float(spent.mus[-1]), float(spent.worst.likely.max())

    def excess(exponent: float) -> float:
        cost = spent.with_statistics(Cost([(sigma, rate, int(2**exponent))]), 1)
        return cost.epsilon(spent.delta) - epsilon

    most = math.log2(_MOST_ROUNDS)
    if excess(most) < 0:
        return "At the noise measured, the claim holds for over a million steps."
    steps = 0 if excess(0) > 0 else int(2 ** brentq(excess, 0, most, xtol=0.01))
    return f"At the noise measured, the claim holds for about {steps:,} steps."
