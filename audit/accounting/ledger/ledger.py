"""The ledger: spending against sub-budgets, and the history of every request."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from fractions import Fraction
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Self

from dpaudit.audit.accounting.ledger import filters
from dpaudit.audit.accounting.ledger.filters import Exact
from dpaudit.audit.accounting.ledger.records import Amounts, Balance, BudgetExceededError, Entry
from dpaudit.audit.accounting.ledger.store import FileStore, MemoryStore
from dpaudit.audit.core.claim import Claim, checked_delta
from dpaudit.audit.core.errors import InputError
from dpaudit.theory import Curve
from dpaudit.theory.neighbours import describe, of_group

GENERAL, RESERVE = "general", "reserve"


class Ledger:
    """A data set's lifetime budget. `Ledger(path)` opens one, and `Ledger.create` makes one.

    Call `spend` before releasing an answer. Everything that it accepts meets `total` together,
    however each spend was chosen.
    """

    total: Claim

    def __init__(self, path: str | PathLike[str]) -> None:
        self._store: FileStore | MemoryStore = FileStore(Path(path))
        with self._store.transaction(write=False) as database:
            (total,) = database.execute("SELECT total FROM ledger").fetchone()
        self.total = Claim.from_dict(json.loads(total))

    @classmethod
    def create(
        cls,
        path: str | PathLike[str] | None,
        total: Claim,
        *,
        budgets: Mapping[str, float] | None = None,
        reserve: float = 0.0,
    ) -> Self:
        """A new ledger in a file, or in memory if `path` is None.

        Args:
            total: The lifetime guarantee: `epsilon` with `delta`, `zcdp`, `gdp`, or `rdp` at one
                order. Its kind fixes how spends add up.
            budgets: Each sub-budget's share of the total, from 0 to 1.
            reserve: The share that only a spend from the budget "reserve" can use. What is not
                shared out is the budget "general".
        """
        if not isinstance(total, Claim):
            raise InputError(f"total must be a Claim, such as Claim(epsilon=1), not {total!r}.")
        limits, shares = filters.limits(total), _shares(budgets or {}, reserve)
        _ = total.curve  # A total beyond the range of the theory is refused before a file exists.
        nothing = _dump(dict.fromkeys(limits, Fraction()))
        ledger = cls.__new__(cls)
        ledger.total = total
        ledger._store = MemoryStore() if path is None else FileStore(Path(path))
        with ledger._store.creating() as database:
            database.execute("INSERT INTO ledger VALUES (?)", [json.dumps(total.to_dict())])
            for name, share in shares.items():
                allowed = _dump({unit: share * limit for unit, limit in limits.items()})
                database.execute("INSERT INTO budgets VALUES (?, ?, ?)", [name, allowed, nothing])
        return ledger

    def spend(
        self, guarantee: Claim | Curve, budget: str = GENERAL, *, note: str = "", delta: float = 0.0
    ) -> Entry:
        """Charge a guarantee to a budget, or raise `BudgetExceededError` and charge nothing.

        Once this returns, the entry is on disk. A ledger of ε and δ charges any other kind of
        guarantee its ε at `delta`, or else at the claim's own δ.
        """
        with self.spending(guarantee, budget, note, delta) as (entry, remaining):
            pass
        if not entry.accepted:
            raise BudgetExceededError(entry, remaining)
        return entry

    @contextmanager
    def spending(
        self, guarantee: Claim | Curve, budget: str, note: str, delta: float = 0.0
    ) -> Iterator[tuple[Entry, Amounts]]:
        """The transaction behind `spend`: the entry, accepted or not, and what its budget has left.

        Nothing is on disk until the block ends, so release nothing inside it.
        """
        cost = self._cost(guarantee, delta)
        claim = json.dumps(guarantee.to_dict() if isinstance(guarantee, Claim) else None)
        note = str(note).encode(errors="backslashreplace").decode()
        with self._store.transaction(write=True) as database:
            allowed, spent = _budget(database, budget)
            accepted = all(filters.fits(cost[unit], spent[unit], allowed[unit]) for unit in cost)
            if accepted:
                spent = _sum([spent, cost])
                update = "UPDATE budgets SET spent = ? WHERE name = ?"
                database.execute(update, [_dump(spent), budget])
            time = datetime.now(UTC).isoformat(timespec="milliseconds")
            number = database.execute(
                "INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?)",
                [time, budget, claim, _dump(cost), accepted, note],
            ).lastrowid
            assert number is not None
            entry = Entry(number, time, budget, json.loads(claim), _floats(cost), accepted, note)
            yield entry, _balance(allowed, spent).remaining

    def cost(self, guarantee: Claim | Curve, *, delta: float = 0.0) -> Amounts:
        """What `spend` would charge."""
        return _floats(self._cost(guarantee, delta))

    def balance(self, budget: str | None = None) -> Balance:
        """The state of one budget, or of the whole ledger."""
        with self._store.transaction(write=False) as database:
            if budget is not None:
                return _balance(*_budget(database, budget))
            allowed, spent = zip(*_budgets(database).values(), strict=True)
        return _balance(_sum(allowed), _sum(spent))

    def balances(self) -> dict[str, Balance]:
        """The state of each budget, by name."""
        with self._store.transaction(write=False) as database:
            return {name: _balance(*amounts) for name, amounts in _budgets(database).items()}

    def history(self) -> list[Entry]:
        """Every request in order, the refused ones included."""
        with self._store.transaction(write=False) as database:
            rows = database.execute("SELECT * FROM entries ORDER BY number").fetchall()
        return [
            Entry(number, time, budget, json.loads(claim), _floats(_load(cost)), bool(ok), note)
            for number, time, budget, claim, cost, ok, note in rows
        ]

    def _cost(self, guarantee: Claim | Curve, delta: float) -> Exact:
        delta = checked_delta(delta)
        if isinstance(guarantee, Claim):
            self._check_neighbours(guarantee)
            delta = delta or guarantee.delta
        elif not isinstance(guarantee, Curve):
            raise InputError(
                f"Spend a Claim, such as Claim(epsilon=0.1), or a curve, not {guarantee!r}."
            )
        elif guarantee.neighbours and not guarantee.holds_for(self.total.neighbours):
            remedy = "Work out the guarantee for those."
            if self.total.neighbours in (of_group(guarantee.neighbours) or ()):
                remedy = "Spend the curve's group(2), which covers replacing a record."
            raise InputError(
                f"This curve holds for {describe(guarantee.neighbours)} neighbours, but the ledger "
                f"keeps {self.total}. {remedy}"
            )
        return filters.cost(self.total, guarantee, delta)

    def _check_neighbours(self, claim: Claim) -> None:
        if (claim.neighbours, claim.unit) != (self.total.neighbours, self.total.unit):
            raise InputError(
                f"Guarantees for different neighbours do not add up. This one is {claim}, but the "
                f"ledger keeps {self.total}. Work out the guarantee for those, and state them: "
                f"neighbours={self.total.neighbours!r}, unit={self.total.unit!r}."
            )


def _shares(budgets: Mapping[str, float], reserve: float) -> dict[str, Fraction]:
    """Each budget's part of the whole. The parts add up to exactly 1."""
    for name in budgets:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InputError(f"A budget needs a name of printable text, not {name!r}.")
        if name in (GENERAL, RESERVE):
            raise InputError(f"The name {name!r} is taken by the ledger itself. Choose another.")
    shares: dict[str, Fraction] = {}
    for name, share in {**budgets, RESERVE: reserve}.items():
        if not isinstance(share, Real) or not 0 <= float(share) <= 1:
            raise InputError(
                f"The share of {name!r} must be from 0 to 1, but is {share!r}. "
                "It is a part of the total: 0.25 for a quarter."
            )
        shares[name] = filters.exact(float(share))
    given = sum(shares.values(), Fraction())
    if given > 1 + Fraction(1, 10**12):
        raise InputError(
            f"The budgets and the reserve take {float(given):.12g} times the total. "
            "Lower their shares until they add up to at most 1."
        )
    whole = max(given, Fraction(1))
    return {GENERAL: 1 - given / whole} | {name: share / whole for name, share in shares.items()}


