"""Error and attack success against the number of queries, with and without a ledger."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dpaudit import Claim, audit_scores, theory
from dpaudit.teaching import Defences, Query, ReleaseService
from experiments import estimates
from experiments.run import Row, Run

EPSILON, QUERY_EPSILON = 1.0, 0.1
COUNTS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
_CLAIM = Claim(EPSILON, neighbours="replace")
_BATCH = [Query("sum", [0])] * 20


def measure(run: Run) -> Iterator[Row]:
    """One row for each service and number of queries. A trial is a fresh service with one bit."""
    trials = 150 if run.quick else 5000
    run.parameters |= {
        "epsilon": EPSILON,
        "query_epsilon": QUERY_EPSILON,
        "queries": COUNTS,
        "trials": trials,
    }
    for ledger in (False, True):
        rng = run.rng("ledger", ledger)
        bits = rng.random(trials) < 0.5
        with run.timed(f"asking {'with' if ledger else 'without'} a ledger"):
            answers = np.array([_ask_until_refused(bit, ledger, rng) for bit in bits])
        for count in COUNTS:
            yield {"ledger": ledger, "queries": count, **_attack(answers[:, :count], bits)}


def _ask_until_refused(bit: bool, ledger: bool, rng: np.random.Generator) -> list[object]:
    service = ReleaseService(
        [bit],
        epsilon=EPSILON,
        query_epsilon=QUERY_EPSILON,
        defences=Defences(budget=ledger),
        rng=rng,
    )
    answers: list[object] = []
    while len(answers) < COUNTS[-1] and None not in answers[-1:]:
        answers += service.answer(_BATCH)
    return [answer for answer in answers if answer is not None]


def _attack(answers: NDArray[np.float64], bits: NDArray[np.bool_]) -> Row:
    count, errors = answers.shape[1], answers - bits[:, None]
    # Under Laplace noise this is the log-likelihood ratio, up to its scale: no test does better.
    scores = (np.clip(answers, 0, 1) - 0.5).sum(axis=1)
    report = audit_scores(scores, bits, _CLAIM, design="independent")
    composed = theory.compose([(theory.laplace(QUERY_EPSILON), count)])
    return {
        "answers": count,
        "error_of_mean": np.sqrt(np.mean(errors.mean(axis=1) ** 2)),
        "error_of_median": np.sqrt(np.mean(np.median(errors, axis=1) ** 2)),
        "error_of_mean_in_theory": np.sqrt(2 / count) / QUERY_EPSILON,
        **estimates.rate("accuracy", (scores > 0) == bits),
        "composed_bound": 1 - composed.bayes_risk(0.5),
        "claimed_bound": 1 - _CLAIM.curve.bayes_risk(0.5),
        "epsilon_lower": report.epsilon_lower,
        "verdict": report.verdict,
    }
