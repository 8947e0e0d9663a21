"""Utility and attack success against ε, for the reference generators of marginals."""

from collections.abc import Hashable, Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from dpaudit import InputError, audit_synthetic, audit_synthetic_table
from dpaudit.audit.synthetic.table.comparison import compare
from dpaudit.audit.synthetic.table.utility import marginals, pairs
from dpaudit.teaching import GaussianMarginals, LaplaceMarginals
from experiments import estimates
from experiments.census import census
from experiments.run import Row, Run
from experiments.user_table import categories

ROWS = 1000
CONFIDENCE = 0.99
_GENERATORS = {"laplace": LaplaceMarginals, "gaussian": GaussianMarginals}
_MOST_CATEGORIES, _MOST_COLUMNS = 15, 20
Generator = LaplaceMarginals | GaussianMarginals


def measure(run: Run) -> Iterator[Row]:
    """One row for each generator, its broken twin and each ε."""
    epsilons = (0.25, 2.0) if run.quick else (0.1, 0.25, 0.5, 1.0, 2.0, 4.0)
    fits, tables = (150, 2) if run.quick else (6000, 10)
    population = _population(run)
    real, holdout = population[::2], population[1::2]
    domain: dict[Hashable, list[Any] | tuple[float, float]] = {
        name: sorted(set(column)) for name, column in population.items()
    }
    run.parameters |= {
        "epsilons": epsilons,
        "rows": len(real),
        "categories": {name: len(values) for name, values in domain.items()},
        "most_fits": fits,
        "tables": tables,
        "confidence": CONFIDENCE,
    }
    for name, broken, epsilon in product(_GENERATORS, (False, True), epsilons):
        generator: Generator = _GENERATORS[name](domain, epsilon, rows=len(real))
        generator = generator.broken_twin() if broken else generator
        rng = run.rng(name, broken, epsilon)
        with run.timed(f"{'broken ' * broken}{name} at epsilon {epsilon:g}"):
            alone = tables_alone(generator, real, holdout, tables, rng)
            targeted = targeted_attack(generator, real, fits, rng)
        yield {"generator": name, "broken": broken, "epsilon": epsilon, **alone, **targeted}


def _population(run: Run) -> pd.DataFrame:
    """Categories only, in random order. Half go to the generator, and half are held out."""
    rng = run.rng("population")
    if run.table is None:
        return census(2 * ROWS, rng)[["occupation", "education", "income"]]
    names = run.table.columns
    if not 2 <= len(names) <= _MOST_COLUMNS:
        raise InputError(
            f"synthetic takes 2 to {_MOST_COLUMNS} columns, but has {len(names):,}. "
            "Name each with --column."
        )
    rows = run.table.frame.sample(frac=1, random_state=rng, ignore_index=True)[: 2 * ROWS]
    return pd.DataFrame({name: categories(rows[name], _MOST_CATEGORIES) for name in names})


def tables_alone(
    generator: Generator,
    real: pd.DataFrame,
    holdout: pd.DataFrame,
    tables: int,
    rng: np.random.Generator,
) -> Row:
    """Utility, and the best membership attack on ordinary rows, from synthetic tables alone."""
    drawn = [(generator(real, rng), int(rng.integers(2**31))) for _ in range(tables)]
    reports = [audit_synthetic_table(one, real, holdout=holdout, seed=seed) for one, seed in drawn]
    # A report rounds its distances too coarsely to compare generators by.
    compared = [compare(real, holdout, one, np.random.default_rng(seed)) for one, seed in drawn]
    exact = {
        "marginals": [marginals(one) for one in compared],
        "pairs": [pairs(one, np.random.default_rng(0)) for one in compared],
    }

    def distances(kind: str, of: str) -> list[float]:
        return [float(np.mean([part[of] for part in parts])) for parts in exact[kind]]

    return {
        **estimates.mean("marginal_distance", distances("marginals", "distance")),
        "holdout_marginal_distance": np.mean(distances("marginals", "holdout")),
        **estimates.mean("pair_distance", distances("pairs", "distance")),
        "holdout_pair_distance": np.mean(distances("pairs", "holdout")),
        **estimates.mean("table_auc", np.array([report.auc for report in reports])),
    }


def targeted_attack(
    generator: Generator, real: pd.DataFrame, fits: int, rng: np.random.Generator
) -> Row:
    """The audit of the generator itself, which chooses its own target."""
    report = audit_synthetic(
        generator,
        real,
        generator.claim,
        runs=fits,
        confidence=CONFIDENCE,
        seed=int(rng.integers(2**31)),
        workers=1,
    )
    return {
        "targeted_tpr": report.measurements[0].tpr,
        "targeted_fpr": report.measurements[0].fpr,
        "epsilon_lower": report.epsilon_lower,
        "epsilon_ceiling": report.epsilon_ceiling,
        "fits": report.runs,
        "verdict": report.verdict,
        "cause": report.findings[0].cause if report.findings else None,
    }
