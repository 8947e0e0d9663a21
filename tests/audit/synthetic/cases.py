"""Every generator that the tests and the examples have, for `make zoo`."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from dpaudit import Claim, audit_synthetic
from dpaudit.audit.runtime.targets import load_target
from dpaudit.teaching import GaussianMarginals, LaplaceMarginals, PateLabels
from experiments.marginals import Mst
from experiments.zoo import Case
from tests.audit.synthetic import notes, zoo

EXAMPLES = Path(__file__).parents[3] / "examples"
PUBLIC = {"sex": ["Female", "Male"], "income": ["<=50K", ">50K"]}
ONE, REPLACE = Claim(epsilon=1), Claim(epsilon=1, neighbours="replace")
GAUSSIAN = Claim(epsilon=1, delta=1e-5)
WITH_DELTA = Claim(epsilon=1, delta=1e-6)
HALF = Claim(gdp=0.5)


def _sample(column, categories):
    counts = column.value_counts().reindex(categories, fill_value=0).to_numpy()
    weights = np.maximum(counts + np.random.laplace(scale=2, size=len(counts)), 1e-9)
    return np.random.choice(categories, size=500, p=weights / weights.sum())


def marginals_public_domain(table):
    return pd.DataFrame({name: _sample(table[name], values) for name, values in PUBLIC.items()})


def marginals_domain_from_data(table):
    return pd.DataFrame({name: _sample(table[name], table[name].unique()) for name in PUBLIC})


def example(name):
    return load_target(f"{EXAMPLES}/synthetic/generators.py:{name}")


def people(*columns):
    return zoo.people(*columns, rows=16)


_rng = np.random.default_rng(0)
CENSUS = pd.DataFrame({name: _rng.choice(v, 16, p=[0.7, 0.3]) for name, v in PUBLIC.items()})
PATIENTS = pd.read_csv(EXAMPLES / "data" / "patients.csv")[["sex", "region"]]
TWO, THREE = people("colour", "kind"), people("colour", "kind", "side")
BITS = pd.DataFrame(_rng.integers(2, size=(16, 2)), columns=["a", "b"])
SENTENCES, FILLED = notes.table(16, 0), notes.table(16, 0, notes.from_templates)


def case(name, broken, generate, table, runs, claim=ONE, **options):
    def audit(seed):
        settings = {"runs": runs, "seed": seed, "confidence": 0.999, "workers": 1}
        return audit_synthetic(generate, table, claim, **settings, **options)

    return Case(name, broken, audit)


def correct(name, table, claim=ONE, **options):
    return case(name, False, getattr(zoo, name), table, 600, claim, **options)


def broken(name, table, runs, claim=ONE):
    return case(name, True, getattr(zoo, name), table, runs, claim)


def short_of_noise(share):
    """A default audit, which the trace ends."""
    laplace, gaussian = partial(zoo.marginals, epsilon=1 / share), zoo.gaussian_marginals
    name = f"{share:.0%} of the noise"
    yield case(f"marginals, {name}", True, laplace, people("colour", "age"), None)
    yield case(
        f"gaussian_marginals, {name}", True, partial(gaussian, share=share), TWO, None, GAUSSIAN
    )


def in_a_black_box(name, generate, table, claim=HALF):
    """`generate` has all of its noise at a `share` of 1."""
    for share, runs in (1.0, 800), (0.5, 1200):
        title, one = f"{name}, black box, {share:.0%} of the noise", partial(generate, share=share)
        yield case(title, share < 1, one, table, runs, claim, black_box=True)


def mst(table, rng, share):
    return Mst((2, 2), 0.5, share)(table, rng)


def with_its_twin(generator, runs):
    name, twin = type(generator).__name__, generator.broken_twin()
    yield case(name, False, generator, CENSUS, 600, generator.claim)
    yield case(f"{name}.broken_twin", True, twin, CENSUS, runs, generator.claim)


CASES = [
    correct("marginals", people("colour", "age")),
    correct("buckets_and_mutates", people("colour")),
    correct("refuses_unknown_values", TWO, domain="observed"),
    correct("same_size", TWO, REPLACE),
    correct("noisy_size", TWO),
    correct("stable_histogram", TWO, WITH_DELTA),
    correct("fixed_seed_for_sampling", TWO),
    correct("ignores_the_data", TWO),
    correct("gaussian_marginals", TWO, GAUSSIAN),
    correct("consistent_marginals", TWO),
    correct("private_structure", THREE),
    case(
        "private_structure, noisy max",
        False,
        partial(zoo.private_structure, selection="noisy max"),
        THREE,
        600,
    ),
    correct("text_from_a_vocabulary", SENTENCES),
    correct("text_from_templates", FILLED),
    case("marginals_public_domain", False, marginals_public_domain, CENSUS, 600),
    case("public_categories", False, example("public_categories"), PATIENTS, 600),
    broken("categories_from_data", TWO, 400),
    broken("range_from_data", people("age", "kind"), 400),
    broken("bins_from_data", people("age"), 600),
    broken("noise_on_filled_cells", TWO, 800),
    broken("threshold_without_noise", TWO, 800),
    broken("one_hot_from_data", TWO, 200),
    broken("resamples", TWO, 200),
    broken("jitters", people("age", "kind", "weight"), 400, REPLACE),
    broken("copies_a_few", TWO, 800),
    broken("copies_rarely", TWO, 6000),
    broken("fixed_seed", TWO, 200),
    broken("fixed_seed_for_noise", TWO, 600),
    broken("whole_budget_per_column", THREE, 3000),
    broken("one_column_without_noise", TWO, 600),
    broken("correlation_without_noise", people("age", "weight"), 800),
    broken("structure_without_noise", THREE, 1000),
    broken("weights_up_rare_values", people("kind"), 400),
    broken("unclipped_mean", people("age"), 600),
    broken("casts_to_32_bits", people("age"), 600),
    broken("carries_one_word_over", SENTENCES, 400),
    broken("encodes_text", SENTENCES, 400),
    case("same_size, add-remove", True, zoo.same_size, TWO, 300),
    case("refuses_unknown_values, any domain", True, zoo.refuses_unknown_values, TWO, 500),
    case("marginals_domain_from_data", True, marginals_domain_from_data, CENSUS, 400),
    case("the example categories_from_data", True, example("categories_from_data"), PATIENTS, 400),
    case("edits_text, another column", True, partial(zoo.edits_text, column="x"), SENTENCES, 300),
    *(
        case(f"edits_text, {edit}", True, partial(zoo.edits_text, edit=edit), SENTENCES, 300)
        for edit in notes.EDITS
    ),
    *in_a_black_box("mst", mst, BITS),
    *in_a_black_box("gaussian_joint", zoo.gaussian_joint, people("colour", "age")),
    *in_a_black_box("conditionals", zoo.conditionals, THREE),
    *in_a_black_box("drops_rare_values", zoo.drops_rare_values, TWO),
    *in_a_black_box(
        "gaussian_mean", zoo.gaussian_mean, people("age"), Claim(gdp=0.5, neighbours="replace")
    ),
    *short_of_noise(0.5),
    *short_of_noise(0.8),
    *with_its_twin(LaplaceMarginals(PUBLIC), 5000),
    *with_its_twin(GaussianMarginals(PUBLIC), 2000),
    *with_its_twin(PateLabels(PUBLIC, label="income"), 2000),
]
