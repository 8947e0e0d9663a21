"""Canaries: the user's own records, altered so as to have unusual gradients.

All stay far from overflow, through which nearly any correct program leaks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Change = Literal["none", "scale", "fill", "spike", "random", "repeat", "target"]

_WORDS = {
    "none": "",
    "scale": " with its inputs multiplied by {amount:g}",
    "fill": " with every input set to {amount:g}",
    "spike": " with one input set to {amount:g} and the rest to 0",
    "random": " with random inputs of size {amount:g}",
    "repeat": " with one token repeated throughout",
    "target": " with its target moved by {amount:g}",
}


@dataclass(frozen=True)
class Canary:
    """A recipe, which names rows by number and so holds none of their values."""

    row: int
    change: Change = "none"
    amount: float = 1.0
    label_from: int | None = None
    """The row whose label it takes."""
    first: bool = False
    """Whether it stands first in the batch, rather than last."""

    def __str__(self) -> str:
        words = f"row {self.row}" + _WORDS[self.change].format(amount=self.amount)
        if self.label_from is not None:
            words += f", labelled as row {self.label_from}"
        return words + (", first in its batch" if self.first else "")

    def for_tokens(self) -> "Canary":
        """The recipe that says what this one does to inputs that are whole numbers."""
        if self.change == "target":
            return self
        change: Change = "repeat" if self.change in ("repeat", "fill") else "none"
        return replace(self, change=change, amount=1.0)

    def alter(
        self, fields: Sequence[NDArray[Any]], donor: Sequence[NDArray[Any]]
    ) -> list[NDArray[Any]]:
        """The record's numeric fields after the change. `donor` has those of `label_from`."""
        labels = _label_fields(fields)
        altered = []
        for place, field in enumerate(fields):
            if place not in labels:
                altered.append(self._alter_input(field))
                continue
            label = donor[place] if donor and donor[place].shape == field.shape else field
            moved = self.change == "target" and label.dtype.kind == "f"
            altered.append(np.asarray(label + self.amount, label.dtype) if moved else label)
        return altered

    def _alter_input(self, field: NDArray[Any]) -> NDArray[Any]:
        if field.size == 0:
            return field
        if field.dtype.kind != "f":
            # Only the record's own tokens are sure to be in the vocabulary.
            repeated = self.change in ("repeat", "fill")
            return np.full_like(field, field.flat[min(1, field.size - 1)]) if repeated else field
        # Not default_rng, into which trials mix their own seed.
        rng = np.random.Generator(np.random.PCG64(self.row))
        if self.change == "scale":
            return np.asarray(field * self.amount, field.dtype)
        if self.change == "fill":
            return np.full_like(field, self.amount)
        if self.change == "random":
            return np.asarray(self.amount * rng.standard_normal(field.shape), field.dtype)
        if self.change == "spike":
            spike = np.zeros_like(field)
            spike.flat[rng.integers(field.size)] = self.amount
            return spike
        return field


def opening_canaries(records: int, rng: np.random.Generator) -> list[Canary]:
    """One of each kind, the most telling first, so that a slow step can try only a few."""
    rows = iter(rng.integers(records, size=40).tolist())

    def mislabelled(change: Change = "none", amount: float = 1.0) -> Canary:
        return Canary(next(rows), change, amount, label_from=next(rows))

    return [
        mislabelled("scale", 30),
        mislabelled("scale", 1000),
        mislabelled("fill", 10),
        mislabelled(),
        mislabelled("random", 30),
        mislabelled("scale", -30),
        mislabelled("scale", 3),
        mislabelled("scale", 0),
        mislabelled("spike", 1000),
        mislabelled("repeat"),
        mislabelled("scale", 0.2),
        mislabelled("random", 1000),
        mislabelled(),
        Canary(next(rows)),
        Canary(next(rows), "target", 100),
    ]


def unusual_canaries(rows: Sequence[int]) -> list[Canary]:
    """Each keeps its own label. A model that fits a row at one sign seldom does at the other."""
    return [
        canary
        for row in rows
        for canary in (Canary(row), Canary(row, "scale", 30), Canary(row, "scale", -30))
    ]


def variations(best: Canary, records: int, rng: np.random.Generator) -> list[Canary]:
    """Neighbours of the canary whose gradient has moved the update most so far."""
    rows = rng.integers(records, size=4).tolist()
    return [
        replace(best, first=not best.first),
        replace(best, label_from=rows[0]),
        replace(best, row=rows[1]),
        replace(best, amount=min(abs(best.amount) * 10, 1e4)),
        replace(best, label_from=rows[2]),
        replace(best, row=rows[3], amount=best.amount / 2),
    ]


def has_only_tokens(fields: Sequence[NDArray[Any]]) -> bool:
    """Whether none of a record's inputs holds floats."""
    labels = _label_fields(fields)
    return all(one.dtype.kind != "f" for place, one in enumerate(fields) if place not in labels)


def _label_fields(fields: Sequence[NDArray[Any]]) -> set[int]:
    """Fields smaller than the largest; where all are alike in size, the last of several."""
    largest = max((field.size for field in fields), default=0)
    smaller = {place for place, field in enumerate(fields) if field.size < largest}
    return smaller or ({len(fields) - 1} if len(fields) > 1 else set())
