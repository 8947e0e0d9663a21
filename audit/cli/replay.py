"""`dpaudit replay`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from dpaudit.audit.cli import options
from dpaudit.audit.cli.jobs import flags
from dpaudit.audit.cli.jobs.files import check_outputs
from dpaudit.audit.cli.jobs.job import Inputs
from dpaudit.audit.cli.output import check_page, deliver, working
from dpaudit.audit.core.errors import InputError


def replay(
    report: Annotated[
        Path, Argument(metavar="REPORT.json", help="From `mechanism` or `release`, with --json.")
    ],
    target: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="In place of its function or script.")
    ] = None,
    command: Annotated[
        str | None, Option(metavar="TEXT", help="The program to run, for a report on one.")
    ] = None,
    data: Annotated[Path | None, Option(metavar="FILE", help="The data, if it has moved.")] = None,
    neighbour: Annotated[
        Path | None, Option(metavar="FILE", help="The neighbour, if it has moved.")
    ] = None,
    arg: flags.Arguments = None,
    runs: Annotated[
        int | None, Option(metavar="N", help="Draw at most this many outputs in all.")
    ] = None,
    confidence: Annotated[float | None, Option(help="The default is the report's.")] = None,
    seed: flags.Seed = None,
    secret_seed: flags.SecretSeed = False,
    workers: flags.Workers = None,
    scheduler: flags.Scheduler = None,
    as_json: options.Json = False,
    page: options.ReportFile = None,
) -> None:
    """Attack a report's witnesses again on fresh runs, to check a fix."""
    from dpaudit.audit.cli.jobs.mechanism import MechanismJob
    from dpaudit.audit.cli.jobs.release import ReleaseJob
    from dpaudit.audit.data.reports import load_report
    from dpaudit.audit.mechanism import release, replaying

    page = check_page(page)
    saved = replaying.checked_report(load_report(report))
    changes: dict[str, Any] = {
        "target": target,
        "data": data,
        "neighbour": neighbour,
        "runs": runs,
        "confidence": saved.confidence if confidence is None else confidence,
        "seed": seed,
        "secret_seed": secret_seed,
        "workers": workers,
        "scheduler": scheduler,
    }
    job: MechanismJob | ReleaseJob
    if saved.audit == "release":
        if command is not None:
            raise InputError("That audit ran a script. Name its successor with --target.")
        job = ReleaseJob.from_report(saved, arguments=arg or None, **changes)
    else:
        job = MechanismJob.from_report(saved, command=command, arg=arg, **changes)
    check_outputs({"": job}, reads=[report.expanduser()], page=page)
    with working() as progress:
        inputs = Inputs()
        if isinstance(job, ReleaseJob):
            audit = job.applied(partial(release.replay_release, saved))
        else:
            # A fix may have removed a parameter, such as the seed, that the audit gave a value.
            kept = (one for one in job.arg or () if one not in (arg or ()))
            loaded = job.load(inputs, [one.partition("=")[0].strip() for one in kept])
            audit = job.applied(partial(replaying.replay, saved), loaded)
        result = job.run(audit, inputs, {**job.settings(), "progress": progress})
    deliver(result, as_json=as_json, page=page)
    raise Exit(result.exit_code)
