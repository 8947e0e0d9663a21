"""A document in the forms that CI systems show: JUnit XML and SARIF 2.1.0."""

import json
import os
import re
from collections import Counter
from importlib.metadata import version
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from dpaudit.audit.render.document import Document, Fault
from dpaudit.audit.render.terminal import plain_text
from dpaudit.audit.render.text import printable

# An inconclusive audit fails its command, so it must not look like a test that was left out.
_JUNIT_TAGS = {
    "violated": "failure",
    "inconclusive": "error",
    "failed": "error",
    "no verdict": "skipped",
}
_SARIF_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)


def junit(document: Document) -> str:
    """One test case for each audit."""
    audits = document.audits or [document]
    tags = Counter(_JUNIT_TAGS.get(audit.outcome) for audit in audits)
    totals = {"tests": len(audits), "failures": tags["failure"], "errors": tags["error"]}
    shared = {"name": "dpaudit", **{name: str(count) for name, count in totals.items()}}
    root = ElementTree.Element("testsuites", shared)
    suite = ElementTree.SubElement(root, "testsuite", shared, skipped=str(tags["skipped"]))
    for audit in audits:
        name = printable(audit.name if document.audits else f"{audit.name} {audit.file or ''}")
        case = ElementTree.SubElement(suite, "testcase", classname="dpaudit", name=name.strip())
        tag = _JUNIT_TAGS.get(audit.outcome)
        words = {"type": audit.outcome, "message": printable(audit.reason)} if tag else {}
        ElementTree.SubElement(case, tag or "system-out", words).text = plain_text(audit)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def sarif(document: Document) -> str:
    """An error for each finding, and a warning for each audit that is inconclusive."""
    audits = document.audits or [document]
    results = [_finding(audit, fault) for audit in audits for fault in audit.faults]
    results += [
        _result("inconclusive", "warning", f"{audit.name}: {audit.reason}", audit.file)
        for audit in audits
        if audit.outcome == "inconclusive"
    ]
    failures = [
        {"level": "error", "message": _message(f"{audit.name}: {audit.reason}")}
        for audit in audits
        if audit.outcome == "failed"
    ]
    rules = [
        {"id": rule, "shortDescription": _message(f"Differential privacy: {rule}")}
        for rule in dict.fromkeys(result["ruleId"] for result in results)
    ]
    run = {
        "tool": {"driver": {"name": "dpaudit", "version": version("dpaudit"), "rules": rules}},
        "invocations": [
            {"executionSuccessful": not failures, "toolExecutionNotifications": failures}
        ],
        "results": results,
        "properties": {"outcomes": {printable(audit.name): audit.outcome for audit in audits}},
    }
    return json.dumps({"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


def _finding(audit: Document, fault: Fault) -> dict[str, Any]:
    evidence = (f"{label}: {text}" for label, text in fault.lines if label not in ("Cause", "Code"))
    text = "\n".join([f"{audit.name}: {fault.message}", *evidence])
    result = _result(fault.cause, "error", text, fault.file or audit.file)
    if fault.file and fault.line > 0:
        quoted = {"snippet": {"text": printable(fault.code)}} if fault.code else {}
        result["locations"][0]["physicalLocation"]["region"] = {"startLine": fault.line, **quoted}
    return result


def _result(rule: str, level: str, text: str, file: str | None) -> dict[str, Any]:
    result: dict[str, Any] = {"ruleId": rule, "level": level, "message": _message(text)}
    if file:
        artifact = {"uri": quote(os.fsencode(file)), "uriBaseId": "%SRCROOT%"}
        result["locations"] = [{"physicalLocation": {"artifactLocation": artifact}}]
    return result


def _message(text: str) -> dict[str, str]:
    """In SARIF, even plain text has placeholders such as {0} and links such as [a](b)."""
    text = printable(text).replace("{", "{{").replace("}", "}}")
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", text) if "](" in text else text}
