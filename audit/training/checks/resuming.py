"""A run that starts from a checkpoint has spent something before its first step."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from dpaudit.audit.training.checks.findings import Findings, listing
from dpaudit.audit.training.process import ScriptRun
from dpaudit.audit.training.watch.files import files_from_before, public_names

RESUMED = (
    "That includes the earlier steps which the restored accountant holds.",
    "Claim the ε of the whole training, from its first step.",
)
_USUAL = re.compile(r"(?i)checkpoint|ckpt|resume")
_OF_WEIGHTS = {".pt", ".pth", ".safetensors", ".msgpack"}
_OF_LOGS = {".csv", ".tsv", ".json", ".jsonl", ".txt", ".log", ".yaml", ".db"}
_Phase = tuple[float, float, int]


def checkpoints_read(
    request: ScriptRun,
    read: Mapping[str, int],
    written: Iterable[str | Path],
    suffixes: Iterable[str] = (),
    *,
    stopped: bool,
) -> list[Path]:
    """Files from before the run that are named like one that it writes, or end in `suffixes`.

    A run that was `stopped` has not shown what it writes, so the usual names stand in for that.
    """
    known = {(request.folder / one).resolve() for one in (*request.public, request.data) if one}
    names, endings = set(map(_without_numbers, written)), set(suffixes)
    if stopped and request.data:  # Otherwise such a file may hold the records.
        endings |= _OF_WEIGHTS
    return [
        file
        for file in files_from_before(request, read)
        if known.isdisjoint([file.resolve(), *file.resolve().parents])
        if _without_numbers(file) in names
        or file.suffix in endings
        or (stopped and _USUAL.search(file.name))
    ]


def written_beside(request: ScriptRun, read: Mapping[str, int]) -> list[Path]:
    """After a real run: what it has written in the folders that it read from, other than logs."""
    folders = {file.parent for file in files_from_before(request, read)}
    files = (file for folder in folders if folder.is_dir() for file in folder.iterdir())
    files = (file for file in files if file.suffix not in _OF_LOGS)
    return [one for one in files if one.is_file() and one.stat().st_mtime_ns >= request.started]


def earlier_phases(
    request: ScriptRun,
    checkpoints: Sequence[Path],
    history: Iterable[_Phase],
    taken: int,
    findings: Findings,
) -> list[_Phase]:
    """Those that a restored accountant holds ahead of the `taken` steps. Without any, a doubt."""
    if not checkpoints:
        return []
    phases, earlier = list(history), []
    left = sum(count for _, _, count in phases) - taken
    for sigma, rate, count in phases:
        earlier += [(sigma, rate, min(count, left))] * (left > 0)
        left -= count
    names = listing(public_names(request, checkpoints))
    if steps := sum(count for _, _, count in earlier):
        findings.notes.append(
            f"The run resumes from {names}. Its {steps:,} earlier steps count as the restored "
            "accountant has them, and were not tested."
        )
    else:
        findings.doubts.append(
            f"The script starts from {names}, which may be a checkpoint, with no account of "
            "earlier steps. Audit the run from its start, or restore the accountant. If no private "
            "record went into that file, name it with --public."
        )
    return earlier


def _without_numbers(path: str | Path) -> str:
    return re.sub(r"\d+", "", Path(path).name)
