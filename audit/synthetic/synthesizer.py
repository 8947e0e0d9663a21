"""Fits the generator: on a game's table for the engine, and a few times on the user's own rows."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.outputs.features import Special
from dpaudit.audit.core.errors import InputError, TargetError
from dpaudit.audit.core.section import Section
from dpaudit.audit.engine.drawing import Subject, hushed, outcome
from dpaudit.audit.engine.pilot import try_call
from dpaudit.audit.engine.user_attacks import Summarised
from dpaudit.audit.runtime.clock import Stopped, stoppable
from dpaudit.audit.runtime.seeding import preserved_random_state, reseed
from dpaudit.audit.runtime.targets import Target, open_parameters, unwrapped
from dpaudit.audit.synthetic.frames import as_table
from dpaudit.audit.synthetic.games import SMALL, GameTable
from dpaudit.audit.synthetic.table.comparison import compare
from dpaudit.audit.synthetic.table.utility import no_utility, utility

_HELD_OUT = 0.25
_FEWEST_TO_SPLIT = 20
_GROWTH = 8


class Synthesizer:
    """The generator as a mechanism that returns a summary of its table.

    Args:
        keeps_table: Return the table too, which only the user's own attacks need.
    """

    def __init__(self, generate: Target, *, keeps_table: bool = False) -> None:
        self.generate, self.keeps_table = generate, keeps_table
        self.takes_rng = "rng" in open_parameters(generate)
        # Reseeding searches the package that a target says it comes from.
        self.__module__ = str(getattr(unwrapped(generate), "__module__", ""))

    def fit(self, table: pd.DataFrame, rng: np.random.Generator) -> Any:
        """What the generator returns for a copy of `table`, which it is free to change."""
        try:
            return self.generate(table.copy(), **({"rng": rng} if self.takes_rng else {}))
        except BaseException as error:
            if type(error).__name__ != "PanicException":
                raise
            # A panic in a Rust library would pass through every `except Exception`.
            raise RuntimeError(f"PanicException: {error}") from error

    def __call__(self, given: GameTable[Any], rng: np.random.Generator) -> Any:
        for _ in range(given.tries - 1):
            with suppress(Exception):
                return self(replace(given, tries=1), rng)
        output = self.fit(given.table, rng)
        synthetic = as_table(output, given.summary.names)
        if synthetic is None:
            return Special(f"returned {type(output).__name__}")
        summary = given.summary(synthetic)
        return Summarised(summary, synthetic.copy()) if self.keeps_table else summary


@dataclass
class OwnFits:
    """The fits on the user's rows that are no part of an attack. They count as runs."""

    synthesizer: Synthesizer
    table: pd.DataFrame
    seed: int
    count: int = 0

    def on_all_rows(self) -> pd.DataFrame:
        """The synthetic table. A generator that cannot make one is the user's to fix."""
        subject = Subject(self.synthesizer.fit, None, takes_rng=True)
        with preserved_random_state(), stoppable():
            output, tries = try_call(subject, self.table, self.seed)
        self.count += tries
        synthetic = as_table(output, tuple(self.table.columns))
        if synthetic is None:
            raise TargetError(
                f"On your own data the generator returns {type(output).__name__}, which is no "
                "table. Return the synthetic rows as a pandas DataFrame."
            )
        return synthetic.copy()

    def fewest_rows(self, tries: int) -> int:
        """The size of a small table on which the generator works."""
        rows = SMALL
        while rows < len(self.table):
            if any(self._attempt(self.some_rows(rows)) is not None for _ in range(tries)):
                return rows
            rows *= _GROWTH
        # A witness tells this size, so it must not be the table's own.
        return max(SMALL, 1 << (len(self.table) - 1).bit_length())

    def some_rows(self, rows: int) -> pd.DataFrame:
        """Evenly spaced, so that a sorted table gives more than its first class."""
        chosen = np.linspace(0, len(self.table) - 1, min(rows, len(self.table))).round().astype(int)
        return self.table.iloc[chosen].reset_index(drop=True)

    def utility(
        self, synthetic: pd.DataFrame | None, holdout: pd.DataFrame | None, label: Hashable | None
    ) -> Section:
        """Of `synthetic` against `holdout`, or else of one more fit that leaves some rows out."""
        rng, real, notes = np.random.default_rng(self.seed), self.table, []
        try:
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
            with stoppable():
                tables = compare(real, holdout, synthetic, rng)
        except Stopped:
            return no_utility("the audit was stopped first")
        except InputError as error:
            return no_utility(f"the tables cannot be compared. {str(error).rstrip('.')}")
        remarks = Section(notes=(*notes, *tables.warnings, *tables.doubts))
        return utility(tables, label, rng) + remarks

    def _attempt(self, table: pd.DataFrame) -> pd.DataFrame | None:
        with preserved_random_state(), stoppable(), hushed():
            self.count += 1
            rng = reseed(self.synthesizer, np.random.SeedSequence((self.seed, 0, self.count)))
            output = outcome(lambda: self.synthesizer.fit(table, rng))
        return as_table(output, tuple(table.columns))
