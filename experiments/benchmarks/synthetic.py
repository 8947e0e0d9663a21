"""Verdicts on known generators, and the time and memory of the audit of a table alone.

python -m experiments.benchmarks.synthetic [--quick] [--data FILE] [--seed N] [PART]

PART is generators, tables or black-box. The last takes minutes, and runs only by name.
FILE needs the columns sex and income, as the Adult file has. The default is a simulated census.
"""

import argparse
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpaudit import Claim, audit_synthetic, audit_synthetic_table, theory
from dpaudit.audit.data.tables import read_table
from dpaudit.teaching import GaussianMarginals, LaplaceMarginals, PateLabels
from experiments.census import ADULT_ROWS, census
from experiments.marginals import Mst

COLUMNS = ["sex", "income"]
COPIED = 0.02
SEEDS = 10


def marginals(
    categories: dict[Hashable, list[Any]] | None, table: pd.DataFrame, scale: float = 2.0
) -> pd.DataFrame:
    """Noisy counts in everyday pandas, over public categories or else over those in the table."""
    columns = {}
    for name in COLUMNS:
        counts = table[name].value_counts()
        if categories is not None:
            counts = counts.reindex(categories[name], fill_value=0)
        weights = np.maximum(counts.to_numpy() + np.random.laplace(0, scale, len(counts)), 1e-9)
        columns[name] = np.random.choice(counts.index, 500, p=weights / weights.sum())
    return pd.DataFrame(columns)


def verdicts(table: pd.DataFrame, seed: int, quick: bool) -> None:
    """The first three run with no flags. The others get a fixed number of fits."""
    table = table[COLUMNS]
    domain: dict[Hashable, list[Any]] = {name: sorted(set(table[name])) for name in COLUMNS}

    def line(
        name: str, generate: Callable[..., Any], claim: Claim, runs: int | None, target: str
    ) -> None:
        started = time.perf_counter()
        runs = 600 if quick else runs
        report = audit_synthetic(generate, table, claim, runs=runs, seed=seed)
        causes = "".join(f" ({finding.cause})" for finding in report.findings)
        bound = "" if report.epsilon_lower is None else f", ε ≥ {report.epsilon_lower:.2f}"
        print(
            f"{name}: {report.verdict}{causes}{bound}, {report.runs:,} "
            f"fits, {time.perf_counter() - started:.0f} s (target: {target})",
            flush=True,
        )

    one = Claim(epsilon=1)
    line("Public categories", partial(marginals, domain), one, None, "not_refuted, under 60 s")
    line("Categories from the data", partial(marginals, None), one, None, "violated, under 60 s")
    short = partial(marginals, domain, scale=1.6)
    line("20% too little noise", short, one, None, "violated, in about 50 fits")
    for name, generator, runs, bound in (
        ("Laplace marginals", LaplaceMarginals(domain), 5000, ", ε ≥ 0.5"),
        ("Gaussian marginals", GaussianMarginals(domain), 2000, ""),
        ("PATE labels", PateLabels(domain, label="income"), 2000, ""),
    ):
        line(name, generator, generator.claim, runs, f"not_refuted{bound}")
        line(f"{name}, broken twin", generator.broken_twin(), generator.claim, runs, "violated")


