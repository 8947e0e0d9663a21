import pickle

import dp_accounting as events
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld

from dpaudit import Claim, theory

FULL_BATCH = theory.dpsgd(1, 1, 1)
SURVEY = theory.randomized_response(0.5)

ADD_REMOVE = {
    "full batches": lambda: FULL_BATCH,
    "no noise": lambda: theory.dpsgd(0, 0.1, 3),
    "schedule": lambda: theory.dpsgd_schedule([(1, 1, 2), (2, 1, 1)]),
    "sample of all": lambda: theory.subsample(theory.laplace(1), 1),
    "sample": lambda: theory.subsample(theory.laplace(1), 0.1),
    "event": lambda: theory.from_event(events.GaussianDpEvent(1)),
    "distribution": lambda: theory.from_pld(pld.from_laplace_mechanism(10)),
    "calibrated": lambda: theory.calibrate_dpsgd(1, 10, advantage=0.1).curve,
    "claim": lambda: Claim(gdp=1).curve,
    "with a Gaussian": lambda: theory.compose(iter([theory.gdp(1), FULL_BATCH])),
    "composed twice": lambda: theory.compose(
        [(theory.compose([(theory.laplace(1), 2)]).for_neighbours("add-remove"), 2)]
    ),
    "sampled group": lambda: theory.subsample(FULL_BATCH.group(2), 0.5),
    "saved": lambda: pickle.loads(pickle.dumps(FULL_BATCH)),
}


def covered(curve):
    return [name for name in ("add-remove", "replace") if curve.holds_for(name)]


@pytest.mark.parametrize("way", ADD_REMOVE)
def test_a_curve_for_adding_a_record_covers_replacing_one_only_as_a_pair(way):
    curve = ADD_REMOVE[way]()
    assert covered(curve) == covered(curve.group(1)) == ["add-remove"]
    assert covered(curve.group(2)) == ["add-remove", "replace"]


def test_a_curve_for_replacing_says_nothing_of_adding():
    event = theory.from_event(events.RandomizedResponseDpEvent(0.5, 2))
    stated = theory.from_pld(pld.from_laplace_mechanism(10), "replace")
    for curve in (SURVEY, SURVEY.group(2), event, stated, Claim(1, neighbours="replace").curve):
        assert covered(curve) == ["replace"]


def test_a_composition_holds_for_what_all_its_parts_do():
    assert covered(theory.compose([theory.gdp(1), theory.laplace(1)])) == ["add-remove", "replace"]
    assert covered(theory.compose([FULL_BATCH.group(2), SURVEY])) == ["replace"]
    assert covered(theory.compose([(FULL_BATCH, 0), SURVEY])) == ["replace"]
    for mixed in (theory.compose([FULL_BATCH, SURVEY]), theory.subsample(SURVEY, 0.5)):
        assert covered(mixed) == [] and mixed.holds_for("zero-out")
    with pytest.raises(theory.ParameterError, match="different neighbours"):
        theory.compose([FULL_BATCH, Claim(1, neighbours="one-answer").curve])


def test_neighbours_cannot_be_relabelled():
    with pytest.raises(theory.ParameterError, match="holds for add-remove"):
        FULL_BATCH.for_neighbours("replace")
