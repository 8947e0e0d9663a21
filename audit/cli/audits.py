"""The commands that give a report: one for each job, `run`, `replay` and `show`.

The `obj` of a command's context is the monotonic time at which it started.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from typer import Argument, Context, Exit, Option

from dpaudit.audit.cli import options
from dpaudit.audit.cli.jobs import flags
from dpaudit.audit.cli.jobs.files import check_outputs, with_file
from dpaudit.audit.cli.jobs.job import Audit, Inputs, Job
from dpaudit.audit.cli.jobs.keys import keys_of
from dpaudit.audit.cli.options import DELIVERY, Command, flag, with_flags
from dpaudit.audit.cli.output import Delivery, working
from dpaudit.audit.cli.supervisor import INTERRUPTED
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.core.report import Publishable, Report

if TYPE_CHECKING:
    from dpaudit.audit.cli.jobs.resuming import SavedRun


def command_for(name: str, job_type: type[Job]) -> Command:
    """A function whose signature, from which Typer makes the flags, is the job's fields."""
    own = [
        flag(key.field, key.annotation, *([] if key.required else [key.default]))
        for key in keys_of(job_type)
    ]

    @with_flags([*own, flag("restart", options.Restart, False), *DELIVERY])
    def command(context: Context, **values: Any) -> None:
        from dpaudit.audit.cli.jobs.resuming import identity

        job = job_type(**{one.name: values.pop(one.name) for one in own})
        restart, delivery = values.pop("restart"), Delivery.of(**values)
        check_outputs({"": job}, delivery.files)

        def audit(saved: "SavedRun", progress: Progress) -> Report:
            return saved.report(name, job, progress, since=context.obj)

        _carry_out(audit, delivery, identity(job), restart)

    command.__doc__ = job_type.__doc__
    return command


@with_flags(DELIVERY)
def run(
    context: Context,
    suite: Annotated[Path, Argument(metavar="SUITE.toml", help="The audits to run.")],
    confidence: Annotated[
        float | None, Option(help="For the suite as a whole. The default is 0.95.")
    ] = None,
    seed: flags.Seed = None,
    workers: flags.Workers = None,
    scheduler: flags.Scheduler = None,
    time_limit: flags.TimeLimit = None,
    restart: options.Restart = False,
    **outputs: Any,
) -> None:
    """Run a suite of audits under one significance budget."""
    from dpaudit.audit.cli.suite.running import Suite

    delivery = Delivery.of(**outputs)
    shared = {"confidence": confidence, "seed": seed, "workers": workers, "scheduler": scheduler}
    checked = Suite(suite, {**shared, "time_limit": time_limit}, delivery.files, context.obj)
    _carry_out(checked.run, delivery, checked.identity, restart)


@with_flags(DELIVERY)
def replay(
    context: Context,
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
    attack: flags.Attacks = None,
    runs: Annotated[
        int | None, Option(metavar="N", help="Draw at most this many outputs in all.")
    ] = None,
    confidence: Annotated[float | None, Option(help="The default is the report's.")] = None,
    seed: flags.Seed = None,
    secret_seed: flags.SecretSeed = False,
    workers: flags.Workers = None,
    scheduler: flags.Scheduler = None,
    time_limit: flags.TimeLimit = None,
    **outputs: Any,
) -> None:
    """Attack a report's witnesses again on fresh runs, to check a fix."""
    from dpaudit.audit.cli.jobs.mechanism import MechanismJob
    from dpaudit.audit.cli.jobs.release import ReleaseJob
    from dpaudit.audit.data.reports import load_report
    from dpaudit.audit.mechanism import release, replaying

    delivery = Delivery.of(**outputs)
    saved = replaying.checked_report(load_report(report))
    changes: dict[str, Any] = {
        "target": target,
        "data": data,
        "neighbour": neighbour,
        "attack": attack or None,
        "runs": runs,
        "confidence": saved.confidence if confidence is None else confidence,
        "seed": seed,
        "secret_seed": secret_seed,
        "workers": workers,
        "scheduler": scheduler,
        "time_limit": time_limit,
    }
    job: Job
    if saved.audit != "release":
        job = MechanismJob.from_report(saved, command=command, arg=arg, **changes)
    elif command is None:
        job = ReleaseJob.from_report(saved, arguments=arg or None, **changes)
    else:
        raise InputError("That audit ran a script. Name its successor with --target.")
    check_outputs({"": job}, delivery.files, reads=[report.expanduser()])

    def load(job: MechanismJob | ReleaseJob, inputs: Inputs) -> Audit:
        if isinstance(job, ReleaseJob):
            return job.applied(partial(release.replay_release, saved))
        # A fix may have removed a parameter, such as the seed, that the audit gave a value.
        kept = (one for one in job.arg or () if one not in (arg or ()))
        loaded = job.load(inputs, [one.partition("=")[0].strip() for one in kept])
        return job.applied(partial(replaying.replay, saved), loaded)

    def audit(_: "SavedRun", progress: Progress) -> Report:
        def run() -> Report:
            return job.prepare(load).run(progress)

        return with_file(job.within_limit(saved.audit, run, context.obj, saved.claim), job)

    _carry_out(audit, delivery)


@with_flags(DELIVERY)
def show(
    file: Annotated[Path, Argument(metavar="REPORT.json", help="What --json printed.")],
    **outputs: Any,
) -> None:
    """Show a saved report again, or write it in another form. It exits by the verdict."""
    from dpaudit.audit.data.reports import load_report

    delivery, report = Delivery.of(**outputs), load_report(file)
    check_outputs({}, delivery.files, reads=[file.expanduser()])
    delivery.deliver(report)
    raise Exit(report.exit_code)


def _carry_out(
    audit: Callable[["SavedRun", Progress], Publishable],
    delivery: Delivery,
    saved_as: str | None = None,
    restart: bool = False,
) -> NoReturn:
    """The saved work stays until the report is delivered, and after an interruption."""
    from dpaudit.audit.cli.jobs.resuming import saved_run
    from dpaudit.audit.runtime.clock import running_clock

    with saved_run(saved_as, restart=restart) as saved, running_clock(None) as clock:
        with working() as progress:
            report = audit(saved, progress)
        saved.unfinished |= (interrupted := clock.interrupted)
        delivery.deliver(report)
    raise Exit(INTERRUPTED if interrupted else report.exit_code)
