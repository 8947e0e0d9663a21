"""Hashes that are sums over a value's cells, so that they show whether it mixes records.

Take the file, another file, and the two files that have one half of each. If every cell follows
from one record, the last two hold the cells that the first two do, in whatever order and after
whatever filter. So the sums agree. For a mean, a maximum or a vocabulary they do not.
"""

import re
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

MODULUS = 2**64
_WORD = re.compile(r"[^\s,;]+")
_DENSE_COLUMNS, _ROWS_OF_WEIGHTS = 64, 128
_ODD = np.uint64(0x9E3779B97F4A7C15)
# Their objects hold times and counters, and no records of their own.
_TOOLS = ("tqdm", "rich", "logging", "threading", "_io", "matplotlib", "tensorboard", "wandb")
_TORCH_INTERNALS = ("_hooks", "_hooks_with_kwargs", "_hooks_always_called", "_buffers_set")


@dataclass(slots=True)
class Hashes:
    """Of some cells. All but the last two add up."""

    placed: int = 0
    """Depends on where each cell stands."""
    numbers: int = 0
    words: int = 0
    widths: int = 0
    cells: int = 0
    length: int = 0
    """Of the longest array or list."""
    whole: bool = True
    """False where some cells were left out, so that the sums need not agree."""

    def add(self, other: "Hashes", place: int = 0) -> None:
        self.placed += hash((other.placed, place)) if place else other.placed
        self.numbers += other.numbers
        self.words += other.words
        self.widths += other.widths
        self.cells += other.cells
        self.length, self.whole = max(self.length, other.length), self.whole and other.whole


def of_cell(value: Any) -> Hashes | None:
    """None if it is no single number or text."""
    if isinstance(value, str):
        return _of_text(value)
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        # The last digits depend on the order of a sum.
        number = name_hash(f"{float(value):.7g}")
        return Hashes(number, hash((number,)), cells=1)
    return None


@lru_cache(maxsize=2**12)
def _of_text(text: str) -> Hashes:
    """By its words, since it may be the whole file."""
    words = sum(hash((name_hash(word),)) for word in _WORD.findall(text))
    return Hashes(name_hash(text), words=words, cells=1)


def name_hash(name: object) -> int:
    return 1 + zlib.crc32(str(name).encode(errors="replace"))


def of_array(value: Any) -> Hashes | None:
    """None if it is no array or table, of any library."""
    kind, torch, pandas = type(value), sys.modules.get("torch"), sys.modules.get("pandas")
    if torch is not None and isinstance(value, torch.Tensor):
        with torch._C.DisableTorchFunction():
            rows = _ROWS_OF_WEIGHTS if value.requires_grad and value.is_leaf else None
            return _of_numbers(value.detach(), rows)
    if pandas is not None and hasattr(kind, "to_pandas"):
        value = value.to_pandas()
    if pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series):
        return _of_table(value)
    if hasattr(kind, "tocoo"):
        entries = value.tocoo()
        found = _of_numbers(entries.data * (entries.col + 1.0))
        found.length, found.widths = value.shape[0], hash(value.shape[1:])
        return found
    if not hasattr(kind, "__array__") or not hasattr(kind, "shape"):
        return None
    array = np.asarray(value)
    return _of_numbers(array) if array.dtype.kind in "biuf" else _of_texts(array)


def _of_table(table: Any) -> Hashes:
    is_frame = table.ndim == 2
    labels = table.columns if is_frame else table.index
    found = Hashes() if labels.dtype.kind in "biuf" else _of_texts(np.asarray(labels))
    for place in _columns(table.shape[1]) if is_frame else [0]:
        column = of_array(np.asarray(table.iloc[:, place] if is_frame else table))
        found.add(column or Hashes(), int(place) + 1)
    found.length, found.widths = len(table), hash(table.shape[1:])
    return found


def _of_numbers(array: Any, rows: int | None = None) -> Hashes:
    """Of a wide array, only some columns. Zeros count for nothing, so that padding does not."""
    shape = tuple(array.shape)
    table = array.reshape(shape[0], -1) if shape and all(shape) else array.reshape(-1, 1)
    table = table[:rows, _columns(table.shape[1])]
    if not isinstance(table, np.ndarray):
        table = table.cpu().float().numpy()
    with np.errstate(all="ignore"):
        cells = (table.astype(np.float32) + np.float32(0)).ravel().view(np.uint32)
    placed, total = _sums(cells.astype(np.uint64))
    size, length = int(np.prod(shape)), shape[0] if shape else 0
    return Hashes(placed + hash(shape), total, 0, hash(shape[1:]), size, length)


def _of_texts(array: Any) -> Hashes:
    cells = np.fromiter(map(name_hash, array.flat), np.uint64, array.size)
    placed, total = _sums(cells)
    return Hashes(placed, 0, total, hash(array.shape[1:]), array.size, len(np.atleast_1d(array)))


def _sums(cells: Any) -> tuple[int, int]:
    for _ in range(2):
        cells *= _ODD
        cells ^= cells >> np.uint64(29)
    weights = np.arange(1, 2 * len(cells), 2, dtype=np.uint64)
    return int((cells * weights).sum()), int(cells.sum())


@cache
def _columns(width: int) -> list[int]:
    """The first ones, and then ever fewer."""
    sparse = (int(_DENSE_COLUMNS * 1.15**power) for power in range(120))
    return [one for one in (*range(_DENSE_COLUMNS), *sparse) if one < width]


def members(value: Any) -> Iterator[tuple[Any, Any]] | None:
    """Of a container or an object, with their keys. None if it cannot be looked into."""
    if isinstance(value, dict):
        return iter(value.items())
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if isinstance(value, set | frozenset):
        return ((0, one) for one in value)
    kind = type(value)
    if hasattr(kind, "__next__") or not set(kind.__module__.split(".")).isdisjoint(_TOOLS):
        return None
    own = getattr(value, "__dict__", None) if kind.__dictoffset__ else None
    if not isinstance(own, dict):
        return None
    return ((name, one) for name, one in own.items() if not name.endswith(_TORCH_INTERNALS))
