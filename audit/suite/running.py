"""Checks a whole suite, and then runs it."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dpaudit.audit.errors import AuditError, InputError
from dpaudit.audit.execution.crews import connect
from dpaudit.audit.jobs.resuming import SavedRun, saved_run
from dpaudit.audit.progress import Progress, silent
from dpaudit.audit.provenance import data_hash, record
from dpaudit.audit.settings import checked_confidence, checked_seed, checked_workers
from dpaudit.audit.suite.plan import PlannedAudit, read_plan
from dpaudit.audit.suite.report import SuiteEntry, SuiteReport
from dpaudit.theory.errors import ParameterError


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
    path: str | Path, given: Mapping[str, Any], restart: bool, progress: Progress
) -> Iterator[SuiteReport]:
    """The suite's report. Its saved work stays until the block has stored the result."""
    file = Path(path).expanduser()
    plan = read_plan(file)
    settings = {**plan.settings, **{k: value for k, value in given.items() if value is not None}}
    confidence = checked_confidence(settings.pop("confidence", 0.95))
    total = sum(audit.share for audit in plan.audits)

    with saved_run(data_hash(str(file.absolute())), restart=restart) as saved:
        settings["seed"] = saved.seed(settings.get("seed"))
        audits = []
        for audit in plan.audits:
            unset = {k: value for k, value in settings.items() if getattr(audit.job, k) is None}
            # Bonferroni's bound, which holds however the audits depend on each other.
            own = 1 - (1 - confidence) * audit.share / total
            audits.append(replace(audit, job=replace(audit.job, confidence=own, **unset)))
        with chdir(file.absolute().parent):
            _check(file, audits, progress)
            entries = tuple(_run(audit, saved, progress) for audit in audits)
        command = ["dpaudit", "run", str(file), "--confidence", str(confidence)]
        provenance = record(data=file, suite=str(file))
        provenance["command"] = shlex.join([*command, "--seed", str(settings["seed"])])
        saved.worth_keeping = any(entry.report is None for entry in entries)
        yield SuiteReport(
            audits=entries, confidence=confidence, seed=settings["seed"], provenance=provenance
        )


def _check(file: Path, audits: list[PlannedAudit], progress: Progress) -> None:
    """Find every mistake now, and not an hour into the run."""
    problems = []
    for number, audit in enumerate(audits):
        progress("checking the suite", number, len(audits))
        try:
            checked_seed(audit.job.seed)
            checked_workers(audit.job.workers)
            audit.job.prepare()
        except (AuditError, ParameterError) as error:
            problems.append(f"{file}: audit {number + 1} ({audit.name!r}): {error}")
    if problems:
        raise InputError("\n".join(problems))
    for address in {audit.job.scheduler for audit in audits}:
        if address is not None:
            connect(address).close()


def _run(audit: PlannedAudit, saved: SavedRun, progress: Progress) -> SuiteEntry:
    """One audit's failure does not cost the others their verdicts."""
    try:
        named = partial(_with_name, progress, audit.name)
        return SuiteEntry(audit.name, saved.report(audit.kind, audit.job, named, audit.name))
    except (AuditError, ParameterError) as error:
        return SuiteEntry(audit.name, None, str(error))
    except Exception as error:
        return SuiteEntry(
            audit.name, None, f"The audit failed with {type(error).__name__}: {error}"
        )


def _with_name(progress: Progress, name: str, stage: str, done: float, total: float | None) -> None:
    progress(f"{name}: {stage}", done, total)
