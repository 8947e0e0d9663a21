"""Writes the report: what the checks found, how much was seen, and how closely."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dpaudit.audit.core import provenance
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.location import located_from
from dpaudit.audit.core.report import Cause, Report
from dpaudit.audit.core.section import Section
from dpaudit.audit.render.figures import Grid, Plot, Series, histogram_plot
from dpaudit.audit.runtime.clock import current_clock
from dpaudit.audit.training.checks.diagnosis import is_public, published
from dpaudit.audit.training.checks.findings import Findings, listing
from dpaudit.audit.training.checks.fit import USE_AUDIT_STEP, FitCheck
from dpaudit.audit.training.checks.projection import whole_run
from dpaudit.audit.training.checks.steps import trusted_effects
from dpaudit.audit.training.probe.outcome import TOLERANCE, ProbedStep
from dpaudit.audit.training.process import NEEDS_REPLAY, ScriptRun
from dpaudit.audit.training.watch.files import files_from_before, public_names
from dpaudit.audit.training.watch.log import RunLog

ALWAYS_UNTESTED = (
    "Records unlike the canaries that were tried, and leaks through overflow, NaN or rounding.",
    "The quality of the random number generator.",
)
_SCOPE = {
    "private": "the rows that noisy steps read, in any copy or slice",
    "public": ["the number of records"],
}
_NO_PRIVATE_STEP = (
    "No step was seen that adds noise to a batch from a torch DataLoader, in the script's own "
    "process."
)
CUT_SHORT = "The audit was stopped before it had seen and tested the whole run. Give it more time."
_NAMES_ROWS = (
    "This report names the rows that canaries were made from by number, and no value of them."
)
_UNTESTED = (
    "Steps between those that were probed, except for their batches, accounts and size.",
    "What the script does with private records outside its steps: preprocessing, tuning, choosing "
    "a checkpoint, and printing losses.",
    *ALWAYS_UNTESTED,
)
PREMISES_ONLY = (
    "This audit tests the premises from which ε is computed. It does not attack the finished "
    "model, so it gives no lower bound on ε."
)
_MOST_ROWS, _MOST_FILES = 6, 100


def write_report(
    request: ScriptRun,
    log: RunLog,
    checks: list[FitCheck],
    judged: list[FitCheck],
    delta: float,
    whole: Findings,
) -> Report:
    """`judged` are the fits with a claim, already weighed. `whole` is about all the steps."""
    main = max(judged[::-1], key=lambda one: (bool(one.findings.causes), bool(one.outcomes)))
    assert main.claim is not None
    judge = whole.judge
    judge.claim = Claim(main.claim.epsilon, delta)  # That of the fit which is at fault, if any is.
    parts = [main.findings, *(check.findings for check in judged if check is not main), whole]
    if main.findings.causes <= {Cause.RANDOMNESS}:
        parts.insert(0, parts.pop())  # A fixed seed must not hide a fault of the algorithm.
    for check in judged:
        # Of many fits only some are probed, as only some steps of one fit are.
        if check is not main and not check.outcomes:
            check.findings.doubts.clear()
    with located_from(request.folder):
        for part in parts:
            part.hand_over()
    probed = sum(len(check.outcomes) for check in judged)
    stopper = "the audit" if log.stopped_by_clock else "--max-steps"
    ending = f", where {stopper} stopped the script" if log.stopped_early else ""
    notes = [f"Watched {len(log.steps):,} steps{ending}, and probed {probed}."]
    more = _whole_run(request, log, main) + files_read(request, log.files_read)
    details = _details(log, main) | dict(more.details)
    notes += more.notes
    if any(part.doubts for part in parts) and all(part.doubts_only_steps for part in parts):
        details[NEEDS_REPLAY] = sum(len(check.fit.steps) for check in judged)
    share = detectable_share(main.outcomes)
    if share and not any(findings.causes or findings.doubts for findings in parts):
        details["smallest_fault"] = {"epsilon": main.epsilon_with_noise(share), "delta": None}
    if not any(findings.causes for findings in parts):
        notes += [*power_notes(main.outcomes), PREMISES_ONLY]
    if main.outcomes:
        notes.append(_NAMES_ROWS)
    return judge.report(
        "training",
        runs=_trials(checks),
        untested=dict.fromkeys([*(u for d in parts for u in d.untested), *_gaps(log)]),
        notes=dict.fromkeys([*notes, *(note for findings in parts for note in findings.notes)]),
        warnings=dict.fromkeys([*(w for d in parts for w in d.warnings), *_warnings(log, main)]),
        details=details,
        grids=noise_grid(main.outcomes),
        plots=step_plots(main.outcomes),
        provenance=provenance_of(request),
    )


def files_read(request: ScriptRun, read: Mapping[str, int]) -> Section:
    """For an audit that was not told which of them is private."""
    files = [one for one in files_from_before(request, read) if one.exists()]
    if not (names := public_names(request, files)[:_MOST_FILES]):
        return Section()
    note = (
        f"The script read {listing(names)}. Name the private file or folder with --data, to test "
        "all that the script does with it."
    )
    return Section({"files_read": names}, notes=(note,))


def _whole_run(request: ScriptRun, log: RunLog, main: FitCheck) -> Section:
    if not log.stopped_early or main.findings.causes - {Cause.RANDOMNESS}:
        return Section()
    steps, target = main.fit.steps, log.targets[-1] if log.targets else None
    batches = sum(len(step.batches) for step in steps)
    by_loops = log.loop_turns and round(log.loop_turns * len(steps) / max(batches, 1))
    claimed = request.epsilon or (target.epsilon if target else None)
    by_target = target.length if target else None
    return whole_run(len(steps), by_loops, by_target, main.epsilon_with_more_steps, claimed)


def _gaps(log: RunLog) -> Iterator[str]:
    if log.stopped_early:
        yield f"Everything after step {len(log.steps):,}, and the ε of the whole run."
    yield from _UNTESTED


def _warnings(log: RunLog, main: FitCheck) -> Iterator[str]:
    assert main.claim is not None
    epsilon = main.claim.epsilon
    if log.targets and epsilon > 1.02 * (target := max(t.epsilon for t in log.targets)):
        yield f"The noise was calibrated for ε = {target:.3g}, but the claim is {epsilon:.3g}."


def _details(log: RunLog, main: FitCheck) -> dict[str, Any]:
    sampling = main.sampling
    return {
        **_SCOPE,
        "steps": len(log.steps),
        "stopped_early": log.stopped_early,
        "records": sampling and sampling.records,
        "sample_rate": sampling and sampling.mean_rate,
        "recomputed_epsilon": main.recomputed_epsilon,
        "probes": probe_rows(main.outcomes),
    }


def report_nothing_private(
    request: ScriptRun, log: RunLog, checks: list[FitCheck], reason: str | None = None
) -> Report:
    claim = None if request.epsilon is None else Claim(request.epsilon, request.delta or 0.0)
    failures = [line for check in checks for line in check.lost_probes()]
    seen = f"{len(log.steps):,} updates and {log.batches:,} batches from a torch DataLoader"
    judge = Judge(claim, confidence=request.confidence, seed=request.seed)
    judge.cannot_clear(reason or _NO_PRIVATE_STEP)
    if log.stopped_by_clock or current_clock().cut_short:
        judge.cannot_clear(CUT_SHORT)
    read = files_read(request, log.files_read)
    details = {**_SCOPE, "steps": len(log.steps), "stopped_early": log.stopped_early}
    if log.processes > 1:
        details[NEEDS_REPLAY] = None
    elif reason is None and (claim or log.accountants):
        details[NEEDS_REPLAY] = len(log.steps)
    return judge.report(
        "training",
        runs=_trials(checks),
        untested=["Noise, clipping, sampling and accounting.", *dict.fromkeys(failures)],
        notes=[f"Watched {seen}. {USE_AUDIT_STEP}", *read.notes],
        details=details | dict(read.details),
        provenance=provenance_of(request),
    )


def _trials(checks: list[FitCheck]) -> int:
    return sum(outcome.trials for check in checks for outcome in check.outcomes)


def provenance_of(request: ScriptRun) -> dict[str, Any]:
    script = request.folder / request.script
    if request.secret_seed:  # A hash of the script would confirm a guess at its seed.
        arguments = provenance.without_seeds(request.arguments)
        return provenance.record(arguments=arguments, max_steps=request.max_steps)
    return provenance.record(
        target=script, arguments=request.arguments, max_steps=request.max_steps
    )


def probe_rows(probes: Sequence[ProbedStep]) -> list[dict[str, Any]]:
    """One for each probe. The noise multiplier is the noise over one record's largest effect."""
    shown = {one: published(one, effect) for one, effect in trusted_effects(probes).items()}
    return [
        {
            "step": probed.number,
            "noise_multiplier": effect and 1 / effect.mu,
            "noise_multiplier_upper": effect and 1 / effect.mu_lower,
            "needed_noise_multiplier": 1 / probed.allowed,
            "canary": effect and str(effect.canary),
            "clip_norm_reached": effect and effect.saturated,
            "trials": probed.trials,
        }
        for probed in probes
        for effect in [shown.get(probed)]
    ]


