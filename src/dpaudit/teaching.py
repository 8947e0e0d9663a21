"""A release service and generators of known privacy, to attack and to learn from.

They are not for production: their noise is plain floating point, and some are broken on purpose.
"""

from dpaudit.audit.teaching.generators import GaussianMarginals, LaplaceMarginals, PateLabels
from dpaudit.audit.teaching.service import Consistency, Defences, Query, ReleaseService

__all__ = [
    "Consistency",
    "Defences",
    "GaussianMarginals",
    "LaplaceMarginals",
    "PateLabels",
    "Query",
    "ReleaseService",
]
