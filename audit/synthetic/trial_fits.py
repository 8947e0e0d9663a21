"""The few fits before the attack: on the user's table, for utility, and on tiny tables."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dpaudit.audit.core.errors import AuditError, InputError, TargetError
from dpaudit.audit.core.section import Section
from dpaudit.audit.engine.drawing import Subject, hushed
from dpaudit.audit.engine.pilot import try_call
from dpaudit.audit.runtime.seeding import reseed
from dpaudit.audit.synthetic.frames import as_table
from dpaudit.audit.synthetic.neighbours import Fit
from dpaudit.audit.synthetic.table.comparison import compare
from dpaudit.audit.synthetic.table.utility import no_utility, utility
from dpaudit.audit.synthetic.targets import SMALL

_HELD_OUT = 0.25
_FEWEST_TO_SPLIT = 20
_GROWTH = 8


@dataclass
class TrialFits:
    """Counts its fits, since they come out of the audit's runs."""

    fit: Fit
    table: pd.DataFrame
    seed: int
    count: int = 0

    def on_own_table(self) -> pd.DataFrame:
        """The synthetic table. A generator that cannot make one is the user's to fix."""
        subject = Subject(self.fit.output, None, takes_rng=True)
        output, tries = try_call(subject, self.table, self.seed, size=1)
        self.count += tries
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
                return no_utility("the table is too small to hold rows out")
            held = rng.permutation(len(real)) < _HELD_OUT * len(real)
            real, holdout = real[~held].reset_index(drop=True), real[held]
            synthetic = self._attempt(real)
            notes.append("Utility is that of one fit on three quarters of the rows.")
        if synthetic is None or not len(synthetic):
            return no_utility("the generator gave no rows")
        if not real.columns.isin(synthetic.columns).any():
            return no_utility("the synthetic table has none of the real table's columns")
        try:
            tables = compare(real, holdout, synthetic, rng)
        except InputError as error:
            return no_utility(f"the tables cannot be compared. {str(error).rstrip('.')}")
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
        # A witness tells this size, so it must not be the table's own.
        return max(SMALL, 1 << (len(self.table) - 1).bit_length())

    def small_table(self, rows: int) -> pd.DataFrame:
        """Evenly spaced rows, so that a sorted table gives more than its first class."""
        chosen = np.linspace(0, len(self.table) - 1, min(rows, len(self.table))).round().astype(int)
        return self.table.iloc[chosen].reset_index(drop=True)

    def _attempt(self, table: pd.DataFrame) -> pd.DataFrame | None:
        self.count += 1
        rng = reseed(self.fit, np.random.SeedSequence((self.seed, 0, self.count)))
        try:
            with hushed():
                return as_table(self.fit.output(table, rng), tuple(table.columns))
        except AuditError:
            raise
        except (Exception, SystemExit):
            return None
