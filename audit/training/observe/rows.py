"""Keeps a short form of the rows that a script trains on, by which to know them again."""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from dpaudit.attacks.batches.copies import Values, View
from dpaudit.attacks.batches.sampler import Rows
from dpaudit.audit.training.tensors import is_dense

_WIDEST, _TOKENS = 128, 32
# In numbers of four bytes. Once the run's allowance is spent, tables keep their first rows only.
_PER_RUN, _PER_TABLE, _AT_LEAST = 2**25, 2**23, 2**16


def shortened(tensor: torch.Tensor, *, padded: bool = False) -> Values | None:
    """A row for each record. With `padded`, rows of tokens agree however long the batch's are."""
    if not is_dense(tensor) or not tensor.numel() or not tensor.ndim or tensor.is_complex():
        return None
    rows = tensor.detach()[: _PER_TABLE // min(tensor[0].numel(), _WIDEST)]
    rows = rows.reshape(len(rows), -1)
    if (
        padded
        and tensor.ndim == 2
        and rows.shape[1] > 1
        and tensor.dtype in (torch.int32, torch.int64)
    ):
        rows = rows[:, torch.arange(_TOKENS).clamp(max=rows.shape[1] - 1)]
    parts = []
    for part in torch.split(rows, max(1, 2**22 // rows.shape[1])):
        wide = part.shape[1] > _WIDEST
        part = part.float()
        parts.append(functional.adaptive_avg_pool1d(part, _WIDEST) if wide else part)
    return torch.cat(parts).nan_to_num(0, 0, 0).cpu().contiguous().numpy()


def _of_field(held: Any) -> Values | None:
    """An array, a data frame, or a list of numbers, texts or file names."""
    if isinstance(held, torch.Tensor):
        return shortened(held)
    first = held[0] if isinstance(held, list | tuple) else None
    if isinstance(first, str) or (isinstance(first, tuple) and isinstance(first[0], str)):
        digests = (hashlib.blake2s(ascii(one).encode(), digest_size=16).digest() for one in held)
        return np.frombuffer(b"".join(digests), np.uint16).reshape(-1, 8).astype(np.float32)
    if isinstance(first, int | float) or hasattr(held, "iloc") or type(held) is np.ndarray:
        array = np.asarray(held)
        return shortened(torch.tensor(array[: _PER_TABLE * 8 // array[0].size]))
    return None


class Allowance:
    """Bounds the memory that all the tables of a run take."""

    def __init__(self) -> None:
        self._left = _PER_RUN

    def has_room(self, held: int) -> bool:
        return self._room(held) > _WIDEST

    def _room(self, held: int) -> int:
        return max(min(self._left, _PER_TABLE - held), _AT_LEAST - held, 0)

    def take(self, values: Values, held: int) -> Values:
        """As many of the first rows as a table that holds `held` numbers may keep."""
        if values.size > (room := self._room(held)):
            values = values[: room // values.shape[1]].copy()
        self._left -= values.size
        return values


class Table:
    """What is known of one data set's records: the arrays in it, and the rows it handed out."""

    def __init__(self, allowance: Allowance, fields: Iterable[Any] = (), size: int = 0) -> None:
        self.size, self._allowance = size, allowance
        self._fields: list[View] = []
        self._parts: list[tuple[Values, Rows | None]] = []
        self._seen, self._held = np.zeros(size, dtype=bool), 0
        self.full = False
        for held in fields:
            with suppress(Exception):  # An unusual field must not break the user's run.
                if (values := _of_field(held)) is not None:
                    values = allowance.take(values, 0)
                    self._fields.append(View(values, np.arange(len(values))))

    def add(self, tensor: torch.Tensor, positions: Rows | None) -> None:
        """Rows of a batch. Those that it has had before are left out."""
        if positions is not None:
            positions, new = np.unique(positions, return_index=True)
            unseen = ~self._seen[positions]
            positions, tensor = positions[unseen], tensor[new[unseen].tolist()]
            self._seen[positions] = True
        if (values := shortened(tensor, padded=True)) is not None:
            kept = self._allowance.take(values, self._held)
            self._held, self.full = self._held + kept.size, len(kept) < len(values)
            self._parts.append((kept, None if positions is None else positions[: len(kept)]))

    def views(self) -> list[View]:
        handed = views_of(self._parts)
        # Rows that were handed out as they are held add nothing.
        return [*self._fields, *(view for view in handed if not any(_repeats(view, self._fields)))]


def _repeats(view: View, fields: list[View]) -> Iterator[bool]:
    for held in fields:
        covered = view.positions is not None and view.positions[-1] < len(held.values)
        yield covered and np.array_equal(held.values[view.positions], view.values)


def views_of(parts: Iterable[tuple[Values, Rows | None]]) -> list[View]:
    """Joins the parts that have one width. A part that comes again is left out."""
    groups: defaultdict[object, dict[object, Any]] = defaultdict(dict)
    for values, positions in parts:
        if len(values):
            key = zlib.crc32(values.tobytes()) if positions is None else int(positions[0])
            whole_numbers = positions is None and values.shape[1] == 1 and not (values % 1).any()
            groups[values.shape[1], positions is None, whole_numbers][key] = values, positions
    views = []
    for group in groups.values():
        blocks, places = zip(*group.values(), strict=True)
        if places[0] is None:
            views.append(View(np.concatenate(blocks), None))
        else:
            order = np.argsort(joined := np.concatenate(places))
            views.append(View(np.concatenate(blocks)[order], joined[order]))
    return views
