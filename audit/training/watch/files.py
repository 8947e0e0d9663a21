"""Notes the files that a script reads. Nothing here imports NumPy or torch."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dpaudit.audit.core.location import located_from, published_path
from dpaudit.audit.core.sources import imported_files
from dpaudit.audit.training.process import ScriptRun
from dpaudit.audit.training.watch.hooks import is_users_file
from dpaudit.audit.training.watch.statements import source_of

WORD = re.compile(r"[^\W_]+")
_CODE = (".py", ".pyc", ".ipynb", ".so")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/")
_WRITES = os.O_WRONLY | os.O_TRUNC
_MOST_NOTED = 100_000


def note_files_read(paths: dict[str, int]) -> None:
    """From now on, adds each file that is read, other than code, with its time of change."""

    def note(event: str, given: tuple[Any, ...]) -> None:
        if event != "open" or not isinstance(given[0], str | os.PathLike) or given[2] & _WRITES:
            return
        with suppress(OSError):
            path = os.path.abspath(given[0])  # noqa: PTH100
            if len(paths) < _MOST_NOTED and not path.endswith(_CODE) and Path(path).is_file():
                paths.setdefault(path, Path(path).stat().st_mtime_ns)

    sys.addaudithook(note)


def files_from_before(request: ScriptRun, read: Mapping[str, int]) -> list[Path]:
    """Of those read, without the script's own work and the files of libraries and the system."""
    own = (path for path in read if is_users_file(path) and not path.startswith(_SYSTEM))
    old = (Path(path) for path in own if read[path] < request.started)
    # A hidden folder holds a cache, unless the script lives in it.
    return [one for one in old if "/." not in str(one).removeprefix(str(request.folder))]


def words_of_script(request: ScriptRun) -> set[str]:
    """Those of its code and its command line. A number there may be a person's too, by chance."""
    script = request.folder / request.script
    texts = [*map(source_of, [script, *imported_files(script)]), *request.arguments]
    texts += [*request.outputs, *map(str, request.public)]
    return {word for word in WORD.findall("\n".join(texts)) if not word.isdigit()}


def public_names(request: ScriptRun, files: Iterable[Path]) -> list[str]:
    """A file may be named after a record, so `*` stands for all that the script does not spell."""
    own = words_of_script(request)
    with located_from(request.folder):
        paths = [published_path(file) for file in files]
    names = (WORD.sub(lambda word: word[0] if word[0] in own else "*", path) for path in paths)
    return list(dict.fromkeys(re.sub(r"\*([-_ ]*\*)+", "*", name) for name in names))
