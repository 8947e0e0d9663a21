import itertools

import numpy as np
import pytest
from scipy.optimize import linprog

from dpaudit.attacks.reconstruction import (
    ImpossibleAnswerError,
    Release,
    accuracy,
    decode,
    propagate,
    reconstruct,
    refine,
)
from dpaudit.attacks.reconstruction.designs import Hadamard
from dpaudit.attacks.reconstruction.release import membership


def random_sums(rows, answers, scale, values=2, seed=0):
    rng = np.random.default_rng(seed)
    truth, members = rng.integers(values, size=rows), rng.random((answers, rows)) < 0.5
    noisy = members @ truth + scale * rng.laplace(size=answers)
    release = Release.of_sums(members, range(values), noisy, scale * np.sqrt(2))
    return release, truth, np.full((rows, values), 1 / values)


def sums(groups, answers, rows, deviation=0.0):
    members = membership([np.array(group) for group in groups], rows)
    return Release.of_sums(members, [0, 1], answers, deviation)


def test_propagation_uses_totals_to_empty_other_cells():
    allowed = propagate(sums([range(8), range(5)], [2, 2], 8), np.ones((8, 2), dtype=bool))
    assert allowed[:5].all()
    assert allowed[5:].tolist() == [[True, False]] * 3


def test_propagation_uses_tails_and_whole_numbers():
    everything = np.ones((3, 2), dtype=bool)
    assert not propagate(sums([range(3)], [2.9], 3, 0.02), everything)[:, 0].any()
    assert propagate(sums([range(3)], [2.9], 3, 1.0), everything).all()


def test_propagation_finds_the_value_whose_count_was_left_out():
    counted = np.eye(3, dtype=bool)[:2]
    release = Release.of_counts(membership([np.arange(4)] * 2, 4), counted, [0, 0], 0.0)
    assert propagate(release, np.ones((4, 3), dtype=bool)).tolist() == [[False, False, True]] * 4


@pytest.mark.parametrize("answers", [[2, 3], [9, 1], [-1, 0]])
def test_propagation_refuses_answers_that_no_table_gives(answers):
    with pytest.raises(ImpossibleAnswerError):
        propagate(sums([range(8), range(5)], answers, 8), np.ones((8, 2), dtype=bool))


@pytest.mark.parametrize("seed", range(10))
def test_propagation_keeps_the_truth(seed):
    release, truth, prior = random_sums(5, 12, 0.03, values=3, seed=seed)
    assert propagate(release, prior > 0)[np.arange(5), truth].all()


def test_decoding_reaches_the_optimum_of_the_textbook_program():
    release, _, prior = random_sums(30, 80, 2)
    matrix, slack = release.matrix.toarray(), np.eye(80)
    primal = linprog(
        np.r_[np.zeros(30), np.ones(160)],
        A_eq=np.hstack([matrix, slack, -slack]),
        b_eq=release.answers,
        bounds=[(0, 1)] * 30 + [(0, None)] * 160,
    )
    error = np.abs(release.answers - matrix @ decode(release, prior)[:, 1]).sum()
    assert error == pytest.approx(primal.fun, rel=1e-3)


@pytest.mark.parametrize("values", [2, 4])
def test_decoding_recovers_what_propagation_cannot(values):
    release, truth, prior = random_sums(100, 400, 1, values)
    assert accuracy(reconstruct(release, prior, ["propagate"]), truth).mean() == 1 / values
    assert accuracy(decode(release, prior), truth).mean() >= 0.98


def test_refinement_recovers_more_than_decoding_from_few_answers():
    gains = []
    for seed in range(6):
        release, truth, prior = random_sums(120, 40, 0.2, seed=seed)
        decoded = accuracy(decode(release, prior), truth).mean()
        gains.append(accuracy(reconstruct(release, prior), truth).mean() - decoded)
    assert np.mean(gains) > 0.04


@pytest.mark.parametrize("gaussian", [False, True])
def test_the_posterior_is_close_to_that_by_enumeration(gaussian):
    rng = np.random.default_rng(3)
    members, chance = rng.random((14, 10)) < 0.4, rng.uniform(0.2, 0.8, 10)
    members[:2] = np.eye(10)[:2]
    answers = members @ (rng.random(10) < chance) + rng.laplace(size=14)
    tables = np.array(list(itertools.product([0, 1], repeat=10)))
    errors = np.abs(answers - tables @ members.T) / np.sqrt(2)
    fit = np.exp(-(errors**2 / 2 if gaussian else np.sqrt(2) * errors).sum(axis=1))
    weights = fit * np.where(tables, chance, 1 - chance).prod(axis=1)
    release = Release.of_sums(members, [0, 1], answers, np.sqrt(2), gaussian)
    posterior = refine(release, np.column_stack([1 - chance, chance]))
    assert posterior[:, 1] == pytest.approx(weights @ tables / weights.sum(), abs=0.06)


def test_the_posterior_is_as_sure_as_it_is_right():
    release, truth, prior = random_sums(400, 600, 6)
    posterior = refine(release, prior)
    right = accuracy(posterior, truth).mean()
    assert 0.65 < right < 0.95
    assert posterior.max(axis=1).mean() == pytest.approx(right, abs=0.05)


@pytest.mark.parametrize("rows, order, padding", [(50, 16, 20), (300, 256, 0), (5, 8, 4)])
def test_reduced_designs_give_each_row_exactly_without_noise(rows, order, padding):
    values = np.random.default_rng(0).integers(5, size=rows)
    design = Hadamard(rows, 2, 10**6, order, padding, seed=1)
    assert all(len(set(query.tolist())) == len(query) >= padding for query in design)
    answers = np.array([values[query].sum() for query in design], dtype=float)
    assert design.sums(answers) == pytest.approx(values)
