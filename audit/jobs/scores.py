"""`dpaudit scores`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dpaudit.audit.jobs.job import CurveJob, Run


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

    def prepare(self) -> Run:
        from dpaudit.audit.scores import audit_scores, checked_design
        from dpaudit.audit.tables import read_table

        claim, design = self.claim(), checked_design(self.design)
        table = read_table(self.file, columns=["score", "member"])
        scores, member = table.numbers("score"), table.flags("member")
        return lambda progress: audit_scores(
            scores,
            member,
            claim,
            design=design,
            delta=self.delta or 0.0,
            lower_is_member=self.lower_is_member,
            confidence=self.confidence,
            seed=self.seed,
        )
