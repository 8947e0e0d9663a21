"""The audit of a whole script, from its first recorded run to its report."""

import math
import signal
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.location import located_from
from dpaudit.audit.core.report import Cause
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.runtime.clock import Stopped, running_clock
from dpaudit.audit.training.checks.findings import Findings, listing
from dpaudit.audit.training.checks.reporting import CUT_SHORT
from dpaudit.audit.training.checks.resuming import checkpoints_read, earlier_phases
from dpaudit.audit.training.pipeline import outside, ranks, seeds, shares
from dpaudit.audit.training.pipeline.changes import Changes
from dpaudit.audit.training.pipeline.diagnosis import where
from dpaudit.audit.training.pipeline.formats.reading import read_records
from dpaudit.audit.training.pipeline.launching import Launcher
from dpaudit.audit.training.pipeline.locating import source_of_preprocessing
from dpaudit.audit.training.pipeline.measuring import (
    measure_again,
    measure_contributions,
    note_swaps,
)
from dpaudit.audit.training.pipeline.noise import NoisyRun, Revised, find_noise
from dpaudit.audit.training.pipeline.participation import ParticipationSearch
from dpaudit.audit.training.pipeline.preprocessing import accuse_preprocessing, weigh_preprocessing
from dpaudit.audit.training.pipeline.recording.log import Ending
from dpaudit.audit.training.pipeline.recording.plan import RunPlan
from dpaudit.audit.training.pipeline.recording.recorder import digest
from dpaudit.audit.training.pipeline.replays import BaseRun
from dpaudit.audit.training.pipeline.reporting import Examination, write_report
from dpaudit.audit.training.pipeline.spending import Covariance, Phases
from dpaudit.audit.training.pipeline.unreleased import released_steps
from dpaudit.audit.training.pipeline.verdict import Spent, weigh_spending
from dpaudit.audit.training.probe.outcome import TOLERANCE
from dpaudit.audit.training.process import ScriptRun

_MOST_REVISIONS = 6


def examine_pipeline(request: ScriptRun) -> tuple[dict[str, Any], bool]:
    """The report, and whether the audit was cut short."""
    with (
        running_clock(None) as clock,
        located_from(request.folder),
        warnings.catch_warnings(action="ignore"),
    ):

        def stop(*_: object) -> None:
            clock.interrupted = True

        # The caller keeps the time. It makes the stop file, and then sends this signal.
        signal.signal(signal.SIGINT, stop)
        clock.interrupted |= request.stop_file.exists()
        request, processes = ranks.without_torchrun(request)
        audit = _PipelineAudit(request, processes)
        with suppress(Stopped):
            audit.examine()
        if clock.cut_short:
            audit.seen.findings.doubts.append(CUT_SHORT)
        return write_report(request, audit.seen, audit.launcher.runs).to_dict(), clock.cut_short


