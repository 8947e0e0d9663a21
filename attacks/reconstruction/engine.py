"""The three stages in a row."""

from collections.abc import Collection

import numpy as np

from dpaudit.attacks.reconstruction.decoding import decode
from dpaudit.attacks.reconstruction.propagation import propagate
from dpaudit.attacks.reconstruction.refinement import refine
from dpaudit.attacks.reconstruction.release import Floats, Indices, Release

STAGES = ("propagate", "decode", "refine")


def reconstruct(release: Release, prior: Floats, stages: Collection[str] = STAGES) -> Floats:
    """A belief in each value of each row, from `prior` (rows by values) and the chosen stages."""
    if "propagate" in stages:
        prior = prior * propagate(release, prior > 0)
        prior = prior / prior.sum(axis=1, keepdims=True)
    decoded = decode(release, prior) if "decode" in stages else None
    if "refine" in stages:
        return refine(release, prior, decoded)
    return prior if decoded is None else decoded


def accuracy(belief: Floats, truth: Indices) -> Floats:
    """Each row's chance that the best guess is right, where ties fall at random."""
    best = belief >= belief.max(axis=1, keepdims=True) - 1e-9
    return np.asarray(best[np.arange(len(truth)), truth] / best.sum(axis=1))
