"""What the two audits share before they start: settings, a time limit, and the trial of seeds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from numbers import Real
from typing import Any, ParamSpec

import numpy as np

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.core.report import Report
from dpaudit.audit.engine.budget import Budget, check_runs
from dpaudit.audit.queries.column import read_column
from dpaudit.audit.queries.service import opener
from dpaudit.audit.runtime.clock import stoppable, timed
from dpaudit.audit.runtime.seeds.restarts import Rows
from dpaudit.audit.runtime.seeds.trial import Caller, SeedTrial
from dpaudit.audit.runtime.seeds.verdict import with_fixed_seeds_judged
from dpaudit.audit.runtime.targets import Target

P = ParamSpec("P")

# A service may well block until its budget renews, and the audit must still end.
_TIME_LIMIT = 120.0
# What a correct service of 20 answers takes. Each test adds to that as it needs.
_USUAL_RUNS = 65_000


def service_audit(name: str) -> Callable[[Callable[P, Report]], Callable[P, Report]]:
    """`timed`, with a default limit for a live service, around `with_fixed_seeds_judged`."""

    def decorate(audit: Callable[P, Report]) -> Callable[P, Report]:
        within_limit = timed(name)(with_fixed_seeds_judged(_try_seeds)(audit))

        @wraps(audit)
        def with_default(*args: P.args, **keywords: P.kwargs) -> Report:
            live = callable(args[0] if args else keywords.get("target"))
            if live and keywords.get("time_limit") is None:
                keywords["time_limit"] = _TIME_LIMIT
            return within_limit(*args, **keywords)

        return with_default

    return decorate


def judge_of(claim: Claim | None, confidence: float, seed: int | None) -> Judge:
    """A service's rows are public and fixed, so its neighbours replace one value."""
    if isinstance(claim, Claim):
        if claim.unit is not None or claim.neighbours not in ("add-remove", "replace"):
            raise InputError(
                f"A query service is tested by replacing one value, but the claim is {claim}. "
                "Leave out its unit and its neighbours."
            )
        claim = replace(claim, neighbours="replace")
    return Judge(claim, confidence=confidence, seed=seed)


def budget_of(judge: Judge, runs: int | None, progress: Progress) -> Budget:
    check_runs(runs, fewest=1)
    return Budget(judge, runs or _USUAL_RUNS, capped=runs is not None, progress=progress)


def check_query_epsilon(epsilon: object) -> None:
    if epsilon is not None and not (isinstance(epsilon, Real) and 0 < float(epsilon) < math.inf):
        raise InputError(f"query_epsilon must be a finite number above 0, but is {epsilon!r}.")


def _try_seeds(target: Target, given: Mapping[str, Any]) -> SeedTrial | None:
    data, name = given["data"], "The column"
    if "secret" in given:
        if given["secret"] not in getattr(data, "columns", ()):
            return None
        data, name = data[given["secret"]], f"The column {given['secret']!r}"
    values = read_column(data, name).values
    everyone = np.arange(len(values))

    def output(target: Target, rows: Rows, rng: np.random.Generator) -> Any:
        with stoppable():
            ask = opener(target, rng)(values[rows])
            return [_answer(ask, query) for query in (everyone, everyone[::2], everyone[1::2])]

    caller = Caller(given["claim"], len(values), output, is_service=True)
    return SeedTrial(target, caller, given["seed"])


def _answer(ask: Target, query: Rows) -> Any:
    try:
        return ask(query.copy())
    except Exception:  # A service may refuse so once its budget is spent.
        return None
