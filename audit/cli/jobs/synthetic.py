"""`dpaudit synthetic`."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dpaudit.audit.cli.jobs import flags
from dpaudit.audit.cli.jobs.job import AttackJob, Audit, Inputs
from dpaudit.audit.core.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from dpaudit.audit.data.tables import Table

_GENERATOR, _TABLE = "With a generator", "With a table alone"


@dataclass(frozen=True, kw_only=True)
class SyntheticJob(AttackJob):
    """Audit a synthetic-data generator, or measure the risks of one synthetic table."""

    target: Annotated[
        str | None, Argument(help="FILE.py:NAME or package.module:NAME of generate(table).")
    ] = None
    data: Annotated[Path, Option(metavar="FILE", help="The real table.")]
    column: Annotated[
        list[str] | None, Option(metavar="C", help="Use only this column. May repeat.")
    ] = None
    neighbours: Annotated[
        str, Option(metavar="add-remove|replace", help="What the claim hides.")
    ] = "add-remove"
    holdout: Annotated[
        Path | None, Option(metavar="FILE", help="Real rows that the generator never saw.")
    ] = None
    label: Annotated[
        str | None, Option(metavar="C", help="The column to predict, for utility.")
    ] = None
    domain: Annotated[
        Path | None,
        Option(
            metavar="FILE.json",
            help="The values that the claim covers, by column.",
            rich_help_panel=_GENERATOR,
        ),
    ] = None
    observed_domain: Annotated[
        bool,
        Option(
            "--observed-domain",
            help="Try only values that the real table holds.",
            rich_help_panel=_GENERATOR,
        ),
    ] = False
    missing_values: Annotated[
        bool,
        Option(
            "--missing-values",
            help="Try them even in columns that have none.",
            rich_help_panel=_GENERATOR,
        ),
    ] = False
    runs: Annotated[
        int | None,
        Option(metavar="N", help="Fit at most this many times.", rich_help_panel=_GENERATOR),
    ] = None
    arg: flags.Arguments = None
    synthetic: Annotated[
        Path | None,
        Option(metavar="FILE", help="A synthetic table. Needs --holdout.", rich_help_panel=_TABLE),
    ] = None
    secret: Annotated[
        list[str] | None,
        Option(metavar="C", help="A column to guess. May repeat.", rich_help_panel=_TABLE),
    ] = None

    def audit(self, inputs: Inputs) -> Audit:
        if (self.target is None) == (self.synthetic is None):
            raise InputError(
                "Give exactly one thing to audit: a generator, as FILE.py:NAME, or a table, as "
                "--synthetic FILE with --holdout FILE."
            )
        real = inputs.table(self.data, self.column or None)
        return (self._of_table if self.target is None else self._of_generator)(real, inputs)

    def _of_generator(self, real: "Table", inputs: Inputs) -> Audit:
        from dpaudit.audit.runtime.targets import bind, load_target, parse_arguments
        from dpaudit.audit.synthetic.audit import audit_synthetic, checked_input

        if self.secret:
            raise InputError("--secret is for a table alone. Drop it, or give --synthetic FILE.")
        claim, domain = self.required_claim(self.neighbours), self._domain(real)
        label = self.label and real.column(self.label)
        checked_input(real.frame, claim, domain, label, self.missing_values, self.runs)
        holdout = self.holdout and _beside(real, inputs.table(self.holdout))
        generate = bind(load_target(str(self.target)), parse_arguments(self.arg))
        return partial(
            audit_synthetic,
            generate,
            real.frame,
            claim,
            domain=domain,
            holdout=holdout,
            label=label,
            missing_values=self.missing_values,
            runs=self.runs,
        )

    def _of_table(self, real: "Table", inputs: Inputs) -> Audit:
        from dpaudit.audit.synthetic.table.audit import audit_synthetic_table

        for name in ("domain", "observed_domain", "missing_values", "runs", "arg"):
            if getattr(self, name):
                raise InputError(f"--{name.replace('_', '-')} needs a generator. Drop it.")
        if self.holdout is None or self.synthetic is None:
            raise InputError(
                "Without a control, a leak cannot be told from a good model of the population. "
                "Give real rows that the generator never saw, as --holdout FILE."
            )
        claim = self.claim(self.neighbours)
        synthetic = _beside(real, inputs.table(self.synthetic))
        holdout = _beside(real, inputs.table(self.holdout))
        if self.column:
            synthetic = synthetic.loc[:, synthetic.columns.isin(real.frame.columns)]
        secrets = [real.column(name) for name in self.secret or ()]
        label = self.label and real.column(self.label)
        return partial(
            audit_synthetic_table,
            synthetic,
            real.frame,
            claim,
            holdout=holdout,
            secrets=secrets,
            label=label,
        )

    def _domain(self, real: "Table") -> Any:
        from dpaudit.audit.data.text import read_text
        from dpaudit.audit.synthetic.domain import OBSERVED

        if self.domain is None:
            return OBSERVED if self.observed_domain else None
        if self.observed_domain:
            raise InputError("Give --domain or --observed-domain, not both.")
        try:
            declared = json.loads(read_text(self.domain))
        except json.JSONDecodeError as error:
            raise InputError(f"{self.domain} is not JSON: {error}.") from error
        except (RecursionError, ValueError):
            raise InputError(
                f"{self.domain} is nested too deeply, or holds a number of thousands of digits. "
                'Map each column to a list of values: {"sex": ["F", "M"]}.'
            ) from None
        if not isinstance(declared, dict):
            raise InputError(f'{self.domain} must map columns to values: {{"sex": ["F", "M"]}}.')
        if self.column:
            return {name: values for name, values in declared.items() if name in real.frame}
        return declared


def _beside(real: "Table", other: "Table") -> "pd.DataFrame":
    """Another table, with the real table's spelling for the columns that they share."""
    from dpaudit.audit.data.tables.sheet import loose

    frame = other.frame
    spelling = {loose(name): name for name in real.frame.columns if name not in frame.columns}
    return frame.rename(columns=lambda n: n if n in real.frame else spelling.get(loose(n), n))
