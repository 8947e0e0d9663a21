"""What a ledger reports. Amounts map the names of its units, such as "epsilon", to numbers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dpaudit.audit.accounting.rounding import rounded_down, rounded_up
from dpaudit.audit.core.errors import AuditError

Amounts = Mapping[str, float]

_SYMBOLS = {
    "epsilon": "ε",
    "delta": "δ",
    "rho": "ρ",
    "mu_squared": "μ²",
    "renyi_epsilon": "Rényi ε",
}


def describe(amounts: Amounts, *, allowance: bool = False) -> str:
    """Amounts such as "ε = 0.5, δ = 0". An allowance rounds down, so that it can be spent."""
    rounded = rounded_down if allowance else rounded_up
    return ", ".join(f"{_SYMBOLS[unit]} = {rounded(value, 6)}" for unit, value in amounts.items())


@dataclass(frozen=True)
class Balance:
    """The state of one sub-budget, or of the whole."""

    limit: Amounts
    spent: Amounts
    remaining: Amounts


@dataclass(frozen=True)
class Entry:
    """One request, numbered from 1. `cost` was charged only if it was `accepted`.

    `time` is in UTC, as ISO 8601. `claim` is None where a bare curve was spent.
    """

    number: int
    time: str
    budget: str
    claim: Mapping[str, Any] | None
    cost: Amounts
    accepted: bool
    note: str


class BudgetExceededError(AuditError):
    """A spend was refused, and nothing was charged. The answer must not be released."""

    def __init__(self, entry: Entry, remaining: Amounts) -> None:
        super().__init__(entry, remaining)
        self.entry, self.remaining = entry, remaining

    def __str__(self) -> str:
        short = [unit for unit, cost in self.entry.cost.items() if cost > self.remaining[unit]]
        remedy = "Spend a smaller δ" if short == ["delta"] else "Add more noise"
        return (
            f"Refused: this costs {describe(self.entry.cost)}, but the budget "
            f"{self.entry.budget!r} has {describe(self.remaining, allowance=True)} left. Nothing "
            f"was spent, so release nothing. {remedy}, or draw on another budget."
        )
