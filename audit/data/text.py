"""Reads text in whichever encoding it was saved."""

import codecs
from functools import partial
from itertools import islice
from pathlib import Path

from dpaudit.audit.core.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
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
    if (text := as_utf8(content)) is None:
        raise InputError(f"{path} is not text in a known encoding. Save it in UTF-8.")
    return text.decode().replace("\r\n", "\n").replace("\r", "\n")


def as_utf8(content: bytes) -> bytes | None:
    """UTF-8, UTF-16, UTF-32 or Windows-1252 as UTF-8 with no byte-order mark; else None."""
    start = content[:200]
    encoding = next((name for mark, name in _MARKS if start.startswith(mark)), None)
    if encoding is None and start.count(0) > len(start) / 4:
        encoding = "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    try:
        if encoding is not None:
            content = content.decode(encoding).encode()
        elif not content.isascii():
            try:
                content.decode()
            except UnicodeDecodeError:
                content = content.removeprefix(codecs.BOM_UTF8).decode("cp1252").encode()
    except UnicodeError:
        return None
    if b"\0" in content:
        return None
    # Old Windows programs end a file with Ctrl-Z.
    return content.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")
