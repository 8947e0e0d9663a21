"""The mechanism search beside DP-Sniper's published bounds, and its speed.

python -m experiments.benchmarks.mechanism [--quick] [--seeds N] [--workers N] [ROW ...]

The bounds are from Bichsel et al., "DP-Sniper" (2021), at 90% confidence and a nominal ε of 0.1.
The sparse vector variants are those of Lyu, Su and Li (2017), with a cut-off of 1.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from dpaudit import Claim, Report, Verdict, audit_mechanism
from dpaudit.audit.core.evidence import Counts
from dpaudit.audit.core.judge import Judge

EPSILON = 0.1
RUNS = 40_000_000
Array = NDArray[Any]


def laplace(rng: Generator, scale: float, shape: tuple[int, ...]) -> Array:
    """An exponential with a random sign, which NumPy draws faster than its own Laplace."""
    noise = rng.exponential(scale, shape)
    noise *= 2 * rng.integers(2, size=shape, dtype=bool).view(np.int8) - 1
    return noise


def single(answers: Array, size: int, rng: Generator) -> Array:
    return np.asarray(answers[0] + rng.laplace(scale=1 / EPSILON, size=size))


def histogram(scale: float, answers: Array, size: int, rng: Generator) -> Array:
    return np.asarray(answers + laplace(rng, scale, (size, len(answers))))


def prefix_sum(answers: Array, size: int, rng: Generator) -> Array:
    return np.cumsum(histogram(1 / EPSILON, answers, size, rng), axis=1)


def noisy_max(variant: int, answers: Array, size: int, rng: Generator) -> Array:
    shape, scale = (size, len(answers)), 2 / EPSILON
    noisy = answers + (laplace(rng, scale, shape) if variant % 2 else rng.exponential(scale, shape))
    return np.asarray(noisy.argmax(axis=1) if variant <= 2 else noisy.max(axis=1))


def sparse_vector(variant: int, answers: Array, size: int, rng: Generator) -> Array:
    """1 for above the threshold, 0 for below, and -1 after the stop.

    Variant 3 gives the noisy value for above, minus infinity for below, and NaN after the stop.
    """
    threshold_scale = (4 if variant == 4 else 2) / EPSILON
    query_scale = {1: 4, 2: 4, 3: 2, 4: 4 / 3, 5: 0, 6: 2}[variant] / EPSILON
    threshold = (0.5 if variant == 1 else 1.0) + laplace(rng, threshold_scale, (size, 1))
    noisy = histogram(query_scale, answers, size, rng) if query_scale else answers
    above = noisy >= threshold
    if variant >= 5:
        return np.asarray(above)
    # Row k is the output that stops at answer k. The last never stops.
    outputs = 2 * np.eye(len(answers) + 1, len(answers), dtype=np.int8)
    outputs -= np.triu(np.ones_like(outputs))
    first = np.column_stack([above, np.ones(size, dtype=bool)]).argmax(axis=1)
    symbols = outputs.take(first, axis=0)
    if variant == 3:
        return np.where(symbols < 0, np.nan, np.where(above, noisy, -np.inf))
    return np.asarray(symbols)


@dataclass(frozen=True)
class Row:
    """One line of the published table."""

    mechanism: Callable[..., Array]
    length: int
    neighbours: str
    published: float
    private: bool = False
    floating_point: bool = False


ONE, ALL = "one-answer", "all-answers"
ROWS = {
    "laplace": Row(single, 1, ONE, 0.0976, private=True),
    "histogram1": Row(partial(histogram, 1 / EPSILON), 5, ONE, 0.0978, private=True),
    "histogram2": Row(partial(histogram, EPSILON), 5, ONE, 4.60),
    "max1": Row(partial(noisy_max, 1), 5, ALL, 0.0925, private=True),
    "max2": Row(partial(noisy_max, 2), 5, ALL, 0.0979, private=True),
    "max3": Row(partial(noisy_max, 3), 5, ALL, 0.2488),
    "max4": Row(partial(noisy_max, 4), 5, ALL, 0.3534),
    "svt1": Row(partial(sparse_vector, 1), 10, ALL, 0.0858, private=True),
    "svt2": Row(partial(sparse_vector, 2), 10, ALL, 0.0859, private=True),
    "svt3": Row(partial(sparse_vector, 3), 10, ALL, 0.1822),
    "svt4": Row(partial(sparse_vector, 4), 10, ALL, 0.1696),
    "svt5": Row(partial(sparse_vector, 5), 10, ALL, 1.76),
    "svt6": Row(partial(sparse_vector, 6), 10, ALL, 0.272),
    "prefix-sum": Row(prefix_sum, 10, ALL, 0.5774),
    "floating-point": Row(single, 1, ONE, 0.252, floating_point=True),
}


def audit_row(row: Row, runs: int, seed: int, workers: int | None) -> Report:
    return audit_mechanism(
        row.mechanism,
        np.ones(row.length),
        Claim(epsilon=EPSILON, neighbours=row.neighbours),
        runs=runs,
        floating_point=row.floating_point,
        black_box=True,
        confidence=0.9,
        seed=seed,
        workers=workers,
    )


def table_row(row: Row, runs: int, seeds: range, workers: int | None) -> str:
    started = time.perf_counter()
    reports = [audit_row(row, runs, seed, workers) for seed in seeds]
    seconds = (time.perf_counter() - started) / len(seeds)
    bounds = np.array([report.epsilon_lower or 0.0 for report in reports])
    line = (
        f"median ε ≥ {np.median(bounds):.4f}, least {bounds.min():.4f}; "
        f"{np.sum(bounds >= 0.9 * row.published)} of {len(seeds)} seeds reach 90% of DP-Sniper's "
        f"{row.published:g}; {runs:,} runs and {seconds:.0f} s each"
    )
    if row.private:
        line += f"; {sum(refuted_at(0.999, report) for report in reports)} refuted at 99.9%"
    return line


def refuted_at(confidence: float, report: Report) -> bool:
    """The report's own confirming runs, judged at another confidence."""
    seen = report.measurements[0]
    hits = round(seen.tpr * seen.members), round(seen.fpr * seen.non_members)
    counts = Counts(hits[0], seen.members, hits[1], seen.non_members)
    judge = Judge(report.claim, confidence=confidence)
    return judge.weigh(counts, share=1, attack=seen.attack).refuted


