"""The only place where a verdict is made."""

from dpaudit.audit.judge.judge import Judge, checked_confidence, checked_seed, look_share
from dpaudit.audit.judge.ruling import Premise, Ruling

__all__ = ["Judge", "Premise", "Ruling", "checked_confidence", "checked_seed", "look_share"]
