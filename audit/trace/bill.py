"""The bill: each place that adds noise, what it spends, and the total beside the claim."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.location import Location
from dpaudit.audit.core.section import Section
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.render.figures import Grid, Plot, Series
from dpaudit.audit.trace.alignment import scale_of
from dpaudit.audit.trace.diagnosis import LARGEST_MOVE, figure, spent
from dpaudit.audit.trace.distributions import Accounted, Weighted
from dpaudit.audit.trace.runs import TracedRun
from dpaudit.audit.trace.screening import TablePair
from dpaudit.audit.trace.spending import Spending, quoted_delta
from dpaudit.audit.trace.tape import CallSite

_MOST_SHOWN = 24
# Of one call site's calls in a run, evenly spaced.
_MOST_READ = 200


@dataclass
class _Place:
    distribution: str
    is_coin: bool
    scales: set[tuple[float, float]] = field(default_factory=set)
    """The least and the largest, on each table."""
    made_up: bool = False
    """Whether one of those tables had none of the user's rows."""


class Bill:
    """Collects what the runs show of each call site."""

    def __init__(self, claim: Claim, may_show: Callable[[float], bool]) -> None:
        self._claim, self._may_show = claim, may_show
        self._entries: dict[CallSite, _Place] = {}
        self.moves: dict[CallSite, float] = defaultdict(float)
        """The largest by a made-up record, in scales."""

    def note(self, run: TracedRun, *, made_up: bool) -> None:
        for site, draws in run.tape.by_site.items():
            if draws[0].half_of:
                continue
            kind = draws[0].distribution
            coin = kind.is_coin and not isinstance(kind, Weighted)
            entry = self._entries.setdefault(site, _Place(kind.name, coin))
            read = draws[:: 1 + len(draws) // _MOST_READ]
            scales = np.concatenate([scale_of(draw) * draw.gain for draw in read])
            if len(scales) and not (kind.is_coin or isinstance(kind, Accounted)):
                entry.scales.add((float(f"{scales.min():.9g}"), float(f"{scales.max():.9g}")))
                entry.made_up |= made_up

    @property
    def noiseless(self) -> dict[CallSite, bool]:
        """Those that drew at a scale of 0, and whether they did so on every table."""
        zeros = {site: [not low for low, _ in one.scales] for site, one in self._entries.items()}
        return {site: all(own) for site, own in zeros.items() if any(own)}

    @property
    def noisy_lines(self) -> set[Any]:
        return {site.location for site, entry in self._entries.items() if not entry.is_coin}

    def section(
        self,
        spending: Spending | None,
        pair: TablePair | None,
        *,
        is_upper: bool,
        remark: str,
        delta: float | None,
        unseen: Sequence[str],
        unexplained: Sequence[str],
    ) -> Section:
        """`spending` is that of the costliest `pair`."""
        public, steps = (pair.public_move, pair.steps) if pair else (False, 1)
        rows = [self._row(site, entry, spending, public) for site, entry in self._entries.items()]
        rows.sort(key=lambda row: -_size(row["epsilon"]))
        quoted = quoted_delta(self._claim)
        allowed = self._claim.curve.group(steps).epsilon(quoted)
        total = spending and _rounded(spending.epsilon, public)
        words = "No total is known."
        if spending:
            words = spent(spending, self._claim, public=public, steps=steps)
        words = words.replace("It spends", "Its moves add up to") if is_upper else words
        words += f" New keys show with a chance of {delta:.2g}." if delta else ""
        caption = " ".join(
            [
                words,
                remark,
                *([f"Draws that were not seen: {'; '.join(unseen)}."] if unseen else ()),
                *([f"No draw explains: {', '.join(unexplained)}."] if unexplained else ()),
            ]
        )
        details = {
            "places": rows,
            "epsilon": total,
            "is_upper_bound": is_upper,
            "claimed_epsilon": float(f"{allowed:.6g}"),
            "at_delta": quoted,
            "delta_of_new_keys": delta and float(f"{delta:.2g}"),
            "unseen": list(unseen),
            "unexplained": list(unexplained),
        }
        columns = ("Where", "Noise", "Scale", "Largest move", "ε")
        grid = Grid("Bill", columns, map(_cells, rows[:_MOST_SHOWN]), caption)
        return Section({"bill": details}, (grid,), _plots(rows, total, allowed))

    def _row(
        self, site: CallSite, entry: _Place, spending: Spending | None, public: bool
    ) -> dict[str, Any]:
        share = None
        if spending is not None:
            weight, whole = spending.weights.get(site, 0.0), sum(spending.weights.values())
            share = _rounded(spending.epsilon * weight / whole, public) if weight else 0.0
        move = self.moves.get(site) or None
        return {
            **site.location.to_dict(),
            "code": site.location.code,
            "via": [str(line) for line in site.user_lines[1:2]]
            + [str(site.line)] * (site.line != site.location),
            "distribution": entry.distribution,
            "scale": self._scale(site, entry),
            "largest_move": move
            and (float(f"{move:.3g}") if move <= LARGEST_MOVE else f"over {LARGEST_MOVE}"),
            "epsilon": share,
        }

    def _scale(self, site: CallSite, entry: _Place) -> Any:
        """A scale is shown only if it is the code's: one that follows the data is a statistic."""
        if len(entry.scales) != 1:
            return "varies" if entry.scales else None
        ((low, high),) = entry.scales
        if entry.made_up and self._may_show(low) and self._may_show(high):
            return float(f"{low:.4g}") if low == high else f"{low:.4g} to {high:.4g}"
        print_private(f"The noise at {site.location} has a scale of {high:.4g}.")
        return "withheld"


def _rounded(epsilon: float, public: bool) -> float | str:
    words = figure(epsilon, public=public)
    return (
        "infinite" if math.isinf(epsilon) else words if words.startswith("over") else float(words)
    )


def _size(epsilon: float | str | None) -> float:
    return math.inf if isinstance(epsilon, str) else epsilon or 0.0


def _place(row: dict[str, Any]) -> str:
    return str(Location.from_dict(row)) + "".join(f" via {line}" for line in row["via"])


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    def text(value: Any) -> str:
        return "" if value is None else f"{value:g}" if isinstance(value, float) else value

    unit = " scales" * (row["scale"] is not None and row["largest_move"] is not None)
    move = text(row["largest_move"]) + unit
    return _place(row), row["distribution"], text(row["scale"]), move, text(row["epsilon"])


def _plots(rows: list[dict[str, Any]], total: Any, allowed: float) -> tuple[Plot, ...]:
    bars = {_place(row): 0.0 for row in rows[:_MOST_SHOWN] if isinstance(row["epsilon"], float)}
    for row in rows[:_MOST_SHOWN]:
        if _place(row) in bars and isinstance(row["epsilon"], float):
            bars[_place(row)] += row["epsilon"]
    bars |= {"total": total} if isinstance(total, float) else {}
    bars["claim"] = allowed
    series = [Series("ε", list(bars), list(bars.values()), "bars")]
    caption = "What the costliest pair of neighbours spends at each line."
    return (Plot("Where ε goes", "", "ε", series, caption),) if total is not None else ()
