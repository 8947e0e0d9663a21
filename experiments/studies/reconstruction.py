"""Recovery from published counts beside the baseline, with ε = 0.5 per query and in total."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from dpaudit import Report, audit_reconstruction
from experiments import estimates
from experiments.run import Row, Run
from experiments.user_table import UserTable, categories

EPSILON = 0.5
PATIENTS, BORROWERS, OTHERS = 300, 200, 3000
_LENDER_STEPS = (
    (15, "age and income", ["age", "income"]),
    (32, "and occupation and debt", ["age", "income", "occupation", "debt"]),
    (58, "and credit records", ["age", "income", "occupation", "debt", "arrears"]),
)
_USER_LEVELS = 5


@dataclass(frozen=True)
class Case:
    """A table with a column `secret`, the cells whose counts are published, and an attacker."""

    scenario: str
    knows: str
    table: pd.DataFrame
    cells: list[dict[str, int]]
    knowledge: dict[str, Any] | None = None
    auxiliary: pd.DataFrame | None = None

    def members(self) -> NDArray[np.bool_]:
        """Cells by rows."""
        columns = {name: column.to_numpy() for name, column in self.table.items()}
        return np.array(
            [np.all([columns[name] == cell[name] for name in cell], axis=0) for cell in self.cells]
        )


def measure(run: Run) -> Iterator[Row]:
    """Means over fresh tables. "In total" splits ε evenly over the queries, as a ledger would."""
    repeats = 4 if run.quick else 200
    run.parameters |= {"epsilon": EPSILON, "tables": repeats}
    if run.table is None:
        run.parameters |= {"patients": PATIENTS, "borrowers": BORROWERS, "other_borrowers": OTHERS}
    coded = None if run.table is None else _coded(run.table)
    reports: defaultdict[tuple[str, str, int, str], list[Report]] = defaultdict(list)
    spent = {}
    for repeat in range(repeats):
        rng = run.rng("table", repeat)
        for case in [*hospital(rng), *lender(rng)] if coded is None else _users(coded, rng):
            budgets = {"in total": EPSILON / len(case.cells), "per query": EPSILON}
            for budget, query_epsilon in (budgets | {"no noise": np.inf}).items():
                key = case.scenario, case.knows, len(case.cells), budget
                reports[key].append(attack(case, query_epsilon, rng))
                # A person pays only for the counts that they are in.
                spent[key] = query_epsilon * case.members().sum(axis=0).max()
    for key, found in reports.items():
        accuracy, baseline = np.array([(one.accuracy, one.baseline) for one in found]).T
        yield {
            **dict(zip(("scenario", "knows", "queries", "budget"), key, strict=True)),
            "epsilon_per_person": spent[key],
            "baseline": baseline.mean(),
            "accuracy": accuracy.mean(),
            **estimates.mean("gain", accuracy - baseline),
            "exposed": np.mean(
                [len(one.details["exposed_rows"]) / one.details["scored_rows"] for one in found]
            ),
        }


def attack(case: Case, query_epsilon: float, rng: np.random.Generator) -> Report:
    """Publish each cell's count of secrets with Laplace noise, and reconstruct from those."""
    scale = 1 / query_epsilon
    counts = case.members() @ case.table.secret.to_numpy() + rng.laplace(0, scale, len(case.cells))
    return audit_reconstruction(
        pd.DataFrame(case.cells).assign(secret=1, count=counts),
        case.table,
        secret="secret",
        knowledge=case.knowledge,
        auxiliary=case.auxiliary,
        noise_scale=scale,
        seed=int(rng.integers(2**31)),
    )


def hospital(rng: np.random.Generator) -> Iterator[Case]:
    """Hypertension rises with age, and diabetes triples it.

    The attacker knows how many patients each decade has, so its rate is as good as a count.
    """
    age, diabetes = rng.integers(2, 9, PATIENTS) * 10, rng.random(PATIENTS) < 0.3
    ill = rng.random(PATIENTS) < age / 250 * np.where(diabetes, 3, 1)
    table = pd.DataFrame({"age": age, "diabetes": diabetes * 1, "secret": ill * 1})
    cells = [{"age": decade} for decade in range(20, 90, 10)]
    triples = {"correlation": {"where": {"diabetes": 1}, "value": 1, "times": 3}}
    yield Case("hospital", "the overall rate", table, cells)
    yield Case("hospital", "that diabetes triples it", table, cells, knowledge=triples)


def lender(rng: np.random.Generator) -> Iterator[Case]:
    """Counts of defaults in two-way cells, while the attacker learns from other borrowers."""
    table, others = _borrowers(BORROWERS, rng), _borrowers(OTHERS, rng)
    pairs = ("age", "income"), ("occupation", "debt"), ("age", "occupation"), ("income", "debt")
    cells = [
        dict(zip(pair, cell, strict=True))
        for pair in pairs
        for cell in product(*(sorted(set(others[name])) for name in pair))
    ]
    for count, knows, columns in _LENDER_STEPS:
        yield Case("lender", knows, table, cells[:count], auxiliary=others[[*columns, "secret"]])


def _borrowers(rows: int, rng: np.random.Generator) -> pd.DataFrame:
    levels = {"age": 5, "income": 3, "occupation": 5, "debt": 3, "arrears": 2}
    table = pd.DataFrame({name: rng.integers(count, size=rows) for name, count in levels.items()})
    risk = table.to_numpy() @ np.array([-0.2, -0.6, 0.2, 0.8, 1.5]) - 1.3
    return table.assign(secret=(rng.random(rows) < special.expit(risk)) * 1)


def _coded(table: UserTable) -> pd.DataFrame:
    """Public columns as a few codes each. The secret is whether a row lacks the commonest value.

    The columns get new names, since the user's might be `count` or `secret`.
    """
    public = {
        f"column {number}": pd.factorize(categories(table.frame[name], _USER_LEVELS))[0]
        for number, name in enumerate(table.columns)
    }
    secrets = table.classes(table.secret)
    return pd.DataFrame(public).assign(secret=(secrets != np.bincount(secrets).argmax()) * 1)


def _users(coded: pd.DataFrame, rng: np.random.Generator) -> Iterator[Case]:
    """The lender's story on a sample of the user's rows, with a count for each column's value."""
    shuffled = coded.sample(frac=1, random_state=rng, ignore_index=True)
    targets = min(BORROWERS, len(coded) // 2)
    table, others = shuffled[:targets], shuffled[targets : targets + OTHERS]
    public = list(coded.columns[:-1])
    for known in sorted({math.ceil(len(public) * third / 3) for third in (1, 2, 3)}):
        names = public[:known]
        cells = [{name: code} for name in names for code in range(coded[name].max() + 1)]
        knows = f"{known} of {len(public)} columns"
        yield Case("your table", knows, table, cells, auxiliary=others[[*names, "secret"]])
