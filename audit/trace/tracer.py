"""The traced audit: screens the pairs that it is given, examines the worst, and tells the judge.

tracer = Tracer(call, judge, holder=target, runs=400)
tracer.start(table)
for pair in pairs:
    tracer.screen(pair)
tracer.examine()
section = tracer.conclude()
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.section import Section
from dpaudit.audit.trace.alignment import Charge
from dpaudit.audit.trace.bill import Bill
from dpaudit.audit.trace.examination import AMPLE_RUNS, PairExamination, TracedFault
from dpaudit.audit.trace.runs import OutOfRunsError, TracedRun, TracedTarget
from dpaudit.audit.trace.screening import Difference, PairLead, PairScreen, TablePair
from dpaudit.audit.trace.spending import Spending, quoted_delta
from dpaudit.audit.trace.tape import CallSite

MOST_OWN_ROWS = 36
"""A fit can turn a shuffle through every place of a person with so many rows."""

_MOST_NAMED = 5
_FAR_BRANCH = (
    "Where a noisy value is very large, the target takes another path{}, which may spend more than "
    "the claim. No table of the search leads there. Give one that does, with --neighbour."
)


class Tracer:
    """Any method may raise `UntraceableError` or `Stopped`, and all but `examine` `OutOfRunsError`.

    Args:
        call: Runs the target on a table, in this process.
        holder: The target itself, or whatever holds the generators that it draws from.
        runs: The most to make. `target.most` may be changed later.
        is_public: Whether a report may hold this key of an output, or this scale of noise.
        sampled: The outputs are made from sampled rows, which no law fits.
    """

    def __init__(
        self,
        call: Callable[[Any], Any],
        judge: Judge,
        *,
        holder: Any,
        runs: int,
        is_public: Callable[[Any], bool] = lambda value: False,
        sampled: bool = False,
    ) -> None:
        assert judge.claim is not None
        self._judge, self._claim, self._is_public = judge, judge.claim, is_public
        self.target = TracedTarget(call, holder, judge.seed, runs)
        self.pairs = PairScreen(self.target, pure=not quoted_delta(self._claim), sampled=sampled)
        self.bill = Bill(self._claim, is_public)
        self._leads: list[PairLead] = []
        self._examined: dict[PairLead, PairExamination] = {}
        self._over: dict[frozenset[tuple[Charge, int]], bool] = {}
        self._far_doubts: list[str] = []

    def start(self, table: Any) -> TracedRun:
        """Check the trace on a table on which the target works."""
        run = self.target.check(table)
        self.bill.note(run, made_up=False)
        return run

    def screen(
        self, pair: TablePair, *, thorough: bool = False, keep: bool = True
    ) -> PairLead | None:
        """How much the pair seems to leak. Without `keep` it is not held against the claim."""
        with np.errstate(all="ignore"):
            lead, usual = self.pairs.lead(pair, thorough=thorough)
        if lead and keep:
            self._leads.append(lead)
            for run in (usual.first, usual.second):
                self.bill.note(run, made_up=pair.made_up)
            for charge in lead.charges if pair.public_move else ():
                self.bill.moves[charge.site] = max(self.bill.moves[charge.site], charge.move)
        return lead

    def exceeds(self, charges: Counter[Charge]) -> bool:
        """Whether these add up to more than the claim."""
        if (key := frozenset(charges.items())) not in self._over:
            self._over[key] = Spending.of_charges(charges, self._claim).exceeds(self._claim)
        return self._over[key]

    def screen_far_branches(self, longer: Iterable[TablePair] = ()) -> None:
        """A large table may take a path that no short one does, as a far noisy value shows at once.

        If one does, these ever `longer` pairs are screened until one takes that path.
        """
        leads = self._of_sort(Difference.CHARGES) or self._of_sort(Difference.MOVES)
        if not leads:
            return
        lead, pure = min(leads, key=lambda one: _order(one)[0]), not quoted_delta(self._claim)
        was_within = lead.difference is Difference.CHARGES and not self.exceeds(lead.charges)
        known = {site for one in self._leads for site in one.sites}
        with np.errstate(all="ignore"):
            for far in self.pairs.far_out(lead.pair):
                new = far.second.tape.by_site.keys() - known
                if (new or was_within) and (not far.is_bound or self.exceeds(far.charges)):
                    break
            else:
                return
        where = f" ({min(new, key=lambda site: site.number).location})" if new else ""
        # On the usual path, δ may pay for a noisy bound that errs so far.
        if new or pure or not far.is_bound:
            self._far_doubts.append(_FAR_BRANCH.format(where))
        for pair in longer:
            if (long := self.screen(pair)) and self._takes_the_path(long, lead, new):
                self._far_doubts.clear()
                return

    def _takes_the_path(self, long: PairLead, short: PairLead, new: set[CallSite]) -> bool:
        if new:
            return new <= long.sites
        return long.difference is not short.difference or self.exceeds(long.charges)

    @property
    def faults(self) -> list[TracedFault]:
        return [one.fault for one in self._examined.values() if one.fault]

    @property
    def _doubts(self) -> list[str]:
        return [doubt for one in self._examined.values() for doubt in one.doubts] + self._far_doubts

    @property
    def has_refuted(self) -> bool:
        """By outputs. A failure on some table may hide such a fault, so it ends no search."""
        return any(fault.lead.difference is not Difference.FAILURE for fault in self.faults)

    @property
    def can_clear(self) -> bool:
        """Whether the worst pairs of each sort are known to be within the claim."""
        if self.faults or self._doubts or self.target.unseen or self.target.unsteady:
            return False
        spendings = [one.spending for one in self._examined.values() if one.spending]
        return (
            all(lead in self._examined for lead in self._worst())
            and all(map(self._is_covered, self._examined))
            and any(spending.epsilon or spending.delta(0) for spending in spendings)
        )

    def _is_covered(self, lead: PairLead) -> bool:
        """On a short table a clamp may hide the law that a longer one shows."""
        longer = (
            one.is_within
            for other, one in self._examined.items()
            if (other.difference, other.sites) == (lead.difference, lead.sites)
            if other.pair.rows > lead.pair.rows + 1
        )
        clamps = lead.difference in (Difference.FIXED, Difference.MOVES)
        return self._examined[lead].is_within or (clamps and any(longer))

    @property
    def overspending(self) -> list[PairLead]:
        """Those whose moves add up to more than the claim, and that nothing has explained."""
        return [lead for lead, one in self._examined.items() if one.is_over and not one.is_within]

    @property
    def may_use_size(self) -> bool:
        """Whether one more record changed outputs although all noisy values stayed the same.

        No replay then holds but for a removal and an addition together, which keep the size.
        """
        return any(
            lead.difference is Difference.MOVES and lead.loss and not lead.charges
            for lead in self._examined
            if not self._examined[lead].is_within
        )

    @property
    def skipped_long_tables(self) -> bool:
        return any(lead.has_coins and lead.loss for lead in self._examined)

    def examine(self, *, again: bool = False) -> None:
        """Look into the worst pairs, and with `again` into one of each sort on another table."""
        seconds = [lead for sort in Difference for lead in self._ranked(sort)[1:2]] * again
        with suppress(OutOfRunsError):
            for lead in self._worst():
                self._examine(lead)
            for lead in seconds:
                if self.target.left >= AMPLE_RUNS:
                    self._examine(lead)
            # Coins keep the fits to short tables, and a longer one may still give a bill.
            replayed = [lead for lead in self._leads if lead.has_coins and lead.charges]
            if again and replayed and not self.can_clear:
                self._examine(max(replayed, key=self.pairs.replayed_loss), by_replay=True)

    def examine_by_replay(self, pairs: Iterable[TablePair]) -> None:
        """Test the premise on the costliest of these, if it is over the claim."""
        with suppress(OutOfRunsError):
            leads = [lead for pair in pairs if (lead := self.screen(pair, keep=False))]
            if worst := max(leads, key=self.pairs.replayed_loss, default=None):
                spending = Spending.of_charges(worst.charges, self._claim)
                if spending.exceeds(self._claim, worst.pair.steps):
                    self._examine(worst, by_replay=True)

    def _examine(self, lead: PairLead, *, by_replay: bool = False) -> None:
        fails = lead.difference is Difference.FAILURE
        if lead in self._examined or (self.has_refuted and not fails):
            return
        if fails and any(fault.lead.difference is Difference.FAILURE for fault in self.faults):
            return
        alike = [
            other
            for other in self._leads
            if not by_replay and other.charged == lead.charged and other.loss > 0.99 * lead.loss
        ]
        longest = max(alike, key=lambda one: (one.pair.public_move, one.pair.rows), default=lead)
        one = PairExamination(
            self.target, self._judge, lead, longest, self._name, self.bill.noiseless
        )
        self._examined[lead] = one
        with np.errstate(all="ignore"):
            one.run(by_replay=by_replay or self.pairs.sampled)
        if one.spending and (one.fault.lead if one.fault else lead).pair.public_move:
            for site, move in one.spending.moves.items():
                self.bill.moves[site] = max(self.bill.moves[site], move)

    def _worst(self) -> list[PairLead]:
        """The worst of each sort. A sum that overstates must not hide one at other places."""
        worst = [lead for sort in Difference for lead in self._ranked(sort)[:1]]
        over: list[PairLead] = []
        for lead in sorted(self._of_sort(Difference.CHARGES), key=_order):
            if not any(lead.charged <= other.charged for other in over):
                if not self.exceeds(lead.charges):
                    break
                over.append(lead)
        return sorted(dict.fromkeys([*worst, *over]), key=lambda lead: lead.difference)

    def _of_sort(self, difference: Difference) -> list[PairLead]:
        return [lead for lead in self._leads if lead.difference is difference]

    def _ranked(self, difference: Difference) -> list[PairLead]:
        """The worst on each first table."""
        own = sorted(self._of_sort(difference), key=_order)
        if any(lead.has_coins for lead in own):
            # Each record may have coins of its own, and only a few coins can be followed.
            return sorted(own, key=_by_coins)[:1]
        best: dict[Any, PairLead] = {}
        for lead in own:
            best.setdefault(lead.pair.base, lead)
        leads = list(best.values())
        if difference is not Difference.CHARGES:
            leads[1:] = sorted(leads[1:], key=lambda one: (not one.loss, -one.pair.rows))
        return leads

    def _name(self, column: int, pair: TablePair | None) -> str:
        """A position can count rows or name a real record's bin, so only made-up tables show it."""

        def step(key: Any) -> str:
            if isinstance(key, int | float):
                return f"[{key}]" if pair and pair.made_up and key in range(1000) else "[…]"
            return f"[{key!r}]" if self._is_public(key) else "[…]"

        name = self.target.columns.names[column]
        return "output" + "".join(map(step, name)) if name else "the output"

    def costliest(self) -> tuple[PairLead, Spending] | None:
        billed = [(one, one.spending) for one in self._examined.values() if one.spending]
        refuting = [(one.fault.lead, spending) for one, spending in billed if one.fault]
        if refuting:
            return min(refuting, key=lambda both: both[0].difference)
        others = [(one.lead, spending) for one, spending in billed]
        return max(others, key=lambda both: both[1].epsilon, default=None)

    def conclude(self, *, searched: bool = True, contradicted: bool = False) -> Section:
        """Tell the judge what is in doubt, or within the claim if enough was `searched`.

        `contradicted` says that sampling has refuted the claim, so a total within it is wrong.
        """
        for doubt in () if self.faults else self._doubts[:1]:
            self._judge.cannot_clear(doubt)
        spendings = {lead: one.spending for lead, one in self._examined.items() if one.spending}
        for within in spendings.values() if searched and self.can_clear else ():
            self._judge.weigh(within.limits, share=0, attack="any test on the traced pairs")
        lead, spending = self.costliest() or (None, None)
        keys = [one for own, one in spendings.items() if own.difference is Difference.KEYS]
        is_upper = bool(spending and not self.faults and spending.exceeds(self._claim))
        remark = "That is on the costliest pair that was traced."
        if is_upper:
            remark = "That may overstate, as it counts noise that is only compared or pooled."
        elif contradicted and not self.faults:
            spending, remark = None, "The outputs leak more than the trace accounts for."
        elif not self.faults and not all(map(self._is_covered, self._examined)):
            spending = spending if spending and spending.epsilon else None
            remark = "Some pairs could not be added up, so the sampling attacks decide."
        unexplained = (
            self._name(column, lead.pair)
            for lead, one in self._examined.items()
            for column in one.unexplained[:_MOST_NAMED]
        )
        return self.bill.section(
            spending,
            lead.pair if lead else None,
            is_upper=is_upper,
            remark=remark if spending or contradicted else "The sampling attacks decide.",
            delta=max((one.delta(self._claim.epsilon or math.inf) for one in keys), default=None),
            unseen=sorted(set(self._unseen())),
            unexplained=list(dict.fromkeys(unexplained)),
        )

    def _unseen(self) -> Iterator[str]:
        for what, site in self.target.unseen:
            yield f"{what} at {site.location}" if site else what
        names = [self._name(column, None) for column in sorted(self.target.unsteady)[:_MOST_NAMED]]
        yield from (f"whatever changes {name} under equal draws" for name in names)


def _by_coins(lead: PairLead) -> tuple[bool, int, bool]:
    return not lead.loss, lead.pair.rows, lead.pair.own_rows > MOST_OWN_ROWS


def _order(lead: PairLead) -> tuple[float, bool, int]:
    """The worst first. Of equal ones, the smallest shows least of the data."""
    return -float(f"{lead.loss:.4g}"), not lead.pair.public_move, lead.pair.rows
