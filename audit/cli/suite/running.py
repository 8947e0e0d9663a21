"""Checks a whole suite, and then runs it.

Its audits run in another process, so that a target which ends that process costs one audit.
"""

import math
import os
import shlex
import signal
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dpaudit.audit.cli.jobs.files import check_outputs
from dpaudit.audit.cli.jobs.resuming import SavedRun, saved_run
from dpaudit.audit.cli.suite.plan import PlannedAudit, read_plan
from dpaudit.audit.core.errors import AuditError, InputError, ResumableError, TargetError
from dpaudit.audit.core.location import published_path
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.provenance import data_hash, record, today, without_folders
from dpaudit.audit.core.report import Report
from dpaudit.audit.core.settings import checked_confidence, checked_seed, checked_workers
from dpaudit.audit.core.stderr import print_private, tell_user
from dpaudit.audit.core.suite_report import SuiteEntry, SuiteReport
from dpaudit.audit.runtime.clock import (
    Interrupted,
    Stopped,
    current_clock,
    running_clock,
    stuck_guards,
)
from dpaudit.audit.runtime.processes import STUCK, CrashError, Interpreter, die_after, tell
from dpaudit.audit.runtime.workers.cluster import connect
from dpaudit.theory.errors import ParameterError

# An error's own text may quote records or paths, so the report gives only its kind.
_FAILURES = {
    CrashError: "The target ended its process, or the process was killed.",
    TargetError: "The target failed.",
    InputError: "Its input cannot be used.",
    ResumableError: "The cluster failed.",
    AuditError: "The audit could not be carried out.",
}
# After Ctrl-C. It leaves the command time to report on the audits that were finished.
_SECONDS_TO_ANSWER = 15
_SECONDS_BETWEEN_PROGRESS = 0.05


def run_suite(
    path: str | Path,
    *,
    confidence: float | None = None,
    seed: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    time_limit: float | None = None,
    restart: bool = False,
    progress: Progress = silent,
) -> SuiteReport:
    """Run every audit of a suite file. Ctrl-C raises `Interrupted`, and the same call goes on.

    Args:
        path: A TOML file. The paths in it start from its folder.
        confidence, seed, workers, scheduler, time_limit: Each replaces the file's own setting.
        restart: Discard the work that an interrupted run saved.
        progress: Called with the stage, the work done and its total.
    """
    given = {"confidence": confidence, "seed": seed, "workers": workers, "scheduler": scheduler}
    suite = Suite(path, {**given, "time_limit": time_limit}, {}, time.monotonic())
    with saved_run(suite.identity, restart=restart) as saved, running_clock(None) as clock:
        report = suite.run(saved, progress)
        if clock.interrupted:
            raise Interrupted(report)
        return report


