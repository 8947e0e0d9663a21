"""Runs jobs so that an interrupted command goes on where it stopped.

Only the results of tasks are saved, and never a verdict, since only a task can be checked again.
"""

import pickle
import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dpaudit.audit.cli.jobs.fingerprint import fingerprint
from dpaudit.audit.cli.jobs.job import Job
from dpaudit.audit.cli.jobs.keys import command_line
from dpaudit.audit.core.errors import ResumableError
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.core.report import FORMAT, Report
from dpaudit.audit.core.settings import checked_seed
from dpaudit.audit.core.storage import cache_folder
from dpaudit.audit.runtime.journal import Journal
from dpaudit.audit.runtime.workers.rechecking import StaleWork

# Long enough for a weekend. A journal holds outputs on private data, so it should not stay longer.
_DAYS_KEPT = 7
_JOURNAL_NAME = re.compile(r"[0-9a-f]{32}\.\d+\.sqlite(-journal)?")


@dataclass
class SavedRun:
    """The finished work of one command. It holds no open file, so it can go to another process."""

    path: Path | None
    unfinished: bool = False
    """Set where the command ends in order, though a part of it was cut off."""

    def seed(self, given: int | None) -> int:
        """The user's seed, or the one that this command drew when it first ran."""
        if given is None:
            with closing(Journal(self.path)) as journal:
                given = checked_seed(journal.get("about the seed"))
                journal.put("about the seed", pickle.dumps(given))
        return checked_seed(given)

    def report(self, command: str, job: Job, progress: Progress, name: str = "") -> Report:
        """The job's report, reusing what is saved and still holds."""
        job = replace(job, seed=self.seed(job.default_seed if job.seed is None else job.seed))
        path = None if getattr(job, "no_cache", False) else self.path
        with closing(Journal(path, scope=f"audit {name}")) as journal:
            report = _resumed(job, journal, progress, repr(name) if name else "this audit")
        reproduces = command_line(command, replace(job, workers=None, scheduler=None))
        return replace(report, provenance={**report.provenance, "command": reproduces})


def _resumed(job: Job, journal: Journal, progress: Progress, subject: str) -> Report:
    state = fingerprint(job)
    if journal.resumed and journal.get("about the audit") != state:
        _tell(f"The code, data or settings of {subject} have changed, so it starts afresh.")
    elif journal.resumed:
        _tell(f"Going on from the saved work of {subject}. Add --restart to discard it.")
        with suppress(StaleWork), journal.recording():
            return job.prepare()(progress)
        _tell(f"The target of {subject} does not repeat its saved outputs, so it starts afresh.")
    journal.clear()
    journal.put("about the audit", pickle.dumps(state))
    with journal.recording():
        return job.prepare()(progress)


@contextmanager
def saved_run(name: str, *, restart: bool = False) -> Iterator[SavedRun]:
    """What is saved under `name`. It is deleted when the block ends, unless that is cut off."""
    saved = SavedRun(_journal_path(name))
    if restart:
        Journal(saved.path).delete()
    try:
        yield saved
    except (KeyboardInterrupt, ResumableError):
        saved.unfinished = True
        raise
    finally:
        with closing(Journal(saved.path)) as journal:
            if saved.unfinished and journal.holds_work:
                _tell(
                    f"The same command goes on from {saved.path}. That file holds outputs of your "
                    "target, so delete it if you stop here."
                )
            else:
                journal.delete()


def _journal_path(name: str) -> Path | None:
    try:
        folder = cache_folder("runs")
    except (OSError, RuntimeError) as error:
        _tell(f"warning: Progress is not saved ({error}). Set DPAUDIT_CACHE to a folder of yours.")
        return None
    for file in folder.iterdir():
        with suppress(OSError):
            is_old = time.time() - file.lstat().st_mtime > _DAYS_KEPT * 86_400
            if is_old and _JOURNAL_NAME.fullmatch(file.name):
                file.unlink()
    return folder / f"{name[:32]}.{FORMAT}.sqlite"


def _tell(message: str) -> None:
    with suppress(OSError):
        print(message, file=sys.stderr)
