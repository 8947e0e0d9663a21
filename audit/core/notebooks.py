"""The code cells of a Jupyter notebook, and where each stands in its file."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from dpaudit.audit.core.errors import InputError


@dataclass(frozen=True)
class CodeCell:
    """Both numbers count from 1."""

    number: int
    """Among all cells, those with text included."""
    start: int
    """The line of the file that holds its first line, if Jupyter saved the file."""
    source: str


def code_cells(path: Path) -> list[CodeCell]:
    text = path.read_text(encoding="utf-8-sig")
    try:
        cells = [(one["cell_type"], "".join(one["source"])) for one in json.loads(text)["cells"]]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is not a Jupyter notebook. Save it again.") from None
    # Jupyter saves each line of a cell on a line of its own, below `"source": [`.
    marks = re.finditer(r'(?m)^ *"source": ', text)
    starts = [text.count("\n", 0, mark.start()) + 2 for mark in marks]
    found, free = [], 1
    for place, (kind, source) in enumerate(cells):
        if kind == "code":
            start = max(free, starts[place] if len(starts) == len(cells) else 0)
            found.append(CodeCell(place + 1, start, source))
            free = start + source.count("\n") + 2  # As Python, a cell may need one more line.
    return found
