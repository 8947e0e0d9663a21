"""`dpaudit scores`."""

from pathlib import Path
from typing import Annotated

import typer

from dpaudit.audit.cli import options
from dpaudit.audit.cli.output import run_audit
from dpaudit.audit.progress import Progress
from dpaudit.audit.report import Report


def scores(
    file: Annotated[Path, typer.Argument(help="A table with the columns score and member.")],
    design: Annotated[
        str,
        typer.Option(
            metavar="independent|one-run|observational",
            help="A fresh run per score; one run with a fair coin per canary; or a given model.",
        ),
    ],
    lower_is_member: Annotated[
        bool, typer.Option("--lower-is-member", help="For scores such as a loss.")
    ] = False,
    epsilon: options.Epsilon = None,
    delta: options.Delta = 0.0,
    gdp: options.Gdp = None,
    zcdp: options.Zcdp = None,
    rdp: options.Rdp = None,
    laplace: options.Laplace = None,
    noise_multiplier: options.NoiseMultiplier = None,
    sample_rate: options.SampleRate = None,
    steps: options.Steps = None,
    confidence: options.Confidence = 0.95,
    seed: options.Seed = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
    page: options.ReportFile = None,
) -> None:
    """Judge membership scores from any system."""
    claim = options.claim_from_flags(
        epsilon=epsilon,
        delta=delta,
        gdp=gdp,
        zcdp=zcdp,
        rdp=rdp,
        laplace=laplace,
        noise_multiplier=noise_multiplier,
        sample_rate=sample_rate,
        steps=steps,
    )

    def audit(progress: Progress) -> Report:
        from dpaudit.audit.scores import audit_scores
        from dpaudit.audit.tables import read_table

        table = read_table(file, columns=["score", "member"])
        return audit_scores(
            table.numbers("score"),
            table.flags("member"),
            claim,
            design=design,
            delta=delta,
            lower_is_member=lower_is_member,
            confidence=confidence,
            seed=seed,
        )

    run_audit(audit, as_json=as_json, page=page)
