"""Makes a command of each job."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, get_type_hints

import typer

from dpaudit.audit.cli import options
from dpaudit.audit.cli.output import print_json, progress_bar, show, target_output_diverted
from dpaudit.audit.jobs.job import CurveJob, Job


def command_for(name: str, job_type: type[Job]) -> Callable[..., None]:
    """A function whose signature, from which Typer makes the flags, is the job's fields."""

    def command(*, as_json: bool, page: Path | None, **values: Any) -> None:
        from dpaudit.audit.render.terminal import renderable

        with target_output_diverted(), progress_bar() as progress:
            report = job_type(**values).prepare()(progress)
        if as_json:
            print_json(report.to_dict())
        else:
            show(renderable(report))
        raise typer.Exit(report.exit_code)

    hints = get_type_hints(job_type, include_extras=True)
    shared = {field.name for field in fields(CurveJob)}
    parameters = [
        _parameter(field.name, hints[field.name], field.default)
        for field in sorted(fields(job_type), key=lambda field: field.name in shared)
    ]
    parameters.append(_parameter("as_json", options.Json, False))
    parameters.append(_parameter("page", options.ReportFile, None))
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = job_type.__doc__
    return command


def _parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        annotation=annotation,
        default=inspect.Parameter.empty if default is MISSING else default,
    )
