"""The three stages of the reconstruction attack, each usable alone on a `Release`."""

from dpaudit.attacks.reconstruction import ImpossibleAnswerError, Release, decode, propagate, refine

__all__ = ["ImpossibleAnswerError", "Release", "decode", "propagate", "refine"]
