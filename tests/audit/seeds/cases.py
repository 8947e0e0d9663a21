"""Functions whose noise follows from a fixed seed, and ones whose seeds are harmless."""

import tempfile
from functools import partial
from pathlib import Path

from dpaudit import Claim, audit_mechanism
from dpaudit.audit.runtime.targets import load_target
from experiments.zoo import Case
from tests.audit.seeds.zoo import AGES, FIXED, HARMLESS, source

_FOLDER = tempfile.TemporaryDirectory()


def audit(parts, seed):
    (file := Path(_FOLDER.name, "release.py")).write_text(source(*parts))
    target = load_target(f"{file}:f")
    return audit_mechanism(
        target, AGES, Claim(1), runs=3000, confidence=0.999, seed=seed, workers=1
    )


CASES = [
    Case(name, programs is FIXED, partial(audit, parts))
    for programs in (HARMLESS, FIXED)
    for name, parts in programs.items()
]
