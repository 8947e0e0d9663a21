"""Test differential-privacy claims by attacking the code that makes them.

The names here are the public API. Each is imported on first use, so that `import dpaudit` is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpaudit import adapters as adapters
    from dpaudit import reconstruction as reconstruction
    from dpaudit import teaching as teaching
    from dpaudit import theory as theory
    from dpaudit.attacks.models.batched_dpsgd import BatchedDpsgd as BatchedDpsgd
    from dpaudit.audit.accounting.accountant import CurveAccountant as CurveAccountant
    from dpaudit.audit.accounting.ledger import BudgetExceededError as BudgetExceededError
    from dpaudit.audit.accounting.ledger import Ledger as Ledger
    from dpaudit.audit.accounting.risk import assess_risk as assess_risk
    from dpaudit.audit.cli.suite.running import run_suite as run_suite
    from dpaudit.audit.cli.suite.testing import assert_not_refuted as assert_not_refuted
    from dpaudit.audit.core.claim import Claim as Claim
    from dpaudit.audit.core.errors import AuditError as AuditError
    from dpaudit.audit.core.errors import InputError as InputError
    from dpaudit.audit.core.errors import TargetError as TargetError
    from dpaudit.audit.core.location import Location as Location
    from dpaudit.audit.core.report import Basis as Basis
    from dpaudit.audit.core.report import Cause as Cause
    from dpaudit.audit.core.report import Finding as Finding
    from dpaudit.audit.core.report import Measurement as Measurement
    from dpaudit.audit.core.report import Report as Report
    from dpaudit.audit.core.report import Verdict as Verdict
    from dpaudit.audit.core.suite_report import SuiteReport as SuiteReport
    from dpaudit.audit.data.reports import load_report as load_report
    from dpaudit.audit.mechanism.audit import audit_mechanism as audit_mechanism
    from dpaudit.audit.mechanism.release import audit_release as audit_release
    from dpaudit.audit.mechanism.release import replay_release as replay_release
    from dpaudit.audit.mechanism.replaying import replay as replay
    from dpaudit.audit.model.audit import audit_model as audit_model
    from dpaudit.audit.model.finished.audit import audit_finished_model as audit_finished_model
    from dpaudit.audit.model.finished.predictions import audit_predictions as audit_predictions
    from dpaudit.audit.queries.averaging import audit_averaging as audit_averaging
    from dpaudit.audit.queries.reconstruction.audit import (
        audit_reconstruction as audit_reconstruction,
    )
    from dpaudit.audit.runtime.clock import Interrupted as Interrupted
    from dpaudit.audit.runtime.external import CommandTarget as CommandTarget
    from dpaudit.audit.scores.audit import audit_scores as audit_scores
    from dpaudit.audit.synthetic.audit import audit_synthetic as audit_synthetic
    from dpaudit.audit.synthetic.table.audit import audit_synthetic_table as audit_synthetic_table
    from dpaudit.audit.training.audit import audit_training as audit_training
    from dpaudit.audit.training.step import audit_step as audit_step

_MODULES = ("adapters", "reconstruction", "teaching", "theory")
_NAMES_BY_HOME = {
    "attacks.models.batched_dpsgd": ("BatchedDpsgd",),
    "audit.accounting.accountant": ("CurveAccountant",),
    "audit.core.claim": ("Claim",),
    "audit.core.errors": ("AuditError", "InputError", "TargetError"),
    "audit.core.location": ("Location",),
    "audit.runtime.clock": ("Interrupted",),
    "audit.runtime.external": ("CommandTarget",),
    "audit.accounting.ledger": ("BudgetExceededError", "Ledger"),
    "audit.mechanism.audit": ("audit_mechanism",),
    "audit.mechanism.release": ("audit_release", "replay_release"),
    "audit.mechanism.replaying": ("replay",),
    "audit.model.finished.audit": ("audit_finished_model",),
    "audit.model.audit": ("audit_model",),
    "audit.model.finished.predictions": ("audit_predictions",),
    "audit.queries.averaging": ("audit_averaging",),
    "audit.queries.reconstruction.audit": ("audit_reconstruction",),
    "audit.core.report": ("Basis", "Cause", "Finding", "Measurement", "Report", "Verdict"),
    "audit.accounting.risk": ("assess_risk",),
    "audit.scores.audit": ("audit_scores",),
    "audit.core.suite_report": ("SuiteReport",),
    "audit.data.reports": ("load_report",),
    "audit.cli.suite.running": ("run_suite",),
    "audit.synthetic.audit": ("audit_synthetic",),
    "audit.synthetic.table.audit": ("audit_synthetic_table",),
    "audit.cli.suite.testing": ("assert_not_refuted",),
    "audit.training.audit": ("audit_training",),
    "audit.training.step": ("audit_step",),
}
_HOMES = {name: home for home, names in _NAMES_BY_HOME.items() for name in names}

__all__ = [*_MODULES, *_HOMES]


def __dir__() -> list[str]:
    return sorted(__all__)


if not TYPE_CHECKING:  # A type checker should still reject a misspelt name.

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return import_module(f"dpaudit.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'dpaudit' has no attribute {name!r}")
        return getattr(import_module(f"dpaudit.{_HOMES[name]}"), name)
