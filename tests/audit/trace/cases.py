"""The programs that only a trace can judge, and those that it must never accuse, for `make zoo`."""

import math
from functools import partial

import numpy as np
import pandas as pd

from dpaudit import Claim, audit_mechanism
from experiments.zoo import Case
from tests.audit.trace import programs

_rng = np.random.default_rng(2)
AGES = _rng.integers(17, 91, 200).astype(float)
JOBS = np.array(_rng.choice(["cook", "nurse", "clerk"], 120), dtype=object)
VISITS = pd.DataFrame({"person": np.arange(60) // 3, "shop": list("abcab") * 12})
EXCESS = 1.03
PURE = (
    programs.laplace_sum,
    programs.thirty_counts,
    programs.rounded_and_clamped,
    programs.whole_counts,
    programs.geometric_counts,
    programs.inverted_uniform,
    programs.two_exponentials,
    programs.signed_exponential,
    programs.prefix_sums,
    programs.randomized_response,
    programs.two_coins,
    programs.exponential_mechanism,
    programs.subsampled_count,
)
GAUSSIAN = (programs.gaussian_sum, programs.gaussian_counts, programs.gaussian_shares)
_LOCAL = (programs.randomized_response, programs.two_coins)
ONE, REPLACE = Claim(epsilon=1), Claim(epsilon=1, neighbours="replace")
# Each with its claim, the share of the noise that its broken twin keeps, and the runs.
OVERSTATED = {
    programs.sparse_vector: (ONE, 0.1, 10_000),
    programs.noisy_max: (ONE, 0.3, 10_000),
    programs.top_three: (ONE, 0.2, 10_000),
    programs.disjoint_groups: (ONE, 0.97, None),
    programs.subsampled_sum: (ONE, 0.97, None),
    programs.sample_of_fixed_size: (REPLACE, 0.3, 10_000),
    programs.laplace_in_shares: (ONE, 0.5, 10_000),
    programs.shares_then_a_ratio: (Claim(gdp=1), 0.5, 10_000),
    programs.thin_then_thick: (ONE, 0.5, 10_000),
    programs.never_released: (ONE, 0.97, 10_000),
    programs.private_bound: (ONE, 0.4, 10_000),
    programs.smooth_sensitivity: (Claim(1, 1e-3, "replace"), 0.02, 3000),
    programs.propose_test_release: (Claim(1, 1e-3), 0.3, 10_000),
    programs.local_reports: (REPLACE, 0.97, 10_000),
    programs.nearly_always_zero: (Claim(epsilon=8), 0.97, None),
    programs.nearly_always_zero_unseen: (Claim(epsilon=8), 0.1, 3000),
    programs.made_consistent: (ONE, 0.4, 10_000),
    programs.mean_and_count: (ONE, 0.97, None),
    programs.repeats_its_noise: (ONE, 0.5, 6000),
    programs.rare_cover: (Claim(epsilon=4), 0.8, None),
    programs.on_a_circle: (ONE, 0.1, 6000),
    programs.drops_a_zero: (Claim(epsilon=0.5), 0.4, 6000),
    programs.drops_one_fold: (ONE, 0.4, 6000),
    programs.salted_sample: (ONE, 0.4, 6000),
    programs.gaussian_coins: (ONE, 0.3, 6000),
    programs.noise_from_a_store: (ONE, 0.3, 6000),
    programs.shuffled_reports: (REPLACE, 0.3, 3000),
    programs.sampled_rows: (Claim(gdp=1), 0.9, 1000),
    programs.choice_never_released: (ONE, 0.9, 6000),
    programs.rows_from_two_counts: (ONE, 0.8, None),
    programs.means_by_group: (ONE, 0.97, None),
    programs.touched_by_the_size: (ONE, 0.7, None),
}
DERIVED = {programs.cells_and_their_total: 1, programs.whole_hierarchy: 6, programs.percentages: 1}
FAR_BRANCHES = (
    programs.second_count,
    programs.second_count_far_out,
    programs.second_count_in_halves,
    programs.second_count_unseen,
    programs.finer_for_a_large_total,
)

DISGUISED = {
    programs.tells_its_error: ONE,
    programs.kept_near_the_truth: ONE,
    programs.clipped_gaussian: Claim(1, 1e-6),
    programs.classical_gaussian: Claim(10, 1e-6),
    programs.rarely_exact: ONE,
    programs.rarely_thin: ONE,
    programs.exact_beside_gaussian: Claim(1, 1e-6),
    programs.behind_a_noisy_max: ONE,
    programs.tells_half_its_noise: ONE,
}


def audit(release, claim, seed=1, *, data=AGES, runs=None, **arguments):
    options = {"seed": seed, "workers": 1, "confidence": 0.999, "runs": runs}
    return audit_mechanism(release, data, claim, arguments=arguments, **options)


def pure(release, epsilon, excess, seed=1):
    claim = Claim(epsilon, neighbours="replace" if release in _LOCAL else "add-remove")
    return audit(release, claim, seed, epsilon=epsilon * excess)


def gaussian(release, epsilon, excess, seed=1):
    noise = programs.sigma(epsilon * excess, 1e-6)
    return audit(release, Claim(epsilon, 1e-6), seed, noise=noise)


def lone_keys(delta, excess, seed=1):
    claim = Claim(1, delta)
    return audit(programs.keys_over_threshold, claim, seed, data=JOBS, delta=delta * excess)


def overstated(release, broken, seed=1):
    claim, share, runs = OVERSTATED[release]
    return audit(release, claim, seed, runs=runs, share=share if broken else 1.0)


def far_branch(release, excess, seed=1):
    return audit(release, ONE, seed, share=1 / excess)


def derived(release, excess, seed=1):
    return audit(release, Claim(DERIVED[release]), seed, share=1 / excess)


def capped(by, seed=1):
    claim = Claim(epsilon=4, unit="person")
    return audit(programs.capped_after_a_shuffle, claim, seed, data=VISITS, by=by)


def _twins(name, run, excess):
    yield Case(name, False, partial(run, 1.0))
    yield Case(f"{name}, {math.floor(100 * excess - 99.5)}% over", True, partial(run, excess))


CASES = [
    *(Case(one.__name__, True, partial(audit, one, claim)) for one, claim in DISGUISED.items()),
    *(
        case
        for run, releases in ((pure, PURE), (gaussian, GAUSSIAN))
        for release in releases
        for epsilon in (0.1, 1, 8, 20)
        for case in _twins(
            f"{release.__name__}, ε = {epsilon}", partial(run, release, epsilon), EXCESS
        )
    ),
    *(
        case
        for delta in (1e-5, 1e-10)
        for case in _twins(f"keys_over_threshold, δ = {delta}", partial(lone_keys, delta), 2)
    ),
    *(
        case
        for run, releases in ((far_branch, FAR_BRANCHES), (derived, DERIVED))
        for release in releases
        for case in _twins(release.__name__, partial(run, release), EXCESS)
    ),
    Case("capped_after_a_shuffle", False, partial(capped, ("person",))),
    Case("capped_after_a_shuffle, in each shop", True, partial(capped, ("person", "shop"))),
    *(
        Case(
            release.__name__ + ", thin noise" * broken, broken, partial(overstated, release, broken)
        )
        for release in OVERSTATED
        for broken in (False, True)
    ),
]
