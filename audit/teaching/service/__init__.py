"""A reference release service, to attack and to learn from. It is not for production.

Its noise is plain floating-point Laplace, and one of its defences breaks the guarantee.
"""

from dpaudit.audit.teaching.service.defences import Consistency, Defences
from dpaudit.audit.teaching.service.query import Query
from dpaudit.audit.teaching.service.reference import ReleaseService

__all__ = ["Consistency", "Defences", "Query", "ReleaseService"]
