"""Reads text in whichever encoding it was saved."""

import math
from codecs import BOM_UTF8
from functools import partial
from itertools import islice
from pathlib import Path

from charset_normalizer import from_bytes

from dpaudit.audit.core.errors import InputError

_ENCODINGS = ["utf_8", "cp1252", "utf_32", "utf_16", "utf_16_le", "utf_16_be"]
_RANKS = {"utf_8": 0, "cp1252": 1}
_MOST_BYTES = 2**28
_BLOCK = 2**20


def read_text(path: Path) -> str:
    """The content of a suite, a saved report or a file like them."""
    try:
        with path.open("rb") as stream:
            # One large `read` would reserve the whole limit, however small the file.
            blocks = iter(partial(stream.read, _BLOCK), b"")
            content = b"".join(islice(blocks, _MOST_BYTES // _BLOCK + 1))
    except FileNotFoundError:
        raise InputError(f"There is no file {path}. Check the path.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if len(content) > _MOST_BYTES:
        raise InputError(f"{path} has more than {_MOST_BYTES:,} bytes, which is the limit.")
    if (text := decoded(content)) is None:
        raise InputError(f"{path} is not text in a known encoding. Save it in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decoded(content: bytes) -> str | None:
    """None where the bytes are no text."""
    matches = from_bytes(
        content.removeprefix(BOM_UTF8), cp_isolation=_ENCODINGS, threshold=math.inf
    )
    # The library's own ranking takes some valid UTF-8, such as "Zoë;€4", for Windows-1252.
    for match in sorted(matches, key=lambda one: (not one.bom, _RANKS.get(one.encoding, 2))):
        text = str(match)
        # Nearly any bytes decode as UTF-16, but they then lose their line ends.
        if "\0" not in text and (match.bom or 2 * text.count("\n") >= content.count(b"\n")):
            return text.removesuffix("\x1a")  # Old Windows programs end a file with Ctrl-Z.
    return None
