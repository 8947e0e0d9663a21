"""Flags that say where a command's result goes, and the making of flags from a signature."""

from collections.abc import Callable, Iterable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dpaudit.audit.cli.jobs import flags

Command = Callable[..., None]


def _output(name: str, help: str, metavar: str | None = None) -> Any:
    return Option(name, metavar=metavar, help=help, rich_help_panel="Output")


Json = Annotated[bool, _output("--json", "Print one JSON object and nothing else.")]
ReportFile = Annotated[Path | None, _output("--report", "Also write a page.", "FILE.html")]
JunitFile = Annotated[Path | None, _output("--junit", "Also write JUnit XML.", "FILE.xml")]
SarifFile = Annotated[Path | None, _output("--sarif", "Also write SARIF 2.1.0.", "FILE.sarif")]
Traceback = Annotated[bool, _output("--traceback", "Show the Python traceback of an error.")]
Restart = Annotated[
    bool,
    Option("--restart", help="Discard what an interrupted run saved.", rich_help_panel="Audit"),
]


def flag(name: str, annotation: Any, default: Any = Parameter.empty) -> Parameter:
    """One flag or argument. Without a default it is required."""
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def with_flags(added: Iterable[Parameter], *, first: bool = False) -> Callable[[Command], Command]:
    """Turns a command's `**keywords` into these flags, after its own unless they come `first`."""

    def decorate(command: Command) -> Command:
        *named, _ = signature(command).parameters.values()
        own = [flag(one.name, one.annotation, one.default) for one in named]
        listed = [*added, *own] if first else [*own, *added]
        command.__signature__ = Signature(listed)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in listed}
        return command

    return decorate


def with_guarantee(*only: str) -> Callable[[Command], Command]:
    """The flags of every guarantee, or of those named."""
    added = [flag(name, flags.GUARANTEE[name], None) for name in only or flags.GUARANTEE]
    return with_flags(added, first=True)


DELIVERY = (
    flag("as_json", Json, False),
    flag("page", ReportFile, None),
    flag("junit", JunitFile, None),
    flag("sarif", SarifFile, None),
)
"""The arguments of `Delivery.of`."""
