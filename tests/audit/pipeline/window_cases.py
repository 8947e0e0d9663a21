"""Runs that are replayed in part, and runs whose sums do not show their weights."""

from dpaudit import theory
from tests.audit.pipeline.cases import Pipeline, cases_of

WIDE = theory.dpsgd(2, 0.25, 20)


def using_its_batch(steps, variant, cause=None):
    """Every gradient is clipped along its input, and so is the same under other weights."""
    return Pipeline(f"uses_its_batch.py {steps} {variant}", theory.dpsgd(2, 0.1, steps), cause)


CASES = cases_of(
    [
        Pipeline("wide.py", WIDE),
        Pipeline("wide.py a_little_low", WIDE, "noise"),
        Pipeline("wide.py centred", WIDE, "unprotected-state"),
        Pipeline("wide.py smoothed", theory.gdp(20**0.5 / 2)),
        using_its_batch(20, "draws"),
        using_its_batch(20, "noisy_size"),
        using_its_batch(20, "actual_size", "unprotected-state"),
        using_its_batch(3100, "actual_size", "unprotected-state"),
    ]
)