def _measured(probes: Sequence[ProbedStep]) -> list[dict[str, Any]]:
    return [row for row in probe_rows(probes) if row["noise_multiplier"]]


def power_notes(probes: Sequence[ProbedStep]) -> Iterator[str]:
    """How small a fault would have been found."""
    measured = _measured(probes)
    if not measured:
        return
    best = max(
        measured, key=lambda row: row["needed_noise_multiplier"] / row["noise_multiplier_upper"]
    )
    tolerance = TOLERANCE + max(probed.rounding for probed in probes)
    slack = 1 - best["needed_noise_multiplier"] / (tolerance * best["noise_multiplier_upper"])
    yield (
        f"At step {best['step']:,}, the noise multiplier measured {best['noise_multiplier']:.3g}, "
        f"and may be up to {best['noise_multiplier_upper']:.3g}, where the claim needs "
        f"{best['needed_noise_multiplier']:.3g}. With {math.ceil(100 * max(slack, 0.01))}% less "
        "noise than it has, that step would have been refuted."
    )
    if not any(row["clip_norm_reached"] for row in measured):
        yield (
            "Canaries did not level off at one clip norm, so other records may move a step further."
        )


def detectable_share(probes: Sequence[ProbedStep]) -> float | None:
    """The share of the noise that the claim needs, below which a step would have been refuted."""
    shares = [effect.mu_lower / effect.mu for effect in trusted_effects(probes).values()]
    if not shares:
        return None
    tolerance = TOLERANCE + max(probed.rounding for probed in probes)
    return max(shares) / tolerance


