"""Runs jobs so that an interrupted command goes on where it stopped."""

import pickle
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from dpaudit.audit.execution.journal import Journal
from dpaudit.audit.jobs.fingerprint import fingerprint
from dpaudit.audit.jobs.job import Job
from dpaudit.audit.jobs.keys import command_line
from dpaudit.audit.progress import Progress
from dpaudit.audit.report import FORMAT, Report
from dpaudit.audit.settings import checked_seed
from dpaudit.audit.storage import cache_folder

_DAYS_KEPT = 30


class SavedRun:
    """The finished work of one command."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.worth_keeping = False
        """Set where the command ends in order, but should be run again."""

    def seed(self, given: int | None) -> int:
        """The user's seed, or the one that this command drew when it first ran."""
        if given is None and (given := self._journal.get("about the seed")) is None:
            given = checked_seed(None)
            self._journal.put("about the seed", pickle.dumps(given))
        return checked_seed(given)

    def report(self, command: str, job: Job, progress: Progress, name: str = "") -> Report:
        """The job's report, working out only what is not saved yet."""
        job = replace(job, seed=self.seed(job.default_seed if job.seed is None else job.seed))
        state, subject = fingerprint(job), repr(name) if name else "this audit"
        if (earlier := self._journal.get(f"about audit {name}")) == state:
            _tell(f"Going on from the saved work of {subject}. Add --restart to discard it.")
        elif earlier is not None:
            _tell(f"The code, data or flags of {subject} have changed, so it starts afresh.")
        if (saved := self._journal.get(f"report {state}")) is not None:
            return Report.from_dict(saved)
        run = job.prepare()
        self._journal.put(f"about audit {name}", pickle.dumps(state))
        with self._journal.recording(state):
            report = run(progress)
        reproduces = command_line(command, replace(job, workers=None, scheduler=None))
        report = replace(report, provenance={**report.provenance, "command": reproduces})
        self._journal.put(f"report {state}", pickle.dumps(report.to_dict()))
        return report


@contextmanager
def saved_run(name: str, *, restart: bool = False) -> Iterator[SavedRun]:
    """What is saved under `name`. It is deleted once the block ends without an error."""
    path = _journal_path(name)
    journal = Journal(path)
    if restart:
        journal.close(finished=True)
        journal = Journal(path)
    saved, finished = SavedRun(journal), False
    try:
        yield saved
        finished = not saved.worth_keeping
    finally:
        journal.close(finished=finished or not journal.holds_work)


def _journal_path(name: str) -> Path | None:
    try:
        folder = cache_folder("runs")
    except (OSError, RuntimeError):
        return None
    for file in folder.iterdir():
        with suppress(OSError):
            if time.time() - file.stat().st_mtime > _DAYS_KEPT * 86_400:
                file.unlink()
    return folder / f"{name[:32]}.{FORMAT}.sqlite"


def _tell(message: str) -> None:
    print(message, file=sys.stderr)
