"""`dpaudit scores`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dpaudit.audit.cli.jobs.job import Audit, CurveJob, Inputs


@dataclass(frozen=True, kw_only=True)
class ScoresJob(CurveJob):
    """Judge membership scores from any system."""

    default_seed = 0

    file: Annotated[Path, Argument(help="A table with the columns score and member.")]
    design: Annotated[
        str,
        Option(
            metavar="independent|one-run|observational",
            help="A fresh run per score; one run with a fair coin per canary; or a given model.",
        ),
    ]
    lower_is_member: Annotated[
        bool, Option("--lower-is-member", help="For scores such as a loss.")
    ] = False

    def audit(self, inputs: Inputs) -> Audit:
        from dpaudit.audit.scores.audit import audit_scores, checked_design

        claim, design = self.claim(), checked_design(self.design)
        table = inputs.table(self.file, ["score", "member"])
        return partial(
            audit_scores,
            table.numbers("score"),
            table.flags("member"),
            claim,
            design=design,
            delta=self.delta or 0.0,
            lower_is_member=self.lower_is_member,
        )
