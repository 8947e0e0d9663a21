"""Reads what a script wrote by its content, into numbers, texts, lists and mappings.

Any reading that is the same on both neighbours keeps a verdict valid. A good one keeps each number
in one place from run to run, so that an attack can follow it.
"""

import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np

Header = tuple[str, ...]
Rows = Sequence[Sequence[Any]]

_PACKED: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"BZh": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
}
_IMAGES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"II*\0", b"RIFF")
# An attack reads about 1,000 numbers of an array.
_THUMBNAIL = 30, 30
_MOST_LABELLED, _MOST_LABEL_COLUMNS = 5000, 4
_LETTERS = str.maketrans("0123456789", "ghijklmnop")
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,\d+([eE][-+]?\d+)?\s*")
# Matplotlib names the parts of a drawing at random.
_SVG_NAMES = re.compile(r"[0-9a-f]{10}(?=[\")])")
_PDF_TIMES = re.compile(rb"/(CreationDate|ModDate) ?\([^)]*\)|/ID ?\[[^]]*\]")


@dataclass
class Reader:
    """Reads the outputs of one run."""

    tidy: Callable[[str], str] = str
    """Takes out of a text what varies anyway."""
    labels: Mapping[Header, int] = field(default_factory=dict)
    """How many leading columns name the rows, in a table with that header."""
    tables: dict[Header, Rows] = field(default_factory=dict)
    """Those that were read."""

    def read(self, name: str, content: bytes) -> Any:
        """What cannot be read as it seems to be is compared byte for byte."""
        with suppress(Exception):  # Each library has its own errors for a damaged file.
            return self._by_kind(name, content)
        return _digest(content)

    def _by_kind(self, name: str, content: bytes) -> Any:
        for start, unpack in _PACKED.items():
            if content.startswith(start):
                return self.read(PurePath(name).stem, unpack(content))
        readers: dict[bytes | tuple[bytes, ...], Callable[[bytes], Any]] = {
            (b"PAR1", b"ARROW1"): self._arrow,
            b"PK": self._archive,
            b"\x93NUMPY": _array,
            b"SQLite format": self._database,
            b"%PDF": lambda content: _digest(_PDF_TIMES.sub(b"", content)),
            _IMAGES: _picture,
            b"\x80": _pickled,
        }
        for starts, reader in readers.items():
            if content.startswith(starts) and b"\0" in content:
                return reader(content)
        encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
        if "\0" in (text := content.decode(encoding, "backslashreplace")):
            return _digest(content)
        suffix = PurePath(name).suffix.lower()
        return self._text(_SVG_NAMES.sub("", text) if suffix == ".svg" else text, suffix)

    def _text(self, text: str, suffix: str) -> Any:
        text = self.tidy(text)
        lines = text.splitlines()
        if text.lstrip().startswith(("{", "[")):
            with suppress(ValueError):
                return self._json(json.loads(text))
            with suppress(ValueError):
                return self._json([json.loads(line) for line in lines if line.strip()])
        is_table = suffix in (".csv", ".tsv")
        for delimiter in "\t;|,":
            if lines and delimiter in lines[0]:
                rows = list(filter(None, csv.reader(io.StringIO(text), delimiter=delimiter)))
                if len(set(map(len, rows))) == 1 and (is_table or not _has_number(lines[0])):
                    return self._sheet([[_cell(one, delimiter) for one in row] for row in rows])
        if is_table:
            return self._sheet([[_cell(one, ",") for one in row] for row in csv.reader(lines)])
        # How far a number is padded follows from the number.
        return [" ".join(re.sub(r"(?<=[\[(])\s+|\s+(?=[\])])", "", line).split()) for line in lines]

    def _json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._json(part) for key, part in value.items()}
        if isinstance(value, list) and value and all(isinstance(one, dict) for one in value):
            header = tuple(value[0])
            if header and all(tuple(one) == header for one in value):
                return self._table(header, [list(one.values()) for one in value])
        return value

    def _sheet(self, rows: Rows) -> Any:
        if not rows or len(set(map(len, rows))) > 1 or not rows[0]:
            return rows
        # pandas leaves the name of its index empty, and may number the columns.
        if rows[0][0] is None or not any(isinstance(cell, Number) for cell in rows[0]):
            return self._table(tuple(str(cell or "") for cell in rows[0]), rows[1:])
        return [_column(cells) for cells in zip(*rows, strict=True)]

    def _table(self, header: Header, rows: Rows) -> dict[Any, Any]:
        """Column by column. A row that has a name is found by it, wherever it stands."""
        self.tables[header] = rows
        names = _distinct(header)
        if not (count := self.labels.get(header, 0)):
            return {name: _column([row[at] for row in rows]) for at, name in enumerate(names)}
        labels = _distinct([_label(row[:count]) for row in rows])
        return {
            name: {label: row[at] for label, row in zip(labels, rows, strict=True)}
            for at, name in enumerate(names)
            if at >= count
        }

    def _typed(self, rows: Iterator[Sequence[Any]]) -> Rows:
        plain = (Number, list, dict, type(None))
        return [[v if isinstance(v, plain) else self.tidy(str(v)) for v in row] for row in rows]

    def _arrow(self, content: bytes) -> Any:
        import pyarrow as pa
        from pyarrow import parquet

        source = pa.BufferReader(content)
        is_parquet = content.startswith(b"PAR1")
        table = (
            parquet.ParquetFile(source).read()
            if is_parquet
            else pa.ipc.open_file(source).read_all()
        )
        # pandas saves its index last.
        index = (table.schema.pandas_metadata or {}).get("index_columns", ())
        names = sorted(table.column_names, key=lambda name: name not in index)
        rows = zip(*(table[name].to_pylist() for name in names), strict=True)
        return self._table(tuple(names), self._typed(rows))

    def _archive(self, content: bytes) -> Any:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            names = archive.namelist()
            if any(name.startswith("xl/") for name in names):
                return self._workbook(content)
            if any(name.endswith("/data.pkl") for name in names):
                import torch

                return torch.load(io.BytesIO(content), "cpu", weights_only=False)
            return {self.tidy(name): self.read(name, archive.read(name)) for name in sorted(names)}

    def _workbook(self, content: bytes) -> Any:
        import openpyxl

        with closing(openpyxl.load_workbook(io.BytesIO(content), read_only=True)) as book:
            return {page.title: self._sheet(self._typed(page.values)) for page in book.worksheets}

    def _database(self, content: bytes) -> Any:
        import sqlite3

        with closing(sqlite3.connect(":memory:")) as database:
            database.deserialize(content)
            names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            found = {name: database.execute(f'SELECT * FROM "{name}"') for (name,) in list(names)}
            return {
                name: self._table(tuple(about[0] for about in rows.description), self._typed(rows))
                for name, rows in found.items()
            }


