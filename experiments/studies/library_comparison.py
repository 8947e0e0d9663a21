"""The error of each library's private mean against ε and n, beside the audit's verdict."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from dpaudit import Claim, InputError, audit_mechanism
from experiments import estimates
from experiments.run import Row, Run
from experiments.studies import means
from experiments.studies.means import Floats, Library

EPSILONS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
SIZES = (10, 30, 100, 300, 1000, 3000, 10_000)
EPSILON, SIZE = 1.0, 1000
"""Each stays at this while the other varies."""
WEIGHT_BOUNDS = (0.0, 200.0)
# A secure library gives new outputs in every run, so a false accusation must be rare.
CONFIDENCE = 0.999
_AUDITED_ROWS = 100


def measure(run: Run) -> Iterator[Row]:
    """One row for each library, upper bound, ε and n. The audit's columns are for ε = 1."""
    releases, runs = (30, 1500) if run.quick else (2000, 40_000)
    values, (lower, fixed) = _values(run)
    sizes = sorted({min(size, len(values)) for size in SIZES})
    cases = [("epsilon", epsilon, min(SIZE, len(values))) for epsilon in EPSILONS]
    cases += [("n", EPSILON, size) for size in sizes]
    run.parameters |= {
        "epsilons": EPSILONS,
        "sizes": sizes,
        "bounds": (lower, fixed),
        "releases": releases,
        "audit_epsilon": EPSILON,
        "audit_runs": runs,
        "confidence": CONFIDENCE,
    }
    for library in means.installed(run):
        for bound, upper in (("fixed", fixed), ("max(data)", None)):
            rng = run.rng(library.name, bound)
            seeding = {"rng": rng} if library.seeded else {}
            release = partial(library.mean, size=releases, lower=lower, upper=upper, **seeding)
            with run.timed(f"{library.name}, upper bound {bound}"):
                judged = audit(library, values, (lower, fixed), upper, runs, rng)
                for varied, epsilon, size in cases:
                    errors = release(values[:size], epsilon=epsilon) - values[:size].mean()
                    yield {
                        "library": library.name,
                        "seeded": library.seeded,
                        "neighbours": library.neighbours,
                        "upper_bound": bound,
                        "varied": varied,
                        "epsilon": epsilon,
                        "n": size,
                        **estimates.mean("absolute_error", np.abs(errors)),
                        "spread": errors.std(ddof=1),
                        "bias": errors.mean(),
                        **judged,
                    }


def weights(count: int, rng: np.random.Generator) -> Floats:
    """Body weights in kilograms."""
    return np.abs(rng.normal(70, 30, count)).round(1)


def audit(
    library: Library,
    values: Floats,
    bounds: tuple[float, float],
    upper: float | None,
    runs: int,
    rng: np.random.Generator,
) -> Row:
    """Records stay within `bounds`, so that no verdict rests on an absurd value."""
    report = audit_mechanism(
        library.mean,
        np.clip(values[:_AUDITED_ROWS], *bounds),
        Claim(EPSILON, neighbours=library.neighbours),
        bounds=bounds,
        arguments={"epsilon": EPSILON, "lower": bounds[0], "upper": upper},
        runs=runs,
        confidence=CONFIDENCE,
        seed=int(rng.integers(2**31)),
        workers=1,
    )
    return {
        "verdict": report.verdict,
        "cause": report.findings[0].cause if report.findings else None,
        "epsilon_lower": report.epsilon_lower,
        "epsilon_ceiling": report.epsilon_ceiling,
    }


def _values(run: Run) -> tuple[Floats, tuple[float, float]]:
    """The values in random order, so that the first n are a sample, and their fixed bounds."""
    rng, table = run.rng("values"), run.table
    if table is None:
        return weights(SIZES[-1], rng), WEIGHT_BOUNDS
    if len(table.columns) > 1:
        raise InputError("library-comparison takes the mean of one column. Give one --column.")
    (name,) = table.columns
    values = rng.permutation(table.source.numbers(name))
    if not 0 < np.ptp(values) < 1e100:
        raise InputError(f"The values of {name!r} must differ, and be finite and below 1e100.")
    lower, upper = table.bounds or _round_bounds(values)
    if (fewest := values[: SIZES[0]]).max() <= lower:
        raise InputError(
            f"In a sample of {len(fewest)} values of {name!r}, none lies above the lower bound of "
            f"{lower:g}, so max(data) cannot be an upper one. Give --bounds that start lower."
        )
    return values, (lower, upper)


def _round_bounds(values: Floats) -> tuple[float, float]:
    """Round numbers just beyond the values, as an analyst might have guessed them."""
    unit = 10.0 ** math.floor(math.log10(np.ptp(values)))
    return unit * (math.ceil(values.min() / unit) - 1), unit * (math.floor(values.max() / unit) + 1)
