"""A release service and generators of known privacy, to attack and to learn from.

They are not for production: their noise is plain floating point, and some are broken on purpose.
"""

from dpaudit.audit.service import Consistency, Defences, Query, ReleaseService
from dpaudit.audit.synthetic.reference import GaussianMarginals, LaplaceMarginals, PateLabels

__all__ = [
    "Consistency",
    "Defences",
    "GaussianMarginals",
    "LaplaceMarginals",
    "PateLabels",
    "Query",
    "ReleaseService",
]
