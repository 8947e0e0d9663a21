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


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        ("rarely_skips_the_noise", 2),  # A chance event in the tail outbids the exact value.
        ("refuses_on_a_true_count", 5),  # The total's drift outweighs the refusal.
    ],
)
def test_a_fault_is_caught_on_a_seed_that_misleads_the_search(name, seed):
    assert zoo.BROKEN[name].audit(seed=seed).verdict is Verdict.VIOLATED
