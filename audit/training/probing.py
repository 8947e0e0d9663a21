"""Decides, once the run is over, how deeply to probe each of the steps that were kept."""

import math
import statistics
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from dpaudit.attacks.gradients.plan import ProbeEffort, ProbePlan
from dpaudit.attacks.gradients.step import StepFailedError
from dpaudit.audit.runtime.clock import Stopped, current_clock
from dpaudit.audit.training.checks.fit import FitCheck
from dpaudit.audit.training.checks.randomness import is_dependent
from dpaudit.audit.training.checks.steps import BOUND_SHARE
from dpaudit.audit.training.probe.outcome import TOLERANCE, LostProbe, ProbedStep
from dpaudit.audit.training.probe.script_step import ScriptStep
from dpaudit.audit.training.probe.trial import CopyEndedError, CopyOrder
from dpaudit.audit.training.process import further_run
from dpaudit.audit.training.real_run import RealRun
from dpaudit.audit.training.watch.log import LoggedStep
from dpaudit.audit.training.watch.points import strangest_unprobed
from dpaudit.audit.training.watch.statements import clipping_line

_MOST_SECOND_RUNS, _MOST_DEEP_FITS, _MOST_FAILURES, _MOST_ATTEMPTS = 3, 3, 3, 4
# In seconds: for one trial, and for a second run that only reaches a step of odd size.
_LEAST_PATIENCE, _LONGEST_SECOND_RUN = 60, 60
# A seed that is read from the clock in whole seconds must have time to change.
_SECONDS_APART = 1.0


