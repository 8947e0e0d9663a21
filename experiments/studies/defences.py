"""Attack success against utility, for each defence of the reference service and for several."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from dpaudit import theory
from dpaudit.attacks.queries import averaging
from dpaudit.attacks.queries.averaging import Floats, Rows, Wording
from dpaudit.attacks.queries.reconstruction.designs import Hadamard
from dpaudit.reconstruction import Release, accuracy, refine
from dpaudit.teaching import Consistency, Defences, Query, ReleaseService
from experiments import estimates
from experiments.run import Row, Run

EPSILON, QUERY_EPSILON = 1.0, 0.25
ROWS, GROUP, ATTACK_QUERIES, ROUNDS = 127, 40, 100, 8
_PATIENCE = 10

_RULES = Consistency(largest_change=15)
_TIERS = Defences(budget=True, tiers={"count": 0.25, "sum": 0.25, "mean": 0.25}, reserve=0.25)
_SOUND = Defences(budget=True, consistency=_RULES, trail="refuse")
DEFENCES = {
    "none": Defences(),
    "budget": Defences(budget=True),
    "budget in tiers": _TIERS,
    "epsilon by sensitivity": Defences(by_sensitivity=True),
    "consistency rules": Defences(consistency=_RULES),
    "query trail": Defences(trail="refuse"),
    "negative correlation": Defences(noise_correlation=-0.8),
    "input and output noise": Defences(input_noise=True),
    "budget, rules and trail": _SOUND,
    "all": replace(
        _TIERS,
        by_sensitivity=True,
        consistency=_RULES,
        trail="refuse",
        noise_correlation=-0.8,
        input_noise=True,
    ),
}
Opener = Callable[[Floats], ReleaseService]


def measure(run: Run) -> Iterator[Row]:
    """One row per defence. Attack columns are accuracies on fair bits, where guessing gives 0.5."""
    trials, tables = (30, 2) if run.quick else (1000, 30)
    run.parameters |= {
        "epsilon": EPSILON,
        "query_epsilon": QUERY_EPSILON,
        "rows": ROWS,
        "analyst_rows": GROUP,
        "averaging_queries": ATTACK_QUERIES,
        "reconstruction_queries": ROUNDS * (ROWS + 1),
        "trials": trials,
        "reconstructed_tables": tables,
    }
    for name, defences in DEFENCES.items():
        rng = run.rng(name)
        opener = _opener(defences, rng)
        with run.timed(name):
            repeated = [_averaging(opener, Wording.REPEAT, 1, rng) for _ in range(trials)]
            reworded = [_averaging(opener, Wording.REWORD, 5, rng) for _ in range(trials)]
            recovered = [_reconstruction(opener, rng) for _ in range(tables)]
            errors = np.array([_analyst_errors(opener, rng) for _ in range(trials)])
        yield {
            "defence": name,
            **estimates.rate("repeating", repeated),
            **estimates.rate("rewording", reworded),
            **estimates.mean("reconstruction", recovered),
            "claimed_bound": 1 - theory.approximate_dp(EPSILON, 0).bayes_risk(0.5),
            "answered": np.mean(~np.isnan(errors)),
            **estimates.mean("error", np.nanmean(errors, axis=1)),
        }


def _opener(defences: Defences, rng: np.random.Generator) -> Opener:
    return lambda values: ReleaseService(
        values, epsilon=EPSILON, query_epsilon=QUERY_EPSILON, defences=defences, rng=rng
    )


def _ask(service: ReleaseService, queries: Iterable[Rows], count: int) -> Floats:
    """NaN stands for a refusal. The attacker gives up after several in a row."""
    answers, refused = np.full(count, np.nan), 0
    for number, rows in enumerate(queries):
        if (answer := service.sum(rows)) is not None:
            answers[number], refused = answer, 0
        elif (refused := refused + 1) == _PATIENCE:
            break
    return answers


def _averaging(opener: Opener, wording: Wording, size: int, rng: np.random.Generator) -> bool:
    """Whether an attacker who knows all other rows guesses row 0, from the mean of the answers."""
    values = rng.integers(2, size=ROWS).astype(float)
    asked = averaging.queries(wording, 0, ROWS, size, ATTACK_QUERIES, rng)
    known = values[np.array(asked)].sum(axis=1) - values[0]
    readings = _ask(opener(values), asked, len(asked)) - known
    return bool((np.nansum(readings - 0.5) > 0) == values[0])


def _reconstruction(opener: Opener, rng: np.random.Generator) -> float:
    codes = rng.integers(2, size=ROWS)
    order = ROWS + 1
    design = Hadamard(ROWS, ROUNDS, ROUNDS * order, order, 0, int(rng.integers(2**31)))
    service = opener(codes.astype(float))
    answers = _ask(service, design, len(design))
    if service.defences.input_noise:  # Flipped bits add noise that the service does not state.
        deviation = np.nanstd(answers) if (~np.isnan(answers)).sum() > 1 else ROWS
    else:
        deviation = np.sqrt(2) / QUERY_EPSILON
    release = Release.of_sums(design.members(), [0, 1], answers, deviation)
    posterior = refine(release, np.full((ROWS, 2), 0.5))
    return float(accuracy(posterior, codes).mean())


def _analyst_errors(opener: Opener, rng: np.random.Generator) -> list[float]:
    """One query of each kind. Errors are shares of the answer's range, and NaN for a refusal."""
    values = (rng.random(ROWS) < 0.2).astype(float)
    groups = [rng.permutation(ROWS)[:GROUP] for _ in range(4)]
    ones = [values[rows].sum() for rows in groups]
    batch = {
        Query("count", groups[0], 1): (ones[0], GROUP),
        Query("sum", groups[1]): (ones[1], GROUP),
        Query("mean", groups[2]): (ones[2] / GROUP, 1),
        Query("histogram", groups[3]): (np.array([GROUP - ones[3], ones[3]]), GROUP),
    }
    answers = opener(values).answer(list(batch))
    return [
        np.nan if answer is None else float(np.mean(np.abs(answer - truth))) / width
        for answer, (truth, width) in zip(answers, batch.values(), strict=True)
    ]