def label_columns(first: Reader, second: Reader) -> dict[Header, int]:
    """From two runs: the leading columns that tell rows apart, and that noise leaves alone."""
    found = {}
    for header in first.tables.keys() & second.tables.keys():
        both = first.tables[header], second.tables[header]
        if not all(0 < len(rows) <= _MOST_LABELLED for rows in both):
            continue
        for count in range(1, min(len(header), _MOST_LABEL_COLUMNS + 1)):
            one, other = ({_label(row[:count]) for row in rows} for rows in both)
            # A few noisy whole numbers often agree by chance.
            named = len(both[0]) > 2 or all(isinstance(row[count - 1], str) for row in both[0])
            if not named or 3 * len(one & other) < 2 * max(len(one), len(other)):
                break
            if [len(one), len(other)] == list(map(len, both)):
                found[header] = count
                break
    return found


def _has_number(line: str) -> bool:
    return re.search(r"(?<![\w.])\d", line) is not None


def _cell(text: str, delimiter: str) -> float | str | None:
    if delimiter != "," and _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    try:
        return float(text)
    except ValueError:
        return text.strip() or None


def _column(cells: Sequence[Any]) -> Any:
    return np.array(cells, float) if {float, int}.issuperset(map(type, cells)) else list(cells)


def _label(cells: Sequence[Any]) -> Any:
    parts = tuple(
        cell if isinstance(cell, Number) and cell == cell else str(cell) for cell in cells
    )
    return parts if len(parts) > 1 else parts[0]


def _distinct(names: Sequence[Any]) -> list[Any]:
    seen: dict[Any, int] = {}
    return [
        name if seen.setdefault(name, at) == at else (name, at) for at, name in enumerate(names)
    ]


def _digest(content: bytes) -> str:
    """In letters, since an attack would take digits for numbers."""
    return hashlib.blake2b(content, digest_size=12).hexdigest().translate(_LETTERS)


def _array(content: bytes) -> Any:
    # Objects in it were pickled by the script, whose code has run in this process anyway.
    return np.load(io.BytesIO(content), allow_pickle=True)


def _pickled(content: bytes) -> Any:
    import joblib

    return joblib.load(io.BytesIO(content))


def _picture(content: bytes) -> dict[str, Any]:
    from PIL import Image

    with Image.open(io.BytesIO(content)) as image:
        small = image.convert("F").resize(_THUMBNAIL, Image.Resampling.BOX)
        return {"pixels": _digest(image.tobytes()), "size": image.size, "shades": np.array(small)}
