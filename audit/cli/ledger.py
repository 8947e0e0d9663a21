"""`dpaudit ledger`: keep a data set's lifetime budget."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from dpaudit.audit.accounting.rounding import rounded_up
from dpaudit.audit.cli import options, output
from dpaudit.audit.cli.jobs import flags
from dpaudit.audit.cli.options import with_guarantee
from dpaudit.audit.cli.output import table
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError

if TYPE_CHECKING:
    from dpaudit.audit.accounting.ledger import Entry, Ledger
    from dpaudit.audit.accounting.ledger.records import Amounts

app = typer.Typer(no_args_is_help=True, help="Keep a data set's lifetime privacy budget.")

_DELTA = 1e-5

File = Annotated[Path, Argument(help="The ledger's SQLite file.")]


@app.command()
@with_guarantee("epsilon", "delta", "gdp", "zcdp", "rdp")
def create(
    file: File,
    budget: Annotated[
        list[str] | None,
        Option(metavar="NAME=SHARE", help="A sub-budget and its share, from 0 to 1. May repeat."),
    ] = None,
    reserve: Annotated[float, Option(metavar="SHARE", help="The share to hold back.")] = 0.0,
    neighbours: Annotated[str, Option(help="The neighbours of every spend.")] = "add-remove",
    unit: Annotated[
        str | None, Option(metavar="COLUMN", help="The column that identifies a person.")
    ] = None,
    as_json: options.Json = False,
    **guarantee: Any,
) -> None:
    """Make a ledger. The kind of its total fixes how spends add up."""
    from dpaudit.audit.accounting.ledger import Ledger

    # As in `dpaudit risk`, the unit "record" names no column.
    unit = None if unit == "record" else unit
    total = flags.claim_from_flags(guarantee, neighbours, unit)
    if total is None:
        raise InputError(
            "Give the lifetime total: --epsilon (with --delta), --zcdp, --gdp or --rdp."
        )
    with _final() as done:
        with _uninterrupted():
            ledger = Ledger.create(file, total, budgets=_shares(budget or []), reserve=reserve)
            done.append("The ledger was made.")
        _print_status(ledger, as_json)


@app.command()
@with_guarantee()
def spend(
    file: File,
    budget: Annotated[str, Option(metavar="NAME", help="A sub-budget, or reserve.")] = "general",
    note: Annotated[str, Option(help="What is released, for the history.")] = "",
    as_json: options.Json = False,
    **guarantee: Any,
) -> None:
    """Charge a guarantee, before you release. A refusal charges nothing and exits 2."""
    from dpaudit.audit.accounting.ledger import BudgetExceededError, Ledger

    ledger = Ledger(file)
    claim = flags.claim_from_flags(guarantee, ledger.total.neighbours, ledger.total.unit)
    if claim is None:
        raise InputError("Give the guarantee to charge, such as --epsilon 0.1.")
    with _final() as done:
        with ExitStack() as committing:
            # Waiting for another writer can be interrupted. The commit cannot.
            with ledger.spending(claim, budget, note) as (entry, remaining):
                committing.enter_context(_uninterrupted())
            if entry.accepted:
                done.append(f"Entry {entry.number} was charged, so do not spend it again.")
        if entry.accepted:
            _print_entry(entry, remaining, claim, as_json)
            return
        if as_json:
            with suppress(OSError, AttributeError):  # The refusal matters more.
                _print_entry(entry, remaining, claim, as_json)
        raise BudgetExceededError(entry, remaining)


@app.command()
def status(file: File, as_json: options.Json = False) -> None:
    """Show what each budget has spent and has left."""
    from dpaudit.audit.accounting.ledger import Ledger

    _print_status(Ledger(file), as_json)


@app.command()
def history(file: File, as_json: options.Json = False) -> None:
    """List every request, the refused ones included."""
    from dpaudit.audit.accounting.ledger import Ledger

    entries = Ledger(file).history()
    if as_json:
        output.print_json({"entries": entries})
    else:
        headers = ["#", "Time (UTC)", "Budget", "Guarantee", "Charged", "Note"]
        output.show(table(headers, map(_history_row, entries)))


@contextmanager
def _final() -> Iterator[list[str]]:
    """Once the list says what is on disk, the command succeeds whatever else fails.

    Any other exit code would invite a second run, and so a second charge.
    """
    done: list[str] = []
    try:
        yield done
    except BaseException as error:
        if not done:
            raise
        reason = getattr(error, "strerror", None) or type(error).__name__
        with suppress(BaseException):
            sys.stderr.write(f"{done[0]} Only printing the result failed ({reason}).\n")


@contextmanager
def _uninterrupted() -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread else ():
            stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        yield


def _print_entry(entry: "Entry", remaining: "Amounts", claim: Claim, as_json: bool) -> None:
    from dpaudit.audit.accounting.ledger.records import describe

    if as_json:
        output.print_json({**vars(entry), "remaining": remaining})
        return
    output.show(
        f"Entry {entry.number}: spent {describe(entry.cost)}. "
        f"The budget {entry.budget!r} has {describe(remaining, allowance=True)} left."
    )
    if claim.unit is not None:
        output.show(
            "This ledger protects people. The entry holds only if its guarantee covers all of "
            "one person's records together."
        )


def _shares(budgets: list[str]) -> dict[str, float]:
    shares: dict[str, float] = {}
    for text in budgets:
        name, _, share = text.rpartition("=")
        if name in shares:
            raise InputError(f"--budget names {name!r} twice. Give each budget once.")
        try:
            shares[name] = float(share)
        except ValueError:
            raise InputError(
                f"Write --budget NAME=SHARE, as in counts=0.25, not {text!r}."
            ) from None
    return shares


def _print_status(ledger: "Ledger", as_json: bool) -> None:
    from rich.console import Group

    from dpaudit.audit.accounting.ledger.records import describe
    from dpaudit.audit.render.terminal import labelled

    whole, balances = ledger.balance(), ledger.balances()
    if as_json:
        output.print_json({"total": ledger.total.to_dict(), **vars(whole), "budgets": balances})
        return
    rows = [
        [
            name,
            describe(balance.limit, allowance=True),
            describe(balance.spent),
            describe(balance.remaining, allowance=True),
        ]
        for name, balance in [*balances.items(), ("(all)", whole)]
    ]
    heading = labelled([("Total", str(ledger.total)), *_as_epsilon(ledger.total)])
    output.show(Group(heading, table(["Budget", "Limit", "Spent", "Left"], rows)))


def _as_epsilon(total: Claim) -> list[tuple[str, str]]:
    """What a total of another kind means in ε. The amount spent so far has no such meaning."""
    if total.epsilon is not None:
        return []
    delta = total.delta or _DELTA
    return [("Implies", f"ε = {rounded_up(total.curve.epsilon(delta))} at δ = {delta:g}")]


def _history_row(entry: "Entry") -> list[str]:
    from dpaudit.audit.accounting.ledger.records import describe

    return [
        str(entry.number),
        entry.time[:19].replace("T", " "),
        entry.budget,
        "a curve" if entry.claim is None else Claim.from_dict(entry.claim).guarantee,
        describe(entry.cost) if entry.accepted else "refused",
        entry.note,
    ]
