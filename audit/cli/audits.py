"""The commands that give a report: one for each job, `run` for a suite, and `show`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from dpaudit.audit.cli import options
from dpaudit.audit.cli.jobs import flags
from dpaudit.audit.cli.jobs.files import check_outputs
from dpaudit.audit.cli.jobs.job import Job
from dpaudit.audit.cli.jobs.keys import keys_of
from dpaudit.audit.cli.output import check_page, deliver, working
from dpaudit.audit.cli.signatures import Command, flag, signed


def command_for(name: str, job_type: type[Job]) -> Command:
    """A function whose signature, from which Typer makes the flags, is the job's fields."""

    def command(*, as_json: bool, page: Path | None, restart: bool, **values: Any) -> None:
        from dpaudit.audit.cli.jobs.fingerprint import identity
        from dpaudit.audit.cli.jobs.resuming import saved_run

        job, page = job_type(**values), check_page(page)
        check_outputs({"": job}, page=page)
        with saved_run(identity(job), restart=restart) as saved:
            with working() as progress:
                report = saved.report(name, job, progress)
            deliver(report, as_json=as_json, page=page)
        raise typer.Exit(report.exit_code)

    command.__doc__ = job_type.__doc__
    own = [
        flag(key.field, key.annotation, *([] if key.required else [key.default]))
        for key in keys_of(job_type)
    ]
    delivery = [
        flag("restart", options.Restart, False),
        flag("as_json", options.Json, False),
        flag("page", options.ReportFile, None),
    ]
    return signed(command, [*own, *delivery])


def run(
    suite: Annotated[Path, typer.Argument(metavar="SUITE.toml", help="The audits to run.")],
    confidence: Annotated[
        float | None, typer.Option(help="For the suite as a whole. The default is 0.95.")
    ] = None,
    seed: flags.Seed = None,
    workers: flags.Workers = None,
    scheduler: flags.Scheduler = None,
    time_limit: flags.TimeLimit = None,
    restart: options.Restart = False,
    as_json: options.Json = False,
    page: options.ReportFile = None,
) -> None:
    """Run a suite of audits under one significance budget."""
    from dpaudit.audit.cli.suite.running import finished_suite

    page = check_page(page)
    given = {"confidence": confidence, "seed": seed, "workers": workers, "scheduler": scheduler}
    given["time_limit"] = time_limit
    with ExitStack() as saved_work:
        with working() as progress:
            report = saved_work.enter_context(finished_suite(suite, given, restart, progress, page))
        deliver(report, as_json=as_json, page=page)
    raise typer.Exit(report.exit_code)


def show(
    file: Annotated[Path, typer.Argument(metavar="REPORT.json", help="What --json printed.")],
    as_json: options.Json = False,
    page: options.ReportFile = None,
) -> None:
    """Show a saved report again, or make a page of it. It exits as the audit did."""
    from dpaudit.audit.data.reports import load_report

    page, report = check_page(page), load_report(file)
    check_outputs({}, reads=[file.expanduser()], page=page)
    deliver(report, as_json=as_json, page=page)
    raise typer.Exit(report.exit_code)
