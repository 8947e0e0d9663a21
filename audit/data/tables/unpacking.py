"""A file's bytes, decompressed. Sizes are found out first, so that a refusal takes no memory."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.data.tables import limits

_BLOCK = 2**20
_COMPRESSED: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}


def file_content(path: Path) -> bytes:
    """What the file holds, once gzip, bzip2 or xz is undone."""
    limits.check(path.stat().st_size, limits.BYTES, "bytes")
    with path.open("rb") as file:
        # A pipe has no size, and can be read only once.
        stream = file if path.is_file() else _kept(file)
        start = stream.read(10)
        stream.seek(0)
        opener = next((one for mark, one in _COMPRESSED.items() if re.match(mark, start)), None)
        if opener is None:
            return stream.read()
        with opener(stream) as unpacked:
            size = sum(map(len, _blocks(unpacked, "bytes once unpacked")))
            unpacked.seek(0)
            return bytes(unpacked.read(size))


def check_archive(archive: zipfile.ZipFile, limit: int) -> None:
    """Refuse a zip archive that is too large, or that understates its size."""
    parts = archive.infolist()
    limits.check(sum(part.file_size for part in parts), limit, "bytes once unpacked")
    # For its other methods, `zipfile` decompresses a block whole, however large it turns out.
    if any(part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for part in parts):
        raise InputError("it is a zip archive with an unusual compression. Unpack it first.")
    if any(part.flag_bits & 1 for part in parts):
        raise InputError("it is a zip archive with a password. Unpack it first.")
    if archive.testzip() is not None:
        raise zipfile.BadZipFile("a part does not match its checksum")


def _kept(stream: IO[bytes]) -> IO[bytes]:
    content = io.BytesIO()
    content.writelines(_blocks(stream, "bytes"))
    content.seek(0)
    return content


def _blocks(stream: IO[bytes], what: str) -> Iterator[bytes]:
    size = 0
    while block := stream.read(_BLOCK):
        limits.check(size := size + len(block), limits.BYTES, what)
        yield block
