"""Runs jobs so that an interrupted command goes on where it stopped.

Only the results of tasks are saved, and never a verdict, since only a task can be checked again.
"""

import hashlib
import os
import pickle
import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dpaudit.audit.cli.jobs.files import inputs_of, with_file
from dpaudit.audit.cli.jobs.job import Job
from dpaudit.audit.cli.jobs.keys import command_line
from dpaudit.audit.core.errors import ResumableError
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.core.provenance import data_hash
from dpaudit.audit.core.report import FORMAT, Report
from dpaudit.audit.core.settings import checked_seed
from dpaudit.audit.core.stderr import tell_user
from dpaudit.audit.core.storage import cache_folder
from dpaudit.audit.runtime.journal import Journal, StaleWork

# Long enough for a weekend. A journal holds outputs on private data, so it should not stay longer.
_DAYS_KEPT = 7
_JOURNAL_NAME = re.compile(r"[0-9a-f]{32}\.\d+\.sqlite(-journal)?")
_LARGEST_HASHED = 2**26
# A larger file is data, in which no program looks up a variable.
_LARGEST_SOURCE = 2**20
_NAME = re.compile(r"[A-Za-z_]\w+", re.ASCII)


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

    def report(
        self, command: str, job: Job, progress: Progress, name: str = "", since: float | None = None
    ) -> Report:
        """The job's report, reusing what is saved and still holds. A suite gives it a `name`."""
        job = replace(job, seed=self.seed(job.default_seed if job.seed is None else job.seed))
        path = None if getattr(job, "no_cache", False) else self.path
        with closing(Journal(path, scope=f"audit {name}")) as journal:
            run = partial(_resumed, job, journal, progress, name)
            report = with_file(job.within_limit(command, run, since), job)
        reproduces = command_line(command, replace(job, workers=None, scheduler=None))
        return replace(report, provenance={**report.provenance, "command": reproduces})


def _resumed(job: Job, journal: Journal, progress: Progress, name: str) -> Report:
    state, subject = _fingerprint(job), repr(name) if name else "this audit"
    prepared = job.prepare()
    for field in () if name else prepared.unused:  # A suite has told of these before it began.
        tell_user(f"warning: --{field.replace('_', '-')} has no effect on this audit.")
    if journal.resumed and journal.get("about the audit") != state:
        tell_user(f"The code, data or settings of {subject} have changed, so it starts afresh.")
    elif journal.resumed:
        tell_user(f"Going on from the saved work of {subject}. Add --restart to discard it.")
        with suppress(StaleWork), journal.recording():
            return prepared.run(progress)
        tell_user(f"The target of {subject} does not repeat its outputs, so it starts afresh.")
        prepared = job.prepare()
    journal.clear()
    journal.put("about the audit", pickle.dumps(state))
    with journal.recording():
        return prepared.run(progress)


@contextmanager
def saved_run(name: str | None, *, restart: bool = False) -> Iterator[SavedRun]:
    """What is saved under `name`. It is deleted when the block ends, unless that is cut off."""
    saved = SavedRun(None if name is None else _journal_path(name))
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
                tell_user(
                    f"The same command goes on from {saved.path}. That file holds outputs of your "
                    "target, so delete it if you stop here."
                )
            else:
                journal.delete()


def _journal_path(name: str) -> Path | None:
    try:
        folder = cache_folder("runs")
    except (OSError, RuntimeError) as error:
        tell_user(
            f"warning: Progress is not saved ({error}). Set DPAUDIT_CACHE to your own folder."
        )
        return None
    for file in folder.iterdir():
        with suppress(OSError):
            is_old = time.time() - file.lstat().st_mtime > _DAYS_KEPT * 86_400
            if is_old and _JOURNAL_NAME.fullmatch(file.name):
                file.unlink()
    return folder / f"{name[:32]}.{FORMAT}.sqlite"


def identity(job: Job) -> str:
    """The same for the same command in the same folder, on any workers and in any time."""
    flags = replace(job, workers=None, scheduler=None, time_limit=None)
    return data_hash([str(Path.cwd()), repr(flags)])


def _fingerprint(job: Job) -> str:
    """Changes with the flags, the inputs, the variables that those name, and the libraries."""
    return data_hash([identity(job), sorted(map(_state, inputs_of(job))), _installed()])


def _state(path: Path) -> str:
    with suppress(OSError):
        if path.stat().st_size > _LARGEST_HASHED:
            return _stamp(path)
        content = path.read_bytes()
        names = _NAME.findall(content.decode("latin-1")) if len(content) <= _LARGEST_SOURCE else ()
        # The whole environment would never be the same after a new login.
        variables = sorted((name, os.environ[name]) for name in os.environ.keys() & names)
        return f"{path.absolute()} {hashlib.sha256(content).hexdigest()} {variables}"
    return str(path)


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{path} {status.st_size} {status.st_mtime_ns}"


def _installed() -> list[str]:
    """Each installed distribution's name and version, and the state of dpaudit's own code."""
    found = {entry.name for folder in sys.path for entry in Path(folder).glob("*.dist-info")}
    own = Path(__file__).resolve().parents[2]
    return [*sorted(found), *sorted(map(_stamp, own.rglob("*.py")))]
