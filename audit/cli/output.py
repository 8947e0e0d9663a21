"""What a command writes: its result on standard output, and all else on standard error."""

import ctypes
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from dpaudit.audit.core.errors import InputError, ResumableError, TargetError
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.core.storage import keep_report, write_atomically
from dpaudit.audit.core.strict_json import to_plain
from dpaudit.audit.render.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

    from dpaudit.audit.core.report import Report
    from dpaudit.audit.core.suite_report import SuiteReport

_PIPED_WIDTH = 100
_SECONDS_BETWEEN_DRAWS = 0.1
_SECONDS_BETWEEN_LOG_LINES = 5.0
_BAR_WIDTH = 24


def check_page(page: Path | None) -> Path | None:
    """Where the page will go. `check_outputs` keeps it off the command's inputs."""
    if page is None:
        return None
    page = page.expanduser().absolute()
    if page.is_file() and page.stat().st_size and page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report would overwrite {page}. Give a name that ends in .html.")
    return page


def deliver(report: "Report | SuiteReport", *, as_json: bool, page: Path | None) -> None:
    """Print a report, and write its page. Where either fails, the report is kept elsewhere."""
    problems = []
    try:
        if as_json:
            print_json(report.to_dict())
        else:
            from dpaudit.audit.render.terminal import renderable

            show(renderable(report))
    except OSError as error:
        problems.append(f"Standard output cannot be written: {error.strerror}.")
    try:
        if page is not None:
            write_atomically(page, report.to_html().encode())
    except OSError as error:
        problems.append(f"{page} cannot be written: {error.strerror}.")
    if problems:
        text = report.to_json()
        file = keep_report(text)
        rescue = f"To see the report: dpaudit show {file}" if file else f"The report is:\n{text}"
        raise ResumableError(" ".join([*problems, rescue]))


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

    It is drawn by its caller and not by a thread, so that audits stay free to fork.
    """
    stream = sys.stderr
    live = stream.isatty()
    pause = _SECONDS_BETWEEN_DRAWS if live else _SECONDS_BETWEEN_LOG_LINES
    started = drawn = time.monotonic()

    def draw(stage: str, done: float, total: float | None, /) -> None:
        nonlocal drawn
        now = time.monotonic()
        if now - drawn < pause:
            return
        drawn = now
        line = f"{_bar(done, total)} {now - started:.0f} s  {printable(stage)}"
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


def _bar(done: float, total: float | None) -> str:
    if not total:
        return f"[{f'{done:,.0f}':^{_BAR_WIDTH}}]"
    part = min(max(done / total, 0.0), 1.0)
    return f"[{'#' * round(part * _BAR_WIDTH):.<{_BAR_WIDTH}}] {part:4.0%}"