def noise_grid(probes: Sequence[ProbedStep]) -> Iterator[Grid]:
    measured = _measured(probes)
    if not measured:
        return
    worst = max(measured, key=lambda row: row["needed_noise_multiplier"] / row["noise_multiplier"])
    stride = math.ceil(len(measured) / (_MOST_ROWS - 2))
    shown = [r for r in measured if r in measured[::stride] or r is worst or r is measured[-1]]
    keys = ("noise_multiplier", "noise_multiplier_upper", "needed_noise_multiplier")
    yield Grid(
        "Noise multiplier at probed steps",
        ["step", "measured", "at most", "needed"],
        [[f"{row['step']:,}", *(f"{row[key]:.3g}" for key in keys)] for row in shown],
        "The noise's standard deviation, over the furthest that one record moved the step.",
    )


def step_plots(probes: Sequence[ProbedStep]) -> Iterator[Plot]:
    for one, effect in trusted_effects(probes).items():
        if one.scores and is_public(one, effect):
            present = "with the canary" + (f" ({one.copies} copies)" if one.copies > 1 else "")
            yield histogram_plot(
                f"Step {one.number:,} on both neighbours",
                "along its gradient, in deviations of the noise",
                {"without the canary": one.scores.non_members, present: one.scores.members},
            )
    measured = _measured(probes)
    if len(measured) > 1:
        steps = [row["step"] for row in measured]
        series = [
            Series("measured", steps, [row["noise_multiplier"] for row in measured], "points"),
            Series(
                "needed", steps, [row["needed_noise_multiplier"] for row in measured], "reference"
            ),
        ]
        yield Plot("Noise multiplier over the run", "step", "noise multiplier", series)
