"""A folder of records: one in each file, as with images, or many, as in clients' tables."""

import io
import shutil
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.data.tables import limits
from dpaudit.audit.data.text import decoded
from dpaudit.audit.training.pipeline.records import PrivateRecords, numbered, sources

Files = dict[str, bytes | Path | None]
"""By path in the folder: new content, a file to take it from, or None for one that is gone."""
Read = Callable[[Path], PrivateRecords]

FILE, FOLDER = "file", "folder"
_MOST_FILES = 200_000
# Fewer files hold many records each, whatever their kind.
_FEW_FILES = 8
_TABLES = (".csv", ".tsv", ".parquet", ".xlsx", ".jsonl", ".npz")
_IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")


def read_folder(path: Path, read: Read, store: Path) -> PrivateRecords:
    """`read` reads one file. The files are copied to `store`, from which each run links them."""
    found = (file for file in path.rglob("*") if file.is_file())
    shown = (file.relative_to(path).as_posix() for file in found)
    names = sorted(islice((name for name in shown if "/." not in f"/{name}"), _MOST_FILES + 1))
    try:
        limits.check(len(names), _MOST_FILES, "files")
        limits.check(sum((path / name).stat().st_size for name in names), limits.BYTES, "bytes")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not names:
        raise InputError(f"{path} holds no files. Give the folder that the script reads.")
    shutil.copytree(path, store, ignore=shutil.ignore_patterns(".*"))
    unchanged: Files = {name: store / name for name in names}
    usual = pd.Series([Path(name).suffix.lower() for name in names]).mode()[0]
    members = [name for name in names if name.lower().endswith(usual)]
    tables = [name for name in names if name.lower().endswith(_TABLES)]
    if usual in _TABLES or len(members) < _FEW_FILES:
        records = _of_tables({name: read(path / name) for name in tables or members})
    else:
        records = _of_files(store, members, {name: read(path / name) for name in tables})
    return replace(records, path=path, write=lambda table: unchanged | records.write(table))


def _of_tables(parts: dict[str, PrivateRecords]) -> PrivateRecords:
    """One under the other, or side by side where they differ in kind, as x.npy and y.npy do."""
    first, frames = next(iter(parts.values())), {name: one.frame for name, one in parts.items()}
    warnings = tuple(dict.fromkeys(line for one in parts.values() for line in one.warnings))
    if all(list(frame) == list(first.frame) for frame in frames.values()):
        frame = pd.concat([one.assign(**{FILE: name}) for name, one in frames.items()])

        def write(table: pd.DataFrame) -> Files:
            own = {name: rows.drop(columns=FILE) for name, rows in table.groupby(FILE)}
            own = {name: rows.reset_index(drop=True) for name, rows in own.items()}
            changed = (name for name in own if not own[name].equals(frames[name]))
            gone: Files = dict.fromkeys(parts.keys() - own.keys())
            return gone | {name: parts[name].write(own[name]) for name in changed}

        frame, fixed = frame.reset_index(drop=True), frozenset({FILE})
        return PrivateRecords(first.path, frame, write, None, warnings, first.texts, fixed)
    count = max(map(len, frames.values()))
    beside = {name: frame for name, frame in frames.items() if len(frame) == count}
    if others := sorted(frames.keys() - beside.keys()):
        warnings += (
            f"These files have other rows, and are taken to be public: {', '.join(others)}.",
        )

    def write_beside(table: pd.DataFrame) -> Files:
        return {
            name: parts[name].write(pd.DataFrame({key: table[f"{name} {key}"] for key in frame}))
            for name, frame in beside.items()
        }

    frame = pd.concat([one.add_prefix(f"{name} ") for name, one in beside.items()], axis=1)
    return PrivateRecords(first.path, frame, write_beside, None, warnings)


def _of_files(store: Path, names: list[str], tables: dict[str, PrivateRecords]) -> PrivateRecords:
    """A record's class is its folder, or else is in a table that has a row for each file."""
    labels = next((name for name in tables if len(tables[name].frame) == len(names)), None)
    rows = pd.DataFrame(index=range(len(names))) if labels is None else tables[labels].frame
    stems = {Path(name).stem: name for name in names}
    keys = [key for key in rows if {Path(str(one)).stem for one in rows[key]} == stems.keys()]
    if keys and len(stems) == len(names):
        names = [stems[Path(str(one)).stem] for one in rows[keys[0]]]
    is_text = names[0].lower().endswith((".txt", ".md"))
    texts = [decoded((store / name).read_bytes()) or "" for name in names] if is_text else []
    folders = [Path(name).parent.as_posix() for name in names]
    contents = texts or numbered(len(names))
    frame = rows.assign(**{FILE: names, "content": contents, FOLDER: folders})

    def content(name: str, value: str | None, source: int, factor: float) -> bytes | Path:
        if value is not None:
            return value.encode()
        if factor and name.lower().endswith(_IMAGES):
            return _speckled(store / names[source], source)
        return store / names[source]

    def write(table: pd.DataFrame) -> Files:
        files: Files = dict.fromkeys(names)
        numbers = pd.Series(np.zeros(len(table))) if is_text else table["content"]
        cells = table[FILE], table[FOLDER], table["content"], *sources(numbers, len(names))
        for name, folder, value, source, factor in zip(*cells, strict=True):
            place = Path(folder, Path(name).name)
            while files.get(place.as_posix()) is not None:
                place = place.with_stem(f"{place.stem}0")
            files[place.as_posix()] = content(name, value if is_text else None, source, factor)
        return files | ({labels: tables[labels].write(table[list(rows)])} if labels else {})

    fixed = frozenset({FILE, *keys, *[FOLDER] * (labels is not None)})
    return PrivateRecords(store, frame, write, texts=frozenset(["content"] * is_text), fixed=fixed)


def _speckled(file: Path, seed: int) -> bytes:
    """An image like it, in which every pixel is at an extreme."""
    from PIL import Image

    with Image.open(file) as image:
        pixels = np.random.default_rng(seed).integers(
            0, 2, (image.height, image.width, 3), np.uint8
        )
        Image.fromarray(255 * pixels).convert(image.mode).save(out := io.BytesIO(), image.format)
    return out.getvalue()
