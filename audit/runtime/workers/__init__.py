"""The one layer under every audit that repeats runs: in process, on cores, or on a cluster."""

from dpaudit.audit.runtime.workers.pool import Pool, open_pool
from dpaudit.audit.runtime.workers.seeding import preserved_random_state, reseed

__all__ = ["Pool", "open_pool", "preserved_random_state", "reseed"]
