"""A pair of neighbouring tables as a recipe, and one fit of the generator on either."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.outputs.features import Special
from dpaudit.attacks.synthetic.columns import Column
from dpaudit.attacks.synthetic.summary import Statistic, Summary
from dpaudit.attacks.synthetic.text import letters, own_fragments
from dpaudit.audit.runtime.targets import open_parameters
from dpaudit.audit.synthetic.frames import as_table
from dpaudit.audit.synthetic.stock import Record, Stock


@dataclass(frozen=True, eq=False)
class Side:
    """One table of a pair, and how the attacker reads what comes of it."""

    table: pd.DataFrame
    summary: Summary
    tries: int = 1
    """More than one only for rehearsals, which a generator that fails at random must pass."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Side":
        """`Fit` copies the table, and nothing else here can change."""
        return self


class Fit:
    """The generator as a mechanism that returns a summary, so no synthetic table is kept."""

    def __init__(self, generate: Callable[..., Any]) -> None:
        self.generate = generate
        self.takes_rng = "rng" in open_parameters(generate)
        # Reseeding searches the package that a target says it comes from.
        self.__module__ = str(getattr(getattr(generate, "func", generate), "__module__", ""))

    def output(self, table: pd.DataFrame, rng: np.random.Generator) -> Any:
        """What the generator returns for a copy of `table`, which it is free to change."""
        try:
            return self.generate(table.copy(), **({"rng": rng} if self.takes_rng else {}))
        except BaseException as error:
            if type(error).__name__ != "PanicException":
                raise
            # A panic in a Rust library would pass through every `except Exception`.
            raise RuntimeError(f"PanicException: {error}") from error

    def __call__(self, side: Side, rng: np.random.Generator) -> dict[Statistic, float] | Special:
        for _ in range(side.tries - 1):
            with suppress(Exception):
                return self(replace(side, tries=1), rng)
        output = self.output(side.table, rng)
        synthetic = as_table(output, side.summary.names)
        if synthetic is None:
            return Special(f"returned {type(output).__name__}")
        return side.summary(synthetic)


@dataclass(frozen=True)
class TargetPair:
    """Some other records with the target, and the same without it or with `rival` in its place.

    The target comes last, and both tables are numbered afresh, so no other row moves.
    """

    idea: str
    """The target, in words."""
    target: Record
    rival: Record | None
    crowd: tuple[tuple[Record, int], ...] = ()
    """Other records, and how many copies of each."""
    real_rows: int = 0
    """The most of the user's rows that join them, evenly spaced. The target's own never does."""
    relations: bool = False
    balanced: bool = False
    """Whether all pairs of columns are tied, so that the target decides any choice among them."""

    def tables(self, stock: Stock, /) -> tuple[Side, Side]:
        """With the target, then without."""
        if self not in stock.built:
            stock.built[self] = self._build(stock)
        member, other = stock.built[self]
        return member, other

    def _build(self, stock: Stock) -> tuple[Side, Side]:
        others = self._others(stock)
        member = np.vstack([others, self.target])
        other = others if self.rival is None else np.vstack([others, self.rival])
        columns = tuple(shelf.column for shelf in stock.shelves)
        target = stock.numbers(np.array([self.target]))[:, 0]
        first, second = stock.table(member), stock.table(other)
        wording = _own_wording(first.iloc[-1:], second, columns)
        summary = Summary(
            columns, stock.numbers(other), target, bool(self.rival), self.relations, wording
        )
        return Side(first, summary), Side(second, summary)

    def witness(self, stock: Stock) -> dict[str, Any]:
        """The recipe as data. It names the user's rows by number, and not how many there are."""
        count = self.real_rows + sum(copies for _, copies in self.crowd)
        others = f"up to {count:,} real" if self.real_rows else f"{count:,} made-up"
        others += f" record{'s' * (count != 1)}"
        change = "alone" if self.rival is None else "with an ordinary record in its place"
        return {
            "summary": f"{others} with {self.idea}, against the same {change}",
            "pair": {
                "real_rows": self.real_rows,
                "filler": [{"values": stock.describe(r), "copies": n} for r, n in self.crowd],
                "target": stock.describe(self.target),
                "replaces": self.rival and stock.describe(self.rival),
            },
            "table_sizes": [count + 1, count + (self.rival is not None)],
        }

    def _real_rows(self, stock: Stock) -> np.ndarray:
        rows = np.linspace(0, stock.rows - 1, min(self.real_rows, stock.rows)).round().astype(int)
        is_real = len(set(self.target)) == 1 and stock.rows > 1
        return rows[rows != self.target[0]] if is_real and len(rows) > 1 else rows

    def _others(self, stock: Stock) -> np.ndarray:
        real = np.repeat(self._real_rows(stock)[:, None], len(self.target), axis=1)
        return np.vstack([real, *(np.tile(record, (copies, 1)) for record, copies in self.crowd)])


def _own_wording(
    target: pd.DataFrame, others: pd.DataFrame, columns: tuple[Column, ...]
) -> dict[int, tuple[str, ...]]:
    worded = [at for at, column in enumerate(columns) if not column.ordered]
    known = letters(" ".join(dict.fromkeys(map(str, others.iloc[:, worded].to_numpy().flat))))
    texts = {at: text for at in worded if isinstance(text := target.iloc[0, at], str)}
    return {at: found for at, text in texts.items() if (found := own_fragments(text, known))}
