from collections import Counter

import numpy as np
import pandas as pd
import pytest

from dpaudit import Claim, Verdict, audit_synthetic
from tests.audit.synthetic import notes

TABLE, PUBLIC = notes.table(40, 0), notes.VOCABULARY[:80]


def audit(generate, runs, neighbours="add-remove"):
    settings = {"seed": 0, "confidence": 0.999, "workers": 1, "black_box": True}
    return audit_synthetic(generate, TABLE, Claim(2, 1e-5, neighbours), runs=runs, **settings)


def written(vocabulary, weights, rng):
    drawn = rng.choice(vocabulary, (150, 10), p=weights / weights.sum())
    return pd.DataFrame({"note": [" ".join(row) for row in drawn]})


def frequent_words(table, rng):
    """A threshold on counts is no noise: one record can pass it alone."""
    counts = Counter(" ".join(table["note"]).split())
    vocabulary = [word for word, count in counts.items() if count >= 10] or ["none"]
    return written(vocabulary, np.ones(len(vocabulary)), rng)


def noisy_counts(table, rng, most=None):
    """The noise is that for one word a record."""
    counts = Counter(word for note in table["note"] for word in note.lower().split()[:most])
    noisy = np.array([counts[word] for word in PUBLIC]) + rng.laplace(0, 0.5, len(PUBLIC))
    return written(PUBLIC, np.maximum(noisy, 0.1), rng)


@pytest.mark.parametrize("neighbours", ["add-remove", "replace"])
def test_a_vocabulary_from_the_data_is_refuted_in_fewer_fits_than_one_target_needs(neighbours):
    """One target on each side of 30 fits cannot bound ε above 0.5 at this confidence."""
    report = audit(frequent_words, 30, neighbours)
    assert report.verdict is Verdict.VIOLATED and report.runs <= 30
    witness = report.findings[0].witness
    assert (witness["leak"], witness["columns"]) == ("copied-text", ["note"])
    assert not [word for word in notes.VOCABULARY[:20] if word in report.to_json()]


@pytest.mark.parametrize("neighbours", ["add-remove", "replace"])
def test_a_long_record_is_caught_in_a_small_vocabulary(neighbours):
    def generate(table, rng, most=None):
        counts = Counter(word for note in table["note"] for word in note.lower().split()[:most])
        noisy = np.array([counts[word] for word in PUBLIC[:14]]) + rng.laplace(0, 4, 14)
        return written(PUBLIC[:14], np.maximum(noisy, 0.1), rng)

    (finding,) = audit(generate, 600, neighbours).findings
    assert "rare words" in finding.measurement.attack
    assert not audit(lambda table, rng: generate(table, rng, most=4), 200, neighbours).findings


def test_whole_rows_are_named_as_such():
    report = audit(lambda table, rng: table.sample(frac=0.8, random_state=rng), 30)
    assert [finding.witness["leak"] for finding in report.findings] == ["copied-rows"]


def test_a_record_that_repeats_public_words_is_caught_only_where_they_all_count():
    report = audit(noisy_counts, 80)
    assert report.verdict is Verdict.VIOLATED and "rare words" in report.measurements[0].attack
    bounded = audit(lambda table, rng: noisy_counts(table, rng, most=1), 80)
    # These canaries say nothing of the other columns, so they must not clear the claim either.
    assert bounded.verdict is Verdict.INCONCLUSIVE
