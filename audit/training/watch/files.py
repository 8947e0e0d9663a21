"""Notes the files that a script reads. Nothing here imports NumPy or torch."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dpaudit.audit.training.watch.hooks import is_users_file

_CODE = (".py", ".pyc", ".ipynb", ".so")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/")
_MOST_NOTED = 100_000


def note_files_read(paths: dict[str, int]) -> None:
    """From now on, adds each file that is read, other than code, with its time of change."""

    def note(event: str, given: tuple[Any, ...]) -> None:
        if event != "open" or not isinstance(given[0], str | os.PathLike) or given[2] & os.O_WRONLY:
            return
        with suppress(OSError):
            path = os.path.abspath(given[0])  # noqa: PTH100
            if len(paths) < _MOST_NOTED and not path.endswith(_CODE) and Path(path).is_file():
                paths.setdefault(path, Path(path).stat().st_mtime_ns)

    sys.addaudithook(note)


def users_files(paths: Iterable[str]) -> list[Path]:
    """Without those of libraries, caches and the system."""
    own = (path for path in paths if is_users_file(path) and not path.startswith(_SYSTEM))
    return [Path(path) for path in own if "/." not in path]
