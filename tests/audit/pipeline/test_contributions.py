"""When the records that were left out of some steps have shown the clip norm of all."""

import numpy as np
import pytest

from dpaudit.audit.training.pipeline.contributions import Contributions
from tests.audit.pipeline.located_cases import LOCATED
from tests.audit.pipeline.rank_cases import BY_ROWS, PIPELINES


class Steps(list):
    firsts = np.zeros(20, [("site", np.uint64)])


@pytest.mark.parametrize(
    ("moves", "is_sure"),
    [
        ([0.515, 0.3, 0.51501, 0.49], True),
        ([0.515], False),
        ([0.491, 0.3, 0.49], False),  # Records under the norm, alike by chance.
        ([0.515, 0.515, 0.49, 0.3, 0.5, 0.48, 0.2, 0.505], False),  # None reached it late.
    ],
)
def test_one_clip_norm_is_taken_for_granted_only_where_the_moves_show_it(moves, is_sure):
    found, mus = Contributions(np.full(20, np.nan), np.ones(20)), np.zeros(20)
    mus[: 2 * len(moves) : 2] = moves
    found.note(mus)
    assert found.is_one_norm(Steps(range(20))) == is_sure


def test_a_layer_that_canaries_saturate_is_measured_on_usual_records():
    """On this seed, every record that is first left out is a canary."""
    report = LOCATED["two_layers.py per_layer"][0].audit(8)
    assert [finding.cause for finding in report.findings] == ["clipping"]


@pytest.mark.parametrize("pipeline", BY_ROWS, ids=lambda one: one.name)
def test_a_person_who_weighs_a_quarter_more_is_left_out_by_their_own_coin(pipeline):
    pipeline.check()


def test_noise_that_follows_the_cohort_is_not_put_down_to_the_divisor():
    (finding,) = next(one for one in PIPELINES if "noise_by_cohort" in one.name).check().findings
    assert "size of the noise" in finding.message and "len(chosen)" in finding.location.code
