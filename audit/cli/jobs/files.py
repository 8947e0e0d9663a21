"""The files that a job reads and writes, and the guard that keeps an output off an input."""

import ast
import os
import shlex
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import PathFinder
from itertools import islice
from pathlib import Path

from dpaudit.audit.cli.jobs.job import Job
from dpaudit.audit.cli.jobs.keys import keys_of
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.location import published_path
from dpaudit.audit.core.report import Report
from dpaudit.audit.core.sources import imported_files, syntax_nodes

OUTPUTS = ("risk-table", "posteriors")
"""The keys that name a file to write. A file that any other key names is an input."""
_NOT_READ = (*OUTPUTS, "cache")
_LONGEST_PATH = 4096
_MOST_FILES_IN_FOLDER = 10_000


def check_outputs(
    jobs: Mapping[str, Job], reports: Mapping[str, Path], *, reads: Iterable[Path] = ()
) -> None:
    """Refuse an output that cannot be written, or that would replace an input or another output.

    Args:
        jobs: All that one command runs, by the name that an error should give, if any.
        reports: Where the forms of its report go, by flag.
        reads: The command's further inputs.
    """
    outputs = {f"{flag} {path}": path for flag, path in reports.items()}
    for name, job in jobs.items():
        for key in keys_of(type(job)):
            if key.name in OUTPUTS and (path := getattr(job, key.field)) is not None:
                outputs[f"{key.flag} {path}{f' of {name!r}' if name else ''}"] = path.expanduser()
    if not outputs:
        return
    inputs = [*reads, *(path for job in jobs.values() for path in inputs_of(job))]
    taken = {_identity(path): f"the input {path}" for path in sorted(inputs)}
    with suppress(OSError):
        printed = os.fstat(1)
        taken[printed.st_dev, printed.st_ino] = "the file that standard output goes to"
    for output, path in outputs.items():
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise InputError(f"{output} must be a file in a folder that exists.")
        if path.exists() and not path.is_file():
            continue  # A pipe or a device holds nothing that could be lost.
        if (identity := _identity(path)) in taken:
            raise InputError(f"{output} would replace {taken[identity]}. Give it another name.")
        if not all(os.access(p, os.W_OK) for p in (path, path.resolve().parent) if p.exists()):
            raise InputError(f"{output} cannot be written. Choose another place.")
        taken[identity] = f"the output of {output}"


def with_file(report: Report, job: Job) -> Report:
    """The report names the job's script or target, or else the first of its inputs."""
    keys = sorted(keys_of(type(job)), key=lambda key: key.flag is not None)
    values = (getattr(job, key.field) for key in keys if key.name not in _NOT_READ)
    if (file := next((file for value in values for file in _files_in(value)), None)) is None:
        return report
    return replace(report, provenance={**report.provenance, "file": published_path(file)})


def inputs_of(job: Job) -> set[Path]:
    """The files that its flags name, the user's code that those import, and what that names."""
    named: set[Path] = set()
    for key in keys_of(type(job)):
        if key.name not in _NOT_READ:
            named.update(_files_in(getattr(job, key.field)))
    code = {path for path in named if path.suffix == ".py"}
    code |= {imported for path in code for imported in imported_files(path)}
    return named | code | {path for file in code for path in _files_mentioned(file)}


def _identity(path: Path) -> Hashable:
    """The same for every spelling of a file, and for every link to it."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    name = str(path.resolve())
    return name if sys.platform == "linux" else name.casefold()


def _files_in(value: object) -> Iterator[Path]:
    # A folder among a target's own arguments is as often where the results go, so it is left out.
    if isinstance(value, Path | str) and (folder := _existing(str(value))) and folder.is_dir():
        yield from filter(Path.is_file, islice(folder.rglob("*"), _MOST_FILES_IN_FOLDER))
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, Path | str):
            text = str(item)
            words = [text, text.rpartition(":")[0], text.partition("=")[2]]
            with suppress(ValueError):
                words += [word.rpartition("=")[2] for word in shlex.split(text)]
            yield from _files_among(words)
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


def _files_mentioned(file: Path) -> Iterator[Path]:
    """A script's data is usually a file whose name stands in the script."""
    for node in syntax_nodes(file):
        if isinstance(node, ast.Constant) and isinstance(text := node.value, str):
            yield from _files_among([text, str(file.parent / text)])


def _files_among(names: Iterable[str]) -> Iterator[Path]:
    return (path for path in map(_existing, names) if path and path.is_file())


def _existing(text: str) -> Path | None:
    with suppress(OSError, ValueError, RuntimeError):
        if 0 < len(text) < _LONGEST_PATH and (path := Path(text).expanduser()).exists():
            return path
    return None
