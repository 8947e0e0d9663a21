"""Checks a whole suite, and then runs it."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import chdir, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dpaudit.audit.cli.jobs.files import check_outputs
from dpaudit.audit.cli.jobs.job import Job
from dpaudit.audit.cli.jobs.resuming import SavedRun, saved_run
from dpaudit.audit.cli.suite.plan import PlannedAudit, read_plan
from dpaudit.audit.cli.suite.process import AuditProcess, CrashError
from dpaudit.audit.core.errors import AuditError, InputError, ResumableError, TargetError
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.provenance import data_hash, record, without_folders
from dpaudit.audit.core.report import Report
from dpaudit.audit.core.settings import checked_confidence, checked_seed, checked_workers
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.core.suite_report import SuiteEntry, SuiteReport
from dpaudit.audit.runtime.workers.crews import connect

# An error's own text may quote records or paths, so the report gives only its kind.
_FAILURES = {
    CrashError: "The target ended its process, or the process was killed.",
    TargetError: "The target failed.",
    InputError: "Its input cannot be used.",
    ResumableError: "The cluster failed.",
    AuditError: "The audit could not be carried out.",
}


def run_suite(
    path: str | Path,
    *,
    confidence: float | None = None,
    seed: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    restart: bool = False,
    progress: Progress = silent,
) -> SuiteReport:
    """Run every audit of a suite file. After an interruption, the same call goes on.

    Args:
        path: A TOML file. The paths in it start from its folder.
        confidence, seed, workers, scheduler: Each replaces the file's own setting.
        restart: Discard the work that an interrupted run saved.
        progress: Called with the stage, the work done and its total.
    """
    given = {"confidence": confidence, "seed": seed, "workers": workers, "scheduler": scheduler}
    with finished_suite(path, given, restart, progress) as suite:
        return suite


@contextmanager
def finished_suite(
    path: str | Path,
    given: Mapping[str, Any],
    restart: bool,
    progress: Progress,
    page: Path | None = None,
) -> Iterator[SuiteReport]:
    """The suite's report. Its saved work stays until the block has stored the result."""
    plan, file = read_plan(Path(path).expanduser()), Path(path).expanduser().absolute()
    settings = {**plan.settings, **{k: value for k, value in given.items() if value is not None}}
    confidence = checked_confidence(settings.pop("confidence", 0.95))
    total = sum(audit.share for audit in plan.audits)
    with chdir(file.parent):
        check_outputs({audit.name: audit.job for audit in plan.audits}, reads=[file], page=page)

    with saved_run(data_hash(str(file)), restart=restart) as saved:
        settings["seed"] = saved.seed(settings.get("seed"))
        audits = []
        for audit in plan.audits:
            unset = {k: value for k, value in settings.items() if getattr(audit.job, k) is None}
            # Bonferroni's bound, which holds however the audits depend on each other.
            own = 1 - (1 - confidence) * audit.share / total
            audits.append(replace(audit, job=replace(audit.job, confidence=own, **unset)))
        with closing(AuditProcess(file.parent)) as process:
            crashed = _check(path, audits, process, progress)
            entries = tuple(
                crashed.get(a.name) or _run(a, saved, process, progress) for a in audits
            )
        name = without_folders(str(path))
        command = ["dpaudit", "run", name, "--confidence", str(confidence)]
        provenance = record(suite=name)
        provenance["command"] = shlex.join([*command, "--seed", str(settings["seed"])])
        yield SuiteReport(
            audits=entries, confidence=confidence, seed=settings["seed"], provenance=provenance
        )


def _check(
    file: str | Path, audits: list[PlannedAudit], process: AuditProcess, progress: Progress
) -> dict[str, SuiteEntry]:
    """Find every mistake now, and not an hour into the run. Returns the audits that crashed."""
    problems, crashed = [], {}
    for number, audit in enumerate(audits):
        progress("checking the suite", number, len(audits))
        try:
            checked_seed(audit.job.seed)
            checked_workers(audit.job.workers)
            process.call(partial(_prepare, audit.job), progress)
        except CrashError as error:
            crashed[audit.name] = _failed(audit, error)
        except AuditError as error:
            problems.append(f"{file}: audit {number + 1} ({audit.name!r}): {error}")
    if problems:
        raise InputError("\n".join(problems))
    for address in {audit.job.scheduler for audit in audits}:
        if address is not None:
            connect(address).close()
    return crashed


def _prepare(job: Job, progress: Progress) -> None:
    job.prepare()


def _run(
    audit: PlannedAudit, saved: SavedRun, process: AuditProcess, progress: Progress
) -> SuiteEntry:
    """One audit's failure does not cost the others their verdicts."""
    try:
        named = partial(_with_name, progress, audit.name)
        data = process.call(partial(_report, audit, saved), named)
    except AuditError as error:
        saved.unfinished |= isinstance(error, ResumableError)
        return _failed(audit, error)
    return SuiteEntry(audit.name, Report.from_dict(data))


def _report(audit: PlannedAudit, saved: SavedRun, progress: Progress) -> dict[str, Any]:
    return saved.report(audit.kind, audit.job, progress, audit.name).to_dict()


def _failed(audit: PlannedAudit, error: AuditError) -> SuiteEntry:
    print_private(f"Audit {audit.name!r} failed: {error}")
    what = next(words for kind, words in _FAILURES.items() if isinstance(error, kind))
    return SuiteEntry(audit.name, None, f"{what} The cause went to standard error.")


def _with_name(progress: Progress, name: str, stage: str, done: float, total: float | None) -> None:
    progress(f"{name}: {stage}", done, total)
