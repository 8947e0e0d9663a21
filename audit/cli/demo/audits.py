"""What the demo runs."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_diabetes

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.core.report import Report
from dpaudit.audit.mechanism.audit import audit_mechanism
from dpaudit.audit.training.audit import audit_training

_CONFIDENCE = 0.999
_RUNS = 100_000


def mean_age(ages: NDArray[np.float64]) -> float:
    """Replacing one age in [0, 100] moves the mean by at most 100 / n."""
    return float(np.clip(ages, 0, 100).mean() + np.random.laplace(scale=100 / len(ages)))


def mean_age_with_half_the_noise(ages: NDArray[np.float64]) -> float:
    """The same, with noise for a distance from the middle of the range, and not across it."""
    return float(np.clip(ages, 0, 100).mean() + np.random.laplace(scale=50 / len(ages)))


def demonstrations() -> dict[str, Callable[[Progress], Report]]:
    """Each audit, under a title that says what it is given."""
    return {
        "The mean age of 442 diabetes patients, with Laplace noise": partial(_release, mean_age),
        "The same mean, with half of the noise": partial(_release, mean_age_with_half_the_noise),
        "An Opacus script on handwritten digits": partial(_script, []),
        "The same script, with shuffled batches": partial(_script, ["--shuffle"]),
    }


def _release(release: Callable[[NDArray[np.float64]], float], progress: Progress) -> Report:
    ages = load_diabetes(scaled=False).data[:, 0]
    claim = Claim(epsilon=1, neighbours="replace")
    return audit_mechanism(
        release, ages, claim, runs=_RUNS, confidence=_CONFIDENCE, seed=0, progress=progress
    )


def _script(arguments: list[str], progress: Progress) -> Report:
    # The audit takes code inside a library for the library's, so the script runs from a copy.
    with tempfile.TemporaryDirectory() as folder:
        script = shutil.copy(Path(__file__).with_name("train_digits.py"), folder)
        return audit_training(
            script, arguments=arguments, confidence=_CONFIDENCE, seed=0, progress=progress
        )
