"""The entry point: the list of commands, and the mapping of failures to exit codes."""

import io
import os
import re
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Annotated

import typer

from dpaudit.audit.cli import audits, calibrate, ledger, options, risk
from dpaudit.audit.cli.demo import command as demo
from dpaudit.audit.cli.jobs import JOBS
from dpaudit.audit.cli.supervisor import FAILED, INTERRUPTED, supervised
from dpaudit.audit.core.errors import AuditError
from dpaudit.audit.render.text import printable

_LARGE_COUNTS = ("--runs", "--steps", "--max-steps", "--records", "--releases")
_WITH_EXPONENT = re.compile(r"\d+(\.\d+)?[eE]\+?\d\d?")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _name, _job in JOBS.items():
    app.command(_name)(audits.command_for(_name, _job))
app.command()(audits.run)
app.command()(audits.show)
app.command()(audits.replay)
app.command()(risk.risk)
app.command()(calibrate.calibrate)
app.add_typer(ledger.app, name="ledger")
app.command()(demo.demo)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dpaudit {version('dpaudit')}", flush=True)
        raise typer.Exit


@app.callback()
def _dpaudit(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
    show_traceback: options.Traceback = False,
) -> None:
    """Test differential-privacy claims by attacking the code that makes them.

    Exit codes: 0 not refuted, 1 violated, 2 bad input or a failure, 3 inconclusive,
    130 interrupted.
    """


def run(arguments: Sequence[str], started: float | None = None) -> int:
    """Run one command line and return its exit code. Only a violation gives 1."""
    started = time.monotonic() if started is None else started
    end = arguments.index("--") if "--" in arguments else len(arguments)
    own = [argument for argument in arguments[:end] if argument != "--traceback"]
    try:
        # Left to itself, Typer exits 1 on an abort or a closed pipe.
        command = typer.main.get_command(app)
        words = [*_written_out(own), *arguments[end:]]
        with command.make_context("dpaudit", words, obj=started) as context:
            command.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except BaseException as error:
        closed = any(isinstance(one, BrokenPipeError) for one in (error, error.__context__))
        if closed and ("--help" in own or not own):
            return 0  # The reader of the help has left.
        _explain(error, with_traceback=len(own) < end)
        return FAILED
    return 0


def _written_out(words: Sequence[str]) -> Iterator[str]:
    """Large counts may be written as 1e6, which Typer would refuse."""
    for before, word in zip(["", *words], words, strict=False):
        flag, equals, value = word.rpartition("=")
        is_count = (flag or before) in _LARGE_COUNTS and _WITH_EXPONENT.fullmatch(value)
        yield f"{flag}{equals}{float(value):.0f}" if is_count and float(value) % 1 == 0 else word


def _explain(error: BaseException, *, with_traceback: bool) -> None:
    from dpaudit.theory.errors import ParameterError

    if with_traceback:
        traceback.print_exception(error)
    if hasattr(error, "format_message") and hasattr(error, "show"):
        error.show()  # A usage error, which Typer words well.
    elif isinstance(error, AuditError | ParameterError):
        print(f"error: {printable(str(error))}", file=sys.stderr)
    else:
        print(
            f"error: The audit failed with {type(error).__name__}: {printable(str(error))}\n"
            "Run it again with --traceback to see where.",
            file=sys.stderr,
        )


def main() -> None:
    """The `dpaudit` command."""
    supervised(partial(_run_command_line, time.monotonic()))


def _run_command_line(started: float) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    code = run(sys.argv[1:], started)
    # Results are flushed as they are printed, so `code` already tells of any failure.
    with suppress(OSError, AttributeError):
        sys.stdout.flush()
    with suppress(OSError):
        os.dup2(2, 1)  # The target's exit handlers may still print.
    return code
