"""Training in JAX, and correlated noise in every framework."""

from dpaudit import theory
from tests.audit.pipeline.cases import Pipeline, cases_of

USUAL, NO_DATA = theory.dpsgd(2, 0.1, 20), {"data": None}
_JAX = {
    None: ["correct", "optax", "fori_loop cond padded", "eager numpy_noise"],
    "noise": ["scan a_little_low hidden", "count_then_shuffle dropout clock a_little_low"],
    "sampling": ["optax shuffled", "choice"],
    "randomness": ["never_split", "one_key_for_all", "fixed_seed", "numpy_noise traced"],
}
# The columns of the banded matrix have a norm of 1, and do not overlap between two passes.
BANDED, TREE = theory.gdp(2**0.5 / 4), theory.gdp(2 / 8)
PIPELINES = [
    *(
        Pipeline(f"with_jax.py {variant}", USUAL, cause)
        for cause, variants in _JAX.items()
        for variant in variants
    ),
    Pipeline("with_jax.py one_key_for_both", USUAL, "randomness"),
    Pipeline("with_jax.py scan a_little_low", USUAL, "noise", NO_DATA),
    Pipeline("with_jax_privacy.py 3.88", BANDED, "noise"),
    Pipeline("with_jax_privacy.py 3.88 dense", BANDED, "noise"),
    Pipeline("with_jax_privacy.py 2 cyclic", theory.dpsgd(2, 0.25, 10)),
    Pipeline("correlated.py banded 3.88 2 drop_last", BANDED, "noise"),
    Pipeline("correlated.py buffered 4 2 large", BANDED),
    Pipeline("correlated.py buffered 3.88 2 torch", BANDED, "noise"),
    Pipeline("correlated.py banded 4 2 long", BANDED),
    Pipeline("correlated.py totals 8 1", TREE),
    Pipeline("correlated.py totals 7.76 1 large", TREE, "noise"),
    # Each of three groups has a coin in every third step.
    Pipeline("correlated.py banded 2 2 cyclic", theory.dpsgd(2, 1 / 3, 10)),
    Pipeline("correlated.py banded 1.94 2 cyclic", theory.dpsgd(2, 1 / 3, 10), "noise"),
]
CASES = cases_of(PIPELINES)
