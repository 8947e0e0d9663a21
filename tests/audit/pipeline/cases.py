"""Whole pipelines, audited with their private file. Each `*cases.py` beside this adds more."""

import tempfile
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from dpaudit import Claim, audit_training, theory
from experiments.zoo import Case
from tests.audit.training.cases import AS_WRITTEN, CONFIDENCE, quick_start

SCRIPTS, DELTA = Path(__file__).parent / "scripts", 1e-5
USUAL = theory.dpsgd(2, 0.1, 40)


def people(seed, rows=600):
    rng = np.random.default_rng(seed)
    age = rng.integers(17, 80, rows)
    return pd.DataFrame(
        {
            "age": age,
            "education_num": rng.integers(1, 17, rows),
            "occupation": rng.choice(["clerk", "cook", "nurse", "welder"], rows),
            "hours_per_week": rng.integers(10, 60, rows),
            "client": np.arange(rows) % 150,
            "income": np.where(age + rng.normal(0, 10, rows) > 62, ">50K", "<=50K"),
        }
    )


@dataclass(frozen=True)
class Pipeline:
    """`cause` is that of the first finding, or None for correct code."""

    command: str
    claim: theory.Curve | float | None
    cause: str | None = None
    options: dict = field(default_factory=dict)
    folder: Path = SCRIPTS
    write: Callable | None = None
    """Makes the private file from its name and a seed, if that is not the table of people."""
    note: str = ""
    """Tells apart two claims for one command."""

    @property
    def name(self):
        options = (f"{key}={value}" for key, value in self.options.items())
        return " ".join([self.command, *options]) + self.note

    def audit(self, seed=1):
        script, *arguments = self.command.split()
        epsilon = self.claim.epsilon(DELTA) if isinstance(self.claim, theory.Curve) else self.claim
        options = {"data": "people.csv", "delta": DELTA, "confidence": CONFIDENCE, **self.options}
        with tempfile.TemporaryDirectory() as here, chdir(here), quick_start(seed):
            people(seed).to_csv("people.csv", index=False)
            if self.write:
                self.write(options["data"], seed)
            claim = epsilon and Claim(epsilon, DELTA)
            return audit_training(
                self.folder / script, claim, arguments=arguments, seed=seed, **options
            )

    def check(self):
        report = self.audit()
        assert report.verdict == ("violated" if self.cause else "not_refuted"), str(report)
        assert not self.cause or report.findings[0].cause == self.cause, str(report)
        return report


def cases_of(pipelines):
    return [Case(one.name, one.cause is not None, one.audit) for one in pipelines]


_NUMPY = {
    None: "correct only_adults sorted_by_age split stratified drawn_ahead count_then_choice "
    "single_coins skips_the_rest noise_drawn_ahead two_draws in_two_parts augmented capped "
    "public_rows",
    "noise": "a_little_low no_noise noise_only_where_there_is_a_gradient",
    "clipping": "unclipped",
    "domain": "categories_from_the_data",
    "unprotected-state": "centred_unsaved centred_saved scaled_by_the_range class_weights "
    "actual_batch_size stops_early best_checkpoint logs_the_loss",
    "sampling": "oversampled oversampled_by_age shuffled fixed_size start_of_a_shuffle filled_up",
    "composition": "noisy_centre two_fits",
    "randomness": "same_noise_each_step fixed_seed",
}
_FROM_A_FILE = {
    "correct": None,
    "centred_on_the_data": "unprotected-state",
    "best_checkpoint": "unprotected-state",
    "oversampled": "sampling",
    "four_fits": "composition",
}
PIPELINES = [
    *(
        Pipeline(f"with_numpy.py {variant}", USUAL, cause)
        for cause, variants in _NUMPY.items()
        for variant in variants.split()
    ),
    Pipeline("with_numpy.py noisy_centre accounted", theory.compose([USUAL, theory.laplace(0.5)])),
    Pipeline("with_numpy.py two_fits accounted", theory.dpsgd(2, 0.1, 80)),
    Pipeline("with_numpy.py better_of_two", theory.dpsgd(2, 0.1, 80), "unprotected-state"),
    Pipeline("with_numpy.py fixed_size accounted", theory.dpsgd(1, 0.1, 40)),
    Pipeline("two_layers.py", theory.dpsgd(2, 0.1, 20)),
    Pipeline("two_layers.py per_layer accounted", theory.dpsgd(2, 0.1, 20)),
    Pipeline("two_layers.py in_groups", theory.dpsgd(2, 0.1, 20), "clipping"),
    Pipeline("with_numpy.py stratified class_weights", USUAL, "unprotected-state"),
    Pipeline("two_additions.py 8", theory.gdp(2 / 8)),
    Pipeline("two_additions.py 7.76", theory.gdp(2 / 8), "noise"),
    Pipeline("with_numpy.py start_of_a_shuffle accounted", theory.dpsgd(1, 0.1, 40)),
    Pipeline("with_numpy.py honest_shuffle", theory.gdp(1)),
    Pipeline("with_numpy.py full_batch", theory.gdp(1)),
    Pipeline("with_numpy.py full_batch a_little_low", theory.gdp(1), "noise"),
    Pipeline("with_numpy.py logs_the_loss", USUAL, None, {"outputs": ["model.npz"]}),
    Pipeline("with_numpy.py correct", USUAL, "unprotected-state", {"outputs": ["-"]}),
    Pipeline("with_numpy.py correct", USUAL, None, {"secret_size": True, "outputs": ["model.npz"]}),
    Pipeline("with_numpy.py fixed_seed", USUAL, None, {"secret_seed": True}),
    # A record is in one leaf of the tree and in its three ancestors.
    Pipeline("correlated.py tree 8 1", theory.gdp(2 / 8)),
    Pipeline("correlated.py tree 7.76 1", theory.gdp(2 / 8), "noise"),
    # The columns of the banded matrix have a norm of 1, and do not overlap between passes.
    *(
        Pipeline(f"correlated.py {kind} {sigma} 2", theory.gdp(2**0.5 / 4), cause)
        for kind in ("banded", "matrix")
        for sigma, cause in ((4, None), (3.88, "noise"))
    ),
    *(
        Pipeline(f"from_a_file.py people.csv {variant}", 1.5, cause, folder=AS_WRITTEN)
        for variant, cause in _FROM_A_FILE.items()
    ),
    Pipeline(
        "from_a_file.py people.csv correct",
        1.5,
        "unprotected-state",
        {"secret_size": True},
        AS_WRITTEN,
    ),
    *(
        Pipeline(
            f"dp_fedavg.py people.csv client{flag}", 1.5, cause, {"unit": "client"}, AS_WRITTEN
        )
        for flag, cause in (("", None), (" --broken", "clipping"))
    ),
]
CASES = cases_of(PIPELINES)
