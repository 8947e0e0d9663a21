"""A hash of what a job's result is known to depend on. An equal one does not prove it unchanged."""

import hashlib
import os
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dpaudit.audit.cli.jobs.files import inputs_of
from dpaudit.audit.cli.jobs.job import Job
from dpaudit.audit.core.provenance import data_hash

_LARGEST_HASHED = 2**26
# A larger file is data, in which no program looks up a variable.
_LARGEST_SOURCE = 2**20
_NAME = re.compile(r"[A-Za-z_]\w+", re.ASCII)


def identity(job: Job) -> str:
    """The same for the same command in the same folder, on any number of workers."""
    return data_hash([str(Path.cwd()), repr(replace(job, workers=None, scheduler=None))])


def fingerprint(job: Job) -> str:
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
