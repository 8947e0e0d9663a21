"""What the user is told beside the report."""

import sys
from contextlib import suppress

from dpaudit.audit.render.text import printable


def tell_user(text: str) -> None:
    """Show on standard error. A full log must not cost the audit."""
    with suppress(OSError):
        print(printable(text), file=sys.stderr)


def print_private(text: str) -> None:
    """Show what helps to debug, but may quote records, the target's errors or paths."""
    tell_user(f"not in the report: {text}")
