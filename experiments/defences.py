"""Attack success against utility, for each defence of the reference service and for several."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from dpaudit.attacks import averaging
from dpaudit.attacks.averaging import Floats, Rows, Wording
from dpaudit.attacks.reconstruction import Release, accuracy, refine
from dpaudit.attacks.reconstruction.designs import Hadamard
from dpaudit.audit.service import Consistency, Defences, Query, ReleaseService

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
    "ε by sensitivity": Defences(by_sensitivity=True),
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


def run(*, quick: bool, seed: int) -> pd.DataFrame:
    """One row per defence. Attack columns are accuracies on fair bits, where guessing gives 0.5."""
    trials, tables = (30, 1) if quick else (300, 4)
    results = []
    for number, (name, defences) in enumerate(DEFENCES.items()):
        rng = np.random.default_rng([seed, number])
        opener = _opener(defences, rng)
        results.append(
            {
                "defence": name,
                "repeating": _averaging(opener, Wording.REPEAT, 1, trials, rng),
                "rewording": _averaging(opener, Wording.REWORD, 5, trials, rng),
                "reconstruction": np.mean([_reconstruction(opener, rng) for _ in range(tables)]),
                "allowed": 1 / (1 + np.exp(-EPSILON)),
                **_utility(opener, trials, rng),
                "trials": trials,
            }
        )
    return pd.DataFrame(results)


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


def _averaging(
    opener: Opener, wording: Wording, size: int, trials: int, rng: np.random.Generator
) -> float:
    """The attacker knows all rows but row 0, and takes the mean of the answers less those rows."""
    right = 0
    for _ in range(trials):
        values = rng.integers(2, size=ROWS).astype(float)
        asked = averaging.queries(wording, 0, ROWS, size, ATTACK_QUERIES, rng)
        known = values[np.array(asked)].sum(axis=1) - values[0]
        readings = _ask(opener(values), asked, len(asked)) - known
        right += (np.nansum(readings - 0.5) > 0) == values[0]
    return right / trials


def _reconstruction(opener: Opener, rng: np.random.Generator) -> float:
    codes = rng.integers(2, size=ROWS)
    order = ROWS + 1
    design = Hadamard(ROWS, ROUNDS, ROUNDS * order, order, 0, int(rng.integers(2**31)))
    service = opener(codes.astype(float))
    answers = _ask(service, design, len(design))
    if service.defences.input_noise:
        deviation = np.nanstd(answers) if (~np.isnan(answers)).sum() > 1 else ROWS
    else:
        deviation = np.sqrt(2) / QUERY_EPSILON
    release = Release.of_sums(design.members(), [0, 1], answers, deviation)
    posterior = refine(release.select(~np.isnan(answers)), np.full((ROWS, 2), 0.5))
    return float(accuracy(posterior, codes).mean())


def _utility(opener: Opener, trials: int, rng: np.random.Generator) -> dict[str, float]:
    """An analyst asks one query of each kind. Errors are shares of the answer's range."""
    errors, asked = [], 0
    for _ in range(trials):
        values = (rng.random(ROWS) < 0.2).astype(float)
        groups = [rng.permutation(ROWS)[:GROUP] for _ in range(4)]
        ones = [values[rows].sum() for rows in groups]
        batch = {
            Query("count", groups[0], 1): (ones[0], GROUP),
            Query("sum", groups[1]): (ones[1], GROUP),
            Query("mean", groups[2]): (ones[2] / GROUP, 1),
            Query("histogram", groups[3]): (np.array([GROUP - ones[3], ones[3]]), GROUP),
        }
        asked += len(batch)
        errors += [
            np.mean(np.abs(answer - truth)) / width
            for answer, (truth, width) in zip(
                opener(values).answer(list(batch)), batch.values(), strict=True
            )
            if answer is not None
        ]
    return {"answered": len(errors) / asked, "error": float(np.mean(errors))}
