"""Real processes that race each other, or die in the middle of a spend."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from dpaudit import Claim, Ledger

SPENDER = """
import sys
from dpaudit import BudgetExceededError, Claim, Ledger
ledger = Ledger(sys.argv[1])
print("ready", flush=True)
input()
for _ in range(int(sys.argv[2])):
    try:
        print(ledger.spend(Claim(epsilon=0.01)).number, flush=True)
    except BudgetExceededError:
        pass
"""

# A tiny cache makes SQLite write the open transaction into the file itself.
STALLED_SPENDER = """
import sqlite3, sys
from dpaudit import Claim, Ledger

class Stalling(sqlite3.Connection):
    def __exit__(self, *error):
        if self.total_changes:
            print("ready", flush=True)
            input()
        return super().__exit__(*error)

def connect(*arguments, real=sqlite3.connect, **options):
    database = real(*arguments, factory=Stalling, **options)
    database.execute("PRAGMA cache_size = 1")
    return database

sqlite3.connect = connect
Ledger(sys.argv[1]).spend(Claim(epsilon=0.5), note="long " * 100_000)
"""


@contextmanager
def started(count, program, *arguments):
    """Processes that have all said "ready". They are killed on leaving."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    with ExitStack() as stack:
        children = []
        for _ in range(count):
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
            )
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        assert [child.stdout.readline() for child in children] == ["ready\n"] * count
        yield children


def test_racing_processes_spend_the_budget_exactly(tmp_path):
    ledger = Ledger.create(tmp_path / "budget.db", Claim(epsilon=1))
    with started(5, SPENDER, tmp_path / "budget.db", 40) as children:
        for child in children:
            child.stdin.write("go\n")
        granted = [int(line) for child in children for line in child.stdout]
        assert [child.wait() for child in children] == [0] * 5
    assert sorted(granted) == [entry.number for entry in ledger.history() if entry.accepted]
    assert (len(granted), len(ledger.history())) == (100, 200)
    assert ledger.balance().spent["epsilon"] == 1


def test_a_killed_process_loses_no_entry_that_it_was_granted(tmp_path):
    ledger = Ledger.create(tmp_path / "budget.db", Claim(epsilon=1e6))
    granted = []
    with started(3, SPENDER, tmp_path / "budget.db", 10**8) as children:
        for child in children:
            child.stdin.write("go\n")
            granted += [int(child.stdout.readline()) for _ in range(10)]
            child.kill()
            granted += [int(line) for line in child.stdout if line.endswith("\n")]
    recorded = [entry.number for entry in ledger.history()]
    assert set(granted) <= set(recorded)
    assert ledger.balance().spent["epsilon"] == pytest.approx(0.01 * len(recorded))


def test_a_spend_that_is_half_written_is_rolled_back(tmp_path):
    file = tmp_path / "budget.db"
    before = Ledger.create(file, Claim(epsilon=1)).spend(Claim(epsilon=0.25))
    size = file.stat().st_size
    with started(1, STALLED_SPENDER, file):
        assert file.stat().st_size > size
    ledger = Ledger(file)
    assert ledger.history() == [before]
    assert ledger.spend(Claim(epsilon=0.75)).accepted