class ScriptProber:
    """The first and last steps of a fit get every attack, and those between a brief probe.

    One copy of the script runs at a time. The last stays open, for the membership game.
    """

    def __init__(self, run: RealRun, checks: list[FitCheck]) -> None:
        self._run, self._ended = run, time.monotonic()
        self._workload, self._effort = run.watcher.workload, run.points.effort
        self._planned = {check: self._probeable(check) for check in checks}
        self._copy, self._done = ExitStack(), 0
        self._open: ScriptStep | None = None
        self._probed: dict[int, tuple[ScriptStep, ProbePlan]] = {}
        self._crashing: set[tuple[str, float]] = set()

    def close(self) -> None:
        self._copy.close()
        self._open = None

    def probe_all(self) -> None:
        """Until the clock stops it. The fit with most steps comes first."""
        largest = sorted(self._planned, key=lambda check: -len(check.fit.steps))
        try:
            for rank, check in enumerate(largest):
                self._probe_fit(check, deep=rank < _MOST_DEEP_FITS)
                if check.outcomes and rank == 0 and not _is_at_fault(check):
                    self._probe_strangest(check)
        except Stopped:
            for check, steps in self._planned.items():
                check.unprobed = [step.index for step in steps if step.index not in self._probed]

    @contextmanager
    def step_of(self, probed: ProbedStep) -> Iterator[ScriptStep]:
        """For further trials. They count only if the copy was still sound after them."""
        earlier = self._probed[probed.step][0]
        try:
            if (step := self._open) is None or step.order != earlier.order:
                step = self._open_copy(earlier.order)
                step.follow(earlier)
            yield step
            step.check()
        except CopyEndedError as error:
            self.close()
            raise StepFailedError(error.args[0]) from None

    def run_again(self, probed: ProbedStep) -> ProbedStep | LostProbe:
        """The same step in a fresh interpreter."""
        self._run.request.tell("Looking for a fixed seed", 0, None)
        time.sleep(max(0.0, self._ended + _SECONDS_APART - time.monotonic()))
        step, plan = self._probed[probed.step]
        order = replace(step.order, forks=False, seeds_only=True)
        try:
            return self._attempt(order, replace(plan, effort=plan.effort.brief(), steps_left=1))
        except Stopped:
            return LostProbe(probed.step, "the audit was stopped")

    def _probeable(self, check: FitCheck) -> list[LoggedStep]:
        run = self._run
        kept = run.forks.keys() if run.can_fork else run.points.kept
        steps = [s for s in check.fit.steps if s.index in kept and _starts_with_batch(s)]
        if check.fit.unfed > 0.4:
            return []
        if run.can_fork or len(steps) <= _MOST_SECOND_RUNS:
            return steps
        changed = [step for step in steps[1:-1] if step.index in run.points.changes]
        return [steps[0], *changed[:1], steps[-1]]

    def _probe_fit(self, check: FitCheck, *, deep: bool) -> None:
        steps = self._planned[check]
        if deep and steps and math.isfinite(self._run.request.deadline):
            # A full probe that the clock cuts off would leave no evidence at all.
            self._probe(check, steps[0], self._effort.brief())
        for step in steps:
            if len(check.failures) >= _MOST_FAILURES and not check.outcomes:
                break
            first = all(outcome.step == step.index for outcome in check.outcomes)
            effort = self._effort if first else self._effort.again()
            if not any(outcome.probe.dependence for outcome in check.outcomes):
                effort = replace(effort, series=self._effort.series)
            if _is_at_fault(check) and step is not steps[-1]:
                continue  # The last step is enough to compare it with.
            if _is_at_fault(check) or is_dependent(check.outcomes) or not deep:
                effort = replace(effort.brief(), proofs=min(effort.proofs, 6))
            elif not first and step is not steps[-1]:
                effort = effort.brief()
            if any(outcome.probe.mixing for outcome in check.outcomes):
                # Without crowds, these steps would seem to make up for the one that was found.
                effort = replace(effort, crowds=self._effort.crowds)
            self._probe(check, step, effort)

    def _probe_strangest(self, check: FitCheck) -> None:
        """No fork waits before a lone odd step, so reaching it takes a second run."""
        step = strangest_unprobed(check.fit.steps, {one.index for one in self._planned[check]})
        if step is None or not _starts_with_batch(step):
            return
        if step.index * self._workload.seconds > _LONGEST_SECOND_RUN:
            reason = "it lies too far into the run, although the size of its update stands out"
            check.failures.append(LostProbe(step.index, reason))
        else:
            self._probe(check, step, self._effort.brief())

    def _probe(self, check: FitCheck, step: LoggedStep, effort: ProbeEffort) -> None:
        total = sum(map(len, self._planned.values()))
        self._run.request.tell(f"Probing step {step.index + 1:,}", min(self._done, total), total)
        self._done += 1
        plan = self._plan(check, step, effort)
        forked = sum(self._probed[outcome.step][0].order.forks for outcome in check.outcomes)
        order = CopyOrder(
            step=step.index,
            first_step=check.fit.steps[0].index,
            batches=len(step.batches),
            filler=plan.batch_size + 1 if plan.fixed_size else 2,
            patience=_LEAST_PATIENCE + int(50 * self._workload.longest),
            opening=step.opening,
            after_pass=step.after_pass,
            by_optimizer=step.by_optimizer,
            baseline=step.baseline,
            sketched=step.sketched,
            one_model=step.one_model,
            ordinary=step.ordinary,
            forks=forked > 1 and step.index in self._run.forks,
        )
        if isinstance(result := self._attempt(order, plan), LostProbe):
            check.failures.append(result)
            return
        assert self._open is not None
        self._probed[step.index] = self._open, plan
        log = self._run.watcher.log
        result.setting, result.line, result.column_loss = step.setting, step.line, log.column_loss
        if step.setting is None and step.line in log.step_lines:
            result.clipping_line = clipping_line(log.step_lines)
        result.allowed = check.expected_bar(step.index)
        check.outcomes = [*(one for one in check.outcomes if one.step != step.index), result]

    def _attempt(self, order: CopyOrder, plan: ProbePlan) -> ProbedStep | LostProbe:
        """A canary that crashes the loop is left out. Other trouble calls for forks, or less."""
        for attempt in range(_MOST_ATTEMPTS, 0, -1):
            effort, canary = plan.effort.forked() if order.forks else plan.effort, None
            try:
                return self._open_copy(order).probe(replace(plan, effort=effort))
            except CopyEndedError as error:
                reason, canary = error.args
            except StepFailedError as error:
                reason = str(error)
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                where = f"{Path(place.filename).name}:{place.lineno}"
                reason = f"the probe failed with {type(error).__name__} at {where}"
            may_fork = self._has_fork(order) and not order.forks
            if canary is not None and not (may_fork and attempt == 2):
                self._crashing.add((canary.change, canary.amount))
            elif may_fork:
                order = replace(order, forks=True)
            elif plan.effort.climbs and not order.forks:
                plan = replace(plan, effort=plan.effort.brief())
            else:
                break
        self.close()
        return LostProbe(order.step, reason)

    def _has_fork(self, order: CopyOrder) -> bool:
        return order.step in self._run.forks and not order.seeds_only

    def _open_copy(self, order: CopyOrder) -> ScriptStep:
        self.close()
        current_clock().check()
        if self._has_fork(order):
            link = self._copy.enter_context(self._run.forks[order.step].copy())
        else:
            link = self._copy.enter_context(further_run(self._run.request, "probe"))
        self._open = ScriptStep(link, order, () if order.forks else frozenset(self._crashing))
        return self._open

    def _plan(self, check: FitCheck, step: LoggedStep, effort: ProbeEffort) -> ProbePlan:
        sizes = [len(one.batches[0]) for one in check.fit.steps if one.batches]
        usual = int(statistics.median_high(sizes)) or effort.largest_batch
        effects = [outcome.probe.effect for outcome in check.outcomes if outcome.probe.effect]
        assert step.population is not None
        identities = step.population.identities
        return ProbePlan(
            records=0 if identities is None else len(identities),
            batch_size=max(1, usual - 1 if check.fixed_size else min(usual, effort.largest_batch)),
            effort=effort,
            level=check.findings.level(BOUND_SHARE) / (len(self._planned[check]) + 2),
            seed=int(
                np.random.SeedSequence([self._run.request.seed, step.index]).generate_state(1)[0]
            ),
            bar=TOLERANCE * check.expected_bar(step.index),
            fixed_size=check.fixed_size,
            steps_left=sum(one.index >= step.index for one in check.fit.steps),
            favourites=tuple(effect.canary for effect in effects[:1]),
        )


def _starts_with_batch(step: LoggedStep) -> bool:
    return bool(step.batches) and not step.reused


def _is_at_fault(check: FitCheck) -> bool:
    """Whether a probe has seen what keeps the fit from being cleared, whatever others show."""
    for outcome in check.outcomes:
        probe, effect = outcome.probe, outcome.probe.effect
        above = effect is not None and probe.white and effect.mu_lower > outcome.bar
        if (
            probe.exposure
            or (probe.sharing and probe.sharing.proved)
            or (probe.rescales_noise and not check.fixed_size)
            or (above and not probe.noise_ratio and (check.declared or probe.crowd))
            or (probe.silence and probe.silence.trials)
        ):
            return True
    return False
