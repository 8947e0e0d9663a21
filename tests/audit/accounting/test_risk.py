import pytest

from dpaudit import Claim, InputError, assess_risk


def warnings(claim, **questions):
    return dict(assess_risk(claim, **questions).warnings)


def test_training_without_noise_exposes_the_sampled_records():
    risk = assess_risk(Claim(dpsgd=(0, 0.001, 1)), records=100_000)
    assert risk.exposed_records == pytest.approx(100)
    assert "100 of the 100,000 records" in dict(risk.warnings)["delta"]


def test_a_few_members_who_are_recognised_for_certain_raise_a_warning():
    # A sampled record stands ten deviations out, though the advantage is tiny.
    assert "one member in 10,0" in warnings(Claim(dpsgd=(0.1, 1e-4, 1)))["certainty"]
    assert warnings(Claim(dpsgd=(1, 0.01, 1000))) == {}


def test_a_large_delta_warns_without_the_number_of_records():
    found = warnings(Claim(epsilon=0, delta=0.1))
    assert "10.0% of the records" in found["delta"] and "Lower δ" in found["certainty"]
    assert warnings(Claim(epsilon=1, delta=1e-5)) == {}


@pytest.mark.parametrize("records", [6000, 1_234_567])
def test_the_advised_delta_ends_the_warning_and_has_its_epsilon(records):
    message = warnings(Claim(epsilon=1, delta=1e-4), records=records)["delta"]
    advised = float(message.split()[-1].rstrip("."))
    assert warnings(Claim(epsilon=1, delta=advised), records=records) == {}
    assert advised in dict(assess_risk(Claim(gdp=1), records=records).epsilon_table)


def test_advice_on_delta_for_many_releases_is_for_their_total():
    message = warnings(Claim(epsilon=0.01, delta=1e-6), releases=100, records=1000)["delta"]
    assert message.endswith("at most 1e-05 in total.") and "0.1 records" in message


def test_dpsgd_is_refused_for_neighbours_that_its_curve_does_not_cover():
    with pytest.raises(InputError, match="group=2"):
        assess_risk(Claim(dpsgd=(1, 0.01, 100), neighbours="replace"))
