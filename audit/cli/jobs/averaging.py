"""`dpaudit averaging`."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from typer import Argument, Option

from dpaudit.audit.cli.jobs import flags
from dpaudit.audit.cli.jobs.job import Audit, CurveJob, Inputs


@dataclass(frozen=True, kw_only=True)
class ServiceJob(CurveJob):
    """What the audits of a query service share."""

    neighbours = "replace"

    data: flags.Data
    arg: flags.Arguments = None
    query_epsilon: Annotated[
        float | None, Option(metavar="E", help="The ε that each answer is said to spend.")
    ] = None
    bounds: Annotated[
        tuple[float, float] | None,
        Option(
            metavar="LO HI", help="The range of a numeric column. Without it, any value counts."
        ),
    ] = None
    runs: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Open the service up to N times, for the best bound."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class AveragingJob(ServiceJob):
    """Recover one person's value from a query service, by repeating and rewording queries."""

    target: Annotated[str, Argument(help="FILE.py:NAME of `open(values) -> ask`.")]
    column: Annotated[str, Option(metavar="C", help="The secret column.")]
    row: Annotated[
        int | None, Option(metavar="N", min=0, help="The row to attack, counted from 0.")
    ] = None

    def audit(self, inputs: Inputs) -> Audit:
        from dpaudit.audit.queries.averaging import audit_averaging
        from dpaudit.audit.queries.column import read_column
        from dpaudit.audit.runtime.targets import bind, load_target, parse_arguments

        claim = self.claim("replace")
        table = inputs.table(self.data, [self.column])
        values = table.frame[name := table.column(self.column)]
        read_column(values, f"{self.data}, column {name!r},")
        return partial(
            audit_averaging,
            bind(load_target(self.target), parse_arguments(self.arg)),
            values,
            claim,
            query_epsilon=self.query_epsilon,
            bounds=self.bounds,
            row=self.row,
            runs=self.runs,
        )