class _PipelineAudit:
    def __init__(self, request: ScriptRun, processes: int) -> None:
        self.request = request
        self.records = self.changes = None
        if request.data:
            path = (request.folder / request.data).resolve()
            self.records = read_records(path, request.unit, request.scratch / "records")
            self.changes = Changes(self.records, request.seed)
            if not self.changes.roles:
                raise InputError(
                    f"Every column of {request.data} is constant or names its row, so no other "
                    "records can be made. Give the file or folder that holds the values."
                )
        self.launcher = Launcher(request, processes)
        self.seen = self._afresh()

    def _afresh(self) -> Examination:
        request = self.request
        judge = Judge(None, confidence=request.confidence, seed=request.seed)
        return Examination(Findings(judge), self.records, request.epsilon, request.delta)

    def examine(self) -> None:
        """Noise may lie in a row with other noise, so the costliest is also tried as none."""
        request = self.request
        self._revising(
            RunPlan(digest(request.seed), max_steps=request.max_steps, delta=request.delta)
        )
        self._join_shares()
        first = self.seen
        if not (first.overspent and first.run and first.spent and len(first.run.steps)):
            return
        plan, sums = first.run.base.plan, first.run.base.recording.sums
        site = int(first.run.steps.firsts["site"][np.argmax(first.spent.mus)])
        others = (
            set(sums["site"][~sums["passes"]].tolist()) - first.run.steps.statistic_sites - {site}
        )
        if any(first.run.base.recording.line(other) for other in others):
            try:
                self._revising(replace(plan, ignored=plan.ignored | {site}), first.spent.mus.max())
            finally:
                if not self.seen.only_spends:
                    self.seen = first

    def _join_shares(self) -> None:
        """Where each client's noise is too little, it may be a share of the round's."""
        first = self.seen
        if first.run and first.steps_fail:
            first.shares = shares.find_shares(first.run)
        if not (first.run and (found := first.shares)):
            return
        # Nothing that was measured on single shares holds, even if the clock stops the audit here.
        self.seen = replace(self._afresh(), run=first.run, epsilon=first.epsilon, delta=first.delta)
        if plan := shares.plan_for_totals(first.run, found):
            self._revising(plan)
            return
        outside.weigh_differences(self.request, first.run, self.seen.findings)
        clients = found.clients or max(found.split) + 1
        if first.spent and first.spent.exceeds_with(clients**-0.5, first.epsilon or 0):
            self.seen = first
        else:
            self.seen.findings.doubts.append(shares.NOT_ONLY_THE_TOTAL)

    def _revising(self, plan: RunPlan, spare: float = math.inf) -> None:
        varying: frozenset[int] = frozenset()
        for _ in range(_MOST_REVISIONS):
            self.seen = self._afresh()
            try:
                return self._with_plan(plan, spare, varying)
            except Revised as revised:
                new = revised.plan
                plan = replace(plan, ignored=new.ignored, passed=new.passed, ranks=new.ranks)
                plan = replace(plan, totals=new.totals, restarts=new.restarts)
                varying |= revised.varying
        return self.seen.findings.doubts.append(_NOT_FOLLOWED)

    def _with_plan(self, plan: RunPlan, spare: float, varying: frozenset[int]) -> None:
        request, seen = self.request, self.seen
        findings, base = seen.findings, BaseRun(self.launcher, self.records, plan)
        if base.failed:
            seen.failure = base.recording.ending.failure
            print_private(f"Under the audit, the script ended with:\n{seen.failure}")
            findings.doubts.append(_FAILED)
            return
        ranks.survey(base)
        if ranks.is_unjoined(base):
            findings.doubts.append(ranks.UNJOINED)
            return
        seen.run = run = find_noise(base, self.changes, varying)
        self._check_input(run)
        self._read_claim(base.recording.ending)
        outside.weigh_differences(request, run, findings)
        if self.changes and request.secret_size:
            outside.weigh_size(run, self.changes, findings)
        if not (len(run.steps) or len(run.steps.statistics)):
            ranks.weigh_missing_noise(run, findings)
            spread = [_SPREAD.format(where(line)) for line in run.spread_lines]
            if not (findings.doubts or (spread and findings.causes)):
                findings.doubts.append(" ".join([_NOT_FOLLOWED, *spread[:1]]))
            return
        # Noise that follows each update leaves the first without any before it.
        findings.doubts += [_BARE] * (not self.records and base.recording.ending.bare_updates > 1)
        if not findings.causes - {Cause.UNPROTECTED_STATE} and (
            spare == math.inf or not findings.causes
        ):
            self._weigh_steps(run, spare)
        if not (request.secret_seed or seen.shares) and Cause.RANDOMNESS not in findings.causes:
            needed = seen.spent is not None and seen.spent.needs_coins(seen.epsilon or 0)
            seeds.weigh_fixed_seed(run, findings, coins_count=needed)

    def _weigh_steps(self, run: NoisyRun, spare: float) -> None:
        seen, findings, changes = self.seen, self.seen.findings, self.changes
        moves = run.unlike.moves() if run.unlike else np.arange(1.0, len(run.mixes.scales) + 1)
        covariance = Covariance.of(run.mixes, run.steps, moves)
        if covariance.repeated:
            seeds.accuse_repeated_noise(run, covariance.repeated, findings)
            return
        findings.doubts += [_TANGLED] * (covariance.tangled is not None)
        findings.doubts += [_ADDED_AGAIN] * run.adds_noise_again
        # A client less is then a sum less, so nothing can be measured on single shares.
        seen.shares = shares.find_shares(run) if shares.has_sums_for_a_cohort(run) else None
        if seen.shares:
            return
        contributions = measure_contributions(run)
        if contributions.lasting is not None and not findings.causes:
            outside.accuse_lasting(run, findings, rescaled=contributions.rescaled)
        if contributions.lasting is not None:
            seen.steps_fail = True
            return
        in_place = True
        if changes and len(run.steps) and not (contributions.spread or findings.causes):
            in_place = weigh_preprocessing(run, changes, findings)
        search = ParticipationSearch(
            run, spread=contributions.spread or bool(findings.causes) or not in_place
        )
        units = search.found()
        if search.has_spare_coins and all(unit.copies == 1 for unit in units):
            findings.untested.append(_SPARE_COINS)
        if changes and search.outlier_moves_all:
            source = source_of_preprocessing(run, changes.turned(changes.features))
            accuse_preprocessing(findings, source)
        assert seen.epsilon is not None and seen.delta is not None
        note_swaps(run, contributions, units)
        spent = Spent(run, contributions, covariance, units, seen.delta, self._earlier(run), spare)
        seen.spent = spent = self._refined(spent, seen.epsilon)
        findings.doubts += [_GROUPS] * search.coins_pick_groups
        if not spent.mus.all() or (len(run.steps) and not any(one.likely.any() for one in units)):
            findings.doubts.append(_UNMEASURED)
        seen.only_spends = not (findings.causes or findings.doubts)
        seen.overspent = weigh_spending(
            spent, seen.epsilon, findings, declared=self.request.epsilon is None
        )
        seen.steps_fail = seen.overspent or _UNMEASURED in findings.doubts
        if spent.needs_coins(seen.epsilon):
            seeds.accuse_repeated_coins(run, findings)
            seeds.accuse_coins_in_noise(run, findings)

    def _check_input(self, run: NoisyRun) -> None:
        request, ending = self.request, run.base.recording.ending
        unmoved = run.unlike and not (run.unlike.symptoms or (run.unlike.moves() > 0).any())
        if unmoved and not ending.opened_data and not ending.stopped:
            raise InputError(
                f"The script never reads {request.data}, so nothing that it does depends on that "
                "file. Check --data, and the script's arguments after `--`."
            )
        if set(request.outputs) - {"-"} and not ending.written and not ending.stopped:
            raise InputError(
                f"The script does not write {listing(request.outputs)}. Check --output."
            )

    def _read_claim(self, ending: Ending) -> None:
        """Without the user's, it is the sum of what the script's accountants give."""
        seen, name = self.seen, self.request.script.name
        seen.delta = seen.delta or ending.delta
        if seen.epsilon is None and ending.accounts:
            seen.epsilon = sum(account.epsilon for account in ending.accounts)
            if len(ending.accounts) > 1:
                seen.findings.doubts.append(
                    f"The script has {len(ending.accounts)} accountants, and all their steps count "
                    f"together. Their figures add up to ε = {seen.epsilon:.3g}. Say which ε you "
                    "claim for all of them with --epsilon."
                )
        if seen.epsilon is None or seen.delta is None:
            raise InputError(
                f"{name} gives no ε and δ through an Opacus accountant, so there is no claim to "
                "test. Give the one that it makes, such as --epsilon 3 --delta 1e-5."
            )

    def _earlier(self, run: NoisyRun) -> Phases:
        """Steps of an earlier run, which a restored accountant holds ahead of this run's."""
        request, ending = self.request, run.base.recording.ending
        arrays = {keys[0] for keys in ending.saved_arrays}
        # Without --data, a file of another name may hold the records.
        suffixes = {Path(name).suffix for name in arrays if request.data} - {".csv"}
        files = checkpoints_read(
            request, ending.read, ending.written, suffixes, stopped=ending.stopped
        )
        history = [phase for one in ending.accounts for phase in one.history]
        return earlier_phases(request, files, history, len(run.steps), self.seen.findings)

    def _refined(self, spent: Spent, epsilon: float) -> Spent:
        """By further replays, where those could change the verdict."""
        if self.request.outputs and spent.likely.epsilon(spent.delta) > TOLERANCE * epsilon:
            spent = self._without_unreleased(spent)
        turns = measure_again(spent.run, spent.contributions)
        while spent.hangs_on_clip_norms(epsilon) and next(turns, None) is not None:
            spent = replace(spent)  # Without the figures that it had cached.
        if spent.contributions.rescaled:
            outside.accuse_lasting(spent.run, self.seen.findings, rescaled=True)
        return spent

    def _without_unreleased(self, spent: Spent) -> Spent:
        if "-" in self.request.outputs or not len(spent.run.steps):
            return spent
        if (released := released_steps(spent.run)).all():
            return spent
        self.seen.findings.notes.append(
            f"{(~released).sum():,} of the {len(released):,} steps reach no file that --output "
            "names, and do not count. The claim does not cover what else they lead to."
        )
        units = [
            replace(one, least=one.least * released, likely=one.likely * released)
            for one in spent.units
        ]
        return replace(spent, units=units)


_FAILED = (
    "The script fails when its draws are recorded and its writes are diverted. Its traceback is on "
    "standard error."
)
_NOT_FOLLOWED = (
    "No Gaussian or Laplace noise was seen to be added to anything that depends on the records. "
    "Draw it from NumPy, torch or JAX, and add it with +."
)
_SPARE_COINS = (
    "Whether a few records are sampled as several rows. The script samples from more rows than the "
    "file has, and each record that was tried is one of them."
)
_SPREAD = "At {}, one draw is added to several values, so that their differences have none."
_TANGLED = (
    "The noise is correlated between the tensors of a step, or in another way for each tensor. "
    "Give every weight the same mix of its own draws."
)
_ADDED_AGAIN = (
    "Draws that are in one noisy sum are added to or taken from a noisy value again. Mix the draws "
    "first, as in total + (noise - last_noise), so that the audit can measure what is left."
)
_UNMEASURED = (
    "What one record does to some steps could not be measured, since no record that was left out "
    "or changed moved them alone."
)
_BARE = (
    "An optimizer also takes steps without noise. Give the private file with --data, so that the "
    "audit can test whether those steps depend on it."
)
_GROUPS = "Each coin decides on a group of rows. Name the column of those groups with --unit."
