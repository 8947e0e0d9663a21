"""What a command writes: its result on standard output, and all else on standard error."""

import ctypes
import json
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import typer

from dpaudit.audit.core.errors import InputError, ResumableError, TargetError
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.core.report import Publishable
from dpaudit.audit.core.storage import keep_report, write_atomically
from dpaudit.audit.core.strict_json import to_plain
from dpaudit.audit.render.text import printable
from dpaudit.audit.runtime.clock import current_clock

if TYPE_CHECKING:
    from rich.console import RenderableType

_PIPED_WIDTH = 100
_SECONDS_BETWEEN_DRAWS = 0.1
_SECONDS_BETWEEN_LOG_LINES = 5.0
_BAR_WIDTH = 24
# A pace is told only once it has held for this long.
_SECONDS_FOR_PACE = 1.0
_SECONDS_OF_LONG_WAIT = 600
_FORMS = {
    "--report": (Publishable.to_html, (".html", ".htm")),
    "--junit": (Publishable.to_junit, (".xml",)),
    "--sarif": (Publishable.to_sarif, (".sarif", ".json")),
}


@dataclass(frozen=True)
class Delivery:
    """Where a report goes. `check_outputs` keeps its files off the command's inputs."""

    as_json: bool
    files: Mapping[str, Path]
    """By flag."""

    @classmethod
    def of(cls, as_json: bool, page: Path | None, junit: Path | None, sarif: Path | None) -> Self:
        """Refuses to replace a file of another kind."""
        given = {"--report": page, "--junit": junit, "--sarif": sarif}
        files = {flag: file.expanduser().absolute() for flag, file in given.items() if file}
        for flag, file in files.items():
            endings = _FORMS[flag][1]
            if file.is_file() and file.stat().st_size and file.suffix.lower() not in endings:
                raise InputError(
                    f"{flag} would overwrite {file}. Give a name that ends in {endings[0]}."
                )
        return cls(as_json, files)

    def deliver(self, report: Publishable) -> None:
        """Print the report, and write its files. Where any fails, it is kept elsewhere."""
        problems = []
        try:
            if self.as_json:
                print_json(report.to_dict())
            else:
                from dpaudit.audit.render.terminal import renderable

                show(renderable(report.document()))
        except OSError as error:
            problems.append(f"Standard output cannot be written: {error.strerror}.")
        for flag, file in self.files.items():
            try:
                write_atomically(file, _FORMS[flag][0](report).encode())
            except OSError as error:
                problems.append(f"{file} cannot be written: {error.strerror}.")
        if problems:
            text = report.to_json()
            kept = keep_report(text)
            way = f"To see the report: dpaudit show {kept}" if kept else f"The report is:\n{text}"
            raise ResumableError(" ".join([*problems, way]))


@contextmanager
def working() -> Iterator[Progress]:
    """Keeps standard output clear for the result, and shows progress meanwhile."""
    with target_output_diverted(), progress_bar() as progress:
        try:
            yield progress
        except (SystemExit, typer.Exit) as stop:
            raise TargetError("The target asked to exit, so there is no verdict.") from stop


def print_json(data: Any) -> None:
    """Print one strict JSON value."""
    _print(json.dumps(to_plain(data), indent=2, allow_nan=False) + "\n")


def show(content: "RenderableType") -> None:
    """Print for people. Strings are never read as markup."""
    from rich.console import Console

    width = None if sys.stdout.isatty() or "COLUMNS" in os.environ else _PIPED_WIDTH
    console = Console(width=width, markup=False, highlight=False, emoji=False)
    with console.capture() as captured:
        console.print(content)
    _print("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> "RenderableType":
    """Columns of plain text, in line with the text beside the labels."""
    from rich.padding import Padding

    from dpaudit.audit.render.terminal import text_table

    return Padding(text_table(headers, rows), (1, 0, 0, 0), expand=False)


def _print(text: str) -> None:
    # A reader that stops early, such as `head`, must not change the exit code.
    with suppress(BrokenPipeError):
        # Unbuffered, Python takes a short write for a whole one. Only the next write fails.
        sys.stdout.write(text[:-1])
        sys.stdout.write(text[-1:])
        sys.stdout.flush()


@contextmanager
def target_output_diverted() -> Iterator[None]:
    """Send to standard error all that Python, C code and child processes print meanwhile."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on standard error: redrawn in a terminal, and a line now and then in a log.

    It is drawn by its caller, since a thread could hold the lock of the stream during a fork.
    """
    stream = sys.stderr
    live = stream.isatty()
    pause = _SECONDS_BETWEEN_DRAWS if live else _SECONDS_BETWEEN_LOG_LINES
    started = drawn = time.monotonic()
    pace = Pace(started)

    def draw(stage: str, done: float, total: float | None, /) -> None:
        nonlocal drawn
        now = time.monotonic()
        needed = pace.seconds_needed(now, done, total)
        if now - drawn < pause:
            return
        drawn = now
        left = time_left(needed, current_clock().seconds_left)
        line = f"{bar(done, total)} {_duration(now - started)}{left}  {printable(stage)}"
        with suppress(OSError):  # A full log must not cost the audit.
            if live:
                columns = os.get_terminal_size(stream.fileno()).columns or _PIPED_WIDTH
                stream.write(f"\x1b[K{line[: columns - 1]}\r")
            else:
                stream.write(f"{line}\n")
            stream.flush()

    try:
        yield draw
    finally:
        if live:
            stream.write("\x1b[K")
            stream.flush()


@dataclass
class Pace:
    """How fast the present piece of work goes. A count that falls, or has no total, starts one."""

    since: float
    first: float = 0.0
    last: float = 0.0

    def seconds_needed(self, now: float, done: float, total: float | None) -> float:
        """Infinite while that cannot be told."""
        if done < self.last or not total:
            self.since, self.first = now, done
        self.last = done
        if not total or not self.first < done < total or now - self.since < _SECONDS_FOR_PACE:
            return math.inf
        return (total - done) * (now - self.since) / (done - self.first)


def bar(done: float, total: float | None) -> str:
    """Work that has met its plan and still goes on has no end to show."""
    if not total or done >= total:
        return f"[{'working':^{_BAR_WIDTH}}]"
    part = max(done / total, 0.0)
    return f"[{'#' * int(part * _BAR_WIDTH):.<{_BAR_WIDTH}}] {int(100 * part):3}%"


def time_left(needed: float, allowed: float) -> str:
    if needed < allowed:
        hint = " (Ctrl-C gives the report so far)" if needed > _SECONDS_OF_LONG_WAIT else ""
        return f", about {_duration(needed)} left{hint}"
    return f", at most {_duration(allowed)} left" if allowed < math.inf else ""


def _duration(seconds: float) -> str:
    return f"{math.ceil(seconds)} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
