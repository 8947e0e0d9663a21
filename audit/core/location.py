"""The line of code that a finding is about."""

import linecache
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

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

    @classmethod
    def of(cls, path: str | Path, line: int) -> Self:
        """With the line quoted."""
        linecache.checkcache(str(path))
        code = linecache.getline(str(path), line).strip()
        code = _QUOTED_PATH.sub(lambda match: without_folders(match[0]), code)
        return cls(published_path(path), line, code[:_LONGEST_QUOTE])

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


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
