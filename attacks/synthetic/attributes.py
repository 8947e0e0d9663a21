"""Attribute inference: guess a person's secret from the synthetic row most like them."""

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.synthetic.coding import Coded
from dpaudit.attacks.synthetic.nearest import nearest

TOLERANCE = 0.025
"""A guess at a number is right within this share of the column's scale."""


def guessed_right(
    people: Coded, synthetic: Coded, secret: int, discrete: bool, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """For each person, whether an attacker who knows their other columns guesses `secret`."""
    known = np.arange(len(people.positions)) != secret
    rows, _ = nearest(people.positions[known], synthetic.positions[known], rng)
    gap = np.abs(synthetic.positions[secret, rows] - people.positions[secret])
    if not discrete:
        return np.asarray(gap <= TOLERANCE)
    # Rare categories share a cell, but lie further apart than any two numbers.
    return np.asarray((synthetic.cells[secret, rows] == people.cells[secret]) & (gap <= 1))
