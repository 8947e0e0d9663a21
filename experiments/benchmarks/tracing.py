"""The time to a traced verdict, beside the runs that sampling would need.

python -m experiments.benchmarks.tracing [--quick]

Each target is audited twice: spending just its claim, and spending 3% more, or twice its δ.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit import Claim, audit_mechanism
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.engine.goal import trials_to_refute

CONFIDENCE = 0.999
Release = Callable[[Any, np.random.Generator], Any]


@dataclass(frozen=True)
class Row:
    name: str
    release: Callable[[bool], Release]
    """The broken twin, or the correct one."""
    claim: Claim
    rates: tuple[float, float]
    """Of the best attack on the broken twin."""
    rows: int = 1000


def histogram(epsilon: float, *, bins: int = 100, seconds: float = 0, rows: int = 1000) -> Row:
    def release(broken: bool) -> Release:
        def noisy_counts(values: Any, rng: np.random.Generator) -> Any:
            time.sleep(seconds)
            places = (np.clip(values, 0, 99.999) * bins / 100).astype(int)
            scale = 1 / epsilon / (1.03 if broken else 1)
            return np.bincount(places, minlength=bins) + rng.laplace(0, scale, bins)

        return noisy_counts

    name = f"{bins:,} counts of {rows:,} rows, ε = {epsilon:g}" + f", {seconds:g} s a call" * bool(
        seconds
    )
    return Row(name, release, Claim(epsilon), (0.5, 0.5 / math.exp(1.03 * epsilon)), rows)


def keys(delta: float) -> Row:
    def release(broken: bool) -> Release:
        def over_threshold(values: Any, rng: np.random.Generator) -> Any:
            decades, counts = np.unique(values // 10, return_counts=True)
            noisy = counts + rng.laplace(size=len(counts))
            shown = noisy > 1 - math.log(2 * delta * (1 + broken))
            return dict(zip(decades[shown], noisy[shown], strict=True))

        return over_threshold

    return Row(f"keys over a threshold, δ = {delta:g}", release, Claim(1, delta), (2 * delta, 0))


def all_rows(quick: bool) -> Iterator[Row]:
    yield from (histogram(epsilon) for epsilon in (0.1, 1, 8, 20))
    yield from map(keys, (1e-5, 1e-10))
    yield from (histogram(8, bins=10**power) for power in range(3, 5 if quick else 6))
    yield from (histogram(8, rows=10**power) for power in range(4, 6 if quick else 7))
    if not quick:
        yield from (histogram(8, seconds=seconds) for seconds in (0.01, 1))


def traced(row: Row, broken: bool) -> str:
    values = np.random.default_rng(0).uniform(0, 100, row.rows)
    started = time.perf_counter(), time.process_time()
    report = audit_mechanism(
        row.release(broken), values, row.claim, confidence=CONFIDENCE, seed=1, workers=1
    )
    wall, processor = time.perf_counter() - started[0], time.process_time() - started[1]
    return f"{report.verdict}, {report.runs} runs, {wall:.1f} s ({processor:.1f} s of CPU)"


def sampled(row: Row) -> str:
    """With the best pair and attack given, and the whole share of the error."""
    level = Judge(row.claim, confidence=CONFIDENCE).level(1)
    trials = trials_to_refute(row.claim.curve, level, *row.rates)
    return f"{2 * trials:.1e}" if trials else "out of reach"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="Smaller sizes, and no slow target.")
    options = parser.parse_args()
    traced(histogram(1), broken=True)  # The first audit pays for imports.
    print("| Target | Correct twin | Broken twin | Least runs to refute by sampling |")
    print("| --- | --- | --- | --- |")
    for row in all_rows(options.quick):
        print(
            f"| {row.name} | {traced(row, False)} | {traced(row, True)} | {sampled(row)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
