"""The line of code that a finding is about."""

import linecache
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.notebooks import code_cells
from dpaudit.audit.core.provenance import without_folders

# A longer line is more likely data than code.
_LONGEST_QUOTE = 200
_QUOTED_PATH = re.compile(r"(?<=['\"])(/|[A-Za-z]:\\)[^'\"]+")
_working_folders: list[Path] = []


@dataclass(frozen=True)
class Location:
    """A line in the user's code, or in a library where the fault lies there."""

    file: str
    line: int
    code: str = ""
    cell: int | None = None
    """In a notebook, counted from 1 among all its cells."""
    cell_line: int | None = None

    @classmethod
    def of(cls, path: str | Path, line: int) -> Self:
        """With the line quoted."""
        place = cls(published_path(path), line)
        if Path(path).suffix != ".ipynb":
            linecache.checkcache(str(path))
            return replace(place, code=_quoted(linecache.getline(str(path), line)))
        with suppress(OSError, InputError, IndexError):
            cell = [one for one in code_cells(Path(path)) if one.start <= line][-1]
            code = _quoted(cell.source.split("\n")[line - cell.start])
            return replace(place, code=code, cell=cell.number, cell_line=line - cell.start + 1)
        return place

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], code: str = "") -> Self:
        return cls(data["file"], data["line"], code, data.get("cell"), data.get("cell_line"))

    def to_dict(self) -> dict[str, Any]:
        """Without the code."""
        cell = {"cell": self.cell, "cell_line": self.cell_line} if self.cell else {}
        return {"file": self.file, "line": self.line, **cell}

    def __str__(self) -> str:
        cell = f" (cell {self.cell}, line {self.cell_line})" if self.cell else ""
        return f"{self.file}:{self.line}{cell}"


def _quoted(code: str) -> str:
    return _QUOTED_PATH.sub(lambda match: without_folders(match[0]), code.strip())[:_LONGEST_QUOTE]


@contextmanager
def located_from(folder: Path) -> Iterator[None]:
    """Files are named from the user's working folder, though a script runs in another."""
    _working_folders.append(folder)
    try:
        yield
    finally:
        _working_folders.pop()


def published_path(path: str | Path) -> str:
    """From the working folder, or else from where it is imported. It names no folder above."""
    file = Path(os.path.normpath(Path(path).absolute()))
    installed = [Path(root) for root in sys.path if Path(root).name.endswith("-packages")]
    here = _working_folders[-1] if _working_folders else Path.cwd()
    root = next((one for one in (*installed, here) if one in file.parents), file.parent)
    return file.relative_to(root).as_posix()
