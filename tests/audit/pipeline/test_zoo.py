"""One pipeline for each kind of replay. The zoo benchmark runs them all."""

import pytest

from tests.audit.pipeline.cases import PIPELINES

CHOSEN = (
    "with_numpy.py stratified, with_numpy.py skips_the_rest, with_numpy.py count_then_choice, "
    "with_numpy.py augmented, with_numpy.py in_two_parts, with_numpy.py a_little_low, "
    "with_numpy.py unclipped, with_numpy.py noise_only_where_there_is_a_gradient, "
    "with_numpy.py oversampled_by_age, with_numpy.py shuffled, with_numpy.py better_of_two, "
    "with_numpy.py noisy_centre, with_numpy.py noisy_centre accounted, "
    "with_numpy.py fixed_size accounted, with_numpy.py full_batch a_little_low, "
    "with_numpy.py stratified class_weights, with_numpy.py capped, two_layers.py in_groups, "
    "two_layers.py per_layer accounted, with_numpy.py filled_up, with_numpy.py public_rows, "
    "two_additions.py 8, two_additions.py 7.76, with_numpy.py start_of_a_shuffle accounted, "
    "with_numpy.py same_noise_each_step, with_numpy.py fixed_seed, correlated.py tree 8 1, "
    "correlated.py banded 3.88 2, from_a_file.py people.csv correct, "
    "from_a_file.py people.csv four_fits, dp_fedavg.py people.csv client unit=client"
)


@pytest.mark.parametrize("name", CHOSEN.split(", "))
def test_each_pipeline_gets_its_verdict_and_cause(name):
    next(one for one in PIPELINES if one.name == name).check()
