"""A document as one self-contained page, with no script and nothing to fetch."""

import base64
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from dpaudit.audit.render.document import Document
from dpaudit.audit.render.figures import Plot
from dpaudit.audit.render.plots import draw
from dpaudit.audit.render.text import printable


def page(document: Document, *, whole: bool = True) -> str:
    """An HTML file. Unless it is `whole`, the same content, to stand inside a notebook."""
    return _template().render(document=document, whole=whole, image=_image)


@cache
def _template() -> jinja2.Template:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("dpaudit.audit.render", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    ).get_template("report.html.jinja")


def _printable(value: Any) -> Any:
    return value if isinstance(value, Markup) else printable(str(value))


def _image(plot: Plot) -> str:
    """As an image, and not inline, so that nothing in a label can be part of the page."""
    return "data:image/svg+xml;base64," + base64.b64encode(draw(plot)).decode()
