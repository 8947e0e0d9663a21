"""Recovers a secret column from noisy sums over known rows, in three stages that also work alone.

`propagate` rules values out, `decode` solves a linear program, and `refine` gives a posterior.
"""

from dpaudit.attacks.reconstruction.decoding import decode
from dpaudit.attacks.reconstruction.engine import STAGES, accuracy, reconstruct
from dpaudit.attacks.reconstruction.propagation import ImpossibleAnswerError, propagate
from dpaudit.attacks.reconstruction.refinement import refine
from dpaudit.attacks.reconstruction.release import Release

__all__ = [
    "STAGES",
    "ImpossibleAnswerError",
    "Release",
    "accuracy",
    "decode",
    "propagate",
    "reconstruct",
    "refine",
]
