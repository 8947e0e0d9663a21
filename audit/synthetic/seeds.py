"""Tries a generator for noise that is the same in every fresh run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.audit.engine.drawing import hushed
from dpaudit.audit.runtime.seeds.restarts import Rows
from dpaudit.audit.runtime.seeds.trial import Caller, SeedTrial
from dpaudit.audit.runtime.targets import Target
from dpaudit.audit.synthetic.neighbours import Fit

# A seed shows on any table, and fits on a small one are quick.
_MOST_ROWS = 1000


def try_seeds(target: Target, table: pd.DataFrame, given: Mapping[str, Any]) -> SeedTrial:
    """For the arguments of `audit_synthetic`, with its table checked."""
    table = table.iloc[:: -(-len(table) // _MOST_ROWS)]

    def output(target: Target, rows: Rows, rng: np.random.Generator) -> Any:
        with hushed():
            return Fit(target).output(table.iloc[rows].reset_index(drop=True), rng)

    return SeedTrial(target, Caller(given["claim"], len(table), output), given["seed"])
