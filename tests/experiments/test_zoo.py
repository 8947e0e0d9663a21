import pytest

from experiments.zoo.table import Outcome, Row, summary


def row(broken, verdicts, is_open=False):
    return Row("mechanism", "f", broken, is_open, [Outcome(one, 100, 1.0) for one in verdicts])


@pytest.mark.parametrize(
    ("one", "meets"),
    [
        (row(False, ["not_refuted"] * 9 + ["inconclusive"]), True),
        (row(False, ["not_refuted"] * 9 + ["violated"]), False),
        (row(False, ["not_refuted"] * 9 + ["failed"]), False),
        (row(True, ["violated"] * 9 + ["not_refuted"]), True),
        (row(True, ["violated"] * 8 + ["inconclusive"] * 2), False),
        (row(True, ["not_refuted"] * 10, is_open=True), True),
    ],
)
def test_no_correct_program_is_accused_and_nine_seeds_in_ten_catch_a_broken_one(one, meets):
    assert one.meets_target is meets
    assert ("misses the target" in str(one)) is not meets


def test_the_summary_counts_programs_that_may_stay_open_apart():
    rows = [row(False, ["not_refuted"]), row(True, ["violated"]), row(True, ["not_refuted"], True)]
    assert summary(rows).endswith("| mechanism | 1 | 0 of 1 audits | 1 | 1 of 1 audits | 1 |")
