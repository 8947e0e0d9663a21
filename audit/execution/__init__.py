"""The one layer under every audit that repeats runs: in process, on cores, or on a cluster."""

from dpaudit.audit.execution.pool import Pool, open_pool
from dpaudit.audit.execution.seeding import preserved_random_state, reseed

__all__ = ["Pool", "open_pool", "preserved_random_state", "reseed"]
