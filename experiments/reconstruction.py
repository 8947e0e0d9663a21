"""Recovery from published counts beside the baseline, with ε = 0.5 per query and in total."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from dpaudit import audit_reconstruction

EPSILON = 0.5
PATIENTS, BORROWERS, OTHERS = 300, 200, 3000
_LENDER_STEPS = (
    (15, "age and income", ["age", "income"]),
    (32, "and occupation and debt", ["age", "income", "occupation", "debt"]),
    (58, "and credit records", ["age", "income", "occupation", "debt", "arrears"]),
)


@dataclass(frozen=True)
class Case:
    scenario: str
    knows: str
    table: pd.DataFrame
    queries: list[dict[str, int]]
    knowledge: dict[str, Any] | None = None
    auxiliary: pd.DataFrame | None = None


def run(*, quick: bool, seed: int) -> pd.DataFrame:
    """Means over simulated tables. "In total" splits ε evenly over the queries."""
    results = []
    for repeat in range(1 if quick else 40):
        rng = np.random.default_rng([seed, repeat])
        for case, budget in product([*_hospital(rng), *_lender(rng)], ("per query", "in total")):
            scale = (1 if budget == "per query" else len(case.queries)) / EPSILON
            details = audit_reconstruction(
                _publish(case, scale, rng),
                case.table,
                secret="secret",
                knowledge=case.knowledge,
                auxiliary=case.auxiliary,
                noise_scale=scale,
                seed=seed,
            ).details
            results.append(
                {
                    "scenario": case.scenario,
                    "knows": case.knows,
                    "queries": len(case.queries),
                    "budget": budget,
                    "accuracy": details["accuracy"],
                    "baseline": details["baseline"],
                    "exposed": len(details["exposed_rows"]),
                }
            )
    keys = ["scenario", "knows", "queries", "budget"]
    return pd.DataFrame(results).groupby(keys, sort=False, as_index=False).mean()


def _publish(case: Case, scale: float, rng: np.random.Generator) -> pd.DataFrame:
    lines = []
    for query in case.queries:
        chosen = (case.table[list(query)] == pd.Series(query)).all(axis=1)
        count = case.table.secret[chosen].sum() + rng.laplace(scale=scale)
        lines.append({**query, "secret": 1, "count": count})
    return pd.DataFrame(lines)


def _hospital(rng: np.random.Generator) -> Iterator[Case]:
    """Hypertension rises with age, and diabetes triples it. Counts are published by age."""
    age, diabetes = rng.integers(2, 9, PATIENTS) * 10, rng.random(PATIENTS) < 0.3
    ill = rng.random(PATIENTS) < age / 250 * np.where(diabetes, 3, 1)
    table = pd.DataFrame({"age": age, "diabetes": diabetes * 1, "secret": ill * 1})
    queries = [{"age": decade} for decade in range(20, 90, 10)]
    triples = {"correlation": {"where": {"diabetes": 1}, "value": 1, "times": 3}}
    yield Case("hospital", "the overall rate", table, queries)
    yield Case("hospital", "that diabetes triples it", table, queries, knowledge=triples)


def _lender(rng: np.random.Generator) -> Iterator[Case]:
    """Counts of defaults in two-way cells, while the attacker learns from other borrowers."""
    table, others = _borrowers(BORROWERS, rng), _borrowers(OTHERS, rng)
    pairs = ("age", "income"), ("occupation", "debt"), ("age", "occupation"), ("income", "debt")
    queries = [
        dict(zip(pair, cell, strict=True))
        for pair in pairs
        for cell in product(*(sorted(set(others[name])) for name in pair))
    ]
    for count, knows, columns in _LENDER_STEPS:
        yield Case("lender", knows, table, queries[:count], auxiliary=others[[*columns, "secret"]])


def _borrowers(rows: int, rng: np.random.Generator) -> pd.DataFrame:
    levels = {"age": 5, "income": 3, "occupation": 5, "debt": 3, "arrears": 2}
    table = pd.DataFrame({name: rng.integers(count, size=rows) for name, count in levels.items()})
    risk = table.to_numpy() @ np.array([-0.2, -0.6, 0.2, 0.8, 1.5]) - 1.3
    return table.assign(secret=(rng.random(rows) < special.expit(risk)) * 1)
