"""A document in the terminal."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from dpaudit.audit.render.document import Document
from dpaudit.audit.render.figures import Grid
from dpaudit.audit.render.text import printable

_COLOURS = {"violated": "red", "not refuted": "green", "no verdict": "blue"}
_LABEL_WIDTH = 10


def renderable(document: Document) -> RenderableType:
    """The verdict, the claim, the evidence, the cause and the fix, then what was not tested.

    A suite shows in full whatever needs attention, and then one line for each audit.
    """
    style = f"bold {_COLOURS.get(document.outcome, 'yellow')}"
    headline = Text.assemble((document.outcome.upper(), style), "  ", printable(document.meaning))
    if document.audits:
        parts: list[RenderableType] = []
        for audit in (audit for audit in document.audits if not audit.passes):
            parts += [Rule(Text(printable(audit.name)), align="left"), renderable(audit), Text()]
        return Group(*parts, *map(tabulated, document.grids), Text(), headline)
    blocks = [
        document.summary,
        *document.attacks,
        *(fault.lines for fault in document.faults),
        _bullets("Warning", document.warnings),
    ]
    remarks = _bullets("Notes", document.notes), _bullets("Not tested", document.untested)
    sections = [
        *map(labelled, filter(None, blocks)),
        *map(tabulated, document.grids),
        *map(labelled, filter(None, remarks)),
        *([Text(printable(document.footer), style="dim")] if document.footer else []),
    ]
    return Group(headline, *(part for section in sections for part in (Text(), section)))


def labelled(rows: Iterable[tuple[str, str]]) -> Table:
    """Labels beside wrapped text. `Text` keeps users' words from being read as markup."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True, min_width=_LABEL_WIDTH)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(Text(label), Text(printable(text)))
    return table


def text_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """Columns in which users' words are neither markup nor control characters."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(Text(printable(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    return table


def tabulated(grid: Grid) -> RenderableType:
    """A titled table."""
    table = text_table(grid.columns, grid.rows)
    caption = [Text(printable(grid.caption), style="dim")] if grid.caption else []
    return Group(Text(printable(grid.title), style="bold"), table, *caption)


def plain_text(document: Document, width: int = 100) -> str:
    """The same, without colour."""
    buffer = io.StringIO()
    console = Console(file=buffer, width=width, color_system=None, force_jupyter=False)
    console.print(renderable(document))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _bullets(label: str, items: Sequence[str]) -> list[tuple[str, str]]:
    mark = "- " if len(items) > 1 else ""
    return [("" if number else label, mark + item) for number, item in enumerate(items)]
