"""Names the cause of a traced fault, its remedy and its line. No figure here is the data's."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.judge import tolerated
from dpaudit.audit.core.location import Location
from dpaudit.audit.core.report import Cause
from dpaudit.audit.trace.alignment import Charge
from dpaudit.audit.trace.distributions import GAUSSIAN
from dpaudit.audit.trace.fitting import Presence, Readout
from dpaudit.audit.trace.laws import Affine, Law, Stepped
from dpaudit.audit.trace.outputs import OutputPart
from dpaudit.audit.trace.pair_model import PairModel
from dpaudit.audit.trace.rates import ModelAttack
from dpaudit.audit.trace.screening import PairLead
from dpaudit.audit.trace.spending import Spending, move_of, quoted_delta, site_of
from dpaudit.audit.trace.tape import CallSite

LARGEST_MOVE = 20
"""In scales. A larger move would measure the data, so a report says only that it is larger."""

# No threshold on a noisy count lets a key through as often as this.
_CERTAIN = 1 - 1e-9
_ADD_NOISE = "Add noise to it, in proportion to how far one record can move it, or leave it out."
_SPLIT = "Split the budget so that the parts add up to the claim. The bill shows each line's part."
_PUBLIC_KEYS = "Take the keys from a public list."


@dataclass(frozen=True)
class Explanation:
    """What is wrong, what to change, and where."""

    cause: Cause
    message: str
    remedy: str
    location: Location | None = None


def figure(value: float, *, public: bool = True) -> str:
    """Fewer digits where a real record made the move."""
    if value > 5 * LARGEST_MOVE:
        return "no finite amount" if np.isinf(value) else f"over {5 * LARGEST_MOVE}"
    return f"{float(f'{value:.4g}' if public else f'{value:.2g}'):g}"


@dataclass(frozen=True)
class TracedCase:
    """An attack on a pair's model that beats the claim."""

    lead: PairLead
    model: PairModel
    attack: ModelAttack
    spending: Spending
    claim: Claim
    name: Callable[[int], str]
    """Of a column, as a report may hold it."""
    noiseless: dict[CallSite, bool]
    """Those that were seen to draw at a scale of 0, and whether they did so on every table."""

    @property
    def _first(self) -> tuple[Readout, list[Law]]:
        return next(iter(self.attack.readouts.items()))

    @property
    def _what(self) -> str:
        return self._named(self._first[0])

    def _named(self, readout: Readout) -> str:
        column = readout.column if isinstance(readout, Presence) else readout
        return self.name(column) if isinstance(column, int) else "a combination of the outputs"

    @property
    def is_exact(self) -> bool:
        """Whether it reads an output that no draw reaches."""
        return not any(law.draws for law in self._first[1])

    @property
    def exact_values(self) -> list[float]:
        """What it reads on each table, if that is one number that no draw reaches."""
        readout, laws = self._first
        parts = self.model.fits[0].runs.target.columns.parts
        if not (isinstance(readout, int) and parts[readout] == OutputPart.NUMBER and self.is_exact):
            return []
        values = [float(law.values[0]) for law in laws if isinstance(law, Stepped)]
        return values if len(laws) == len(values) == 2 and np.isfinite(values).all() else []

    def words(self) -> str:
        count = len(self.attack.readouts)
        if count == 1 or self.is_exact:
            return f"the best test on {self._what}"
        return f"the best test on {self._what} and other outputs together"

    def explanation(self) -> Explanation:
        readout, laws = self._first
        site = site_of(self.model, laws)
        parts = self.model.fits[0].runs.target.columns.parts
        wanted = set(parts[self.model.wanted].tolist())
        absent = any(isinstance(law, Stepped) and np.isnan(law.values).any() for law in laws)
        if OutputPart.ERROR in wanted:
            message = "The target raises an exception on one table and not on its neighbour."
            remedy = "Make it return on every table, the empty one too. An error is an output."
            return Explanation(Cause.DOMAIN, message, remedy, self.lead.raised_at)
        if OutputPart.GAP in wanted:
            message = (
                "One record makes a number of the output NaN or infinite, which no noise hides."
            )
            remedy = (
                "Drop or fill missing values, and divide by no true count. NaN survives a clip."
            )
            return Explanation(Cause.MISSING_VALUES, message, remedy, self._any_site())
        if bare := [
            charge.site
            for charge in self.lead.charges
            if self.noiseless.get(charge.site) and charge.move > 1e5
        ]:
            return _of_bare_value(bare[0])
        if isinstance(readout, Presence) and readout.cut > -np.inf:
            message = (
                f"The noise on {self._what} is cut off, so values near its ends rule out a table."
            )
            remedy = "Leave the noise as it is drawn. Clamp only the noisy value, to public bounds."
            return Explanation(Cause.NOISE, message, remedy, site.location if site else None)
        if isinstance(readout, Presence) or absent:
            return self._of_keys(site)
        if self.is_exact and len(self.model.fits) == 2:
            return self._of_exact(readout, parts)
        return self._of_noise(laws, site)

    def _any_site(self) -> Location | None:
        sites = {site for fit in self.model.fits for site in fit.runs.spans}
        return sites.pop().location if len({site.location for site in sites}) == 1 else None

    def _of_keys(self, site: CallSite | None) -> Explanation:
        delta = self.spending.delta(self.claim.epsilon or 0.0)
        if site is None or delta > _CERTAIN:
            first, second = (side[0].runs.spans for side in self.model.sides)
            grown = (s for s in {**first, **second} if _size(first, s) != _size(second, s))
            message = f"Whether there is {self._what} depends on one record, with no noise."
            remedy = f"{_PUBLIC_KEYS} Or show a key only if its noisy count passes a threshold."
            where = getattr(site or next(grown, None), "location", None)
            return Explanation(Cause.DOMAIN, message, remedy, where)
        if not self.spending.limits.fpr.min() < 1e-6 * delta:
            return self._of_noise(self._first[1], site)
        message = (
            f"A key that one record alone has shows with a chance of {delta:.2g}, and never shows "
            f"without that record. The claim allows δ = {self.claim.delta:g}."
        )
        remedy = (
            "Raise the threshold on noisy counts until a count of 1 passes it with a chance of at "
            f"most δ, for all of a person's keys together. Or: {_PUBLIC_KEYS.lower()}"
        )
        return Explanation(Cause.DOMAIN, message, remedy, site.location)

    def _of_exact(self, readout: Any, parts: Any) -> Explanation:
        if not isinstance(readout, int):
            message = "Outputs share their noise, so a combination of them has none."
            remedy = "Draw fresh noise for each statistic."
            return Explanation(Cause.RANDOMNESS, message, remedy, self._any_site())
        if parts[readout] == OutputPart.LAYOUT:
            message = f"The order or the shape of {self._what} depends on the data."
            return Explanation(Cause.DOMAIN, message, "Sort the keys, and keep the shape fixed.")
        message = f"One record changes {self._what}, which gets no noise."
        if self.noiseless:
            site = max(self.noiseless, key=self.noiseless.__getitem__)
            if not self.noiseless[site]:
                return _of_scale(self._what, site.location)
            message += f" The noise at {site.line} has a scale of 0."
            return Explanation(Cause.NOISE, message, _ADD_NOISE, site.line)
        among_noisy = isinstance(
            (self.model.fits[0].runs.target.columns.names[readout] or [""])[-1], int
        )
        return Explanation(
            Cause.NOISE, message, _ADD_NOISE, self._any_site() if among_noisy else None
        )

    def _of_noise(self, laws: list[Law], site: CallSite | None) -> Explanation:
        where, what = site.location if site else None, self._what
        lines = [law for law in laws if isinstance(law, Affine)]
        for readout, own in self.attack.readouts.items():
            slopes = [abs(law.slope) for law in own if isinstance(law, Affine)]
            if len(own) == len(slopes) == 2 and max(slopes) > 1.01 * min(slopes):
                scaled = site_of(self.model, own)
                return _of_scale(self._named(readout), scaled.location if scaled else where)
        if lines and len(lines) < len(laws):
            return _of_skipped_noise(what, where, always=len(laws) == 2)
        name = lines[0].distribution.name if lines else ""
        if name in ("uniform", "exponential", "geometric", "Gumbel"):
            message = f"The noise on {what} is {name}, so some outputs all but rule out a table."
            return Explanation(Cause.NOISE, message, "Use Laplace or Gaussian noise.", where)
        if lines and lines[0].distribution is GAUSSIAN and not quoted_delta(self.claim):
            message = f"The noise on {what} is Gaussian, whose tails are too thin for δ = 0."
            return Explanation(Cause.NOISE, message, "Use Laplace noise, or claim a δ.", where)
        total = spent(self.spending, self.claim, public=self.lead.pair.public_move)
        if not self._first_is_enough():
            return self._of_many(total, where)
        if _rules_out(laws):
            message = f"At times {what} takes a value that it never takes on the neighbour. {total}"
            remedy = (
                "If a noisy test guards an exact answer, raise its threshold until a table on the "
                "edge passes with a chance of at most δ. Or else add noise to the answer."
            )
            return Explanation(Cause.NOISE, message, remedy, where)
        move = move_of(laws)
        shown = self.lead.pair.public_move and 0 < move <= LARGEST_MOVE
        moves = f"One record moves it by {move:.3g} times its noise's scale. " * shown
        message = f"There is too little noise on {what}. {moves}{total}"
        remedy = "Add more noise, or tighten the bound on what one record contributes."
        return Explanation(Cause.NOISE, message + _callers(site), remedy, where)

    def _first_is_enough(self) -> bool:
        if len(self.attack.readouts) == 1:
            return True
        tpr, fpr = next(iter(self.attack.cells.values())).rates
        allowed = tolerated(self.claim.curve, np.minimum(fpr + self.model.grain, 1))
        return bool((tpr - self.model.grain > allowed).any())

    def _of_many(self, total: str, where: Location | None) -> Explanation:
        lines: Any = [laws for laws in self.attack.readouts.values() if move_of(laws)]
        moves = [laws[-1].offset - laws[0].offset for laws in lines]
        swapped = len(moves) == 2 and np.isclose(moves[0], -moves[1], rtol=0.02)
        if swapped and self.claim.neighbours == "replace":
            message = f"A replaced record leaves one count and joins another. {total}"
            return Explanation(Cause.SENSITIVITY, message, "Double the sensitivity.", where)
        site = costliest(self.spending)
        message = f"Each noisy output is within the claim, but one record moves several. {total}"
        return Explanation(Cause.COMPOSITION, message, _SPLIT, site.location if site else where)


