"""The line of code that a finding is about."""

import linecache
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self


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
        root = next((one for one in (*installed, Path.cwd()) if one in file.parents), file.parent)
        code = linecache.getline(str(path), line).strip()
        return cls(file.relative_to(root).as_posix(), line, code)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"
