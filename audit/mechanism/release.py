"""The audit of an unedited script, as a function from its private file to its outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.report import Report
from dpaudit.audit.data.rewriting import PrivateFile
from dpaudit.audit.data.tables import Table, read_table
from dpaudit.audit.mechanism.audit import audit_mechanism
from dpaudit.audit.mechanism.domain import Bounds
from dpaudit.audit.mechanism.plan import Setting
from dpaudit.audit.mechanism.replaying import checked_report, replay
from dpaudit.audit.runtime.clock import Interrupted, stoppable, timed
from dpaudit.audit.runtime.exits import exits_refused
from dpaudit.audit.runtime.script.program import Program
from dpaudit.audit.runtime.script.script import open_script


@timed("release")
def audit_release(
    script: str | Path | None,
    data: str | Path,
    claim: Claim,
    *,
    module: str | None = None,
    arguments: Sequence[str] = (),
    outputs: Sequence[str] = (),
    columns: Sequence[str] | None = None,
    bounds: Bounds | None = None,
    neighbour: str | Path | None = None,
    runs: int | None = None,
    floating_point: bool = False,
    missing_values: bool = False,
    black_box: bool = False,
    attacks: Sequence[Callable[[Any], float]] = (),
    confidence: float = 0.95,
    seed: int | None = None,
    secret_seed: bool = False,
    time_limit: float | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Report:
    """Run a script on neighbours of the file that it reads, and attack what it prints and writes.

    Args:
        script: A Python file or a notebook. It runs in a copy of its folder.
        data: The private file that it reads.
        claim: The guarantee, its neighbours and its privacy unit.
        module: What `python -m` would run, in place of `script`.
        arguments: The script's own.
        outputs: The files, folders or patterns that are published, and `-` for standard output.
            By default, everything is.
        columns: Those in which made-up records may differ. By default, all.
        neighbour: A second file. Only this pair is then audited.
        attacks: Each scores a mapping from `"printed"` and the files' names to their contents.

    The other arguments are those of `audit_mechanism`.
    """
    release = ScriptAudit.checked(
        script, data, claim, module, arguments, outputs, columns, neighbour
    )
    audit = partial(
        audit_mechanism,
        claim=release.claim,
        bounds=bounds,
        floating_point=floating_point,
        missing_values=missing_values,
        black_box=black_box,
        attacks=attacks,
        confidence=confidence,
        seed=seed,
        secret_seed=secret_seed,
        workers=workers,
        scheduler=scheduler,
        progress=progress,
    )
    return release.audited(audit, runs)


def replay_release(
    report: Report | Mapping[str, Any],
    script: str | Path | None,
    data: str | Path,
    *,
    module: str | None = None,
    arguments: Sequence[str] = (),
    outputs: Sequence[str] = (),
    columns: Sequence[str] | None = None,
    neighbour: str | Path | None = None,
    runs: int | None = None,
    attacks: Sequence[Callable[[Any], float]] = (),
    confidence: float | None = None,
    seed: int | None = None,
    secret_seed: bool = False,
    time_limit: float | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Report:
    """Test the witnesses in a report of `audit_release` against the script as it is now.

    The arguments are those of `audit_release` and of `replay`.
    """
    saved = checked_report(report)
    assert saved.claim is not None
    release = ScriptAudit.checked(
        script, data, saved.claim, module, arguments, outputs, columns, neighbour
    )
    audit = partial(
        replay,
        saved,
        attacks=attacks,
        time_limit=time_limit,
        confidence=confidence,
        seed=seed,
        secret_seed=secret_seed,
        workers=workers,
        scheduler=scheduler,
        progress=progress,
    )
    return release.audited(audit, runs)


@dataclass(frozen=True)
class ScriptAudit:
    """A script, its files and its claim, with all checked that needs no run."""

    program: Program
    arguments: Sequence[str]
    outputs: Sequence[str]
    table: Table
    file: PrivateFile
    neighbour: Any
    claim: Claim

    @classmethod
    def checked(
        cls,
        script: str | Path | None,
        data: str | Path,
        claim: Claim,
        module: str | None,
        arguments: Sequence[str],
        outputs: Sequence[str],
        columns: Sequence[str] | None,
        neighbour: str | Path | None,
    ) -> "ScriptAudit":
        if not isinstance(data, str | Path):
            raise InputError("`data` must be the path of the file that the script reads.")
        if any(isinstance(one, str | Path) for one in (arguments, outputs, columns)):
            raise InputError("`arguments`, `outputs` and `columns` must each be a list.")
        program, unit = Program.of(script, module), getattr(claim, "unit", None)
        wanted = [*columns, *filter(None, [unit])] if columns else None
        table = read_table(data, wanted)
        claim = replace(claim, unit=table.column(unit)) if unit else claim
        file = PrivateFile(table)
        other = None if neighbour is None else read_table(neighbour, wanted).frame
        Setting.checked(file.frame, claim, None, other)
        return cls(program, arguments, outputs, table, file, other, claim)

    def audited(self, audit: Callable[..., Report], runs: int | None) -> Report:
        """The report of an audit that takes a function and a table."""
        with (
            exits_refused(),
            open_script(self.program, self.file, self.arguments, self.outputs) as script,
        ):
            with stoppable():
                script = script.checked()
            try:
                report = audit(script, self.file.frame, neighbour=self.neighbour, runs=runs)
            except Interrupted as stop:
                raise Interrupted(self._of_release(stop.report)) from None
        return self._of_release(report)

    def _of_release(self, report: Report) -> Report:
        untested = [line for line in report.untested if "--timing" not in line]
        untested.append("The running time, standard error, and what is sent over a network.")
        if self.outputs:
            untested.append("Outputs that --output does not name.")
        if self.file.frame.attrs["fewest_rows"] and self.neighbour is None:
            untested.append("A file with too few records to show the types of its columns.")
        warnings = (*self.table.warnings, *report.warnings)
        return replace(report, audit="release", untested=tuple(untested), warnings=warnings)
