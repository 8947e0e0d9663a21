"""A job's fields as a user writes them: as flags of a command, and as keys of a suite."""

import shlex
from dataclasses import MISSING, dataclass, fields
from typing import Any, get_args, get_type_hints

from typer.models import ArgumentInfo

from dpaudit.audit.cli.jobs.job import AttackJob, Job
from dpaudit.audit.core.provenance import without_folders, without_seeds


@dataclass(frozen=True)
class SuiteKey:
    """One field of a job."""

    field: str
    flag: str | None
    """None for a positional argument."""
    annotation: Any
    default: Any

    @property
    def name(self) -> str:
        """Its name in a suite: the flag without its dashes."""
        return (self.flag or self.field).removeprefix("--").replace("_", "-")

    @property
    def type(self) -> Any:
        return get_args(self.annotation)[0]

    @property
    def required(self) -> bool:
        return self.default is MISSING


def keys_of(job_type: type[Job]) -> list[SuiteKey]:
    """The job's own fields, and then those that all jobs share."""
    hints = get_type_hints(job_type, include_extras=True)
    shared = {field.name for field in fields(AttackJob)}
    return [
        SuiteKey(field.name, _flag(field.name, hints[field.name]), hints[field.name], field.default)
        for field in sorted(fields(job_type), key=lambda field: field.name in shared)
    ]


def command_line(command: str, job: Job) -> str:
    """The shell command that runs this job."""
    words, trailing = ["dpaudit", command], []
    for key in keys_of(type(job)):
        value = getattr(job, key.field)
        if value is None or value == key.default or value == []:
            continue
        if job.secret_seed and key.field in ("arg", "arguments", "command"):
            value = without_seeds(value)
        if key.flag is None and isinstance(value, list):
            trailing = ["--", *map(_word, value)]
        elif key.flag is None:
            words.append(_word(value))
        elif isinstance(value, bool):
            words.append(key.flag)
        else:
            for one in value if isinstance(value, list) else [value]:
                words += [key.flag, *map(_word, one if isinstance(one, tuple) else [one])]
    return shlex.join([*words, *trailing])


def _flag(field: str, annotation: Any) -> str | None:
    info = get_args(annotation)[1]
    if isinstance(info, ArgumentInfo):
        return None
    # Inside Annotated, Typer keeps the first name in the place of the default.
    names = [info.default, *(info.param_decls or ())]
    given = (name for name in names if isinstance(name, str) and name.startswith("--"))
    return next(given, "--" + field.replace("_", "-")).partition("/")[0]


def _word(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return without_folders(str(value))
