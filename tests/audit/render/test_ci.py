"""JUnit and SARIF, as independent readers of those forms see them."""

import json
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from junitparser import Error, Failure, JUnitXml, Skipped
from sarif_pydantic import Sarif

from dpaudit import Location, SuiteReport, Verdict, load_report
from dpaudit.audit.core.suite_report import SuiteEntry

FIXTURES = Path(__file__).parents[2] / "fixtures"
TEXT = 'a]]><b c="d">&amp; {0} [x\\](1) [y](2) \x00\x1b\ufffe\ud800 é'
SHOWN = 'a]]><b c="d">&amp; {0} [x\\](1) [y](2) \\x00\\x1b\\ufffe\\ud800 é'
FILE = "my src/c:#1?%é.py"


@pytest.fixture(scope="module")
def suite():
    report = load_report(FIXTURES / "report-format-1.json")
    finding = replace(report.findings[0], message=TEXT, location=Location(FILE, 7, TEXT))
    clean = replace(report, findings=())
    why = {"inconclusive": [TEXT]}
    audits = (
        SuiteEntry(TEXT, replace(report, findings=(finding,))),
        SuiteEntry("cleared", replace(clean, verdict=Verdict.NOT_REFUTED)),
        SuiteEntry("open", replace(clean, verdict=Verdict.INCONCLUSIVE, details=why)),
        SuiteEntry("risk", replace(clean, verdict=None)),
        SuiteEntry("broken", None, "The target failed."),
    )
    return SuiteReport(audits=audits, confidence=0.95, seed=1)


def test_junit_has_a_case_for_each_audit_and_only_a_pass_is_green(suite):
    (tests,) = JUnitXml.fromstring(suite.to_junit().encode())
    assert (tests.tests, tests.failures, tests.errors, tests.skipped) == (5, 1, 2, 1)
    kinds = {case.name: [type(one) for one in case.result] for case in tests}
    assert kinds == {
        SHOWN: [Failure],
        "cleared": [],
        "open": [Error],
        "risk": [Skipped],
        "broken": [Error],
    }
    failure = next(iter(tests)).result[0]
    assert failure.message.endswith(SHOWN)
    assert f"{FILE}:7" in failure.text


def test_sarif_points_at_the_line_and_keeps_text_as_text(suite):
    (run,) = Sarif.model_validate_json(suite.to_sarif()).runs
    finding, doubt = run.results
    assert (finding.level, doubt.level) == ("error", "warning")
    assert [rule.id for rule in run.tool.driver.rules] == [finding.rule_id, doubt.rule_id]
    assert not run.invocations[0].execution_successful
    place = finding.locations[0].physical_location
    address = urlsplit(place.artifact_location.uri)
    assert (address.scheme, unquote(address.path), place.region.start_line) == ("", FILE, 7)
    assert re.fullmatch(r"[\w/%.]+", place.artifact_location.uri, re.ASCII)
    for text in (finding.message.text, doubt.message.text):
        assert not re.search(r"[{}\[\]]", re.sub(r"\\.|{{|}}", "", text))
        assert SHOWN in re.sub(r"\\(.)|([{}])\2", r"\1\2", text)


def test_a_suite_names_files_from_the_folder_of_its_command(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "privacy").mkdir()
    (folder / "ages.csv").write_text("age\n30\n40\n")
    (folder / "scores.csv").write_text("score,member\n1,1\n0,0\n")
    (folder / "count.py").write_text(
        "import numpy as np\ndef count(ages):\n"
        "    return len(ages) + np.random.default_rng(7).laplace(scale=3)\n"
    )
    (folder / "suite.toml").write_text(
        'seed = 1\nworkers = 1\n[defaults]\nepsilon = 1\n[[audit]]\nkind = "mechanism"\n'
        'target = "count.py:count"\ndata = "ages.csv"\nruns = 100\n'
        '[[audit]]\nkind = "scores"\nfile = "scores.csv"\ndesign = "independent"\n'
    )
    outcome = cli("run", "privacy/suite.toml", "--json", "--sarif", "a.sarif", "--junit", "a.xml")
    results = json.loads(Path("a.sarif").read_text())["runs"][0]["results"]
    places = [result["locations"][0]["physicalLocation"] for result in results]
    assert [one["artifactLocation"]["uri"] for one in places] == [
        "privacy/count.py",
        "privacy/scores.csv",
    ]
    assert places[0]["region"]["startLine"] == 3

    Path("saved.json").write_text(outcome.out)
    assert cli("show", "saved.json", "--sarif", "b.sarif", "--junit", "b.xml").code == 1
    for ending in ("sarif", "xml"):
        assert Path(f"a.{ending}").read_bytes() == Path(f"b.{ending}").read_bytes()


def test_a_quoted_line_names_no_folder_and_keeps_its_divisions(tmp_path):
    (file := tmp_path / "f.py").write_text(f"n = len(open('{tmp_path}/a.csv').read()) // 2 /k\n")
    assert Location.of(file, 1) == Location("f.py", 1, "n = len(open('a.csv').read()) // 2 /k")