def thin_sum(values: Array) -> float:
    return float(np.clip(values, 0, 100).sum() + np.random.laplace(scale=85))


def thin_noise(seed: int, workers: int | None) -> str:
    started = time.perf_counter()
    report = audit_mechanism(
        thin_sum,
        _ages(),
        Claim(epsilon=1),
        black_box=True,
        confidence=0.999,
        seed=seed,
        workers=workers,
    )
    return (
        f"{report.verdict} at 99.9% (target {Verdict.VIOLATED}), ε ≥ {report.epsilon_lower:.3f} "
        f"of a true 1.176, {time.perf_counter() - started:.1f} s"
    )


def time_in_target(seed: int, workers: int | None) -> str:
    """In one process, whatever `workers` is, so that the two times can be compared."""
    inside = [0.0]

    def release(values: Array, rng: Generator) -> float:
        started = time.perf_counter()
        answer = float(min(len(values), 10**6) + rng.laplace())
        while (now := time.perf_counter()) < started + 20e-6:
            pass
        inside[0] += now - started
        return answer

    started = time.perf_counter()
    report = audit_mechanism(
        release, _ages(), Claim(epsilon=1), black_box=True, seed=seed, workers=1
    )
    seconds = time.perf_counter() - started
    return f"{inside[0] / seconds:.0%} (target 50%) of {seconds:.1f} s, {report.runs:,} runs"


def _ages() -> Array:
    return np.random.default_rng(0).integers(18, 90, 200).astype(float)


OTHERS = {"thin-noise": thin_noise, "time-in-target": time_in_target}


def main() -> None:
    parser = argparse.ArgumentParser(description="The mechanism search beside DP-Sniper.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join([*ROWS, *OTHERS]))
    parser.add_argument("--quick", action="store_true", help="1%% of the runs: bounds fall short")
    parser.add_argument("--seeds", type=int, help="for each row of the table: 10, or 1 if quick")
    parser.add_argument("--seed", type=int, default=1, help="the first")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    if unknown := set(options.rows) - {*ROWS, *OTHERS}:
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    runs = RUNS // 100 if options.quick else RUNS
    seeds = range(options.seed, options.seed + (options.seeds or (1 if options.quick else 10)))
    for name in options.rows or [*ROWS, *OTHERS]:
        if name in ROWS:
            line = table_row(ROWS[name], runs, seeds, options.workers)
        else:
            line = OTHERS[name](options.seed, options.workers)
        print(f"{name:15} {line}", flush=True)


if __name__ == "__main__":
    main()
