"""`dpaudit reconstruct`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dpaudit.audit.cli.jobs.averaging import ServiceJob
from dpaudit.audit.cli.jobs.job import Audit, Inputs
from dpaudit.audit.core.errors import InputError

_TABLES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".json", ".jsonl", ".gz", ".bz2", ".xz")


@dataclass(frozen=True, kw_only=True)
class ReconstructJob(ServiceJob):
    """Recover a secret column from a query service, or from a table of published counts."""

    target: Annotated[
        str, Argument(help="FILE.py:NAME of `open(values) -> ask`, or a table of counts.")
    ]
    secret: Annotated[str, Option(metavar="C", help="The secret column. All others are public.")]
    knowledge: Annotated[
        Path | None, Option(metavar="FILE.toml", help="What the attacker knows.")
    ] = None
    auxiliary: Annotated[
        Path | None, Option(metavar="FILE", help="A table of other people to learn from.")
    ] = None
    stage: Annotated[
        list[str] | None,
        Option(metavar="propagate|decode|refine", help="Use only this stage. May repeat."),
    ] = None
    noise_scale: Annotated[
        float | None, Option(metavar="B", help="Laplace scale in published counts, 0 if exact.")
    ] = None
    noise_sd: Annotated[
        float | None, Option(metavar="S", help="Gaussian deviation in published counts.")
    ] = None
    posteriors: Annotated[
        Path | None,
        Option(metavar="FILE.csv", help="Write each row's posterior, which can reveal its secret."),
    ] = None

    def audit(self, inputs: Inputs) -> Audit:
        from dpaudit.attacks.queries.reconstruction import STAGES
        from dpaudit.audit.queries.reconstruction.audit import audit_reconstruction
        from dpaudit.audit.runtime.targets import bind, load_target, parse_arguments

        claim, table = self.claim("replace"), inputs.table(self.data)
        published = self.target.lower().endswith(_TABLES)
        arguments = parse_arguments(self.arg)
        if published:
            target = inputs.table(self.target, blanks_expected=True).frame
        else:
            # Bound here, so that a suite finds a wrong argument before its first audit.
            target, arguments = bind(load_target(self.target), arguments), {}
        try:
            secret = table.column(self.secret)
        except InputError:
            if not published:
                raise
            secret = self.secret
        return partial(
            audit_reconstruction,
            target,
            table.frame,
            claim,
            secret=secret,
            knowledge=self.knowledge,
            auxiliary=inputs.table(self.auxiliary).frame if self.auxiliary else None,
            stages=self.stage or STAGES,
            noise_scale=self.noise_scale,
            noise_sd=self.noise_sd,
            posteriors=self.posteriors,
            arguments=arguments,
            query_epsilon=self.query_epsilon,
            bounds=self.bounds,
            runs=self.runs,
        )
