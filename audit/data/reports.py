"""Opens a saved report of either kind."""

import json
from pathlib import Path

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.report import Report
from dpaudit.audit.core.suite_report import SuiteReport
from dpaudit.audit.data.text import read_text


def load_report(path: str | Path) -> Report | SuiteReport:
    """Open what an audit or a suite printed with `--json`."""
    text = read_text(Path(path))
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not JSON ({error}). Save a report by running an audit with --json."
        ) from None
    is_suite = isinstance(data, dict) and data.get("audit") == "suite"
    return (SuiteReport if is_suite else Report).from_dict(data)