def _budgets(database: sqlite3.Connection) -> dict[str, tuple[Exact, Exact]]:
    rows = database.execute("SELECT name, allowed, spent FROM budgets ORDER BY rowid")
    return {name: (_load(allowed), _load(spent)) for name, allowed, spent in rows}


def _budget(database: sqlite3.Connection, name: str) -> tuple[Exact, Exact]:
    """What a budget allows, and what it has spent."""
    query = "SELECT allowed, spent FROM budgets WHERE name = ?"
    known = isinstance(name, str) and name.isprintable()
    if not known or (row := database.execute(query, [name]).fetchone()) is None:
        raise InputError(
            f"This ledger has no budget {name!r}. Choose from: {', '.join(_budgets(database))}."
        )
    return _load(row[0]), _load(row[1])


def _balance(allowed: Exact, spent: Exact) -> Balance:
    remaining = {unit: max(allowed[unit] - spent[unit], Fraction()) for unit in allowed}
    return Balance(_floats(allowed), _floats(spent), _floats(remaining))


def _sum(amounts: Iterable[Exact]) -> Exact:
    first, *others = amounts
    return {unit: sum((other[unit] for other in others), first[unit]) for unit in first}


def _floats(amounts: Exact) -> dict[str, float]:
    return {unit: float(value) for unit, value in amounts.items()}


def _dump(amounts: Exact) -> str:
    return json.dumps({unit: str(value) for unit, value in amounts.items()})


def _load(text: str) -> Exact:
    return {unit: Fraction(value) for unit, value in json.loads(text).items()}
