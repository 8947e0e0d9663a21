"""An audit as one line of a test."""

from collections.abc import Callable
from typing import Any

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.report import Report, Verdict
from dpaudit.audit.core.storage import keep_report
from dpaudit.audit.runtime.exits import exits_refused, refuse_exits_at_shutdown

_SEED = 0
_CONFIDENCE = 0.9999


def assert_not_refuted(audit: Callable[..., Report], /, *arguments: Any, **options: Any) -> Report:
    """Run `audit(*arguments, **options)`, and fail unless its verdict is "not refuted".

    Unless `options` say otherwise, the seed is 0 and the confidence 99.99%, so that a correct
    target fails at most once in 10,000 runs even where its noise takes no seed.

        def test_mean_age():
            dpaudit.assert_not_refuted(dpaudit.audit_mechanism, mean_age, ages, Claim(epsilon=1))
    """
    __tracebackhide__ = True
    if not callable(audit):
        raise InputError(
            "Give the audit itself and then its arguments, as in "
            "assert_not_refuted(dpaudit.audit_mechanism, release, data, claim)."
        )
    try:
        with exits_refused():
            report = audit(*arguments, **{"seed": _SEED, "confidence": _CONFIDENCE, **options})
        if report.verdict is not Verdict.NOT_REFUTED:
            raise AssertionError(f"{report}\n\n{_how_to_replay(audit, report)}")
    except Exception:
        refuse_exits_at_shutdown()
        raise
    return report


def _how_to_replay(audit: Callable[..., Report], report: Report) -> str:
    name = getattr(audit, "__name__", "the audit")
    again = f"To repeat it, call {name} with seed={report.seed} and confidence={report.confidence}."
    if (file := keep_report(report.to_json())) is None:
        return again
    lines = [again, f"To see it as a page: dpaudit show {file} --report audit.html"]
    if isinstance(report, Report) and report.audit == "mechanism" and report.findings:
        saved = f"dpaudit.load_report({str(file)!r})"
        lines.append(f"To replay the witness: dpaudit.replay({saved}, release, data)")
    return "\n".join(lines)
