"""What a reconstruction recovered, beside the baseline and the most that the claim allows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import stats

from dpaudit.attacks.queries.reconstruction import accuracy
from dpaudit.attacks.queries.reconstruction.system import Flags, Floats, Indices
from dpaudit.audit.render.figures import Grid, Plot, histogram_plot
from dpaudit.theory import Curve

_SURE = 0.95
_ROWS_SHOWN = 12
# Exact posteriors are ratios of true counts, so the plot has only steps of this size.
_PLOTTED_STEP = 0.1
# The chance that a service which keeps to the claim is doubted for the attacker's luck.
_LEVEL = 1e-6


@dataclass(frozen=True, eq=False)
class Recovery:
    """Beliefs (rows by values) without and with the release. Known rows are not scored."""

    before: Floats
    after: Floats
    truth: Indices | None
    curve: Curve | None

    @cached_property
    def unknown(self) -> Flags:
        return np.asarray((self.before > 0).sum(axis=1) > 1)

    @property
    def accuracy(self) -> float | None:
        return self._accuracy(self.after)

    @property
    def baseline(self) -> float | None:
        return self._accuracy(self.before)

    @cached_property
    def allowed(self) -> float | None:
        """The most that the claim lets an attacker expect, where rows are independent."""
        if self.curve is None or not self.unknown.any():
            return None
        return max(self._bound(self.before[self.unknown].max(axis=1)), self.baseline or 0.0)

    @property
    def beats_claim(self) -> bool:
        """Whether the accuracy is more than luck, or learning how common each value is, gives."""
        if self.truth is None or self.allowed is None or self.accuracy is None:
            return False
        rows = int(self.unknown.sum())
        commonest = np.bincount(self.truth[self.unknown]).max(keepdims=True) / rows
        allowed = max(self.allowed, self._bound(commonest))
        return bool(stats.binom.sf(int(self.accuracy * rows) - 1, rows, allowed) < _LEVEL)

    def _bound(self, blind: Floats) -> float:
        assert self.curve is not None
        best, count = np.unique(np.minimum(blind, 1.0), return_counts=True)
        binary = self.before.shape[1] == 2
        bounds = 1 - self.curve.bayes_risk(best) if binary else self.curve.attack_success(best)
        return float(np.average(bounds, weights=count))

    @cached_property
    def exposed(self) -> Indices:
        """Rows that the release makes the attacker sure of, and rightly so where that is known."""
        sure = (self.after.max(axis=1) >= _SURE) & (self.before.max(axis=1) < _SURE)
        # The odds must have moved: a row at 94% that reaches 95% owes little to the release.
        sure &= 1 - self.after.max(axis=1) < (1 - self.before.max(axis=1)) / 3
        right = True if self.truth is None else self.after.argmax(axis=1) == self.truth
        return np.flatnonzero(sure & right)

    def details(self) -> dict[str, Any]:
        """A row's own posterior can tell its value, so each has the mean of rows like it."""
        posterior = self.after.max(axis=1)
        exposed = np.isin(np.arange(len(posterior)), self.exposed)
        for rows in (exposed, self.unknown & ~exposed):
            if rows.any():
                posterior[rows] = posterior[rows].mean()
        return {
            "accuracy": self.accuracy,
            "baseline": self.baseline,
            "allowed_accuracy": self.allowed,
            "scored_rows": int(self.unknown.sum()),
            "exposed_rows": self.exposed,
            "posterior": posterior.round(2),
        }

    def grid(self) -> Grid:
        expected = self.after[self.unknown].max(axis=1).mean() if self.unknown.any() else None
        figures = {
            "With the release": self.accuracy,
            "As the attacker expects": expected,
            "Without the release (baseline)": self.baseline,
            "The most that the claim allows": self.allowed,
        }
        return Grid(
            f"Secrets recovered, of {self.unknown.sum():,} unknown rows",
            ["Attacker", "Accuracy"],
            [[name, f"{value:.1%}"] for name, value in figures.items() if value is not None],
            "Correlations that a release teaches can lift accuracy past what the claim allows, "
            "with no violation." * (self.allowed is not None),
        )

    def plot(self) -> Plot:
        beliefs = {"without the release": self.before, "with the release": self.after}
        samples = {
            name: (belief[self.unknown].max(axis=1) / _PLOTTED_STEP).round() * _PLOTTED_STEP
            for name, belief in beliefs.items()
        }
        return histogram_plot("How sure the attacker is of each row", "posterior", samples)

    def notes(self) -> Iterator[str]:
        yield (
            "This report has risk figures from your data, and names exposed rows by number. The "
            "baseline can show how common the commonest value is."
        )
        if not (count := len(self.exposed)):
            yield f"The release makes the attacker {_SURE:.0%} sure of no further row."
            return
        rows = ", ".join(map(str, self.exposed[:_ROWS_SHOWN]))
        more = f" and {count - _ROWS_SHOWN:,} more (--json lists all)" * (count > _ROWS_SHOWN)
        yield f"Exposed, at a posterior of {_SURE:.0%} or more: rows {rows}{more}, counted from 0."

    def _accuracy(self, belief: Floats) -> float | None:
        if self.truth is None or not self.unknown.any():
            return None
        return float(accuracy(belief, self.truth)[self.unknown].mean())
