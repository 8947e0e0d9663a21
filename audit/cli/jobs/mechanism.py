"""`dpaudit mechanism`."""

import shlex
from collections.abc import Callable, Collection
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

_SOURCE = ("target", "command", "command_timeout", "data", "column", "neighbour", "arg", "attack")


@dataclass(frozen=True)
class Loaded:
    """What the files and flags stand for."""

    target: Callable[..., Any]
    data: Any
    neighbour: Any
    unit: str | None


@dataclass(frozen=True, kw_only=True)
class MechanismJob(AttackJob):
    """Audit a function that releases noisy statistics."""

    target: Annotated[
        str | None, Argument(help="FILE.py:NAME or package.module:NAME of f(data).")
    ] = None
    data: flags.Data
    column: Annotated[
        list[str] | None, Option(metavar="C", help="Use only this column. May repeat.")
    ] = None
    neighbours: flags.Neighbours = "add-remove"
    unit: flags.Unit = None
    bounds: flags.Bounds = None
    neighbour: flags.Neighbour = None
    runs: flags.Runs = None
    arg: flags.Arguments = None
    command: Annotated[
        str | None, Option(metavar="TEXT", help="Audit this program, in place of a function.")
    ] = None
    command_timeout: Annotated[
        float, Option(metavar="SECONDS", help="How long the program may take over a request.")
    ] = 60.0
    floating_point: flags.FloatingPoint = False
    missing_values: flags.MissingValues = False
    timing: Annotated[
        bool, Option("--timing", help="Attack the running time.", rich_help_panel=flags.CHANNELS)
    ] = False

    def audit(self, inputs: Inputs) -> Audit:
        from dpaudit.audit.engine.budget import check_runs
        from dpaudit.audit.mechanism.audit import audit_mechanism
        from dpaudit.audit.mechanism.plan import Setting

        self.required_claim(self.neighbours, self.unit)
        check_runs(self.runs)
        loaded = self.load(inputs)
        claim = self.required_claim(self.neighbours, loaded.unit)
        Setting.checked(loaded.data, claim, self.bounds, loaded.neighbour)
        audit = partial(
            audit_mechanism,
            claim=claim,
            bounds=self.bounds,
            floating_point=self.floating_point,
            missing_values=self.missing_values,
            timing=self.timing,
        )
        return self.applied(audit, loaded)

    @classmethod
    def from_report(cls, report: Report, **changes: Any) -> Self:
        """The job that loads what a report audited, with the `changes` that are not None."""
        saved = source_of(report)
        source = {name: value for name, value in saved.items() if name in _SOURCE}
        # A report may come from anyone, so it never starts a program by itself.
        program = source.pop("command", None)
        if changes.get("command") is not None:
            source.pop("target", None)
        if changes.get("arg"):
            arguments = [*(source.get("arg") or ()), *changes["arg"]]
            changes["arg"] = list({one.partition("=")[0]: one for one in arguments}.values())
        values: dict[str, Any] = {
            k: v for k, v in (*source.items(), *changes.items()) if v is not None
        }
        if program is not None and not {"command", "target"} & set(values):
            raise InputError(
                f"That audit ran a program. To run it, add --command {shlex.quote(str(program))}."
            )
        if "data" not in values or not {"command", "target"} & set(values):
            raise InputError("This report does not name its files. Give --target and --data.")
        values |= {name: Path(values[name]) for name in ("data", "neighbour") if name in values}
        for name in ("data", "neighbour"):
            if name in values and changes.get(name) is None and not values[name].exists():
                raise InputError(
                    f"There is no file {values[name]} here. Say where it is, with --{name}."
                )
        job = cls(**values, unit=report.claim.unit if report.claim else None)
        audited = saved.get("data_sha256")
        if audited and data_hash(job._read(job.data, Inputs())[0]) != audited:
            raise InputError(
                "The data has changed since the audit, so its witnesses may not be the same. "
                "Give the original data, or run the audit again."
            )
        return job

    def load(self, inputs: Inputs, optional: Collection[str] = ()) -> Loaded:
        """Read the tables and load the target, which need not take the `optional` arguments."""
        from dpaudit.audit.runtime.external import CommandTarget
        from dpaudit.audit.runtime.targets import bind, load_target, parse_arguments

        if (self.target is None) == (self.command is None):
            raise InputError(
                "Give exactly one thing to audit: a function, as FILE.py:NAME, or a program, "
                'as --command "Rscript mean.R".'
            )
        arguments = parse_arguments(self.arg)
        data, unit = self._read(self.data, inputs)
        neighbour = None if self.neighbour is None else self._read(self.neighbour, inputs)[0]
        if self.command is None:
            target = load_target(str(self.target))
            for name in set(optional) & set(arguments):
                try:
                    bind(target, {name: None})
                except InputError:
                    del arguments[name]
        else:
            target = CommandTarget(self.command, self.command_timeout)
        return Loaded(bind(target, arguments), data, neighbour, unit)

    def applied(self, audit: Audit, loaded: Loaded) -> Audit:
        """`audit` on what was loaded. It ends the program, and records what `replay` needs."""
        from dpaudit.audit.runtime.targets import unwrapped

        bound = partial(
            audit, loaded.target, loaded.data, neighbour=loaded.neighbour, runs=self.runs
        )

        @wraps(bound)
        def carry_out(**settings: Any) -> Report:
            try:
                report = bound(**settings)
            finally:
                if self.command is not None:
                    unwrapped(loaded.target).close()
            values = {name: getattr(self, name) for name in _SOURCE}
            source = {name: str(v) if isinstance(v, Path) else v for name, v in values.items()}
            return with_source(report, source, loaded.data, self.secret_seed)

        return carry_out

    def _read(self, file: Path, inputs: Inputs) -> tuple[Any, str | None]:
        """A float array for one numeric column, and otherwise a DataFrame."""
        wanted = [*self.column, *filter(None, [self.unit])] if self.column else None
        table = inputs.table(file, wanted)
        unit = self.unit and table.column(self.unit)
        frame = table.frame
        if frame.shape[1] == 1 and unit is None and frame.dtypes.iloc[0].kind in "iuf":
            frame = frame.iloc[:, 0].to_numpy(dtype=float, na_value=float("nan"))
        return frame, unit
