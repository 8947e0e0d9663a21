"""Flags that say where a command's result goes."""

from pathlib import Path
from typing import Annotated

from typer import Option

_OUTPUT = "Output"

Json = Annotated[
    bool, Option("--json", help="Print one JSON object and nothing else.", rich_help_panel=_OUTPUT)
]
ReportFile = Annotated[
    Path | None,
    Option("--report", metavar="FILE.html", help="Also write a page.", rich_help_panel=_OUTPUT),
]
Traceback = Annotated[
    bool,
    Option("--traceback", help="Show the Python traceback of an error.", rich_help_panel=_OUTPUT),
]
Restart = Annotated[
    bool,
    Option("--restart", help="Discard what an interrupted run saved.", rich_help_panel="Audit"),
]
