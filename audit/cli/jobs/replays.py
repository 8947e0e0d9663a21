"""What a replay needs and a report may not hold: the folders of its files, and the data's hash."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dpaudit.audit.core.provenance import data_hash, without_any_folders, without_seeds
from dpaudit.audit.core.report import Report
from dpaudit.audit.core.storage import cache_folder, is_own_file, write_atomically


def with_source(report: Report, source: dict[str, Any], data: Any, secret_seed: bool) -> Report:
    """The report with its files and flags. The rest goes to the user's cache."""
    public = without_any_folders(source)
    if secret_seed:
        public |= {
            n: without_seeds(public[n]) for n in ("arg", "arguments", "command") if n in public
        }
    report = replace(report, details={**report.details, "source": public})
    if report.findings:
        private = {**source, "data_sha256": data_hash(data)}
        with suppress(OSError):
            write_atomically(file := _file(report), json.dumps(private).encode())
            file.chmod(0o600)
    return report


def source_of(report: Report) -> dict[str, Any]:
    """The files and flags of a report, with the rest if it was made on this machine."""
    with suppress(OSError, ValueError):
        if is_own_file(file := _file(report)):
            return dict(json.loads(file.read_bytes()))
    source = report.details.get("source")
    return {**source, "data_sha256": None} if isinstance(source, dict) else {}


def _file(report: Report) -> Path:
    rates = [(seen.tpr, seen.fpr) for seen in report.measurements]
    key = [report.details.get("source"), report.seed, report.provenance.get("target_sha256"), rates]
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return cache_folder("replays") / f"{digest}.json"
