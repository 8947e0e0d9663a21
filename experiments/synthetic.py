"""Utility and attack success against ε, for the reference generators of marginals.

Attacks on one table of typical rows stay near chance at every ε, while the targeted attack on the
generator follows ε. That gap is why a table alone gets no verdict.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from dpaudit import audit_synthetic, audit_synthetic_table
from dpaudit.audit.synthetic.reference import GaussianMarginals, LaplaceMarginals
from experiments.census import census

_GENERATORS = {"laplace": LaplaceMarginals, "gaussian": GaussianMarginals}


def run(*, quick: bool, seed: int) -> pd.DataFrame:
    """One row for each generator and ε. The same seed gives the same frame."""
    rng = np.random.default_rng(seed)
    table = census(600 if quick else 2000, rng)[["occupation", "income"]]
    real, holdout = table[::2], table[1::2]
    domain: dict[Hashable, list[Any]] = {
        "occupation": [f"occupation {number}" for number in range(14)],
        "income": ["<=50K", ">50K"],
    }
    rows = []
    for name, kind in _GENERATORS.items():
        for epsilon in (0.25, 4.0) if quick else (0.1, 0.25, 0.5, 1.0, 2.0, 4.0):
            generator = kind(domain, epsilon, rows=len(real))
            claim, runs = generator.claim, 150 if quick else 2500
            targeted = audit_synthetic(generator, real, claim, runs=runs, seed=seed)
            alone = audit_synthetic_table(generator(real, rng), real, holdout, claim, seed=seed)
            attack, utility = targeted.measurements[0], alone.details["utility"]
            rows.append(
                {
                    "generator": name,
                    "epsilon": epsilon,
                    "marginal_distance": np.mean([one["distance"] for one in utility["marginals"]]),
                    "pair_distance": utility["pairs"][0]["distance"],
                    "table_membership_auc": alone.auc,
                    "targeted_tpr": attack.tpr,
                    "targeted_fpr": attack.fpr,
                    "epsilon_lower": targeted.epsilon_lower,
                    "epsilon_ceiling": targeted.epsilon_ceiling,
                    "verdict": str(targeted.verdict),
                }
            )
    return pd.DataFrame(rows)
