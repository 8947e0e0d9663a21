"""Tries a service for noise that is the same in every fresh run."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from dpaudit.audit.queries.clock import OutOfTime, interrupted_at
from dpaudit.audit.queries.column import read_column
from dpaudit.audit.runtime.seeds.restarts import Rows
from dpaudit.audit.runtime.seeds.trial import Caller, SeedTrial
from dpaudit.audit.runtime.targets import Target, open_parameters

# The audit proper says what is wrong with a service that takes longer than this part of its time.
_PART_OF_TIME = 0.1


def try_seeds(target: Target, given: Mapping[str, Any]) -> SeedTrial | None:
    """For the arguments of `audit_averaging` or `audit_reconstruction`."""
    data = given["data"]
    if "secret" in given:
        if given["secret"] not in getattr(data, "columns", ()):
            return None
        data = data[given["secret"]]
    values = read_column(
        data, f"The column {given['secret']!r}" if "secret" in given else "The column"
    ).values
    everyone = np.arange(len(values))
    queries = everyone, everyone[::2], everyone[1::2]

    def output(target: Target, rows: Rows, rng: np.random.Generator) -> Any:
        offered = {"rng": rng} if "rng" in open_parameters(target) else {}
        try:
            with interrupted_at(time.time() + _PART_OF_TIME * given["time_limit"]):
                ask = target(values[rows], **offered)
                return [_answer(ask, query) for query in queries]
        except OutOfTime:
            raise TimeoutError from None

    caller = Caller(given["claim"], len(values), output, is_service=True)
    return SeedTrial(target, caller, given["seed"])


def _answer(ask: Target, query: Rows) -> Any:
    try:
        return ask(query.copy())
    except Exception:  # A service may refuse so once its budget is spent.
        return None
