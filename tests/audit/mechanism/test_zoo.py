import pytest

from dpaudit import Verdict
from tests.audit.mechanism import zoo


@pytest.mark.parametrize("name", zoo.CORRECT)
def test_a_correct_mechanism_is_not_accused(name):
    animal = zoo.CORRECT[name]
    report = animal.audit()
    assert report.verdict is Verdict.NOT_REFUTED, str(report)
    assert report.runs <= animal.most_runs


@pytest.mark.parametrize("name", zoo.BROKEN)
def test_a_broken_mechanism_is_caught_and_its_cause_named(name):
    animal = zoo.BROKEN[name]
    report = animal.audit()
    assert report.verdict is Verdict.VIOLATED, str(report)
    assert report.findings[0].cause in animal.causes, str(report)
    assert report.runs <= animal.most_runs


def test_a_chance_event_in_the_tail_does_not_outbid_a_value_without_noise():
    assert zoo.BROKEN["rarely_skips_the_noise"].audit(seed=2).verdict is Verdict.VIOLATED
