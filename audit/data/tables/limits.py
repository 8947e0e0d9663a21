"""Sizes beyond which a file is refused at once, before it can exhaust the machine."""

from dpaudit.audit.core.errors import InputError

BYTES = 4 * 2**30
WORKBOOK_BYTES = 2**30
COLUMNS = 200_000
CELLS = 10**9
# More than `WORKBOOK_BYTES` can hold, unless most of them are empty.
WORKBOOK_CELLS = 10**8
CELL_CHARACTERS = 2**24
NESTING = 32


def check(size: int, limit: int, what: str) -> None:
    """Refuse a file with too many of `what`."""
    if size > limit:
        raise InputError(
            f"it has more than {limit:,} {what}, which is the limit. Give the part that you need."
        )