class Suite:
    """A suite file whose keys and outputs are in order.

    Args:
        given: Settings that replace the file's own, unless they are None.
        reports: Where the forms of its report go, by flag.
        since: The monotonic time from which its limit counts.
    """

    def __init__(
        self, path: str | Path, given: Mapping[str, Any], reports: Mapping[str, Path], since: float
    ) -> None:
        self._plan, self._name = read_plan(Path(path).expanduser()), str(path)
        self._file, self._since = Path(path).expanduser().absolute(), since
        self._settings = {
            **self._plan.settings,
            **{k: v for k, v in given.items() if v is not None},
        }
        self._confidence = checked_confidence(self._settings.pop("confidence", 0.95))
        self._time_limit = self._settings.pop("time_limit", None)
        self._process: Interpreter | None = None
        self.identity = data_hash(str(self._file))
        with chdir(self._file.parent):
            jobs = {audit.name: audit.job for audit in self._plan.audits}
            check_outputs(jobs, reports, reads=[self._file])

    def run(self, saved: SavedRun, progress: Progress) -> SuiteReport:
        """In the file's order. Each audit that the clock leaves no time for is inconclusive."""
        seed = saved.seed(self._settings.get("seed"))
        audits = [self._with_settings(audit, seed) for audit in self._plan.audits]
        with running_clock(self._time_limit, self._since) as clock:
            clock.on_interrupt = self._interrupt
            try:
                crashed = self._check(audits, progress)
                entries = [crashed.get(a.name) or self._entry(a, saved, progress) for a in audits]
            finally:
                if self._process is not None:
                    self._process.close()
        name = without_folders(self._name)
        flags = "--confidence", str(self._confidence), "--seed", str(seed)
        made = {"command": shlex.join(["dpaudit", "run", name, *flags]), "date": today()}
        return SuiteReport(
            audits=tuple(entries),
            confidence=self._confidence,
            seed=seed,
            provenance=record(suite=name) | made,
        )

    def _with_settings(self, audit: PlannedAudit, seed: int) -> PlannedAudit:
        settings = {**self._settings, "seed": seed}
        unset = {k: value for k, value in settings.items() if getattr(audit.job, k) is None}
        # Bonferroni's bound, which holds however the audits depend on each other.
        part = audit.share / sum(one.share for one in self._plan.audits)
        job = replace(audit.job, confidence=1 - (1 - self._confidence) * part, **unset)
        return replace(audit, job=job)

    def _check(self, audits: list[PlannedAudit], progress: Progress) -> dict[str, SuiteEntry]:
        """Find every mistake now, and not an hour into the run. Returns the audits that crashed."""
        for name in self._plan.unused_defaults:
            tell_user(f"warning: {self._name}: no audit takes the default {name!r}.")
        problems, crashed = [], {}
        for number, audit in enumerate(audits):
            progress("checking the suite", number, len(audits))
            where = f"{self._name}: audit {number + 1} ({audit.name!r})"
            try:
                checked_seed(audit.job.seed)
                checked_workers(audit.job.workers)
                unused = self._call(audit, _unused_keys, progress)
            except Stopped:
                continue
            except CrashError as error:
                crashed[audit.name] = _failed(audit, error)
            except AuditError as error:
                problems.append(f"{where}: {error}")
            else:
                for warning in (*audit.warnings, *(f"{key!r} has no effect." for key in unused)):
                    tell_user(f"warning: {where}: {warning}")
        if problems:
            raise InputError("\n".join(problems))
        for address in {audit.job.scheduler for audit in audits}:
            if address is not None:
                connect(address).close()
        return crashed

    def _entry(self, audit: PlannedAudit, saved: SavedRun, progress: Progress) -> SuiteEntry:
        """One audit's failure does not cost the others their verdicts."""

        def named(stage: str, done: float, total: float | None, /) -> None:
            progress(f"{audit.name}: {stage}", done, total)

        try:
            report = Report.from_dict(self._call(audit, partial(_report, saved), named))
        except Stopped:
            report = audit.job.stopped(audit.kind)
        except AuditError as error:
            saved.unfinished |= isinstance(error, ResumableError)
            return _failed(audit, error)
        report = report.with_locations(lambda at: replace(at, file=self._from_here(at.file)))
        file = report.provenance.get("file")
        provenance = {**report.provenance, "file": file and self._from_here(file)}
        warnings = *audit.warnings, *report.warnings
        return SuiteEntry(audit.name, replace(report, provenance=provenance, warnings=warnings))

    def _from_here(self, file: str) -> str:
        """An audit names files from the suite's folder, and CI needs them from the command's."""
        path = self._file.parent / file
        return published_path(path) if path.is_file() and Path.cwd() in path.parents else file

    def _call(self, audit: PlannedAudit, work: Callable[..., Any], progress: Progress) -> Any:
        """`work(audit, progress)` in the other process, which is replaced after a crash."""
        clock = current_clock()
        self._process = process = self._process or Interpreter()
        clock.check()
        try:
            call = partial(_in_process, work, audit, self._file.parent, clock.deadline)
            answer = process.call(call, progress)
        except CrashError as error:
            self._process = None
            is_limited = min(clock.deadline, audit.job.time_limit or math.inf) < math.inf
            if is_limited and error.code == -signal.SIGALRM:
                tell_user(f"Audit {audit.name!r}: {STUCK}")
            elif not clock.interrupted:
                raise
            raise Stopped from None
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def _interrupt(self) -> None:
        if self._process is not None:
            self._process.process.terminate()
            self._process.kill_after(_SECONDS_TO_ANSWER)


def _failed(audit: PlannedAudit, error: AuditError) -> SuiteEntry:
    print_private(f"Audit {audit.name!r} failed: {error}")
    what = next(words for kind, words in _FAILURES.items() if isinstance(error, kind))
    return SuiteEntry(audit.name, None, f"{what} The cause went to standard error.")


def _in_process(
    work: Callable[..., Any], audit: PlannedAudit, folder: Path, deadline: float
) -> Any:
    """The result, or an error that the caller can unpickle, unlike the target's own kinds."""
    os.chdir(folder)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    stuck_guards[:] = [die_after] if hasattr(signal, "setitimer") else []
    told = 0.0

    def progress(stage: str, done: float, total: float | None, /) -> None:
        nonlocal told
        if time.monotonic() - told > _SECONDS_BETWEEN_PROGRESS:
            told = time.monotonic()
            tell(stage, done, total)

    try:
        with running_clock(None) as clock:
            clock.deadline = deadline
            return work(audit, progress)
    except Stopped as stop:
        return stop
    except ParameterError as error:
        return InputError(str(error))
    except AuditError as error:
        kinds = ResumableError, TargetError, InputError, AuditError
        return next(kind for kind in kinds if isinstance(error, kind))(str(error))
    except (Exception, SystemExit) as error:
        return AuditError("".join(traceback.format_exception(error)).rstrip())


def _unused_keys(audit: PlannedAudit, progress: Progress) -> list[str]:
    with running_clock(audit.job.time_limit):
        unused = audit.job.prepare().unused
    return [audit.own_keys[field] for field in unused if field in audit.own_keys]


def _report(saved: SavedRun, audit: PlannedAudit, progress: Progress) -> dict[str, Any]:
    return saved.report(audit.kind, audit.job, progress, audit.name).to_dict()
