"""The only place where a verdict is made."""

from dpaudit.audit.core.judge.amending import with_doubt, with_finding
from dpaudit.audit.core.judge.computed import EPSILON_TOLERANCE, tolerated
from dpaudit.audit.core.judge.judge import Judge
from dpaudit.audit.core.judge.ruling import Premise, Ruling

__all__ = [
    "EPSILON_TOLERANCE",
    "Judge",
    "Premise",
    "Ruling",
    "tolerated",
    "with_doubt",
    "with_finding",
]
