"""After the script has ended: probe its copies, and weigh all that was seen."""

import signal
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.report import Cause, Report
from dpaudit.audit.runtime.clock import current_clock, running_clock
from dpaudit.audit.training.checks.claims import claim_for, script_delta
from dpaudit.audit.training.checks.findings import Findings
from dpaudit.audit.training.checks.fit import FitCheck
from dpaudit.audit.training.checks.fits import split_by_model, split_into_fits
from dpaudit.audit.training.checks.other_training import (
    OtherTraining,
    set_baseline_aside,
    set_unfed_aside,
    weigh_other_training,
    weigh_together,
)
from dpaudit.audit.training.checks.randomness import weigh_seeds
from dpaudit.audit.training.checks.records import RecordIndex
from dpaudit.audit.training.checks.reporting import CUT_SHORT, report_nothing_private, write_report
from dpaudit.audit.training.checks.resuming import checkpoints_read, earlier_phases, written_beside
from dpaudit.audit.training.probe.influence import Influences
from dpaudit.audit.training.probing import ScriptProber
from dpaudit.audit.training.process import ScriptRun
from dpaudit.audit.training.real_run import RealRun
from dpaudit.audit.training.watch.log import LoggedStep, RunLog

# For a script that was stopped before it had named its own. An accountant answers for every δ.
_USUAL_DELTA = 1e-5
_MOST_FITS_RUN_AGAIN = 3
_SEVERAL_PROCESSES = (
    "The script trains in several processes, whose gradients and noise are joined outside the one "
    "that is watched."
)
# A sweep has a few models. Rounds of local training restart from the server's many times.
_MANY_MODELS = 5
_NOT_DP_SGD = (
    "That is not DP-SGD, whose premises are all that this audit tests. Give the training as a "
    "function to `dpaudit model` or `dpaudit mechanism`."
)


def examine(request: ScriptRun, run: RealRun) -> tuple[dict[str, Any], bool]:
    """The report, and whether the audit was cut short."""
    with running_clock(None) as clock, ExitStack() as stack:
        # The caller keeps the time. It makes the stop file, and then sends this signal.
        signal.signal(signal.SIGINT, lambda *_: setattr(clock, "interrupted", True))
        clock.interrupted |= request.stop_file.exists()
        stack.callback(run.dismiss)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        report = _examine(request, run, stack)
        return report.to_dict(), clock.cut_short or run.watcher.log.stopped_by_clock


def _examine(request: ScriptRun, run: RealRun, stack: ExitStack) -> Report:
    log = run.watcher.log
    if log.processes > 1:
        return report_nothing_private(request, log, [], _SEVERAL_PROCESSES)
    delta = request.delta or script_delta(log)
    if delta is None and log.stopped_by_clock and request.epsilon is None:
        delta = _USUAL_DELTA
    judge = Judge(None, confidence=request.confidence, seed=request.seed, delta=delta or 0.0)
    steps, unfed = set_unfed_aside(log.steps)
    alongside = set_baseline_aside(steps, partial(_influences, run))
    sources = RecordIndex(log, run.watcher.populations.tables)
    for own in split_by_model(steps).values():
        sources.link_copies(own)
    checks = _checks_for(request, log, steps, delta, judge)
    if delta is None and any(check.fit.declares_noise for check in checks):
        raise _no_delta()
    prober = stack.enter_context(closing(ScriptProber(run, checks)))
    prober.probe_all()
    if reason := _why_not_dp_sgd(log, checks):
        return report_nothing_private(request, log, checks, reason)
    judged = _those_with_a_claim(request, checks, delta)
    if not judged or delta is None:
        return report_nothing_private(request, log, checks)
    _note_earlier_steps(request, log, judged[0])
    for check in judged:
        check.weigh(prober.step_of)
    if not request.secret_seed:
        _look_for_a_fixed_seed(judged, prober, log)
    prober.close()
    others = [OtherTraining.of(one.fit.steps, one) for one in checks if one not in judged]
    others += [*map(OtherTraining.of, _alike(unfed)), *alongside]
    # What follows weighs certain facts only, so it needs no share of the chance of error.
    whole = Findings(judge, 0)
    private = [step for check in judged for step in check.fit.steps]
    weigh_other_training(others, judged, sources, _influences(run, private).of, whole)
    if not any(check.findings.causes for check in judged):
        weigh_together(judged, sources, delta, whole)
    if log.stopped_by_clock or current_clock().cut_short:
        whole.doubts.append(CUT_SHORT)
    return write_report(request, log, checks, judged, delta, whole)


def _note_earlier_steps(request: ScriptRun, log: RunLog, first: FitCheck) -> None:
    written = written_beside(request, log.files_read)
    files = checkpoints_read(request, log.files_read, written, stopped=log.stopped_early)
    history, taken = first.claim.history if first.claim else [], len(first.fit.steps)
    first.earlier = earlier_phases(request, files, history, taken, first.findings)


