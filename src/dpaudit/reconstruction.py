"""The three stages of the reconstruction attack, each usable alone on a `Release`."""

from dpaudit.attacks.queries.reconstruction import (
    ImpossibleAnswerError,
    Release,
    accuracy,
    decode,
    propagate,
    reconstruct,
    refine,
)

__all__ = [
    "ImpossibleAnswerError",
    "Release",
    "accuracy",
    "decode",
    "propagate",
    "reconstruct",
    "refine",
]
