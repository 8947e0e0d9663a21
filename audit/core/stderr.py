"""What helps the user to debug, but may not stand in a report that they publish."""

import sys

from dpaudit.audit.render.text import printable


def print_private(text: str) -> None:
    """Show on standard error what may quote records, the target's errors or paths."""
    print(f"not in the report: {printable(text)}", file=sys.stderr)
