"""Error and attack success against the number of queries, with and without a ledger."""

import numpy as np
import pandas as pd

from dpaudit import theory
from dpaudit.attacks import averaging
from dpaudit.audit.service import Defences, Query, ReleaseService

EPSILON, QUERY_EPSILON = 1.0, 0.1
COUNTS = (1, 2, 5, 10, 20, 50, 100)


def run(*, quick: bool, seed: int) -> pd.DataFrame:
    """One row per budget and number of queries. `accuracy` and `allowed` concern a fair bit."""
    trials, results = 50 if quick else 3000, []
    for budget in (False, True):
        rng = np.random.default_rng([seed, budget])
        truth = rng.random(trials) < 0.5
        # After its first refusal, a ledger refuses for good.
        asked = [Query("sum", [0])] * (round(EPSILON / QUERY_EPSILON) + 1 if budget else COUNTS[-1])
        readings = np.array(
            [
                ReleaseService(
                    [bit],
                    epsilon=EPSILON,
                    query_epsilon=QUERY_EPSILON,
                    defences=Defences(budget=budget),
                    rng=rng,
                ).answer(asked)
                for bit in truth
            ],
            dtype=np.float64,
        )
        given = int((~np.isnan(readings[0])).sum())
        for count in COUNTS:
            answers = min(count, given)
            errors = averaging.error_by_count(readings - truth[:, None], np.array([answers]))
            score = averaging.score("Laplace likelihood", readings[:, :answers], np.ones(answers))
            bound = theory.compose([(theory.laplace(QUERY_EPSILON), answers)])
            results.append(
                {
                    "ledger": budget,
                    "queries": count,
                    "answers": answers,
                    "error_of_mean": errors["mean"][0],
                    "error_of_median": errors["median"][0],
                    "error_of_mean_in_theory": np.sqrt(2 / answers) / QUERY_EPSILON,
                    "accuracy": np.mean((score > answers / 2) == truth),
                    "allowed": 1 - bound.bayes_risk(0.5),
                    "trials": trials,
                }
            )
    return pd.DataFrame(results)
