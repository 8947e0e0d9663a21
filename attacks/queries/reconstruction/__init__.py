"""Recovers a secret column from noisy sums over known rows, in three stages that also work alone.

`propagate` rules values out, `decode` solves a linear program, and `refine` gives a posterior.
"""

from dpaudit.attacks.queries.reconstruction.decoding import decode
from dpaudit.attacks.queries.reconstruction.propagation import ImpossibleAnswerError, propagate
from dpaudit.attacks.queries.reconstruction.refinement import refine
from dpaudit.attacks.queries.reconstruction.stages import STAGES, accuracy, reconstruct
from dpaudit.attacks.queries.reconstruction.system import Release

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
