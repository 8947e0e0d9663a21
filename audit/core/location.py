"""The line of code that a finding is about."""

import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_working_folders: list[Path] = []


@dataclass(frozen=True)
class Location:
    """A line in the user's code, or in a library where the fault lies there."""

    file: str
    """From the working folder, or else from where it is imported. It names no folder above."""
    line: int
    code: str = ""

    @classmethod
    def of(cls, path: str | Path, line: int) -> Self:
        """With the line quoted."""
        file = Path(path).absolute()
        installed = [Path(root) for root in sys.path if Path(root).name.endswith("-packages")]
        here = _working_folders[-1] if _working_folders else Path.cwd()
        root = next((one for one in (*installed, here) if one in file.parents), file.parent)
        code = linecache.getline(str(path), line).strip()
        return cls(file.relative_to(root).as_posix(), line, code)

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
