"""What helps the user to debug, but may not stand in a report that they publish."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def print_private(text: str) -> None:
    """Show on standard error what may quote records, the target's errors or paths."""
    print(f"not in the report: {printable(text)}", file=sys.stderr)
