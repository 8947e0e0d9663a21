"""Gives a function the signature from which Typer makes a command's flags."""

from collections.abc import Callable, Iterable
from inspect import Parameter, Signature, signature
from typing import Any

from dpaudit.audit.cli.jobs import flags

Command = Callable[..., None]


def flag(name: str, annotation: Any, default: Any = Parameter.empty) -> Parameter:
    """One flag or argument. Without a default it is required."""
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def signed(command: Command, parameters: Iterable[Parameter]) -> Command:
    """`command`, which Typer will call with exactly these keywords."""
    listed = list(parameters)
    command.__signature__ = Signature(listed)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in listed}
    return command


def with_guarantee(*only: str) -> Callable[[Command], Command]:
    """Turns a command's `**guarantee` into the flags of every guarantee, or of those named."""

    def decorate(command: Command) -> Command:
        *own, _ = signature(command).parameters.values()
        added = [flag(name, flags.GUARANTEE[name], None) for name in only or flags.GUARANTEE]
        return signed(command, [*added, *(flag(p.name, p.annotation, p.default) for p in own)])

    return decorate
