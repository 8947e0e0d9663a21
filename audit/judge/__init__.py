"""The only place where a verdict is made."""

from dpaudit.audit.judge.amending import with_doubt, with_finding
from dpaudit.audit.judge.judge import Judge, look_share
from dpaudit.audit.judge.ruling import Premise, Ruling

__all__ = ["Judge", "Premise", "Ruling", "look_share", "with_doubt", "with_finding"]
