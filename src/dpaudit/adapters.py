"""How a library's mechanisms tell a trace what they do."""

from dpaudit.audit.trace.adapter import add_noise, replaces, select, unseen

__all__ = ["add_noise", "replaces", "select", "unseen"]
