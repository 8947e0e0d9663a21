import numpy as np
import pytest
from sklearn.datasets import load_digits

from dpaudit.attacks.batches.copies import FieldView, Overlap, find_copies

PIXELS, DIGITS = load_digits(return_X_y=True)
ORDER = np.random.default_rng(0).permutation(len(DIGITS))


def table(*fields):
    return [FieldView(np.float32(f).reshape(len(f), -1), np.arange(len(f))) for f in fields]


def jittered(rows, seed):
    return rows + np.random.default_rng(seed).normal(0, 0.5, rows.shape)


@pytest.mark.parametrize(
    ("fields", "rows"),
    [
        ([PIXELS[500:510]], np.arange(500, 510)),
        ([PIXELS[ORDER]], ORDER),
        ([PIXELS[ORDER[:100]] * np.linspace(1, 9, 64) - 3], ORDER[:100]),
        ([np.log1p(PIXELS[700:1100, 20:30])], np.arange(700, 1100)),
        ([jittered(PIXELS[ORDER], 1)], ORDER),
        ([PIXELS[:, ::-1] * 0, DIGITS], np.arange(len(DIGITS))),
    ],
    ids=["slice", "shuffled", "rescaled", "some columns", "jittered", "labels alone"],
)
def test_a_copy_is_paired_with_its_original(fields, rows):
    found = find_copies(table(*fields), table(PIXELS, DIGITS))
    inside = found.first < len(rows)
    assert found.overlap is Overlap.SOME
    assert np.mean(rows[found.first[inside]] == found.second[inside]) > 0.99
    assert inside.sum() > 0.95 * len(rows)


def test_a_standardised_sample_of_a_few_whole_numbers_is_a_copy():
    rng = np.random.default_rng(2)
    people = rng.binomial([70, 15, 90], 0.4, (2500, 3))
    ours, theirs = people[rng.permutation(2000)[:500]], people[2000:]
    found = [
        find_copies(table((x - x.mean(0)) / x.std(0)), table(people[:2000])) for x in (ours, theirs)
    ]
    assert [one.overlap for one in found] == [Overlap.SOME, Overlap.NONE]


@pytest.mark.parametrize("cut", [20, 100, 300, 900])
@pytest.mark.parametrize("order", [np.arange(len(DIGITS)), ORDER, np.argsort(DIGITS)])
def test_two_parts_of_one_table_share_no_record(order, cut):
    first, second = (table(PIXELS[rows], DIGITS[rows]) for rows in np.split(order, [cut]))
    assert find_copies(first, second).overlap is Overlap.NONE


@pytest.mark.parametrize(("questions", "answers"), [(2, 3), (3, 8), (4, 6), (8, 8)])
@pytest.mark.parametrize("rows", [30, 300, 1000])
def test_rows_that_are_equal_by_chance_are_no_copies(questions, answers, rows):
    rng = np.random.default_rng(rows)
    for _ in range(3):
        surveys = [
            np.eye(answers)[rng.integers(answers, size=(n, questions))] for n in (rows, 1000)
        ]
        found = find_copies(*(table(one, np.arange(len(one)) % 10) for one in surveys))
        assert found.overlap <= (Overlap.UNKNOWN if answers**questions < 600 > rows else 0)