def black_box(table: pd.DataFrame, seeds: range, quick: bool) -> None:
    """How often too little noise is refuted, and how near the bounds come to the claims."""
    table = table[COLUMNS]
    domain: dict[Hashable, Any] = {name: sorted(set(table[name])) for name in COLUMNS}
    bits = pd.DataFrame(np.random.default_rng(0).integers(2, size=(100, 3)), columns=list("abc"))
    half, published, pate = Claim(gdp=0.5), Claim(gdp=0.45), PateLabels(domain, label="income")

    def gaussian(noise: float) -> GaussianMarginals:
        return GaussianMarginals(domain, theory.gdp(0.5 / noise).epsilon(1e-5))

    rows: list[tuple[str, Callable[..., Any], pd.DataFrame, Claim, int | None, float]] = [
        ("MST, single columns", Mst((2, 2, 2), 0.45, pairs=False), bits, published, 10_000, 0.95),
        ("Gaussian marginals, 25% too little noise", gaussian(0.75), table, half, None, 0.999),
        ("Gaussian marginals", gaussian(1), table, half, None, 0.999),
        ("PATE labels", pate, table, pate.claim, 2000, 0.999),
        ("MST", Mst((2, 2, 2), 0.45), bits, published, 5000, 0.95),
    ]
    for name, generate, real, claim, runs, confidence in rows:
        audit = partial(audit_synthetic, black_box=True, confidence=confidence, workers=1)
        reports = [audit(generate, real, claim, runs=600 if quick else runs, seed=s) for s in seeds]
        found = [report.tightness for report in reports if report.tightness]
        bounds = [t.mu_lower for t in found] if claim.gdp else [r.epsilon_lower for r in reports]
        print(
            f"{name}, at {confidence:.1%}: {dict(Counter(str(one.verdict) for one in reports))}"
            f"\n  fits: {sorted(report.runs for report in reports)}"
            f"\n  {'μ' if claim.gdp else 'ε'} at least: {sorted(round(b or 0, 3) for b in bounds)}"
            f"\n  share of the advantage: {sorted(round(t.share or 0, 2) for t in found)}",
            flush=True,
        )


def tables_alone(table: pd.DataFrame, rng: np.random.Generator) -> tuple[float, float, float]:
    """Seconds, peak MB, and the TPR at an FPR of 0.1% where a few rows are near copies."""
    table = table.iloc[rng.permutation(len(table))]
    real, holdout = table[len(table) // 4 :], table[: len(table) // 4]
    copies = real[: int(COPIED * len(real))].copy()
    number = copies.select_dtypes("number").nunique().idxmax()
    copies[number] = copies[number] * rng.normal(1, 0.001, len(copies))
    shuffled = {
        name: column.sample(frac=1, random_state=rng).array for name, column in table.items()
    }
    synthetic = pd.concat([pd.DataFrame(shuffled), copies])
    audit = partial(audit_synthetic_table, synthetic, real, Claim(epsilon=1), holdout=holdout)
    started = time.perf_counter()
    report = audit()
    seconds = time.perf_counter() - started
    tracemalloc.start()  # In a run of its own, since tracing slows it.
    audit()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6, report.measurements[-1].tpr


def enlarged(table: pd.DataFrame, times: int, rng: np.random.Generator) -> pd.DataFrame:
    """More rows like these. Numbers are dealt afresh, so that the rows are no duplicates."""
    larger = pd.concat([table] * times, ignore_index=True)
    for name in larger.select_dtypes("number"):
        larger[name] = rng.permutation(larger[name].to_numpy())
    return larger


def scaling(table: pd.DataFrame, seed: int) -> None:
    rng = np.random.default_rng(seed)
    tables_alone(table[:500], rng)  # Imports belong to neither size.
    small, large = tables_alone(table, rng), tables_alone(enlarged(table, 10, rng), rng)
    growth = f"{large[0] / small[0]:.1f}× the time and {large[1] / small[1]:.1f}× the memory"
    for rows, (seconds, peak, tpr), target in (
        (len(table), small, "target: under 60 s"),
        (10 * len(table), large, f"{growth}; quadratic growth would be 100×"),
    ):
        print(
            f"Tables alone, {rows:,} rows: {seconds:.1f} s, {peak:.0f} MB, TPR {tpr:.1%} at an FPR "
            f"of 0.1% with {COPIED:.0%} of the rows copied ({target})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["generators", "tables", "black-box"])
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    table = read_table(options.data).frame if options.data else census(ADULT_ROWS, rng)
    table = table[:1000] if options.quick else table
    if options.part == "black-box":
        seeds = range(options.seed + 1, options.seed + 1 + (1 if options.quick else SEEDS))
        black_box(table[:1000], seeds, options.quick)
    if options.part in (None, "generators"):
        verdicts(table, options.seed, options.quick)
    if options.part in (None, "tables"):
        scaling(table, options.seed)


if __name__ == "__main__":
    main()
