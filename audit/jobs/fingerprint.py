"""A hash of all that a job's result depends on, so that stale work is never resumed."""

import ast
import hashlib
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.machinery import PathFinder
from pathlib import Path

from dpaudit.audit.jobs.job import Job
from dpaudit.audit.provenance import data_hash
from dpaudit.audit.sources import imported_files, syntax_nodes

_LONGEST_PATH = 250
_LARGEST_HASHED = 2**26
_MOST_FILES_IN_FOLDER = 10_000


def identity(job: Job) -> str:
    """The same for the same command in the same folder, on any number of workers."""
    return data_hash([str(Path.cwd()), repr(replace(job, workers=None, scheduler=None))])


def fingerprint(job: Job) -> str:
    """Changes with the flags, the files that they or the user's code name, and the libraries."""
    named = {path for value in asdict(job).values() for path in _paths_in(value)}
    code = {path for path in named if path.suffix == ".py" and path.is_file()}
    code |= {imported for path in code for imported in imported_files(path)}
    mentioned = {path for file in code for path in _paths_mentioned(file)}
    states = sorted(_state(path) for path in named | code | mentioned)
    return data_hash([identity(job), states, _installed()])


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, list):
        for item in value:
            yield from _paths_in(item)
    elif isinstance(value, Path | str):
        text = str(value)
        words = [text, text.rpartition(":")[0]]
        with suppress(ValueError):
            words += [word.rpartition("=")[2] for word in shlex.split(text)]
        yield from (Path(word).expanduser() for word in words if _exists(word))
        if ":" in text:
            yield from _module_file(text.rpartition(":")[0])


def _module_file(name: str) -> Iterator[Path]:
    folders, spec = [str(Path.cwd()), *sys.path], None
    for part in name.split("."):
        if not part.isidentifier() or (spec := PathFinder.find_spec(part, folders)) is None:
            return
        # The importer's own list looks its parent package up in sys.modules.
        folders = [str(Path(folder, part)) for folder in folders]
    if spec is not None and spec.origin:
        yield Path(spec.origin)


def _paths_mentioned(file: Path) -> Iterator[Path]:
    """A script's data is usually a file whose name stands in the script."""
    for node in syntax_nodes(file):
        if isinstance(node, ast.Constant) and isinstance(text := node.value, str):
            places = (text, str(file.parent / text))
            yield from (Path(place) for place in places if _exists(place) and Path(place).is_file())


def _exists(text: str) -> bool:
    with suppress(OSError, ValueError, RuntimeError):
        return 0 < len(text) < _LONGEST_PATH and Path(text).expanduser().exists()
    return False


def _state(path: Path) -> str:
    with suppress(OSError):
        if path.is_dir():
            files = zip(range(_MOST_FILES_IN_FOLDER), path.rglob("*"), strict=False)
            return data_hash(sorted(_stamp(file) for _, file in files if file.is_file()))
        if path.is_file() and path.stat().st_size <= _LARGEST_HASHED:
            return f"{path.absolute()} {hashlib.sha256(path.read_bytes()).hexdigest()}"
        return _stamp(path)
    return str(path)


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{path} {status.st_size} {status.st_mtime_ns}"


def _installed() -> list[str]:
    """Each installed distribution's name and version, and the state of dpaudit's own code."""
    found = {entry.name for folder in sys.path for entry in Path(folder).glob("*.dist-info")}
    own = Path(__file__).resolve().parents[1]
    return [*sorted(found), *sorted(map(_stamp, own.rglob("*.py")))]
