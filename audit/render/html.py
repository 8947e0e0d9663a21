"""A report as one self-contained page, with no script and nothing to fetch."""

import base64
import json
from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from dpaudit.audit.core.report import Report
from dpaudit.audit.core.suite_report import SuiteReport
from dpaudit.audit.render import wording
from dpaudit.audit.render.figures import Plot
from dpaudit.audit.render.plots import draw


def page(report: Report | SuiteReport) -> str:
    """A whole HTML document."""
    return _render(report, whole=True)


def fragment(report: Report | SuiteReport) -> str:
    """The same content, to stand inside a notebook."""
    return _render(report, whole=False)


def _render(report: Report | SuiteReport, *, whole: bool) -> str:
    template = _environment().get_template("report.html.jinja")
    return template.render(result=report, is_suite=isinstance(report, SuiteReport), whole=whole)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dpaudit.audit.render", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    environment.globals.update(wording=wording, image=_image, origin=_origin)
    return environment


def _printable(value: Any) -> Any:
    return value if isinstance(value, Markup) else wording.printable(str(value))


def _image(plot: Plot) -> str:
    """As an image, and not inline, so that nothing in a label can be part of the page."""
    return "data:image/svg+xml;base64," + base64.b64encode(draw(plot)).decode()


def _origin(report: Report | SuiteReport) -> list[tuple[str, str]]:
    provenance: Mapping[str, Any] = report.provenance
    parameters = provenance.get("parameters", {})
    rows = {
        "Seed": str(report.seed),
        "Runs": f"{report.runs:,}" if isinstance(report, Report) else None,
        "Parameters": ", ".join(
            f"{name} = {json.dumps(value, ensure_ascii=False)}"
            for name, value in parameters.items()
            if value is not None
        ),
        "Target hash": provenance.get("target_sha256"),
        "Data hash": provenance.get("data_sha256"),
        "Versions": ", ".join(f"{k} {v}" for k, v in provenance.get("versions", {}).items()),
    }
    return [(label, text) for label, text in rows.items() if text]
