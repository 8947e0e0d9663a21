import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from matplotlib.textpath import TextPath

from dpaudit import Claim, Location, load_report
from dpaudit.audit.render.figures import Grid, Plot, Series, histogram_plot
from dpaudit.audit.render.plots import draw

FIXTURES = Path(__file__).parents[2] / "fixtures"
HOSTILE = "</dd><img src=x onerror=alert(1)> [bold]{{7*7}}[/] $\\frac$ \x1b[2J " + "w" * 150
SHOWN = HOSTILE.replace("\x1b", "\\x1b")
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")

# The page forbids scripts, so it is measured from outside, in a frame of each width.
MEASURE = """<pre id=out></pre><iframe srcdoc="{page}" width=360></iframe><script>
onload = () => {{
  const page = frames[0].document;
  out.textContent = JSON.stringify({{
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    images: [...page.images].map(image => image.naturalWidth > 0),
    text: page.body.innerText,
    fetched: frames[0].performance.getEntriesByType("resource").length,
  }});
}}</script>"""


@pytest.fixture(scope="module")
def hostile():
    report = load_report(FIXTURES / "report-format-1.json")
    bars = Series(HOSTILE, [HOSTILE, "b"], [1, 2], "bars", [0, 1], [2, 3])
    return replace(
        report,
        claim=Claim(epsilon=1, unit="<b>id</b>"),
        findings=(
            replace(report.findings[0], message=HOSTILE, location=Location("a.py", 3, HOSTILE)),
        ),
        warnings=(HOSTILE,),
        grids=(Grid(HOSTILE, [HOSTILE], [[HOSTILE]], HOSTILE),),
        plots=(*report.plots, Plot(HOSTILE, HOSTILE, HOSTILE, [bars, bars], HOSTILE)),
    )


def browse(folder, *flags):
    command = [BROWSER, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]
    command += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    command += [f"--user-data-dir={folder / 'profile'}", *(["--no-sandbox"] * (os.geteuid() == 0))]
    return subprocess.run([*command, *flags], capture_output=True, text=True, timeout=180).stdout


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_the_page_fits_a_phone_prints_and_shows_text_as_text(hostile, tmp_path):
    page = hostile.to_html()
    (tmp_path / "page.html").write_text(page)
    (tmp_path / "frame.html").write_text(
        "<meta charset=utf-8>" + MEASURE.format(page=html.escape(page))
    )
    dom = browse(tmp_path, "--dump-dom", (tmp_path / "frame.html").as_uri())
    seen = json.loads(html.unescape(re.search(r'<pre id="out">(.*?)</pre>', dom, re.DOTALL)[1]))
    assert (seen["overflow"], seen["fetched"]) == (0, 0)
    assert seen["images"] == [True] * len(hostile.plots)
    assert seen["text"].count(SHOWN) == 9
    assert hostile.provenance["command"] in seen["text"]

    browse(tmp_path, f"--print-to-pdf={tmp_path / 'page.pdf'}", (tmp_path / "page.html").as_uri())
    assert 1 <= len(re.findall(rb"/Type /Page\b", (tmp_path / "page.pdf").read_bytes())) <= 4


def test_the_terminal_shows_text_as_text(hostile):
    text = str(hostile)
    assert "\x1b" not in text
    assert text.count("[bold]{{7*7}}[/]") == 7


def test_a_notebook_shows_what_the_page_does(hostile):
    assert hostile._repr_html_().strip() in hostile.to_html()


def test_a_page_from_saved_json_is_the_page_of_the_audit(cli, tmp_path):
    scores = FIXTURES.parents[1] / "examples" / "data" / "scores.csv"
    flags = ["--design", "independent", "--gdp", "0.5", "--json"]
    outcome = cli("scores", scores, *flags, "--report", tmp_path / "first.html")
    (tmp_path / "saved.json").write_text(outcome.out, "utf-16")
    assert cli("show", tmp_path / "saved.json", "--report", tmp_path / "again.html").code == 1
    assert (tmp_path / "first.html").read_text() == (tmp_path / "again.html").read_text()
    assert (
        f"Audited on {outcome.json['provenance']['date']}" in (tmp_path / "again.html").read_text()
    )
    roc = {series["style"]: series for series in outcome.json["plots"][0]["series"]}
    assert roc["limit"]["y"] == pytest.approx(Claim(gdp=0.5).curve.tpr(roc["limit"]["x"]))


@pytest.mark.parametrize("flag", ["--report", "--junit", "--sarif"])
def test_no_form_replaces_a_file_of_another_kind(cli, tmp_path, flag):
    (tmp_path / "data.csv").write_text("precious")
    assert cli("show", FIXTURES / "report-format-1.json", flag, tmp_path / "data.csv").code == 2
    assert (tmp_path / "data.csv").read_text() == "precious"


@pytest.mark.parametrize(
    "values", [[], [3.0, 3.0], [float("nan"), 1e308, -1e308, 1.0], [1e16, 1e16 + 2]]
)
def test_any_outputs_can_be_drawn(values):
    plot = histogram_plot("Outputs", "value", {"with": values, "without": values})
    assert b"without" in draw(plot)


@pytest.mark.parametrize("label", ["a long label of an axis, " * 4, "W" * 44])
def test_no_label_is_cut_off(label):
    plot = Plot("", label, label, [Series("one", [1, 2], [1, 2])])
    picture = ElementTree.fromstring(draw(plot))
    _, _, width, height = map(float, picture.get("viewBox").split())
    lines = [text for text in picture.iterfind(".//{*}text") if text.text in label]
    assert "".join(line.text for line in lines).replace(" ", "") == 2 * label.replace(" ", "")
    for line in lines:
        length = TextPath((0, 0), line.text, size=10).get_extents().width
        assert length < (height if "rotate(-90" in line.get("transform") else width)