def _rules_out(laws: list[Law]) -> bool:
    """Whether each table has a few values, and one has a value that the other lacks."""
    values = [frozenset(law.values.tolist()) for law in laws if isinstance(law, Stepped)]
    return len(values) == len(laws) == 2 and values[0] != values[1]


def _of_skipped_noise(what: str, where: Location | None, *, always: bool) -> Explanation:
    if not always:
        message = f"In some runs {what} gets no noise, and its exact value rules out a table."
        return Explanation(Cause.NOISE, message, "Add the noise on every path.", where)
    message = f"A branch on the true data decides whether {what} gets noise."
    remedy = "Add the noise on every path, to empty cells too, and branch only on noisy values."
    return Explanation(Cause.SENSITIVITY, message, remedy, where)


def _of_scale(what: str, where: Location | None) -> Explanation:
    message = f"The scale of the noise on {what} depends on the data."
    remedy = "Set the noise from public bounds alone, and divide by no true count."
    return Explanation(Cause.SENSITIVITY, message, remedy, where)


def _of_bare_value(site: CallSite) -> Explanation:
    message = f"One record moves a value whose noise, at {site.line}, has a scale of 0."
    remedy = "Scale that noise to how far one record can move the value. Check its bounds."
    return Explanation(Cause.NOISE, message, remedy, site.line)


