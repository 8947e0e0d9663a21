"""A report in the terminal."""

import io
from collections.abc import Iterable

from rich import box
from rich.console import Console, Group, RenderableType
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from dpaudit.audit.core.report import Report, Verdict
from dpaudit.audit.core.suite_report import SuiteReport
from dpaudit.audit.render import wording
from dpaudit.audit.render.figures import Grid

_COLOURS = {Verdict.VIOLATED: "red", Verdict.NOT_REFUTED: "green", Verdict.INCONCLUSIVE: "yellow"}
_LABEL_WIDTH = 10


def renderable(report: Report | SuiteReport) -> RenderableType:
    """The verdict, the claim, the evidence, the cause and the fix, then what was not tested."""
    if isinstance(report, SuiteReport):
        return _suite(report)
    verdict, meaning = wording.headline(report)
    colour = _COLOURS[report.verdict] if report.verdict else "blue"
    blocks = [
        wording.summary(report),
        *map(wording.rates, wording.shown_measurements(report)),
        *map(wording.explanation, report.findings),
        _bullets("Warning", report.warnings),
    ]
    remarks = _bullets("Notes", report.notes), _bullets("Not tested", report.untested)
    runs = "1 run, " if report.runs == 1 else f"{report.runs:,} runs, " * bool(report.runs)
    sections = [
        *map(labelled, filter(None, blocks)),
        *map(tabulated, report.grids),
        *map(labelled, filter(None, remarks)),
        Text(f"{runs}seed {report.seed}", style="dim"),
    ]
    headline = Text.assemble((verdict, f"bold {colour}"), "  ", meaning)
    return Group(headline, *(part for section in sections for part in (Text(), section)))


def _suite(suite: SuiteReport) -> RenderableType:
    """Whatever needs attention in full, and then one line for each audit."""
    parts: list[RenderableType] = []
    for entry in suite.audits:
        if entry.report is None or entry.report.exit_code:
            body = (
                renderable(entry.report)
                if entry.report
                else labelled([("Failed", entry.error or "")])
            )
            parts += [Rule(Text(wording.printable(entry.name)), align="left"), body, Text()]
    verdict, meaning = wording.suite_headline(suite)
    colour = _COLOURS[suite.verdict] if suite.verdict else "blue"
    headline = Text.assemble((verdict, f"bold {colour}"), "  ", meaning)
    return Group(*parts, tabulated(wording.suite_grid(suite)), Text(), headline)


def labelled(rows: Iterable[tuple[str, str]]) -> Table:
    """Labels beside wrapped text. `Text` keeps users' words from being read as markup."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True, min_width=_LABEL_WIDTH)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(Text(label), Text(wording.printable(text)))
    return table


def text_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """Columns in which users' words are neither markup nor control characters."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(Text(wording.printable(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(wording.printable(str(cell))) for cell in row))
    return table


def tabulated(grid: Grid) -> RenderableType:
    """A titled table."""
    table = text_table(grid.columns, grid.rows)
    caption = [Text(wording.printable(grid.caption), style="dim")] if grid.caption else []
    return Group(Text(wording.printable(grid.title), style="bold"), table, *caption)


def plain_text(report: Report | SuiteReport, width: int = 100) -> str:
    """The same, without colour."""
    buffer = io.StringIO()
    console = Console(file=buffer, width=width, color_system=None, force_jupyter=False)
    console.print(renderable(report))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _bullets(label: str, items: tuple[str, ...]) -> list[tuple[str, str]]:
    mark = "- " if len(items) > 1 else ""
    return [("" if number else label, mark + item) for number, item in enumerate(items)]
