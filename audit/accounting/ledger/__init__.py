"""A data set's lifetime privacy budget."""

from dpaudit.audit.accounting.ledger.ledger import Ledger
from dpaudit.audit.accounting.ledger.records import Balance, BudgetExceededError, Entry

__all__ = ["Balance", "BudgetExceededError", "Entry", "Ledger"]