def of_charges(
    charges: Counter[Charge], spending: Spending, total: str, noiseless: dict[CallSite, bool]
) -> Explanation:
    """For noisy values that spend too much before they are processed further."""
    worst = max(charges, key=lambda charge: charge.move)
    if worst.site in noiseless and worst.move > 1e5:
        return _of_bare_value(worst.site)
    site = costliest(spending) or worst.site
    message = f"The noisy values from which the output is computed have too little noise. {total}"
    if len(spending.weights) > 1 or sum(charges.values()) > 1:
        return Explanation(Cause.COMPOSITION, message, _SPLIT, site.location)
    return Explanation(Cause.NOISE, message + _callers(site), "Add more noise.", site.location)


def costliest(spending: Spending) -> CallSite | None:
    return max(spending.weights, key=spending.weights.__getitem__, default=None)


def spent(spending: Spending, claim: Claim, *, public: bool, steps: int = 1) -> str:
    """The total beside the claim, as a sentence."""
    delta = quoted_delta(claim)
    allowed = figure(claim.curve.group(steps).epsilon(delta))
    at = f", at δ = {delta:g}" * bool(delta)
    at += ", when one record is removed and another added" * (steps > 1)
    if np.isinf(spending.epsilon):
        return f"No finite ε covers it{at}."
    return f"It spends ε = {figure(spending.epsilon, public=public)} of {allowed}{at}."


def _callers(site: CallSite | None) -> str:
    outer = [line for line in site.user_lines if line != site.location] if site else []
    return f" The noise is asked for at {outer[0]}." if outer else ""


def _size(spans: dict[CallSite, slice], site: CallSite) -> int:
    return spans[site].stop - spans[site].start if site in spans else 0
