"""`dpaudit release`."""

from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, Self

from typer import Argument, Option

from dpaudit.audit.cli.jobs import flags
from dpaudit.audit.cli.jobs.job import AttackJob, Audit, Inputs
from dpaudit.audit.cli.jobs.replays import source_of, with_source
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.provenance import data_hash
from dpaudit.audit.core.report import Report

_SOURCE = ("script", "module", "arguments", "data", "output", "column", "neighbour", "attack")


@dataclass(frozen=True, kw_only=True)
class ReleaseJob(AttackJob):
    """Audit an unedited script that reads a private file, and prints or writes a release."""

    script: Annotated[str | None, Argument(help="A Python script or a Jupyter notebook.")] = None
    arguments: Annotated[
        list[str] | None, Argument(metavar="[-- ARGS]", help="The script's own arguments.")
    ] = None
    module: Annotated[
        str | None, Option("--module", "-m", help="Run this as `python -m` would.")
    ] = None
    data: Annotated[Path, Option(metavar="FILE", help="The private file that the script reads.")]
    output: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Only this is released; - is standard output. May repeat."),
    ] = None
    column: Annotated[
        list[str] | None, Option(metavar="C", help="Attack only this column. May repeat.")
    ] = None
    neighbours: flags.Neighbours = "add-remove"
    unit: flags.Unit = None
    bounds: flags.Bounds = None
    neighbour: flags.Neighbour = None
    runs: flags.Runs = None
    floating_point: flags.FloatingPoint = False
    missing_values: flags.MissingValues = False

    def audit(self, inputs: Inputs) -> Audit:
        from dpaudit.audit.mechanism.release import ScriptAudit, audit_release

        claim = self.required_claim(self.neighbours, self.unit)
        ScriptAudit.checked(claim=claim, **self._given())
        audit = partial(
            audit_release,
            claim=claim,
            bounds=self.bounds,
            floating_point=self.floating_point,
            missing_values=self.missing_values,
        )
        return self.applied(audit)

    @classmethod
    def from_report(cls, report: Report, target: str | None, **changes: Any) -> Self:
        """The job that runs what a report audited, with the `changes` that are not None."""
        saved = source_of(report)
        values = {name: saved[name] for name in _SOURCE if saved.get(name) is not None}
        values |= {name: value for name, value in changes.items() if value is not None}
        if target is not None:
            is_file = target.endswith((".py", ".ipynb"))
            values |= {"script": target if is_file else None, "module": None if is_file else target}
        elif "module" in values and not saved.get("data_sha256"):
            # A report may come from anyone, so it never starts an installed program by itself.
            raise InputError(
                f"That audit ran a module. To run it, add --target {values['module']}."
            )
        if "data" not in values or not (values.get("script") or values.get("module")):
            raise InputError("This report does not name its files. Give --target and --data.")
        values |= {n: Path(values[n]) for n in ("data", "neighbour") if values.get(n)}
        if not (data := values["data"].expanduser()).is_file():
            raise InputError(f"There is no file {data} here. Say where it is, with --data.")
        if saved.get("data_sha256") not in (None, data_hash(data)):
            raise InputError(
                "The data has changed since the audit, so its witnesses may not be the same. "
                "Give the original data, or run the audit again."
            )
        if "data" in saved:  # The script must be told where the file is now.
            words = values.get("arguments", ())
            values["arguments"] = [str(data) if word == saved["data"] else word for word in words]
        return cls(**values)

    def applied(self, audit: Audit) -> Audit:
        """`audit` on the script and its files. It records what `replay` needs."""
        given = self._given()
        bound = partial(audit, **given, runs=self.runs)

        @wraps(bound)
        def carry_out(**settings: Any) -> Report:
            values = {name: getattr(self, name) for name in _SOURCE} | {
                name: given[name] for name in ("script", "arguments")
            }
            source = {name: str(v) if isinstance(v, Path) else v for name, v in values.items()}
            return with_source(bound(**settings), source, self.data.expanduser(), self.secret_seed)

        return carry_out

    def _given(self) -> dict[str, Any]:
        script, arguments = self.script, self.arguments or []
        if self.module and script is not None:  # The first word after `--` was taken for it.
            arguments = [script, *arguments]
            script = None
        return {
            "script": script,
            "module": self.module,
            "arguments": arguments,
            "data": self.data,
            "outputs": self.output or (),
            "columns": self.column,
            "neighbour": self.neighbour,
        }
