"""Curves that remember what they were made of, so that composing them again loses nothing."""

import math
from dataclasses import dataclass

from dpaudit.theory.accounting import Part
from dpaudit.theory.curve import Curve
from dpaudit.theory.polygon import PolygonCurve

Members = tuple[tuple[Curve, int], ...]


@dataclass(frozen=True, eq=False, repr=False)
class Composition(PolygonCurve):
    """Several curves, each run so many times."""

    members: Members


@dataclass(frozen=True, eq=False, repr=False)
class DirectedCurve(PolygonCurve):
    """A mechanism with its loss for each order of the neighbours, which the curve merges.

    ``rho`` is a ρ of zCDP that it is known to meet besides.
    """

    part: Part
    rho: float = math.inf
