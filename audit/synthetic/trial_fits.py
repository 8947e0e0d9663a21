"""The few fits before the attack: on the user's table, for utility, and on tiny tables."""

import time
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dpaudit.audit.errors import AuditError, InputError, TargetError
from dpaudit.audit.execution import reseed
from dpaudit.audit.mechanism.drawing import Subject, hushed
from dpaudit.audit.mechanism.pilot import rehearse
from dpaudit.audit.synthetic.comparison import compare
from dpaudit.audit.synthetic.frames import as_table
from dpaudit.audit.synthetic.neighbours import Fit
from dpaudit.audit.synthetic.section import Section
from dpaudit.audit.synthetic.targets import SMALL
from dpaudit.audit.synthetic.utility import utility

_HELD_OUT = 0.25
_FEWEST_TO_SPLIT = 20
_GROWTH = 8
_QUICK_SECONDS = 0.02


@dataclass
class TrialFits:
    """Counts its fits, since they come out of the audit's runs."""

    fit: Fit
    table: pd.DataFrame
    seed: int
    count: int = 0
    seconds: float = 0.0
    """Of a fit on the user's table."""
    _last_seconds: float = 0.0

    def on_own_table(self) -> pd.DataFrame:
        """The synthetic table. A generator that cannot make one is the user's to fix."""
        subject = Subject(self.fit.output, None, takes_rng=True)
        started = time.perf_counter()
        output, tries = rehearse(subject, self.table, self.seed, size=1)
        self.count, self.seconds = self.count + tries, (time.perf_counter() - started) / tries
        synthetic = as_table(output, tuple(self.table.columns))
        if synthetic is None:
            raise TargetError(
                f"On your own data the generator returns {type(output).__name__}, which is no "
                "table. Return the synthetic rows as a pandas DataFrame."
            )
        return synthetic

    def utility(
        self, synthetic: pd.DataFrame, holdout: pd.DataFrame | None, label: Hashable | None
    ) -> Section:
        """Of `synthetic` against `holdout`, or else of one more fit that leaves some rows out."""
        rng, real, notes = np.random.default_rng(self.seed), self.table, []
        if holdout is None:
            if len(real) < _FEWEST_TO_SPLIT:
                return _no_utility("the table is too small to hold rows out")
            held = rng.permutation(len(real)) < _HELD_OUT * len(real)
            real, holdout = real[~held].reset_index(drop=True), real[held]
            synthetic = self._attempt(real)
            self.seconds = min(self.seconds, self._last_seconds / (1 - _HELD_OUT))
            notes.append("Utility is that of one fit on three quarters of the rows.")
        if synthetic is None or not len(synthetic):
            return _no_utility("the generator gave no rows")
        if not real.columns.isin(synthetic.columns).any():
            return _no_utility("the synthetic table has none of the real table's columns")
        try:
            tables = compare(real, holdout, synthetic, rng)
        except InputError as error:
            return _no_utility(f"the tables cannot be compared. {str(error).rstrip('.')}")
        return utility(tables, label, rng) + Section(
            notes=(*notes, *tables.warnings, *tables.doubts)
        )

    def fewest_rows(self, tries: int) -> int:
        """The size of a small table on which the generator works."""
        rows = SMALL
        while rows < len(self.table):
            if any(self._attempt(self.small_table(rows)) is not None for _ in range(tries)):
                return rows
            rows *= _GROWTH
        return len(self.table)

    def affordable_rows(self) -> int:
        """After `fewest_rows`: the size up to which a fit is quick, or little slower than that."""
        extra = max(self.seconds - self._last_seconds, 1e-9) / len(self.table)
        return int(max(_QUICK_SECONDS, 2 * self._last_seconds) / extra)

    def small_table(self, rows: int) -> pd.DataFrame:
        """Evenly spaced rows, so that a sorted table gives more than its first class."""
        chosen = np.linspace(0, len(self.table) - 1, rows).round().astype(int)
        return self.table.iloc[chosen].reset_index(drop=True)

    def _attempt(self, table: pd.DataFrame) -> pd.DataFrame | None:
        self.count += 1
        rng = reseed(self.fit, np.random.SeedSequence((self.seed, 0, self.count)))
        started = time.perf_counter()
        try:
            with hushed():
                return as_table(self.fit.output(table, rng), tuple(table.columns))
        except AuditError:
            raise
        except (Exception, SystemExit):
            return None
        finally:
            self._last_seconds = time.perf_counter() - started


def _no_utility(reason: str) -> Section:
    return Section({"utility": None}, warnings=(f"Utility was not measured, since {reason}.",))