def _look_for_a_fixed_seed(judged: list[FitCheck], prober: ScriptProber, log: RunLog) -> None:
    """One is a finding for the whole script."""
    for one in sorted(judged, key=lambda one: -len(one.fit.steps))[:_MOST_FITS_RUN_AGAIN]:
        if any(Cause.RANDOMNESS in check.findings.causes for check in judged):
            return
        weigh_seeds(one.findings, one.outcomes, prober.run_again, one.secret_rate, log.seed_lines)


def _influences(run: RealRun, private: list[LoggedStep]) -> Influences:
    request, log = run.request, run.watcher.log
    if log.stopped_by_clock:
        request = replace(request, max_steps=len(log.steps))
    tell = partial(request.tell, "Running the script again", 0, None)
    return Influences(request, private, run.seconds, tell)


def _alike(steps: list[LoggedStep]) -> list[list[LoggedStep]]:
    groups: dict[object, list[LoggedStep]] = {}
    for model, own in split_by_model(steps).items():
        for step in own:
            groups.setdefault((model, step.kind), []).append(step)
    return list(groups.values())


def _checks_for(
    request: ScriptRun, log: RunLog, steps: list[LoggedStep], delta: float | None, judge: Judge
) -> list[FitCheck]:
    fits = split_into_fits(steps)
    checks = []
    for fit in fits:
        claim = None if delta is None else claim_for(fit, fits, log, delta, request.epsilon)
        checks.append(FitCheck(fit, claim, delta, Findings(judge, 1 / len(fits))))
    for check in checks:
        for step in check.fit.steps:
            after = log.steps[step.index + 1 : step.index + 4]
            sigmas = [
                s.noise_multiplier for s in after if s.opening == step.opening and not s.reused
            ]
            if mus := [1 / sigma for sigma in sigmas if sigma]:
                check.companions[step.index] = sum(mu**2 for mu in mus) ** 0.5
    return checks


def _those_with_a_claim(
    request: ScriptRun, checks: list[FitCheck], delta: float | None
) -> list[FitCheck]:
    """The private fits. If none is, a claim must be about the longest that could be probed."""
    private = _private_fits(checks)
    if not private and not any(check.unprobed for check in checks):
        bare = [one for one in checks if any(o.probe.exposure for o in one.outcomes)]
        claimed = [one for one in bare if request.epsilon is not None or one.claim]
        private = sorted(claimed, key=lambda check: len(check.fit.steps))[-1:]
    if private and not any(check.claim for check in private):
        if request.epsilon is not None:
            raise _no_delta()
        raise InputError(
            f"{request.script.name} has no Opacus accountant that reports a finite ε, so there "
            "is no claim to test. Give the one that it makes, such as --epsilon 3 --delta 1e-5."
        )
    return [check for check in private if check.claim]


def _no_delta() -> InputError:
    return InputError(
        "The script gave Opacus no δ, and ε means nothing without one. Give it, such as "
        "--delta 1e-5."
    )


def _private_fits(checks: Sequence[FitCheck]) -> list[FitCheck]:
    """Those that add noise, or say that they do. Random masks and augmentation give way to them."""
    for test in (_is_noisy_descent, lambda check: check.private):
        if found := list(filter(test, checks)):
            return found
    return []


def _is_noisy_descent(check: FitCheck) -> bool:
    if check.fit.declares_noise:
        return any(step.noise_multiplier for step in check.fit.steps)
    probes = [outcome.probe for outcome in check.outcomes]
    if any(probe.stored_noise is not None for probe in probes):
        return True
    clipped = any(probe.noised and probe.effect and probe.effect.saturated for probe in probes)
    return clipped or (check.private and not all(step.ordinary for step in check.fit.steps))


def _why_not_dp_sgd(log: RunLog, checks: Sequence[FitCheck]) -> str | None:
    """Steps without noise refute the claim only if the noise cannot be anywhere else."""
    outcomes = [outcome for check in checks for outcome in check.outcomes]
    bare = [o.probe.exposure and o.probe.stored_noise is None for o in outcomes if not o.probe.deaf]
    if not bare or not all(bare) or any(step.setting for step in log.steps):
        return None
    models = len({check.fit.model for check in checks})
    if any(outcome.probe.noised for outcome in outcomes) and models < _MANY_MODELS:
        return None
    tables = {step.population for check in checks for step in check.fit.steps}
    if models > 1 and (len(tables) > 1 or log.drew_afterwards):
        return (
            f"The script trains {models:,} models or local copies without noise in their steps, as "
            f"federated averaging and PATE do. Noise may come where they are joined. {_NOT_DP_SGD}"
        )
    probed = {step for check in checks if check.outcomes for step in check.fit.steps}
    if all(step.ordinary for step in probed) and not all(step.ordinary for step in log.steps):
        return (
            "Only ordinary training without noise could be probed, which may be pre-training or a "
            "baseline. Feed the private steps from a torch DataLoader."
        )
    if log.stopped_early and all(step.ordinary for step in log.steps):
        return (
            "The script was stopped during ordinary training without noise, which may be "
            "pre-training or a baseline. Let it run on to its private steps."
        )
    if log.drew_afterwards:
        return (
            "The steps get no noise, but the script draws random numbers after the last one, as "
            f"output perturbation does. {_NOT_DP_SGD}"
        )
    return None
